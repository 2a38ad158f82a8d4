"""Row groups that are decoded side by side come in order, in bounded memory, and with their faults in place."""

import gzip
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedgpu.errors import DataError
from embedgpu.system.threads import Cores
from embedgpu.tabular import parquet, parquet_pages, parquet_runs
from embedgpu.tabular.opening import open_table


@pytest.fixture(autouse=True)
def small_runs(monkeypatch):
    monkeypatch.setattr(parquet, "_RUN_BYTES", 10_000)
    monkeypatch.setattr(parquet_runs, "AHEAD_BYTES", 20_000)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "pages.parquet"


def pages(count, length=100):
    texts = [f"page {row} ".ljust(length, "x") for row in range(count)]
    return pa.table({"n": np.arange(count), "text": texts, "links": [[row] * (row % 3) for row in range(count)]})


def batches(path, cores, size=4000):
    with open_table(path) as table:
        table.cores = cores
        for load in table.loaders(["text"], size, keep_records=True):
            yield load()


@pytest.mark.parametrize("cores", [1, 2, 5])
@pytest.mark.parametrize("group_rows", [7, 100, 900, 3000])
def test_rows_come_in_order(path, cores, group_rows):
    table = pages(3000)
    pq.write_table(table, path, row_group_size=group_rows)
    read = list(batches(path, Cores(cores)))
    assert pa.concat_tables(batch.records for batch in read).to_pydict() == table.to_pydict()
    assert np.concatenate([batch.places for batch in read]).tolist() == list(range(1, 3001))


def test_the_temporary_copy_of_a_compressed_file_is_read_rightly_with_many_cores(path):
    table = pages(5000)
    pq.write_table(table, path, row_group_size=20)
    path.write_bytes(gzip.compress(path.read_bytes(), 1))
    assert [text for batch in batches(path, Cores(8)) for text in batch["text"].strings()] == table["text"].to_pylist()


def test_row_groups_without_rows_are_passed_over(path):
    table = pages(600)
    with pq.ParquetWriter(path, table.schema) as writer:
        for part in table[:0], table[:300], table[:0], table[300:], table[:0]:
            writer.write_table(part)
    assert [n for batch in batches(path, Cores(3)) for n in batch.records["n"].to_pylist()] == list(range(600))


def test_the_share_of_the_cores_may_change(path):
    pq.write_table(pages(3000), path, row_group_size=100)
    cores, numbers = Cores(3), []
    read = batches(path, cores)
    for _ in range(2):
        numbers += [n for _ in range(10) for n in next(read).records["n"].to_pylist()]
        with cores.in_use(), cores.in_use(), cores.in_use():
            numbers += [n for _ in range(25) for n in next(read).records["n"].to_pylist()]
    assert numbers + [n for batch in read for n in batch.records["n"].to_pylist()] == list(range(3000))


def test_row_groups_are_decoded_at_once(path, monkeypatch):
    together, plan = threading.Barrier(3, timeout=30), parquet.ParquetTable._rows_per_read

    def plan_together(*arguments):
        together.wait()
        return plan(*arguments)

    monkeypatch.setattr(parquet.ParquetTable, "_rows_per_read", plan_together)
    pq.write_table(pages(300), path, row_group_size=100)
    assert sum(map(len, batches(path, Cores(3)))) == 300


@pytest.mark.parametrize(("cores", "rows", "group_rows"), [(1, 1000, 100), (4, 1000, 1000), (4, 20, 5)])
def test_one_core_or_one_run_starts_no_thread(path, monkeypatch, cores, rows, group_rows):
    pq.write_table(pages(rows), path, row_group_size=group_rows)
    monkeypatch.delattr(threading.Thread, "start")
    assert sum(map(len, batches(path, Cores(cores)))) == rows


@pytest.mark.parametrize("expected_size", [1, 30_000, 10**9])
def test_what_is_decoded_ahead_is_bounded_whatever_the_file_says(expected_size):
    decoded = []

    def reads(run):
        for read in range(200):
            decoded.append(1000)
            yield (run, read), 1000

    taken = []
    for read, _ in parquet_runs.side_by_side([(reads(run), expected_size) for run in range(8)], Cores(4)):
        taken.append(read)
        assert len(decoded) - len(taken) <= 4 * 20
    assert taken == [(run, read) for run in range(8) for read in range(200)]


def test_damage_is_raised_in_its_turn_and_leaves_no_thread(path):
    pq.write_table(pages(1000), path, row_group_size=100, compression="none", write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(b"page 650 ", b"cage 650 "))
    threads, rows = set(threading.enumerate()), 0
    with pytest.raises(DataError, match=r"pages\.parquet.*checksum"):
        for batch in batches(path, Cores(4)):
            rows += len(batch)
    assert 550 < rows <= 600 and set(threading.enumerate()) <= threads


def test_an_abandoned_reader_does_not_hold_up_the_exit(path):
    pq.write_table(pages(3000), path, row_group_size=500)
    program = """
import sys, pyarrow
from embedgpu.tabular import parquet, parquet_pages, parquet_runs
parquet._RUN_BYTES = parquet_runs.AHEAD_BYTES = 1000
table = parquet.ParquetTable("pages", pyarrow.OSFile(sys.argv[1]))
table.cores = parquet.Cores(4)
loaders = table.loaders(["text"], 1000)
next(loaders)
"""
    subprocess.run([sys.executable, "-c", program, path], check=True, timeout=60)


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("rows", [1000, 3000])
def test_distinct_texts_in_a_dictionary_are_decoded_once_and_in_large_reads(path, monkeypatch, rows, version):
    monkeypatch.delattr(parquet.ParquetTable, "_longest_value")
    pq.write_table(pages(rows, 2000), path, data_page_version=version)
    (batch,) = batches(path, Cores(1), 10**7)
    assert batch.records["text"].num_chunks == 1


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_page_headers_tell_a_dictionarys_size_and_repeats(path, version):
    table = pa.table({"text": ["one", "three"] * 2000})
    pq.write_table(table, path, data_page_version=version, data_page_size=100)
    with pa.OSFile(str(path)) as file:
        assert parquet_pages.dictionary_use(file, pq.read_metadata(path).row_group(0).column(0)) == (16, 3998)


def test_a_dictionary_with_unused_entries_may_repeat_any(path):
    texts = pa.DictionaryArray.from_arrays(np.zeros(10, np.int32), list(map(str, range(20))))
    pq.write_table(pa.table({"text": texts}), path, store_schema=False)
    with pa.OSFile(str(path)) as file:
        _, repeats = parquet_pages.dictionary_use(file, pq.read_metadata(path).row_group(0).column(0))
    assert repeats >= 9


def test_a_damaged_page_header_is_refused_or_harmless(path, monkeypatch):
    monkeypatch.setattr(parquet, "_WORST_READ", 1000)
    pq.write_table(pa.table({"text": ["good", "bad"] * 50}), path, compression="none", store_schema=False)
    whole, refused = path.read_bytes(), 0
    for place in range(5, 4 + pq.read_metadata(path).row_group(0).column(0).total_compressed_size):
        for byte in 0x00, 0x1B, 0x7F, 0xF9:
            path.write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
            try:
                assert sum(map(len, batches(path, Cores(1)))) == 100
            except DataError:
                refused += 1
    assert refused > 50
