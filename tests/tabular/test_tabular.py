"""The reader of tables: every format and frame gives the same columns."""

import csv
import datetime as dt
import gzip
import io
import json
import pickle
import subprocess
import sys
import tarfile
import uuid
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embedgpu.errors import DataError, SettingsError
from embedgpu.system import streams
from embedgpu.tabular import delimited
from embedgpu.tabular.frames import as_column
from embedgpu.tabular.layout import Format, Layout
from embedgpu.tabular.opening import is_frame, open_table, recognize

SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "text": pa.string(),
        "id": pa.int64(),
        "code": pa.string(),
        "number": pa.float64(),
        "time": pa.timestamp("us"),
    }
)
NAMES = SCHEMA.names
LETTERS = st.sampled_from([*"ab7é東😀 ,;|:\t\n\r\"'\\{}", "::", "NA"])
ROW = st.fixed_dictionaries(
    {
        "text": st.none() | st.lists(LETTERS, max_size=6).map("".join).map(str.strip),
        "id": st.none() | st.integers(-(2**63), 2**63 - 1),
        "code": st.sampled_from([None, "007", "+1", "1e3", "NA", "null"]),
        "number": st.none() | st.floats(allow_nan=False, allow_infinity=False),
        "time": st.none() | st.datetimes(),
    }
)


def saved(content, name="table"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([NAMES, *([row[name] for name in NAMES] for row in rows)])
    return text.getvalue()


def as_json_lines(rows, **options):
    return "".join(json.dumps(row, default=dt.datetime.isoformat, **options) + "\n" for row in rows)


def as_parquet(table, **options):
    sink = io.BytesIO()
    pq.write_table(table, sink, **options)
    return sink.getvalue()


def as_arrow(rows):
    return pa.Table.from_pylist(rows, SCHEMA)


def as_polars(table):
    return pytest.importorskip("polars").from_arrow(table)


def with_categories(table):
    return table.set_column(1, "text", table["text"].dictionary_encode())


FORMS = {
    "csv": lambda rows: saved(as_csv(rows)),
    "quoted semicolons": lambda rows: saved(as_csv(rows, delimiter=";", quoting=csv.QUOTE_ALL)),
    "Unicode text": lambda rows: saved(as_csv(rows, delimiter="\t").encode("utf-16")),
    "csv.zst": lambda rows: saved(streams.compress(as_csv(rows).encode(), "zst")),
    "jsonl": lambda rows: saved(as_json_lines(rows)),
    "jsonl.gz": lambda rows: saved(gzip.compress(as_json_lines(rows, ensure_ascii=False).encode())),
    "parquet": lambda rows: saved(as_parquet(as_arrow(rows), row_group_size=2)),
    "parquet with int96": lambda rows: saved(
        as_parquet(as_arrow(rows), use_deprecated_int96_timestamps=True, store_schema=False)
    ),
    "parquet.gz with categories": lambda rows: saved(gzip.compress(as_parquet(with_categories(as_arrow(rows))))),
    "parquet with views": lambda rows: saved(
        as_parquet(as_arrow(rows).cast(SCHEMA.set(1, pa.field("text", pa.string_view()))))
    ),
    "arrow": lambda rows: pa.concat_tables([with_categories(as_arrow([row])) for row in rows]),
    "arrow's reader": lambda rows: as_arrow(rows).to_reader(),
    "pandas": lambda rows: as_arrow(rows).to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get),
    "pandas with arrow": lambda rows: as_arrow(rows).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas with objects": lambda rows: pd.DataFrame(rows, dtype=object),
    "polars": lambda rows: as_polars(as_arrow(rows)),
    "lazy polars": lambda rows: as_polars(with_categories(as_arrow(rows))).lazy(),
    "lists": lambda rows: {name: [row[name] for row in rows] for name in NAMES},
}


def read(source, *names, **layout):
    with open_table(source, names, Layout(**layout)) as table:
        columns = table.read(names)
    return columns[names[0]] if len(names) == 1 else columns


