"""Row groups that are encoded side by side make the file that pyarrow's writer would have made."""

import contextlib
import datetime as dt
import io
import threading
from decimal import Decimal
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedgpu.system.threads import Cores
from embedgpu.tabular import parquet_writer, thrift
from embedgpu.tabular.parquet_writer import ParallelWriter


class Pipe(io.RawIOBase):
    """It can neither seek nor tell, and breaks once it has taken `room` bytes."""

    def __init__(self, room=10**9):
        self.content, self.room = bytearray(), room

    def write(self, data):
        if len(self.content) + len(data) > self.room:
            raise BrokenPipeError
        self.content += data
        return len(data)


@pytest.fixture(autouse=True)
def small_row_groups(monkeypatch):
    monkeypatch.setattr(parquet_writer, "ROW_GROUP_BYTES", 8000)


def numbers(count):
    return pa.table({"n": np.arange(count)})


def varied(count):
    random = np.random.default_rng(0)
    columns = {
        "n": np.arange(count) - 100,
        "text": [None if row % 7 == 0 else "é" * int(random.integers(200)) for row in range(count)],
        "score": random.random(count, np.float32),
        "is_even": np.arange(count) % 2 == 0,
        "nothing": pa.nulls(count),
        "price": [Decimal(row) / 4 for row in range(count)],
        "time": [dt.datetime(2020, 1, 1) + dt.timedelta(hours=row) for row in range(count)],
        "topic": pa.array([f"topic {row % 3}" for row in range(count)]).dictionary_encode(),
        "vector": pa.FixedSizeListArray.from_arrays(random.random(4 * count, np.float32), 4),
        "page": [{"links": list(range(row % 4)), "title": str(row)} for row in range(count)],
        "counts": pa.array([[("a", row)] for row in range(count)], pa.map_(pa.string(), pa.int32())),
    }
    return pa.table(columns, metadata={"source": "crawl"})


def written(tables, schema, cores=3, **options):
    pipe = Pipe()
    with ParallelWriter(pipe, schema, Cores(cores), **options) as writer:
        for table in tables:
            writer.write(table)
    return bytes(pipe.content)


def group_lengths(content):
    metadata = pq.read_metadata(pa.BufferReader(content))
    return [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]


def by_pyarrow(table, lengths, **options):
    file, start = io.BytesIO(), 0
    with pq.ParquetWriter(file, table.schema, **options) as writer:
        for length in lengths:
            writer.write_table(table.slice(start, length))
            start += length
    return file.getvalue()


@pytest.mark.parametrize("cores", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "NONE", "use_dictionary": False, "write_statistics": False},
        {"compression": "ZSTD", "compression_level": 5, "use_dictionary": ["topic"], "write_statistics": ["n"]},
        {"compression": "GZIP", "use_deprecated_int96_timestamps": True},
    ],
)
def test_the_bytes_are_those_of_pyarrows_writer(cores, options):
    table = varied(1000)
    content = written([table], table.schema, cores, **options)
    lengths = group_lengths(content)
    assert sum(lengths) == 1000 and len(lengths) > 15
    assert content == by_pyarrow(table, lengths, **options)


@pytest.mark.parametrize("groups", [0, 1, 2, 14, 15, 16, 130])
def test_any_number_of_row_groups(groups):
    table = numbers(1000 * groups)
    assert written([table], table.schema) == by_pyarrow(table, [1000] * groups)


def test_a_wide_table():
    table = pa.table({f"column {column}": np.arange(3) + column for column in range(1000)})
    assert written([table], table.schema) == by_pyarrow(table, [1, 1, 1])


def test_writes_of_any_size_are_gathered_in_order():
    table = varied(2000)
    ends = np.cumsum([0, 0, 1, 1, 0, 700, *[3] * 200, 30, 668])
    parts = [table[start:stop] for start, stop in pairwise(ends)]
    content = written(parts, table.schema)
    read = pq.read_table(pa.BufferReader(content))
    assert read.to_pylist() == table.to_pylist() and read.schema.metadata == {b"source": b"crawl"}
    usual = 8000 * len(table) / table.nbytes
    assert usual / 2 < np.median(group_lengths(content)) and max(group_lengths(content)) < 2 * usual


