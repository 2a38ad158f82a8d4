"""Arrow's way through plain rows gives what `csv` gives, wherever it has to hand over."""

from pathlib import Path
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from embedgpu.errors import DataError
from embedgpu.system import streams
from embedgpu.tabular import delimited
from embedgpu.tabular.layout import Layout
from embedgpu.tabular.opening import open_table
from embedgpu.tabular.plain_rows import plain_columns

ODD_LINES = [
    "", " ", "x", "|", " | ", "x|", "|y", "x|y|", "x|y|z", " x| y", "x||y", "a|b", '"x|\ny"|z', '"x|y', "x\\|y",
    "---|---", "(2 rows)", "\ufeffx|y", "x|y\x1a", "x\0|y", "é|\udcff", "é|ü", "\u00a0|\u00a0", "x|y\rz|w",
]  # fmt: skip


def outcome(layout, read):
    try:
        with open_table("t.csv", ["a", "b"] if layout.header else ["2"], layout) as table:
            batches = read(table, table.names)
            return [
                row for batch in batches for row in zip(*(c.strings() + c.places.tolist() for c in batch), strict=True)
            ]
    except DataError as error:
        return str(error)


@settings(max_examples=400)
@given(
    lines=st.lists(st.one_of(st.just("1|22"), st.just("x y|z"), st.sampled_from(ODD_LINES)), max_size=8),
    separator=st.sampled_from(",\t "),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    header=st.booleans(),
    chunk=st.sampled_from([3, 16, 1000]),
)
def test_whole_columns_are_those_of_the_batches(lines, separator, end, header, chunk):
    text = end.join(["a|b", *["5|6"] * (len(lines) % 3), *lines]).replace("|", separator)
    data = text.encode(errors="surrogateescape")
    Path("t.csv").write_bytes(data)
    layout = Layout(separator=separator, header=header)
    expected = outcome(layout, lambda table, names: [batch.columns.values() for batch in table.batches(names)])
    pieces = [data[first : first + chunk] for first in range(0, len(data), chunk)]
    with mock.patch.object(delimited, "_PLAIN_BLOCK", 1), mock.patch.object(streams, "utf8_chunks", lambda *_: pieces):
        assert outcome(layout, lambda table, names: [table.read(names).values()]) == expected


def test_plain_rows_are_taken_by_arrow():
    columns = plain_columns("007\té\r\nx y\t\r\n".encode(), "\t", width=2, first_name="head")
    assert [column.to_pylist() for column in columns] == [["007", "x y"], ["é", ""]]