def present(column):
    return column.take(~column.gaps())


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=25)
@given(rows=st.lists(ROW, min_size=1, max_size=5), size=st.sampled_from([1, 200, 10**6]))
def test_any_table_gives_the_same_columns_in_every_form(form, rows, size):
    rows = [{"row": number} | row for number, row in enumerate(rows)]
    columns = read(FORMS[form](rows), *NAMES)
    values = {name: [row[name] for row in rows if row[name] not in (None, "")] for name in NAMES}
    for name in NAMES:
        assert columns[name].gaps().tolist() == [row[name] in (None, "") for row in rows]
    assert present(columns["id"]).ids().tolist() == values["id"]
    assert present(columns["code"]).ids().tolist() == values["code"]
    assert present(columns["number"]).numbers().tolist() == values["number"]
    assert present(columns["time"]).times().astype("datetime64[us]").tolist() == values["time"]
    assert np.isnan(columns["number"].numbers()).tolist() == columns["number"].gaps().tolist()
    with open_table(FORMS[form](rows), NAMES) as table:
        batches = list(table.batches(["Text", "ID"], size))
    assert [text for batch in batches for text in batch["Text"].strings()] == [row["text"] or "" for row in rows]
    ids = [cell for batch in batches for cell in batch["ID"].lists()]
    assert ids == [[] if row["id"] is None else [str(row["id"])] for row in rows]
    assert len(batches) == 1 if table.format is Format.FRAME else size > 1 or len(batches) == len(rows)


NESTED = [
    {"meta": {"Set Name": "web", "more": {"n": 1}}, "meta.n": 5, "tags": ["a", None, "b c"]},
    {"meta": None, "meta.n": 6, "tags": None},
    {"meta": {"Set Name": None, "more": {"n": 3}}, "meta.n": 7, "tags": []},
]


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: saved(as_json_lines(rows)),
        lambda rows: saved(as_parquet(pa.Table.from_pylist(rows))),
        pa.Table.from_pylist,
        pd.DataFrame,
        lambda rows: as_polars(pa.Table.from_pylist(rows)),
    ],
    ids=["jsonl", "parquet", "arrow", "pandas", "polars"],
)
def test_a_dotted_name_reaches_into_an_object_and_a_list_has_several_values(form):
    columns = read(form(NESTED), "meta.set_name", "META.more.n", "meta.n", "tags")
    assert [column.strings() for column in columns.values()] == [
        ["web", "", ""],
        ["1", "", "3"],
        ["5", "6", "7"],
        ["a b c", "", ""],
    ]
    assert columns["tags"].lists() == [["a", "b c"], [], []]
    assert columns["tags"].gaps().tolist() == [False, True, True]
    with pytest.raises(DataError, match=r"has no column 'meta\.name'"):
        read(form(NESTED), "meta.name")
    with pytest.raises(DataError, match="nested values in 'meta'"):
        read(form(NESTED), "meta").strings()


def test_a_dotted_name_reaches_into_a_map():
    table = pa.table({"meta": pa.array([[("Lang", "en")], [("x", "y")], None], pa.map_(pa.string(), pa.string()))})
    assert read(saved(as_parquet(table)), "meta.lang").strings() == ["en", "", ""]
    with pytest.raises(DataError, match=r"has no column 'meta\.name'"):
        read("table", "meta.name")


@pytest.mark.parametrize("form", [dict, pd.DataFrame, pa.table])
def test_case_and_spacing_count_only_where_they_tell_columns_apart(form):
    table = form({"Text": ["a"], "text": ["b"], "User ID": ["c"]})
    assert [read(table, name).strings() for name in ("Text", "text", "user_id")] == [["a"], ["b"], ["c"]]
    with pytest.raises(DataError, match="more than one column named 'TEXT': columns 1 and 2"):
        read(table, "TEXT")
    with pytest.raises(DataError, match="Did you mean User ID"):
        read(table, "users_id")


def test_what_is_a_frame():
    frames = [{"a": [1]}, pd.DataFrame({"a": [1]}), pa.record_batch({"a": [1]}), np.array([(1,)], [("a", int)])]
    assert [read(frame, "a").ids().tolist() for frame in frames] == [[1]] * 4
    assert not any(map(is_frame, [pd.Series([1]), pa.chunked_array([[1]]), [(1, 2)], np.eye(2), "a.csv"]))
    with pytest.raises(DataError, match="equally long"):
        read({"a": [1], "b": [1, 2]}, "a", "b")


@pytest.mark.parametrize(
    "ids",
    [
        [7, "7", 2.5, (1, 2), uuid.UUID(int=1), 10**30],
        [2**64 - 1, 1],
        ["7", "8"],
        ["7", 2.5],
        ["a\ud800"],
        [b"\xff", b"\xfe"],
        [dt.date(2024, 1, 1)],
        [True, False],
    ],
    ids=ascii,
)
def test_ids_come_back_as_they_were_given(ids):
    found = as_column([*ids, None], "user").ids().tolist()[:-1]
    assert [(type(each), each) for each in found] == [(type(each), each) for each in ids]