def test_polars_reads_it_and_skips_row_groups_rightly(tmp_path):
    pl = pytest.importorskip("polars")
    table = varied(1000)
    (tmp_path / "a.parquet").write_bytes(written([table], table.schema))
    pq.write_table(table, tmp_path / "b.parquet")
    ours, theirs = (pl.scan_parquet(tmp_path / name) for name in ("a.parquet", "b.parquet"))
    assert ours.collect().to_dicts() == theirs.collect().to_dicts()
    assert ours.filter(pl.col("n").is_between(500, 600)).collect()["n"].to_list() == list(range(500, 601))


def test_views_of_strings():
    table = pa.table({"text": pa.array([f"a text of some length, {row}" for row in range(1000)], pa.string_view())})
    try:
        pq.write_table(table, io.BytesIO())
    except pa.ArrowNotImplementedError:
        pytest.skip("This pyarrow cannot write them.")
    content = written([table[:1], table[1:]], table.schema)
    assert pq.read_table(pa.BufferReader(content)).to_pydict() == table.to_pydict()


def test_a_few_rows_do_not_hold_the_table_that_they_came_from():
    before = pa.total_allocated_bytes()
    with ParallelWriter(Pipe(), numbers(0).schema, Cores(1)) as writer:
        for _ in range(20):
            writer.write(pa.table({"n": pa.repeat(7, 10**5)})[5:6])
        assert pa.total_allocated_bytes() - before < 10**5


@pytest.mark.parametrize(("cores", "rows"), [(1, 10_000), (4, 1000), (4, 0)])
def test_one_core_or_one_row_group_starts_no_thread(monkeypatch, cores, rows):
    monkeypatch.delattr(threading.Thread, "start")
    assert sum(group_lengths(written([numbers(rows)], numbers(0).schema, cores))) == rows


def test_the_row_groups_under_way_follow_the_share_of_the_cores():
    cores = Cores(4)
    with ParallelWriter(Pipe(), numbers(0).schema, cores) as writer, contextlib.ExitStack() as others:
        for share in 4, 2, 2, 1:
            others.enter_context(cores.in_use())
            writer.write(numbers(20_000))
            assert len(writer._under_way) <= 1.5 * share


def test_row_groups_are_encoded_at_once(monkeypatch):
    together, encode = threading.Barrier(3, timeout=30), ParallelWriter._encode

    def encode_together(writer, tables):
        together.wait()
        return encode(writer, tables)

    monkeypatch.setattr(ParallelWriter, "_encode", encode_together)
    assert group_lengths(written([numbers(3000)], numbers(0).schema)) == [1000] * 3


def test_after_an_error_nothing_is_written_and_no_thread_is_left():
    pipe, threads = Pipe(), set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), ParallelWriter(pipe, numbers(0).schema, Cores(3)) as writer:
        writer.write(numbers(10_000))
        size = len(pipe.content)
        raise KeyboardInterrupt
    assert len(pipe.content) == size > 0 and set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    ("room", "table", "error"),
    [(20_000, numbers(10_000), BrokenPipeError), (10**9, pa.table({"other": np.arange(3000)}), ValueError)],
)
def test_a_failure_to_write_or_to_encode_is_raised(room, table, error):
    pipe, threads = Pipe(room), set(threading.enumerate())
    with pytest.raises(error), ParallelWriter(pipe, numbers(0).schema, Cores(3)) as writer:
        writer.write(table)
    assert not pipe.content.endswith(b"PAR1") and set(threading.enumerate()) <= threads


def test_an_option_whose_offsets_would_be_wrong_is_refused():
    with pytest.raises(TypeError, match="write_page_index"):
        ParallelWriter(Pipe(), numbers(0).schema, Cores(1), write_page_index=True)


@pytest.mark.parametrize(
    ("value", "encoded"), [(0, "00"), (-1, "01"), (64, "8001"), (2**32, "8080808020"), (-(2**63), "ff" * 9 + "01")]
)
def test_thrifts_integers(value, encoded):
    assert thrift.integer(value).hex() == encoded
    assert thrift.read_integer(bytes.fromhex(encoded), 0) == (value, len(encoded) // 2)


def test_fields_of_other_types_are_passed_over():
    truth, byte, double, truths, far_field = "11", "1300", "17" + "00" * 8, "19210102", "06c801"
    data, found = bytes.fromhex(truth + byte + double + truths + far_field + "8001" + "00"), []
    assert thrift.scan_struct(data, 0, {100: "far"}, found) == len(data)
    assert found == [("far", len(data) - 3, len(data) - 1)]
