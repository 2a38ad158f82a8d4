"""`embedgpu classify` leaves a Parquet file's other columns unchanged, and what is stored about them true."""

import datetime
import decimal
import json
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embedgpu
from embedgpu.prediction import pipeline

TEXTS = ["bad", "good", "bad", "good"]
SPARK = b"org.apache.spark.sql.parquet.row.metadata"
FAR = [
    datetime.datetime(9999, 12, 31, 23, 59, 59, 999999),
    datetime.datetime(1, 1, 1, 12),
    None,
    datetime.datetime(1969, 7, 20, 20, 17),
]
FIXTURES = (
    Path(__file__).parents[1] / "fixtures" / "parquet"
)  # Spark 4.3 wrote spark.parquet, and DuckDB interval.parquet.


@pytest.fixture(autouse=True)
def model(folder):
    embedgpu.supervised(["__label__pos good", "__label__neg bad"] * 50, dim=4, lr=1, device="cpu").save("m.bin")


def classified(cli, flags="", source="in.parquet", **reading):
    cli(f"classify m.bin {source} -output out.parquet {flags}")
    return pq.read_table("out.parquet", **reading)


def test_intervals_are_refused_since_they_would_become_bytes(cli):
    assert "intervals in 'wait'" in cli(f"classify m.bin {FIXTURES}/interval.parquet -output out.parquet", expect=1).err


def test_a_damaged_description_of_an_index_is_passed_over(cli):
    table = pa.Table.from_pandas(pd.DataFrame({"text": TEXTS}))
    damaged = table.schema.metadata[b"pandas"].replace(b'"step"', b'"stap"')
    pq.write_table(table.replace_schema_metadata({"pandas": damaged}), "in.parquet")
    assert classified(cli, "-keep pos")["text"].to_pylist() == ["good", "good"]


@pytest.mark.parametrize("keep", ["", "pos"])
def test_columns_of_every_type_are_unchanged(cli, keep):
    columns = {
        "text": pa.array(TEXTS, pa.string_view()),
        "tags": pa.array([["a"], None, [], ["b", None]], pa.list_(pa.string_view())),
        "kind": pa.array(list("xyxz")).dictionary_encode(),
        "id": pa.array([2**64 - 1, None, 0, 2**53 + 1], pa.uint64()),
        "time": pa.array([1, 2, None, 2**62 + 1], pa.timestamp("ns", "Asia/Tokyo")),
        "price": [decimal.Decimal("1.10")] * 4,
        "more": pa.array([[("a", 1)], None, [], [("b", None)]], pa.map_(pa.string(), pa.int8())),
        "nothing": pa.nulls(4),
    }
    pq.write_table(pa.table(columns), "in.parquet")
    table = pq.read_table("in.parquet")
    expected = pa.concat_tables([table.slice(1, 1), table.slice(3, 1)]) if keep else table
    out = classified(cli, f"-keep {keep}" if keep else "").drop_columns(["label", "score"])
    assert out.schema == table.schema and out.to_pylist() == expected.to_pylist()


@pytest.mark.parametrize(
    "times", [pa.array(FAR), pa.array([1, -1, None, 2**62 + 1], pa.timestamp("ns"))], ids=["far", "fine"]
)
def test_int96_times_stay_int96(cli, times):
    table = pa.table({"text": TEXTS, "to": times, "inner": pa.StructArray.from_arrays([times], ["at"])})
    pq.write_table(table, "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert classified(cli, coerce_int96_timestamp_unit=times.type.unit).select([0, 1, 2]).equals(table)
    assert [leaf.physical_type for leaf in pq.read_metadata("out.parquet").schema][1:3] == ["INT96", "INT96"]


def test_a_file_of_sparks_with_two_kinds_of_time_and_hadoops_lz4(cli):
    table = pq.read_table(FIXTURES / "spark.parquet", coerce_int96_timestamp_unit="us")
    out = classified(cli, source=FIXTURES / "spark.parquet")
    assert out["label"].to_pylist() == [f"__label__{name}" for name in ("neg", "pos", "neg", "pos")]
    assert out["local"].equals(table["local"]) and out["at"].type == pa.timestamp("us", "UTC")
    assert out["at"].cast(pa.int64()).equals(table["at"].cast(pa.int64()))
    stored = json.loads(pq.read_metadata("out.parquet").metadata[SPARK])["fields"]
    assert [(field["name"], field["type"]) for field in stored[-2:]] == [("label", "string"), ("score", "float")]
    assert "-labelField" in cli(f"classify m.bin {FIXTURES}/spark.parquet -labelField AT", expect=1).err


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(4000),
        pd.RangeIndex(9000, 1000, -2, name="row"),
        pd.RangeIndex(4000, name="text"),
        pd.Index(range(4000)).astype(str),
    ],
    ids=["default", "named", "named like a column", "stored"],
)
def test_pandas_reads_the_rows_under_their_own_index(cli, monkeypatch, index):
    monkeypatch.setattr(pipeline, "SMALLEST_PAGE", 4096)
    frame = pd.DataFrame({"text": TEXTS * 1000, "n": pd.array([1, None] * 2000, "Int64")}, index=index)
    frame.to_parquet("in.parquet", row_group_size=1500)
    for flags, expected in ("", frame), ("-keep pos", frame.iloc[1::2]):
        classified(cli, flags)
        pd.testing.assert_frame_equal(pd.read_parquet("out.parquet")[["text", "n"]], expected, check_index_type="equiv")


def test_a_stored_schema_that_would_hide_the_new_columns_is_dropped(cli):
    pq.write_table(pa.table({"text": TEXTS}, metadata={"parquet.avro.schema": "{}", "source": "crawl"}), "in.parquet")
    assert classified(cli).schema.metadata == {b"source": b"crawl"}


@pytest.mark.parametrize(("labels", "expected"), [([1, 2], [1, 2]), ([1, 2**70], ["1", str(2**70)])])
def test_labels_that_are_numbers(cli, labels, expected):
    embedgpu.supervised(TEXTS * 25, labels=labels * 50, dim=4, lr=1, device="cpu").save("m.safetensors")
    pq.write_table(pa.table({"text": TEXTS}), "in.parquet")
    cli("classify m.safetensors in.parquet -output out.parquet")
    assert pq.read_table("out.parquet")["label"].to_pylist() == 2 * expected