@pytest.mark.parametrize(
    ("column", "ids"),
    [
        (pd.Series([7, None]), [7]),
        (pd.Series([2**63 + 1, None], dtype="UInt64"), [2**63 + 1]),
        (pd.Series(pd.Categorical([2**60 + 1, None])), [2**60 + 1]),
        (pd.Series(pd.Categorical([1, "a", None])), [1, "a"]),
        (np.ma.masked_equal([2**60 + 1, 0], 0), [2**60 + 1]),
        (np.array(["a", ""]), ["a"]),
        (pa.array([Decimal(2**60 + 1), None], pa.decimal128(38)), [2**60 + 1]),
        (np.float16([7, np.nan]), [7]),
        (pa.nulls(1), []),
        (np.array(["2024-01-01", "NaT"], "datetime64[D]"), [dt.date(2024, 1, 1)]),
    ],
    ids=range(10),
)
def test_a_gap_makes_no_floats_of_ids(column, ids):
    found = as_column(column, "user")
    assert found.gaps().tolist() == [False] * len(ids) + [True]
    assert [(type(each), each) for each in found.ids().tolist()[:-1]] == [(type(each), each) for each in ids]


@pytest.mark.parametrize(
    ("table", "ids"),
    [
        ("id\n7\n 8 \n", [7, 8]),
        ("id\n7\n007\n", ["7", "007"]),
        ("id\n7.0\n8.0\n", [7, 8]),
        ("id\n7.0\n7\n", ["7.0", "7"]),
        ("id\n18446744073709551615\n", [2**64 - 1]),
        ("id\n18446744073709551616\n", ["18446744073709551616"]),
        ('{"id": 9007199254740993}\n', [2**53 + 1]),
        ('{"id": "7"}\n', ["7"]),
    ],
)
def test_written_ids_are_numbers_only_if_nothing_is_lost(table, ids):
    assert read(saved(table), "id").ids().tolist() == ids


@pytest.mark.parametrize(
    "floats", [pd.Series([1, 2**60, None]), np.float32([1, 2**24]), [1.0, 1e18], pa.array([1, 1e18])]
)
@pytest.mark.parametrize("way", ["ids", "strings"])
def test_ids_that_a_float_has_rounded_are_refused(floats, way):
    with pytest.raises(DataError, match=r"Row 1 of the table has in 'user' the float .*Int64"):
        getattr(as_column(floats, "user"), way)()


@pytest.mark.parametrize(
    "times",
    [
        ["9", "10"],
        ["1700000000.000000001", "1700000000.000000002"],
        [2**62, 2**62 + 1],
        [1, 1.5],
        ["0,5", "1"],
        ["2024-01-01T10:00+09:00", "2024-01-01T05:00+00:00"],
        ["2024-01-01 00:00:00.000000001Z", "2024-01-01 00:00:00.000000002 UTC"],
        ["0001-01-01", "9999-12-31"],
        ["9/30/2024", "10/1/2024"],
        ["30.9.2024 23:59", "1.10.2024"],
        ["2024/9/30", "2024/10/1"],
        ["9/30/2024 12:05 AM", "9/30/2024 9:00 AM", "9/30/2024 12:00 PM", "9/30/2024 1:00:00 pm"],
        ["30 Sep 2024", "October 1, 2024", "Wed, 02 Oct 2024 10:00:00 GMT"],
        ["9:30", "10:00"],
        [dt.date(2024, 1, 1), dt.datetime(2024, 1, 1, 1), pd.Timestamp("2024-01-01 01:00:00.000000001")],
        [dt.timedelta(9), dt.timedelta(10)],
        np.array([1, 2], "datetime64[h]"),
        pd.Series(pd.period_range("2024-09", periods=2, freq="M")),
        pd.Series(pd.to_datetime([1, 2], utc=True)).dt.tz_convert("Asia/Tokyo"),
        pa.array([1, 2], pa.date32()),
        pa.array([1, 2], pa.time64("ns")),
        pa.array([Decimal("9.5"), Decimal("10")]),
    ],
    ids=range(22),
)
def test_times_sort_as_times(times):
    found = as_column(times, "when").times()
    assert (found[:-1] < found[1:]).all()


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["1/1/2024", "1/2/2024"], "Row 1 .* day or the month may come first. Say which with time_format"),
        (["13/1/2024", "1/13/2024"], "Row 1 .* some dates start with the day"),
        (["2024-01-01", "1700000000"], "Row 1 .* a number among dates"),
        (["1/2/24"], "Give its form with time_format"),
        (["2024-01-01", "soon"], "Row 1 of the table has 'soon' in 'when'"),
        ([1, None], "Row 1 of the table has no time"),
        (["1,234"], "two ways"),
    ],
)
def test_unclear_times_are_refused(times, message):
    with pytest.raises(DataError, match=message):
        as_column(times, "when").times()


