"""A command that takes plain lines refuses a table or a binary file, and still reads lines that resemble one."""

import gzip
import io
import json
import random
import tarfile
from pathlib import Path

import pytest

import embedgpu
from embedgpu.errors import DataError
from embedgpu.text.source import Source, joined


def tarred(content):
    archive, member = io.BytesIO(), tarfile.TarInfo("train.txt")
    member.size = len(content)
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


RECORDS = [{"id": number, "text": "good, cheap food"} for number in range(30)]
REFUSED = {
    "lines.txt": ("".join(json.dumps(record) + "\n" for record in RECORDS).encode(), "JSON"),
    "marked.txt": (b'\xef\xbb\xbf\n{"text": "a"}\r\nbroken\r\n{"text": "b"}', "JSON"),
    "long.txt": (json.dumps({"text": "word " * 50_000}).encode() + b"\n", "JSON"),
    "array.txt": (json.dumps(RECORDS, indent=1).encode(), "JSON"),
    "texts.txt": (b'["good food", "bad food"]', "JSON"),
    "header.txt": (b'id,text\n1,"good\nfood"\n2,bad\n', "CSV"),
    "semicolons.txt": ("Nr;Text\r\n1;gut, billig\r\n".encode("utf-16"), "CSV"),
    "old_mac.txt": (b"id,text\r1,good\r2,bad\r", "CSV"),
    "bare.txt": (b'7,"good, cheap",positive\n' * 30, "CSV"),
    "bare.csv": (b"7,good\n8,bad\n", "CSV"),
    "column.csv": (b'text\n"good, cheap"\nbad\n', "CSV"),
    "page.parquet": (b"<html>403 Forbidden</html>\n", "named as Parquet"),
    "archive.txt": (tarred(b"good food\n"), "archive"),
    "random.txt": (random.Random(0).randbytes(5000), "binary"),
    "frame.txt": (b"\x04\x22\x4d\x18good food\n", "compressed"),
}
READ = {
    "prose.csv": b"__label__a good, cheap\n__label__b bad, dear\n",
    "spaced.txt": b"__label__1 , a title , a text\n" * 30,
    "places.txt": b"__label__48.1,11.5 good food\n" * 30,
    "tagged.txt": b"#48.1,11.5 good food\n" * 30,
    "weights.txt": b"good|2 food|3\n" * 30,
    "logs.txt": b'{"level": "error"} __label__bad\n' * 30,
    "times.log": b"2024-01-01T10:00:00,123 INFO started\n" * 30,
    "quoted.txt": b'"wow,really" he said\n"ok,fine" then\n' * 15,
    "tweets.txt": b'["a"] is a list\n[RT] so it is\n',
    "notes.txt": b"[1]\n{a} b\n",
    "code.txt": b"return a;\n" * 30,
    "numbers.txt": b"1,000 people\n2,000 cars\n",
    "documents.tsv": b"id\ttext\nwhat is it\ta thing\n",
    "nul.txt": b"good\0food\0\0\x1b[0m\n" * 99,
}


def read(name):
    return b"".join(map(joined, Source.single(name).blocks()))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_lines_is_refused_by_name(name, pack):
    content, cause = REFUSED[name]
    Path(name).write_bytes(pack(content))
    with pytest.raises(DataError, match=f"'{name}' .*{cause}"):
        read(name)


@pytest.mark.parametrize("name", READ)
def test_lines_that_resemble_a_table_are_read(name):
    Path(name).write_bytes(READ[name])
    assert read(name) == READ[name]


@pytest.mark.parametrize(
    ("kind", "content"),
    [("JSON", REFUSED["lines.txt"][0]), ("CSV", b"id,text\n" + b"1,good food\n" * 9), ("TSV", READ["documents.tsv"])],
    ids=["JSON", "CSV", "TSV"],
)
def test_predict_refuses_a_table_in_a_file_or_a_pipe(cli, kind, content):
    embedgpu.train(["good __label__a", "bad __label__b"], dim=2, epoch=1, device="cpu").save("m")
    Path("table").write_bytes(content)
    for name in ("table", "-"):
        err = cli(f"predict m {name}", stdin=content, expect=1).err
        assert f"looks like {kind}" in err and "embedgpu convert" in err and "-lines 1" in err
        cli(f"predict m {name} -lines 1", stdin=content)


def test_lines_holds_for_candidates_and_in_python(cli):
    Path("table").write_bytes(REFUSED["lines.txt"][0])
    Path("train.txt").write_text('cheap\t"good,\nfood"}\t{"id":\n')
    cli("train -trainFile train.txt -model m -fileFormat labelDoc -dim 2 -epoch 1 -idf 1 -basedoc table -lines 1")
    for words in "test -testFile train.txt -model m -basedoc table", "predict m train.txt -basedoc table":
        assert "-lines 1" in cli(words, expect=1).err
        cli(f"{words} -lines 1")
    assert len(embedgpu.load("m", lines=True).index("table")) == len(RECORDS)
    assert "cheap" in embedgpu.skipgram("table", dim=2, epoch=0, bucket=9, lines=True).words


def test_tabs_are_read_where_they_are_the_format(cli):
    Path("pairs.tsv").write_bytes(READ["documents.tsv"])
    cli("train -trainFile pairs.tsv -model m -fileFormat labelDoc -dim 2 -epoch 1")
    Path("labelled.tsv").write_bytes(b"label\ttext\n" + b"__label__a\tgood\n__label__b\tbad\n")
    cli("supervised -input labelled.tsv -output m -dim 2 -epoch 1")
