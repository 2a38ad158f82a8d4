"""`embedgpu convert`."""

import bz2
import csv
import gzip
import io
import lzma
from pathlib import Path

import plain_reader
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from embedgpu.config.settings import Settings
from embedgpu.datasets.columns import Row
from embedgpu.datasets.training_lines import LineFormat, LineMaker

ROWS = [["id", "text", "topic"], ["1", 'Café,  "au\nlait"; a|b', "hot drinks"], ["2", "late\tgoal", "sport"]]
LINES = '__label__hot_drinks Café, "au lait"; a|b\n__label__sport late goal\n'
FLAGS = "-text text -labels topic"
WEIGHED = f"{FLAGS} -weight w"


def table_of(rows, separator=",", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **dialect).writerows(rows)
    return text.getvalue()


TABLE = table_of(ROWS)


@pytest.fixture
def convert(cli):
    def run(table, flags=FLAGS, expect=0):
        result = cli(f"convert - {flags}", stdin=table.encode() if isinstance(table, str) else table, expect=expect)
        return result._replace(out=result.out.decode())

    return run


SAME_TABLE = {
    **{f"separator {separator!r}": table_of(ROWS, separator) for separator in ",;\t|"},
    **{f"line end {end!r}": table_of(ROWS, lineterminator=end, quoting=csv.QUOTE_ALL) for end in "\n\r"},
    **{encoding: TABLE.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    **{module.__name__: module.compress(TABLE.encode("utf-16")) for module in (gzip, bz2, lzma)},
    "Excel's hint": "sep=^\r\n" + table_of(ROWS, "^"),
    "titles": 'Text\n"Made on 1 May; by me, for you\n\n' + table_of(ROWS, ";"),
    "blank rows": table_of([[], ROWS[0], ["", "", ""], ROWS[1], [" "], ROWS[2], []]),
    "header spelling": table_of([["ID", " Text ", "TOPIC"], *ROWS[1:]]),
    "separator after each row": table_of([ROWS[0], *([*row, ""] for row in ROWS[1:])]),
    "joined files": table_of(ROWS[:2]).encode("utf-8-sig") + table_of(ROWS[::2]).encode("utf-8-sig"),
    "no last line end": TABLE.rstrip(),
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_every_form_of_a_table_gives_the_same_lines(convert, form):
    assert convert(SAME_TABLE[form]).out == LINES


def test_windows_1252_is_noticed_however_late(convert):
    result = convert(("text,topic\n" + "plain,a\n" * 10_000 + "5 € café,b\n").encode("cp1252"))
    assert result.out.endswith("__label__b 5 € café\n")
    assert "line 10,002" in result.err and "-encoding" in result.err


@pytest.mark.parametrize(("written", "named"), [("shift_jis", "shift_jis"), ("utf-16-be", "utf-16")])
def test_separator_and_encoding_can_be_given(convert, written, named):
    table = "text:topic\n東京:都市\n".encode(written)
    assert convert(table, f"{FLAGS} -separator : -encoding {named}").out == "__label__都市 東京\n"


def test_a_huge_cell(convert):
    assert convert(table_of([ROWS[0], ["1", "é\n" * 100_000, "a"]])).out == "__label__a" + " é" * 100_000 + "\n"


def test_quotes_in_unquoted_tsv_are_text(convert):
    table = 'topic\ttext\na\t"So" she said\nb\t"open\nc\t12"\nd\t"last\n'
    assert convert(table).out == '__label__a "So" she said\n__label__b "open\n__label__c 12"\n__label__d "last\n'


def test_a_single_column_may_hold_commas(convert):
    assert convert('text\none, two\n"three, four"\n', "-text text").out == "one, two\nthree, four\n"


def test_an_exact_name_wins_and_a_name_may_hold_a_comma(convert):
    assert convert("Text;text;a,b\nx;y;z\n", '-text text,"a,b"').out == "y z\n"


def test_json_lines(convert):
    result = convert(
        '{"text": ["a", "b\\nc"], "topic": ["x y", 1.50, null, true]}\n\n{"text": null, "topic": "x"}\n'
        '{"text": "no topic"}\n{"text": "nan", "topic": NaN}\n{"Topic": 0, "other": {"a": 1}, "text": 7}\n'
    )
    assert result.out == "__label__x_y __label__1.50 __label__true a b c\n__label__0 7\n"
    assert "1 with no text, 2 with no label" in result.err


def test_several_labels_and_their_collisions(convert):
    result = convert("text,a,b\nx,New York| cat||cat,New_York\n", "-text text -labels a,b -labelSep | -label #")
    assert result.out == "#New_York #cat x\n"
    assert "'New York' and 'New_York' both become #New_York" in result.err


def test_skipped_and_short_rows_are_counted(convert):
    result = convert("text,topic\na,x\n ,x\nb,\nc\n")
    assert result.out == "__label__x a\n"
    assert "1 with no text, 2 with no label" in result.err and "header: 1, the first on line 5" in result.err


def test_label_doc_keeps_each_document_in_its_place(convert):
    result = convert('q,a,b\n"why\tso",this,that\n,x,y\nalone,,\nhow,,so\n', "-text q,a,b -fileFormat labelDoc")
    assert result.out == "why so\tthis\tthat\nhow\tso\n"
    assert "1 with no text, 1 with no second document" in result.err


@pytest.mark.parametrize(("cell", "weight"), [("2", "2"), (" 0,25", "0.25"), ("0,125", "0.125"), ("1E-3", "0.001")])
def test_weights(convert, cell, weight):
    assert convert(f"text;topic;w\na;x;{cell}\n", WEIGHED).out == f"__weight__:{weight} __label__x a\n"


@pytest.mark.parametrize("cell", ["", "-1", "nan", "inf", "1e39", "1,234", "1.234,5", "1_0", "heavy"])
def test_bad_weights(convert, cell):
    assert "Line 3 " in convert(f"text;topic;w\na;x;1\nb;x;{cell}\n", WEIGHED, expect=1).err


PIECES = ["__label__", "__LABEL__", "__weight__", "weight__", "_", ":2", "a", " ", "\t", "\r", "\ufeff", "\\"]
TRICKY = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@given(text=TRICKY, label=TRICKY, normalize=st.booleans())
def test_text_stays_text_and_a_label_stays_one_label(text, label, normalize):
    row = Row(1, {"text": [f"{text} end"], "topic": [f"{label}z"]})
    (line,) = LineMaker("table", LineFormat(("text",), ("topic",))).lines([row])
    _, _, [[words, *labels]], weights = plain_reader.read(line, Settings(normalize_text=normalize))
    assert (len(words), len(labels), weights) == (len(text.replace("\ufeff", "").split()) + 1, 1, [1.0])


@pytest.mark.parametrize(
    ("table", "flags", "message"),
    [
        ("", FLAGS, "is empty"),
        ("text,topic\n", FLAGS, "no usable rows"),
        ("Title\ntext;topics\n", FLAGS, "line 2 has 'text', 'topics'. Did you mean topics?"),
        ("text,topic,text\n", FLAGS, "columns 1 and 3"),
        ('text,topic\n"a\nb",x\nc,d,x\n', FLAGS, "Line 4 of '-' has 3 cells"),
        ("text,topic\na,x\nb,c,\n", FLAGS, "Line 3 of '-' has 3 cells"),
        ('text,topic\n"a,x\nb,y\n', FLAGS, "Line 2 of '-' opens a quote that is never closed"),
        ('text,topic\n"a,x\n"b",y\n', FLAGS, "see line 3"),
        ("text,topic\né,x\n".encode() + b"\xe9,x\n", FLAGS, "Line 3 of '-' is not UTF-8, but line 2 is"),
        (b"text,topic\n\x81,x\n", FLAGS, "Line 2 of '-' is not UTF-8 or Windows-1252"),
        (b"text,topic\n\xe9,x\n", f"{FLAGS} -encoding utf-8", "Line 2 of '-' is not utf-8"),
        (gzip.compress(TABLE.encode(), mtime=0)[:-9], FLAGS, "cut short"),
        (b"PK\x03\x04 and so on", FLAGS, "spreadsheet"),
        ("text;topic;w\na;x;1.500\nb;x;0,5\n", WEIGHED, "may group thousands"),
        ('// note\n{"text": "a", "topic": 1}', FLAGS, "Line 1 of '-' is not JSON"),
        ('[{"text": "a"}]', FLAGS, "JSON array"),
        ('{"text": "a", "topic": 1}\n{"text": ', FLAGS, "Line 2 of '-' is not JSON"),
        ('{"text": "a", "topic": 1}\n[1]', FLAGS, "Line 2 of '-' is not a JSON object"),
        ('{"text": {"en": "a"}, "topic": 1}', FLAGS, "nested values in 'text'"),
        ('{"text": "\\ud83d", "topic": 1}', FLAGS, "surrogate"),
        ('{"text": "a", "topics": 1}', FLAGS, "Did you mean topics?"),
        ('{"text": "a", "topic": 1}', f"{FLAGS} -separator tab", "has no -separator"),
        (TABLE, f"{FLAGS} -separator ab", "-separator must be"),
        (TABLE, f"{FLAGS} -encoding hex", "Unknown -encoding"),
        (TABLE, f"{FLAGS} -fileFormat csv", "labelDoc"),
        (TABLE, f"{WEIGHED} -fileFormat labelDoc", "-weight cannot go with"),
        (TABLE, "-text text -labelSep |", "-labelSep needs -labels"),
        (TABLE, "-text text,", "-text needs column names"),
    ],
)
def test_bad_input_is_explained_and_leaves_the_output_alone(convert, table, flags, message):
    Path("out.txt").write_text("before")
    assert message in convert(table, f"{flags} -output out.txt", expect=1).err
    assert [path.read_text() for path in Path().iterdir()] == ["before"]


def test_files(cli):
    Path("table.csv").write_bytes(TABLE.encode())
    result = cli(f"convert table.csv {FLAGS} -output out.txt -dim 5")
    assert Path("out.txt").read_bytes() == LINES.encode()
    assert result.out == b"" and "convert does not use -dim" in result.err
    assert "also an input" in cli(f"convert table.csv {FLAGS} -output table.csv", expect=1).err
    assert "'absent.csv' cannot be read" in cli(f"convert absent.csv {FLAGS} -output out.txt", expect=1).err


@pytest.mark.parametrize("separator", ",\t;|")
def test_a_table_without_a_header(convert, separator):
    assert convert(table_of(ROWS[1:], separator), "-header 0 -text 2 -labels 3").out == LINES
    assert "its columns are '1', '2', '3'" in convert(table_of(ROWS[1:], separator), "-header 0 -text 4", 1).err
    assert "give -header 0" in convert("a,b\nc,d\n", "-text 2", 1).err


def test_parquet(cli):
    columns = {
        "Text": ["late\tgoal", "soft eggs", None],
        "tags": [["sport"], ["a b", None], []],
        "id": [7.0, 0.5, None],
    }
    parquet.write_table(pyarrow.table(columns | {"meta": [{"a": 1}] * 3}), "t.parquet")
    out = cli("convert t.parquet -text text -labels tags,id").out
    assert out == b"__label__sport __label__7 late goal\n__label__a_b __label__0.5 soft eggs\n"
    assert "nested values in 'meta'" in cli("convert t.parquet -text meta", expect=1).err
    assert "has no column 'body'" in cli("convert t.parquet -text body", expect=1).err
    Path("cut.parquet").write_bytes(Path("t.parquet").read_bytes()[:-20])
    assert "cut.parquet" in cli("convert cut.parquet -text text", expect=1).err


PLAYS = (
    "user,item,plays,day\nann,x:1,2,2024-03-01\nbo,y,1,2024-01-01\nann,z z,1,2024-02-01\n,y,1,0\nann,x:1,3,2023-01-01\n"
)


def test_interactions_are_grouped_by_user(convert):
    result = convert(PLAYS, "-groupBy user -labels item")
    assert result.out == "__label__z_z __label__x:1\n__label__y\n" and "1 with no user" in result.err
    in_order = convert(
        PLAYS.replace("2024-02-01", "2025-02-01T10:00+02:00"), "-groupBy user -labels item -orderBy day -weight plays"
    )
    assert in_order.out == "__label__x%3A1:5 __label__z_z:1\n__label__y:1\n"
    assert "Line 2 of '-' has 'x:1' in 'item'" in convert(PLAYS, "-groupBy user -labels plays -orderBy item", 1).err


def test_triples_are_asked_in_both_directions(convert):
    result = convert("New York\tlies in\t__label__US\na\t\tb\n", "-header 0 -triples 1,2,3")
    assert result.out == "New_York lies_in __label____label__US\n\\__label__US reverselies_in __label__New_York\n"
    assert "1 with an empty cell" in result.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-labels item", "-text must be given"),
        ("-text user -groupBy user", "cannot go together"),
        ("-groupBy user", "needs -labels"),
        ("-text user -orderBy day", "needs -groupBy"),
        ("-triples user,item", "needs three columns"),
        ("-triples user,item -labels day", "needs three columns"),
        ("-triples user,item,day -weight plays", "needs three columns"),
    ],
)
def test_flags_that_do_not_go_together(convert, flags, cause):
    assert cause in convert(PLAYS, flags, 1).err