def test_a_format_settles_times():
    column = as_column(["1/2/24", "2/1/24"], "when")
    assert column.times("%d/%m/%y").astype("datetime64[D]").tolist() == [dt.date(2024, 2, 1), dt.date(2024, 1, 2)]
    with pytest.raises(DataError, match="does not fit time_format '%Y'"):
        column.times("%Y")


def test_numbers():
    found = as_column(["0,5", " 2 ", "1e-3", "NA", "", "TRUE", Decimal("2.5"), None], "n").numbers()
    np.testing.assert_array_equal(found, [0.5, 2, 0.001, np.nan, np.nan, 1, 2.5, np.nan])
    with pytest.raises(DataError, match="Row 1 of the table has '1_0' in 'n', which is not a number"):
        as_column(["1", "1_0"], "n").numbers()


def test_nanoseconds_need_no_pandas():
    times = pa.array([10**18, 10**18 + 1], pa.timestamp("ns", "UTC"))
    saved(as_parquet(pa.table({"time": times, "wait": pa.array([1000, 1], pa.duration("ns"))})))
    saved("raise ImportError", "pandas.py")
    program = """
from embedgpu.tabular.cells import cells_of
from embedgpu.tabular.opening import open_table
with open_table("table") as table:
    time, wait = table.read(["time", "wait"]).values()
print(time.strings(), time.times().astype(int), len(set(time.ids())), len(set(cells_of(wait.values, "labels"))))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == (
        "['2001-09-09 01:46:40+00:00', '2001-09-09 01:46:40.000000001+00:00'] "
        "[1000000000000000000 1000000000000000001] 2 2\n"
    )


def whole_records(path):
    with open_table(path) as table:
        return pa.concat_tables(load().records for load in table.loaders(["text"], keep_records=True))


@pytest.mark.parametrize(
    "times", [pa.array([dt.datetime.max, dt.datetime.min, None]), pa.array([1, 10**18 + 1, None], pa.timestamp("ns"))]
)
def test_int96_keeps_far_years_and_nanoseconds(times):
    table = pa.table({"text": ["a", "b", "c"], "to": pa.StructArray.from_arrays([times], ["time"])})
    assert whole_records(saved(as_parquet(table, use_deprecated_int96_timestamps=True, store_schema=False))) == table


def test_damaged_parquet_metadata_never_ends_the_process():
    table = pa.table({"text": ["good", "bad"] * 5, "numbers": [[1, 2]] * 10})
    whole = as_parquet(table, row_group_size=5, store_schema=False)
    footer_size, refused = int.from_bytes(whole[-8:-4], "little"), 0
    for place in range(len(whole) - 8 - footer_size, len(whole) - 8):
        damaged = bytearray(whole)
        damaged[place] ^= 0x21 if place % 2 else 0x20
        try:
            whole_records(saved(bytes(damaged)))
        except DataError:
            refused += 1
    assert refused > footer_size // 4


def test_the_checksum_of_a_parquet_page_is_verified():
    whole = as_parquet(pa.table({"text": ["good"]}), compression="none", write_page_checksum=True)
    with pytest.raises(DataError, match="checksum"):
        read(saved(whole.replace(b"good", b"gold", 1)), "text")


def test_int96_with_both_is_read_but_not_copied():
    far, fine = pa.array([dt.datetime.max]), pa.array([1], pa.timestamp("ns"))
    saved(as_parquet(pa.table({"text": ["a"], "far": far, "fine": fine}), use_deprecated_int96_timestamps=True))
    assert read("table", "far").strings() == ["9999-12-31 23:59:59.999999"]
    assert read("table", "fine").strings() == ["1970-01-01 00:00:00.000000001"]
    with pytest.raises(DataError, match="cannot be copied unchanged"):
        whole_records("table")


@pytest.mark.parametrize("store_schema", [False, True])
@pytest.mark.parametrize("rows", [2000, 20_000])
def test_a_text_that_repeats_is_decoded_a_little_at_a_time(rows, store_schema):
    long = "g" * (4 * 10**8 // rows)
    texts = pa.DictionaryArray.from_arrays(np.int32(np.arange(rows) > 100), ["short", long])
    saved(as_parquet(pa.table({"text": texts}), store_schema=store_schema))
    before, peak, total = pa.total_allocated_bytes(), 0, 0
    with open_table("table") as table:
        for batch in table.batches(["text"]):
            assert batch["text"].values.nbytes <= 2**20 + 8
            peak, total = max(peak, pa.total_allocated_bytes() - before), total + len(batch)
    assert total == rows and peak < 2 * 10**8


def texts_and_labels(content):
    with open_table(saved(content), ["text", "label"]) as table:
        (batch,) = table.batches(["text", "label"])
    return [[cell.strip() for cell in batch[name].values.to_pylist()] for name in ("text", "label")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "content",
    [
        "| text | label |\n|:---|---:|\n| good | pos |\n| bad | neg |\n",
        "# Films\n\ntext | label\n--- | ---\ngood | pos\nbad | neg\n",
        " text | label\n------+-------\n good | pos\n bad  | neg\n",
        "+------+-------+\n| text | label |\n+------+-------+\n| good | pos |\n| bad | neg |\n+------+-------+\n",
        "text,label\r\n----,-----\r\ngood,pos\r\nbad,neg\r\n",
    ],
    ids=["markdown", "titled", "psql", "mysql", "sqlcmd"],
)
def test_the_dashes_under_a_header_are_no_row(content, encoding):
    assert texts_and_labels(content.encode(encoding)) == [["good", "bad"], ["pos", "neg"]]


@pytest.mark.parametrize("rows", [["-,-", "a,b"], ["---,b", "a,b"], ["a,b", "---,---"]])
def test_other_dashes_are_data(rows):
    columns = [list(column) for column in zip(*(row.split(",") for row in rows), strict=True)]
    assert texts_and_labels("\n".join(["text,label", *rows])) == columns


@pytest.mark.parametrize(
    "footer",
    [
        "(2 rows)",
        "(1 row)\n\nTime: 0.412 ms",
        "\r\n(2 rows affected)",
        "2 rows in set, 1 warning (0.00 sec)",
        "2 rows selected.",
        "  2 record(s) selected.",
        "only showing top 2 rows",
        "[2 rows x 2 columns]",
    ],
)
def test_a_footer_is_no_row(footer):
    table = f" text | label\n------+-------\n good | pos\n bad  | neg\n{footer}\n"
    assert texts_and_labels(table) == [["good", "bad"], ["pos", "neg"]]
    assert texts_and_labels(2 * table) == [["good", "bad"] * 2, ["pos", "neg"] * 2]


def test_a_row_that_only_resembles_a_footer_is_data():
    rows = ["(2 rows),a", '"(2 rows)"', "(2 stars)"]
    assert texts_and_labels("\n".join(["text,label", *rows]))[0] == ["(2 rows)", "(2 rows)", "(2 stars)"]


def test_under_one_column_a_footer_must_count_the_rows():
    assert read(saved(" text \n------\n good\n (5 rows)\n(2 rows)\n"), "text").strings() == ["good", "(5 rows)"]


@pytest.mark.parametrize("rows", [2, 50_000])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_a_whole_table_in_one_json_object_is_refused_by_its_form(orient, rows):
    pd.DataFrame({"text": ["some words"] * rows, "label": "a"}).to_json("a.json", orient=orient)
    with pytest.raises(DataError, match=f"is one JSON object, in pandas' .*'{orient}'.* form.*lines=True"):
        read("a.json", "text")


def test_one_record_that_resembles_a_whole_table_is_read():
    assert read(saved('{"columns": [1], "data": [2], "text": "a"}'), "text").strings() == ["a"]
    assert read(saved('{"en": {"text": "a"}, "de": {"text": "b"}}'), "de.text").strings() == ["b"]


def test_csv_keeps_its_records_as_they_are_written():
    with open_table(saved('Title\r\n"text";n;m\r\n"a\nb";1;2;\r\n\r\nc\r\n'), ["text"]) as table:
        (batch,) = (load() for load in table.loaders(["text"], keep_records=True))
    assert (table.header_text, table.dialect.separator, table.line_end) == ('"text";n;m', ";", "\r\n")
    assert batch.records == [(3, ["a\nb", "1", "2"], '"a\nb";1;2'), (6, ["c", "", ""], "c;;")]


@pytest.mark.parametrize(
    ("start", "filling"), [("text\n", "a"), ('text\n"', "a\n"), ('{"text": "', "a"), ('{}\n{"text": "', "a\r")]
)
def test_a_record_past_the_limit_is_refused(monkeypatch, start, filling):
    monkeypatch.setattr(streams, "LONGEST_LINE", 10**5)
    with pytest.raises(DataError, match=r"'table' has a .* which is the limit"):
        read(saved(start + filling * 3 * 10**6), "text")


def test_a_quoted_cell_may_span_only_so_many_lines(monkeypatch):
    monkeypatch.setattr(delimited, "MOST_LINES", 10**4)
    with pytest.raises(DataError, match=r"Line 2 .* not closed within 10,000 lines"):
        read(saved('text,n\n"' + "some words\n" * 10**4 + '"'), "text")
    assert len(read(saved('text\tn\n"' + "some words\t1\n" * 2 * 10**4), "text")) == 2 * 10**4


@pytest.mark.parametrize(
    ("name", "head", "form"),
    [
        ("-", b"plain words, and more\n", Format.DELIMITED),
        ("-", b"[a link] in a text\n{braces}\n", Format.DELIMITED),
        ("a.CSV.gz", b"plain words\n", Format.DELIMITED),
        ("a.csv", b'{"text": "a"}', Format.JSON_LINES),
        ("-", '{"text": "a"}'.encode("utf-16"), Format.JSON_LINES),
        ("-", b'cut"}\n{"text": "a"}\n{"text": "b"}\n', Format.JSON_LINES),
        ("a.jsonl", b'[{"a": 1}]\n{"text": "a"}\n', Format.JSON_LINES),
        ("a.txt", b"PAR1\x15", Format.PARQUET),
        ("-", b"# A dump\n<a> <b> _:c .\n", Format.N_TRIPLES),
    ],
)
def test_content_tells_the_format_and_else_the_name(name, head, form):
    assert recognize(name, head) is form


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", "<html>403 Forbidden</html>", "is not Parquet: it starts with '<html>403"),
        ("a.parquet", "", "it is empty"),
        ("a.parquet", as_parquet(pa.table({"text": ["a"]}))[:-9], r"'a\.parquet' cannot be read"),
        ("a.csv", "<!DOCTYPE html>\n<p>text</p>", "HTML"),
        ("a.json", '[\n  {\n    "text": "a"\n  }\n]', "JSON array"),
        ("a", '[["text"], ["a"]]', "JSON array"),
        ("a", "# Graph\n@prefix a: <b> .\n", "Turtle"),
        ("a", b"ARROW1\0\0", "Arrow's own format"),
        ("a.csv.tar", tarfile.TarInfo("a.csv").tobuf() + b"text\na\n", "an archive; unpack it"),
        ("a.csv.lz4", b"\x04\x22\x4d\x18\x64\x40", "compressed in a way other than"),
        ("a.csv", "%PDF-1.7\n", "a PDF"),
        ("a.html", '<table border="1">\n  <tr>\n    <th>text</th>\n', "a table in HTML"),
        ("a.pkl", pickle.dumps({"text": ["a"]}), "If the file is binary"),
    ],
    ids=range(13),
)
def test_what_is_no_table_is_named(name, content, message):
    with pytest.raises(DataError, match=message):
        read(saved(content, name), "text")


def test_a_layout_is_refused_where_it_has_no_use():
    with pytest.raises(SettingsError, match="is Parquet, which has no -encoding"):
        read(saved(as_parquet(pa.table({"text": ["a"]}))), "text", encoding="latin-1")


def test_plain_lines_and_lists_do_not_import_pyarrow():
    program = """
import sys
import embedgpu.cli.data, embedgpu.tabular.opening, embedgpu.text.in_memory
embedgpu.text.in_memory.LabelledTexts(["a", None], [1.0, ["x"]], [1, 2])
assert "pyarrow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
