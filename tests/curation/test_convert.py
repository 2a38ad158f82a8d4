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
from embedgpu.curation.training_lines import Converter
from embedgpu.tabular.opening import open_table
from embedgpu.text.line_format import LineFormat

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
    **{encoding: TABLE.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-32")},
    **{module.__name__: module.compress(TABLE.encode("utf-16")) for module in (gzip, bz2, lzma)},
    "big-endian mark": f"\ufeff{TABLE}".encode("utf-16-be"),
    "MovieLens' separator": table_of(ROWS, "^").replace("^", "::"),
    "Spark's quotes": TABLE.replace('""', '\\"'),
    "Spark's TSV": table_of(ROWS, "\t").replace('""', '\\"'),
    "spaces before quotes": table_of(ROWS, "^").replace("^", ", "),
    "Excel's hint": "sep=^\r\n" + table_of(ROWS, "^"),
    "titles": 'Text\n"Made on 1 May; by me, for you\n\n' + table_of(ROWS, ";"),
    "a title as wide as the header": "Made on 1 May, by me, for you\n" + TABLE,
    "blank rows": table_of([[], ROWS[0], ["", "", ""], ROWS[1], [" "], ROWS[2], []]),
    "header spelling": table_of([["ID", " Text ", "TOPIC"], *ROWS[1:]]),
    "separator after each row": table_of([ROWS[0], *([*row, ""] for row in ROWS[1:])]),
    "joined files": table_of(ROWS[:2]).encode("utf-8-sig") + table_of(ROWS[::2]).encode("utf-8-sig"),
    "no last line end": TABLE.rstrip(),
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_every_form_of_a_table_gives_the_same_lines(convert, form):
    assert convert(SAME_TABLE[form]).out == LINES


@pytest.mark.parametrize(("encoding", "word"), [("cp1252", "5 € café"), ("cp1251", "привет"), ("utf-16-le", "é")])
@pytest.mark.parametrize(
    ("header", "row"), [("text,topic\n", "{},a\n"), ("", '{{"text": "{}", "topic": "a"}}\n')], ids=["csv", "jsonl"]
)
def test_an_encoding_is_never_guessed(convert, encoding, word, header, row):
    table = (header + row.format("plain") * 10_000 + row.format(word)).encode(encoding)
    assert "-encoding" in convert(table, expect=1).err
    assert convert(table, f"{FLAGS} -encoding {encoding}").out.endswith(f"__label__a {word}\n")


@pytest.mark.parametrize(
    ("written", "named"), [("shift_jis", "shift_jis"), ("utf-16-be", "utf-16-be"), ("utf-16", "utf-16")]
)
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


@pytest.mark.parametrize(
    ("record", "text"),
    [
        (r'{"text": "a\ud83d", "topic": 1}', "a\ufffd"),
        ('{"text": "b", "text": "a", "topic": 1}', "a"),
        ('{"text": "a", "topic": 1, "deep": ' + "[" * 999 + "]" * 999 + "}", "a"),
        ('{"text": "a\u2028b\\u0000c", "topic": 1, "n": ' + "9" * 5000 + "}", "a b c"),
        ('{"text": "a", "topic": 1, "other": "\udcff"}', "a"),
        ('{"text":\r"a", "topic": 1}', "a"),
    ],
    ids=["half a pair", "a key twice", "deep", "odd characters", "a stray byte elsewhere", "CR as a space"],
)
def test_a_record_that_is_odd_but_valid(convert, record, text):
    assert convert(f"{record}\n".encode(errors="surrogateescape")).out == f"__label__1 {text}\n"


def test_a_dotted_name(convert):
    record = '{"page": {"body": "a"}, "meta": {"set_name": "Web"}}'
    assert convert(record, "-text page.body -labels meta.set_name").out == "__label__Web a\n"


def test_several_labels_never_merge(convert):
    table, flags = "text,a,b\nx,New York| cat||cat,New_York\n", "-text text -labels a,b -labelSep | -label #"
    assert "'New_York', which like 'New York' would become #New_York" in convert(table, flags, expect=1).err
    assert convert(table, f"{flags} -spaceAs %20").out == "#New%20York #cat #New_York x\n"
    items = "user,item,n\nann,a:b,1\nbo,a%3Ab,1\n"
    assert "Line 3 of '-' has 'a%3Ab'" in convert(items, "-groupBy user -labels item -weight n", expect=1).err


def test_sparks_quotes(convert):
    table = 'text,topic\nC:\\dir,a\n"12\\"",b\n"a\\",\\"b\nc \\\\",c\n'
    assert convert(table).out == '__label__a C:\\dir\n__label__b 12"\n__label__c a","b c \\\n'
    late = 'text,topic\n"a, \\\\",x\n"\\"b\\"",y\n'
    assert "line 2 mean. If Spark wrote the table, give -escape backslash" in convert(late, expect=1).err
    assert convert(late, f"{FLAGS} -escape backslash").out == '__label__x a, \\\n__label__y "b"\n'
    assert "not closed" in convert(table, f"{FLAGS} -escape quote", expect=1).err


def test_a_backslash_in_an_ordinary_table_is_text(convert):
    table = table_of([["text", "topic"], ["a, C:\\", "x"], ['\\"b\\\\', "y"]])
    assert convert(table).out == '__label__x a, C:\\\n__label__y \\"b\\\\\n'


def test_rows_may_leave_out_their_empty_last_cells(convert):
    result = convert("text,a,b\nw,1,2\nx,1\ny,2\nz,3\n", "-text text -labels a,b")
    assert result.out == "__label__1 __label__2 w\n__label__1 x\n__label__2 y\n__label__3 z\n"


def test_skipped_and_short_rows_are_counted(convert):
    result = convert("text,topic\na,x\n ,x\nb,\nc\n")
    assert result.out == "__label__x a\n"
    assert "1 with no text, 2 with no label" in result.err and "header: 1, the first on line 5" in result.err


def test_label_doc_keeps_each_document_in_its_place(convert):
    result = convert('q,a,b\n"why\tso",this,that\n,x,y\nalone,,\nhow,,so\n', "-text q,a,b -fileFormat labelDoc")
    assert result.out == "why so\tthis\tthat\nhow\tso\n"
    assert "1 with no text, 1 with no second document" in result.err


@pytest.mark.parametrize(
    ("cell", "weight"),
    [("2", "2"), (" 0,25", "0.25"), ("0,125", "0.125"), ("1E-3", "0.001"), ("1.234", "1.234"), ("\uff11\uff0e5", "1.5")]
    + [(cell, "1250.5") for cell in ("1,250.5", "1.250,5", "1\xa0250,5", "1'250.5")]
    + [("1.000.000", "1000000")],
)
def test_weights(convert, cell, weight):
    assert convert(f"text;topic;w\na;x;{cell}\n", WEIGHED).out == f"__weight__:{weight} __label__x a\n"


@pytest.mark.parametrize("cell", ["", "-1", "nan", "inf", "1e39", "1,234", "1.23,5", "1,234,56", "1_0", "heavy"])
def test_bad_weights(convert, cell):
    assert "Line 3 " in convert(f"text;topic;w\na;x;1\nb;x;{cell}\n", WEIGHED, expect=1).err


PIECES = ["__label__", "__LABEL__", "__weight__", "weight__", "_", ":2", "a", " ", "\t", "\r", "\ufeff", "\\"]
TRICKY = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@given(text=TRICKY, label=TRICKY, normalize=st.booleans())
def test_text_stays_text_and_a_label_stays_one_label(text, label, normalize):
    with open_table({"text": [f"{text} end"], "topic": [f"{label}z"]}) as table:
        (line,) = Converter("table", LineFormat(("text",), ("topic",))).lines(table.batches(["text", "topic"]))
    _, _, [[words, *labels]], weights = plain_reader.read(line, Settings(normalize_text=normalize))
    assert (len(words), len(labels), weights) == (len(text.replace("\ufeff", "").split()) + 1, 1, [1.0])


@pytest.mark.parametrize(
    ("table", "flags", "message"),
    [
        ("", FLAGS, "is empty"),
        ("text,topic\n", FLAGS, "no usable rows"),
        ("Title\ntext;topics\n", FLAGS, "line 2 has 'text', 'topics'. Did you mean topics?"),
        ("id,kind,body\n1,image,a\n2,text,b\n", "-text text", "no column 'text'; line 1 has"),
        ("kind,body\ntext,a\ntext,b\n", "-text text", "no column 'text'; line 1 has"),
        ("text,topic,text\n", FLAGS, "columns 1 and 3"),
        ('text,topic\n"a\nb",x\nc,d,x\n', FLAGS, "Line 4 of '-' has 3 cells"),
        ("text,topic\na,x\nb,c,\n", FLAGS, "Line 3 of '-' has 3 cells"),
        ('text,topic\n"a,x\nb,y\n', FLAGS, "Line 2 of '-' opens a quote that is never closed"),
        ('text,topic\n"a,x\n"b",y\n', FLAGS, "see line 3"),
        ("text,topic\né,x\n".encode() + b"\xe9,x\n", FLAGS, "Line 3 of '-' is not UTF-8"),
        (b"text,topic\n\x81,x\n", f"{FLAGS} -encoding cp1252", "line 2 is not cp1252"),
        ("id,text,topic\n1,a,x\n2,b\nc\nd,y\n", FLAGS, "Line 3 of '-' has fewer cells than the header, and the lines"),
        (b"text,topic\n\xe9,x\n", f"{FLAGS} -encoding utf-8", "Line 2 of '-' is not UTF-8"),
        (gzip.compress(TABLE.encode(), mtime=0)[:-9], FLAGS, "cut short"),
        (b"PK\x03\x04 and so on", FLAGS, "spreadsheet"),
        ("text;topic;w\na;x;1.500\nb;x;0,5\n", WEIGHED, "may group thousands"),
        ('// note\n{"text": "a", "topic": 1}', FLAGS, "Line 1 of '-' is not JSON"),
        ('[{"text": "a"}]', FLAGS, "JSON array"),
        ('{"text": "a", "topic": 1}\n{"text": ', FLAGS, "Line 2 of '-' is not JSON"),
        ('{"text": "a", "topic": 1}\n[1]', FLAGS, "Line 2 of '-' is not a JSON object"),
        ('{"text": {"en": "a"}, "topic": 1}', FLAGS, "nested values in 'text'"),
        ('{"text": "a", "topics": 1}', FLAGS, "Did you mean topics?"),
        ('{"text": "a", "topic": 1}', f"{FLAGS} -separator tab", "has no -separator"),
        (TABLE, f'{FLAGS} -separator a"', "-separator must be"),
        (TABLE, f"{FLAGS} -encoding hex", "Unknown -encoding"),
        (TABLE, f"{FLAGS} -fileFormat csv", "labelDoc"),
        (TABLE, f"{WEIGHED} -fileFormat labelDoc", "-weight cannot go with"),
        (TABLE, "-text text -labelSep |", "-labelSep needs -labels"),
        (TABLE, "-text text -spaceAs +", "-spaceAs needs"),
        ("1;2,5\n2;3,5\n", "-header 0 -text 1 -labels 2", "at ',' or at ';'. Give its -separator"),
        ("one, two, three\nfour, five\nsix\n", "-header 0 -text 1", "may be one column"),
        ("<a> <b> <c> .\n<a> <b>\n", "-header 0 -triples 1,2,3", "Line 2 of '-' is not N-Triples"),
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
    cli(f"convert table.csv {FLAGS} -output out.txt.gz")
    assert gzip.decompress(Path("out.txt.gz").read_bytes()) == LINES.encode()
    assert "should not be named" in cli(f"convert table.csv {FLAGS} -output out.parquet", expect=1).err
    assert "also an input" in cli(f"convert table.csv {FLAGS} -output table.csv", expect=1).err
    assert "'absent.csv' cannot be read" in cli(f"convert absent.csv {FLAGS} -output out.txt", expect=1).err


@pytest.mark.parametrize("separator", ",\t;|")
def test_a_table_without_a_header(convert, separator):
    assert convert(table_of(ROWS[1:], separator), "-header 0 -text 2 -labels 3").out == LINES
    assert "its columns are '1', '2', '3'" in convert(table_of(ROWS[1:], separator), "-header 0 -text 4", 1).err
    assert "give -header 0" in convert("a,b\nc,d\n", "-text 2", 1).err


@pytest.mark.parametrize(
    ("table", "flags", "lines"),
    [
        ('1::Up: 2, The::A|B\n2::"So" I::A\n', "-text 2 -labels 3", '__label__A|B Up: 2, The\n__label__A "So" I\n'),
        ("a, b::x\nc, d::y\n", "-text 1 -labels 2 -separator ::", "__label__x a, b\n__label__y c, d\n"),
        ("2\n10 11 0 \n12 13 1 \n", "-text 1 -labels 2", "__label__11 10\n__label__13 12\n"),
        ("1\n10 11 0\n", "-text 1 -labels 2 -separator space", "__label__11 10\n"),
        ("# A graph\n# From\tTo\n1\t2\n3\t4\n", "-text 1 -labels 2", "__label__2 1\n__label__4 3\n"),
        ("a,b,c in d\ne in f\ng in h\n", "-text 1 -labels 3", "__label__d a,b,c\n__label__f e\n__label__h g\n"),
        ("one, two\nthree\nfour\n", "-text 1", "one, two\nthree\nfour\n"),
        ('"a;b",x\n"c;d",y\n', "-text 1 -labels 2", "__label__x a;b\n__label__y c;d\n"),
        ("a,x|y\n", "-text 1 -labels 2 -labelSep |", "__label__x __label__y a\n"),
    ],
    ids=["MovieLens", "given", "OpenKE", "one triple", "SNAP", "spaces", "one column", "quoted", "tags"],
)
def test_published_tables_without_a_header(convert, table, flags, lines):
    assert convert(table, f"-header 0 {flags}").out == lines


@pytest.mark.parametrize("flags", ["-header 0 -triples 1,2,3", "-triples subject,predicate,object"])
def test_n_triples(convert, flags):
    table = '# A dump\n<Elm,_N,_L> <in> _:b.1 .\n\n_:b.1\t<name>\t"Old \\"Oak\\" ."@en <graph>. # A remark\n'
    assert convert(table, flags).out.splitlines()[::2] == [
        "<Elm,_N,_L> <in> __label___:b.1",
        '_:b.1 <name> __label__"Old_\\"Oak\\"_."@en',
    ]


def test_parquet(cli):
    columns = {
        "Text": ["late\tgoal", "soft eggs", None],
        "tags": [["sport"], ["a b", None], []],
        "id": [7.0, 0.5, None],
    }
    parquet.write_table(pyarrow.table(columns | {"meta": [{"a": 1}] * 3}), "t.parquet")
    out = cli("convert t.parquet -text text -labels tags,id").out
    assert out == b"__label__sport __label__7 late goal\n__label__a_b __label__0.5 soft eggs\n"
    piped = cli("convert - -text text -labels tags,id", stdin=gzip.compress(Path("t.parquet").read_bytes()))
    assert piped.out == out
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


@pytest.mark.parametrize(
    ("late", "early", "flags"),
    [
        ("1700000000000000001", "1700000000000000000", ""),
        ("2024-01-01T05:00Z", "2024-01-01T10:00+09:00", ""),
        ("10/1/2024", "9/30/2024", ""),
        ("1/2/2024", "2/1/2024", "-timeFormat %d/%m/%Y"),
    ],
)
def test_histories_are_in_order_of_time(convert, late, early, flags):
    table, common = f"u,i,t\nann,late,{late}\nann,early,{early}\n", "-groupBy u -labels i -orderBy t"
    assert convert(table, f"{common} {flags}").out == "__label__early __label__late\n"
    assert not flags or "-timeFormat" in convert(table, common, expect=1).err


def test_times_in_seconds_and_in_milliseconds_are_not_sorted_together(convert):
    table = "u,i,t\nann,late,1700000001\nann,early,1700000000000\n"
    assert "in different units" in convert(table, "-groupBy u -labels i -orderBy t", expect=1).err


def test_no_relation_is_spelled_as_another_or_as_an_entity(convert):
    flags = "-header 0 -triples 1,2,3"
    lines = [line.split() for line in convert("a,Lookup,b\na,reverseLookup,b\n", flags).out.splitlines()]
    assert len({relation for _, relation, _ in lines}) == 4
    assert convert("a,reverseLookup,b\n", flags).out.split()[1] == lines[2][1]  # Also in a file without Lookup.
    for rows in ("a,author,b\n", "author,r,b\n"), ("a,author,b\n", "b,r,reverseauthor\n"):
        for table in rows[0] + rows[1], rows[1] + rows[0]:
            assert "-relationPrefix" in convert(table, flags, expect=1).err
        whole, *parts = (convert(table, f"{flags} -relationPrefix rel_").out for table in ("".join(rows), *rows))
        assert whole == "".join(parts)
    assert convert("0,0,1\n", f"{flags} -relationPrefix r").out == "0 r0 __label__1\n1 reverser0 __label__0\n"
    assert "-spaceAs" in convert("a,lies in,b\na,lies_in,b\n", flags, expect=1).err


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
        ("-groupBy user -labels item -timeFormat %Y", "needs -orderBy"),
        ("-text user -relationPrefix r", "needs -triples"),
        ("-triples user,item", "needs three columns"),
        ("-triples user,item -labels day", "needs three columns"),
        ("-triples user,item,day -weight plays", "needs three columns"),
    ],
)
def test_flags_that_do_not_go_together(convert, flags, cause):
    assert cause in convert(PLAYS, flags, 1).err
