"""`embedgpu classify` on lines and JSON Lines, and what holds for every format."""

import csv
import gzip
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import needs_mpi, ranks, topic_lines

import embedgpu
from embedgpu.cli import corpus
from embedgpu.curation import running
from embedgpu.prediction import pipeline
from embedgpu.tabular import parquet_writer

TEXTS = [line.rpartition(" ")[0].replace(" ", "\n", 1) + ' "caf\u00e9"' for line in topic_lines(200, 1).splitlines()]
RECORDS = [{"id": 2**60 + i, "text": text, "meta": {"text": "x", "tags": [i, None]}} for i, text in enumerate(TEXTS)]
SEPARATORS = {"csv": ",", "tsv": "\t"}
PACKERS = {"": bytes, ".gz": gzip.compress, ".zst": lambda data: pa.compress(data, "zstd", asbytes=True)}


@pytest.fixture(autouse=True)
def model(folder, monkeypatch):
    monkeypatch.setattr(pipeline, "SMALLEST_PAGE", 4096)
    monkeypatch.setattr(pipeline, "LARGEST_PAGE", 4096)
    model = embedgpu.supervised(topic_lines(300, 0).splitlines(), dim=8, word_ngrams=2, bucket=50, lr=1, device="cpu")
    model.save("m.bin")
    return model


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def read_json(path):
    with pa.input_stream(str(path)) as stream:
        return [json.loads(line) for line in stream.read().splitlines()]


def assert_labelled(records, model):
    found = model.predict(TEXTS, 1)
    assert [record.pop("label") for record in records] == found.labels[:, 0].tolist()
    np.testing.assert_allclose([record.pop("score") for record in records], found.scores[:, 0], atol=1e-5)
    assert records == RECORDS


def test_a_footer_gets_no_label(cli):
    result = cli("classify m.bin -field text", stdin=f"id|text\n1|{TEXTS[0].split()[0]}\n(1 row)\n".encode())
    assert [line.split(b"|")[0] for line in result.out.splitlines()] == [b"id", b"1"]


def test_a_whole_table_in_one_json_object_is_refused(cli):
    result = cli("classify m.bin", stdin=b'{"text":{"0":"a b","1":"c"}}', expect=1)
    assert "pandas' 'columns'" in result.err and not result.out


def test_plain_lines(cli, device, model):
    lines = "".join(text.replace("\n", " ") + "\r\n" for text in TEXTS).encode()
    found = model.predict(TEXTS, 1)
    result = cli(f"classify m.bin -device {device}", stdin=lines)
    labels, scores = zip(*(line.split("\t") for line in result.out.decode().splitlines()), strict=True)
    assert list(labels) == found.labels[:, 0].tolist() and "Classified 200 records." in result.err
    np.testing.assert_allclose(np.array(scores, float), found.scores[:, 0], atol=1e-5)
    kept = [
        line for line, label in zip(lines.splitlines(), labels, strict=True) if label in ("__label__3", "__label__4")
    ]
    assert cli(f"classify m.bin -keep 3,__label__4 -device {device}", stdin=lines).out.splitlines() == kept
    assert cli("classify m.bin -threshold 2", stdin=lines).out == b"\t\n" * 200


@pytest.mark.parametrize("suffix", PACKERS)
def test_json_lines(cli, device, model, suffix):
    halves = as_lines(RECORDS[:100]), as_lines(RECORDS[100:])
    Path(f"in.jsonl{suffix}").write_bytes(b"".join(map(PACKERS[suffix], halves)))
    cli(f"classify m.bin in.jsonl{suffix} -output out.jsonl{suffix} -device {device}")
    assert_labelled(read_json(f"out.jsonl{suffix}"), model)


def test_other_fields_keep_their_bytes(cli):
    line = b'\xef\xbb\xbf{ "n":1.10, "big":1e999,"body" : "w1_1 \\ud83d\xff", "label": "mine" } \r\n'
    out = cli("classify m.bin -field body -labelField topic", stdin=line).out
    assert out.startswith(line[3:-4] + b', "topic": "__label__1", "score": 0.') and out.endswith(b"} \r\n")
    assert "Name another with -labelField" in cli("classify m.bin -field body", stdin=line, expect=1).err


@pytest.mark.parametrize("threshold", [0.02, 0.5])
@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_a_filter_keeps_what_reaches_the_threshold(cli, device, model, name, threshold):
    Path("in.jsonl").write_bytes(as_lines(RECORDS))
    pq.write_table(pa.Table.from_pylist(RECORDS), "in.parquet")
    chances = model.predict(TEXTS, candidates=["3"]).scores[:, 0]
    result = cli(f"classify m.bin {name} -keep 3 -threshold {threshold} -output out/ -device {device}")
    kept = read_json(f"out/{name}") if "json" in name else pq.read_table(f"out/{name}").to_pylist()
    passes = np.flatnonzero(chances - 1e-5 >= threshold)
    assert 0 < len(passes) < 200 and f"and kept {len(passes)}." in result.err
    assert [(each["id"] - 2**60, each["label"]) for each in kept] == [(row, "__label__3") for row in passes]
    np.testing.assert_allclose([each["score"] for each in kept], chances[passes], atol=1e-5)


BAD = {
    b'{"text": "w1_1"': "not JSON",
    b'{"text": "a"}{"text": "b"}': "not JSON",
    b'{"text": "a", "x": {"y": {}\n{}}}': "not JSON",
    b"[1]": "not a JSON object",
    b'{"text": {"a": "b"}}': "nested values",
    b'{"text": null}': "no text",
    b"{}": "no text",
    b'{"a": ' + b"[" * 500 + b"}": "not JSON",
    b'{"text": "w1_1", "a": ' + b"[" * 1000 + b"]" * 1000 + b"}": "nested more than 1,000 deep",
}


@pytest.mark.parametrize("bad", BAD, ids=range(len(BAD)))
def test_a_bad_record_is_reported_and_shifts_nothing(cli, model, bad):
    Path("in.jsonl").write_bytes(as_lines(RECORDS[:150]) + bad + b"\n\n" + as_lines(RECORDS[150:]))
    result, count = cli("classify m.bin in.jsonl"), len(bad.splitlines())
    assert re.search(f"Line 151 of 'in.jsonl' (is|has) {BAD[bad]}", result.err)
    assert f"{count} bad" in result.err
    lines = result.out.splitlines()
    assert lines[150 : 151 + count] == [*bad.splitlines(), b""]
    assert_labelled(list(map(json.loads, lines[:150] + lines[151 + count :])), model)
    assert len(cli("classify m.bin in.jsonl -keep 0,1,2,3,4,5,6,7,8,9,10,11").out.splitlines()) == 200


def test_parquet(cli, device, model, monkeypatch):
    monkeypatch.setattr(parquet_writer, "ROW_GROUP_BYTES", 8000)
    table = pa.Table.from_pylist([*RECORDS, {"id": 1}]).replace_schema_metadata({"source": "test"})
    pq.write_table(table, "in.parquet", row_group_size=77, compression="zstd")
    assert "Row 201 of 'in.parquet' has no text" in cli(f"classify m.bin in.parquet -output out -device {device}").err
    out = pq.ParquetFile("out")
    assert out.num_row_groups > 1 and out.metadata.row_group(0).column(0).compression == "ZSTD"
    assert out.schema_arrow.metadata[b"source"] == b"test" and out.schema_arrow.types[:3] == table.schema.types
    *records, last = out.read().to_pylist()
    assert_labelled(records, model)
    assert last == {"id": 1, "text": None, "meta": None, "label": None, "score": None}


def test_empty_inputs_give_empty_outputs(cli):
    Path("a.jsonl.gz").write_bytes(gzip.compress(b""))
    Path("b.txt").touch()
    pq.write_table(pa.table({"text": pa.array([], pa.string())}), "c.parquet")
    pq.ParquetWriter("d.parquet", pa.schema({"text": pa.string()})).close()
    cli("classify m.bin a.jsonl.gz b.txt c.parquet d.parquet -output out")
    assert gzip.decompress(Path("out/a.jsonl.gz").read_bytes()) == Path("out/b.txt").read_bytes() == b""
    assert all(pq.read_table(f"out/{name}.parquet").column_names == ["text", "label", "score"] for name in "cd")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("in.jsonl -field body -output out", "No record has a text. Line 1 of 'in.jsonl'"),
        ("in.parquet -field body -output out", "no column 'body'. Choose one with -field: id, text, meta"),
        ("in.parquet -field meta -output out", "nested values in 'meta'"),
        ("in.jsonl -lines 1 -field text", "Leave out -lines"),
        ("in.jsonl -separator tab", "has no -separator"),
        ("in.jsonl -output out.csv", "should not be named"),
        ("in.parquet -scoreField id -output out", "Name another with -scoreField"),
        ("cut.parquet -output out", "'cut.parquet' cannot be read"),
        ("cut.jsonl.zst -output out", "'cut.jsonl.zst' cannot be read"),
        ("in.jsonl -output out.parquet", "should not be named"),
        ("in.jsonl -keep 111", "no label '111' to keep. Did you mean 11?"),
        ("in.jsonl -output in.jsonl", "also an input"),
        ("in.jsonl in.parquet -output .", "also an input"),
        ("in.jsonl ./in.jsonl -output out", "2 results would be named"),
        ("in.jsonl in.parquet", "need a folder"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(cli, words, message):
    Path("in.jsonl").write_bytes(as_lines(RECORDS))
    pq.write_table(pa.Table.from_pylist(RECORDS), "in.parquet")
    Path("cut.parquet").write_bytes(Path("in.parquet").read_bytes()[:-20])
    Path("cut.jsonl.zst").write_bytes(PACKERS[".zst"](as_lines(RECORDS))[:-20])
    before = sorted(Path().iterdir())
    assert message in cli(f"classify m.bin {words}", expect=1).err
    assert sorted(Path().iterdir()) == before


def test_plain_lines_import_neither_pyarrow_nor_xopen():
    code = "import sys, embedgpu.cli.main as m; m.main(['classify', 'm.bin']); "
    code += "assert not {'pyarrow', 'xopen'} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], input=b"w1_1\n", capture_output=True, check=True)
    assert done.stdout.startswith(b"__label__1\t")


def test_a_text_without_a_known_word_has_no_label(cli, device):
    lines = "w1_1\n\n你好 世界\n".encode()
    result = cli(f"classify m.bin -device {device}", stdin=lines)
    assert result.out.splitlines()[1:] == [b"\t", b"\t"] and "2 texts without a known word got no label" in result.err
    assert cli(f"classify m.bin -keep 1 -threshold 1e-320 -device {device}", stdin=lines).out == b"w1_1\n"
    assert json.loads(cli("classify m.bin", stdin=b'{"text": ""}').out) == {"text": "", "label": None, "score": None}
    assert [b"__label__" in line for line in cli("predict m.bin", stdin=lines).out.splitlines()] == [True, False, False]
    assert all(cli("fasttext predict m.bin -", stdin=lines).out.splitlines())


def test_a_bad_record_is_named_by_its_line_in_a_later_page(cli):
    Path("many.jsonl").write_text(('{"text": "%s"}\n\n' % ("w1_1 " * 100)) * 2000 + "broken\n")
    assert "Line 4,001 of 'many.jsonl' is not JSON" in cli("classify m.bin many.jsonl -output out.jsonl").err


def test_the_start_of_a_word_is_no_known_piece():
    lines = topic_lines(300, 0).splitlines()
    model = embedgpu.train([*lines, "_ __label__1"], tokenizer="sentencepiece", vocab_size=30, dim=4, epoch=1)
    assert "\u2581" in model.words and model.predict(["w1_1", "你好"], 1).known.tolist() == [True, False]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('{"text":"w1_1","label":null}', '{"text":"w1_1","label":L, "score": S}'),
        ('{"score" : NaN ,"l\\u0061bel":null,"text":"w1_1"}', '{"score" : S ,"l\\u0061bel":L,"text":"w1_1"}'),
        ('{"a":{"label":null},"text":"w1_1"}', '{"a":{"label":null},"text":"w1_1", "label": L, "score": S}'),
    ],
)
def test_a_null_label_is_filled_in_where_it_stands(cli, line, expected):
    out = cli("classify m.bin", stdin=line.encode()).out.decode()
    assert re.sub(r"0\.\d+", "S", out).replace('"__label__1"', "L") == expected + "\n"


def test_a_dotted_name_reaches_into_an_object(cli, model):
    records = [{"page": record} for record in RECORDS]
    Path("in.jsonl").write_bytes(as_lines(records))
    pq.write_table(pa.Table.from_pylist(records), "in.parquet")
    cli("classify m.bin in.jsonl in.parquet -field page.text -output out")
    for out in read_json("out/in.jsonl"), pq.read_table("out/in.parquet").to_pylist():
        assert_labelled([record.pop("page") | record for record in out], model)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"\n", "only blank lines"),
        ("a.jsonl", b'{"body": "w1_1"}\n\n', "No record has a text"),
        ("a.json", b'[\n{"text":"w1_1"},\n{"text":"w1_1"}\n]\n', "one JSON array"),
        ("a.txt", b'[{"text":"w1_1"}]', "one JSON array"),
        ("a.parquet", b"<html>403 Forbidden</html>\n", "not Parquet"),
        ("a.txt", b"\x04\x22\x4d\x18w1_1\n", "compressed in a way"),
        ("a.tsv", b"7\tw1_1\n", "-header 0"),
        ("a.csv", b"text,label\nw1_1,a\n", "-labelField"),
        ("a.csv", "text\nя\n".encode("cp1251"), "-encoding"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(cli, name, content, message):
    Path(name).write_bytes(content)
    assert message in cli(f"classify m.bin {name} -output out", expect=1).err and not Path("out").exists()


def test_lines_can_be_asked_for_and_can_have_an_encoding(cli):
    assert cli("classify m.bin -lines 1", stdin=b'{"a": " w1_1 "}\n').out.startswith(b"__label__1\t")
    assert cli("classify m.bin -keep 1 -encoding cp1251", stdin="w1_1 я\n".encode("cp1251")).out == "w1_1 я\n".encode()
    Path("test.csv").write_bytes(b"__label__2 w1_1\n")
    assert cli("classify m.bin test.csv").out.startswith(b"__label__1\t")


def saved_as(form):
    table = pa.table({"id": [record["id"] for record in RECORDS], "text": TEXTS})
    if form == "jsonl":
        return as_lines(table.to_pylist())
    if form == "parquet":
        pq.write_table(table, sink := io.BytesIO())
        return sink.getvalue()
    csv.writer(text := io.StringIO(), delimiter=SEPARATORS[form]).writerows(
        [table.column_names, *zip(*table.to_pydict().values(), strict=True)]
    )
    return text.getvalue().encode()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("form", ["csv", "tsv", "jsonl", "parquet"])
def test_every_table_gives_the_same_labels_from_a_file_or_a_pipe(cli, model, form, pack):
    Path(f"in.{form}").write_bytes(pack(saved_as(form)))
    out = cli(f"classify m.bin in.{form}").out
    assert cli("classify m.bin -field text", stdin=pack(saved_as(form))).out == out
    if form in SEPARATORS:
        rows = list(csv.DictReader(io.StringIO(out.decode(), newline=""), delimiter=SEPARATORS[form]))
    else:
        rows = (
            list(map(json.loads, out.splitlines())) if form == "jsonl" else pq.read_table(io.BytesIO(out)).to_pylist()
        )
    assert_labelled(
        [
            row | {"id": int(row["id"]), "score": float(row["score"]), "meta": record["meta"]}
            for row, record in zip(rows, RECORDS, strict=True)
        ],
        model,
    )


@pytest.mark.parametrize(
    ("name", "content", "flags", "expected"),
    [
        ("a", b'id,text\r\n007,"w1_1"\r\n-8,\r\n', "", 'id,text,label,score\r\n007,"w1_1",L,S\r\n-8,,,\r\n'),
        ("a.csv", b"Report\nid;Text\n\n1;w1_1\n", "", "id;Text;label;score\n1;w1_1;L;S\n"),
        ("a.csv", b'text\n"w1_1 a,b"\n', "", 'text,label,score\n"w1_1 a,b",L,S\n'),
        ("a", "id\ttext\nя\tw1_1\n".encode("utf-16"), "", "\ufeffid\ttext\tlabel\tscore\nя\tw1_1\tL\tS\n"),
        ("a", "я|w1_1\n".encode("cp1251"), "-header 0 -field 2 -separator | -encoding cp1251", "я|w1_1|L|S\n"),
        ("a.csv", b'id,text\n"a,b",w1_1\n', "-output b.tsv", "id\ttext\tlabel\tscore\na,b\tw1_1\tL\tS\n"),
        ("a.csv", b"id,text\n1,w2_1\n", "-keep 1", "id,text,label,score\n"),
    ],
)
def test_a_row_stays_as_it_was_written(cli, name, content, flags, expected):
    Path(name).write_bytes(content)
    out = cli(f"classify m.bin {name} {flags}").out or Path("b.tsv").read_bytes()
    assert re.sub(r"0\.\d+", "S", out.decode()).replace("__label__1", "L") == expected


def test_a_label_stays_one_cell_of_text(cli):
    embedgpu.train(["a", "b"] * 20, labels=['=x,"y"', "z"] * 20, dim=8, epoch=20, thread=1).save("odd.safetensors")
    out = cli("classify odd.safetensors", stdin=b"id,text\n1,a\n").out.decode()
    assert next(csv.DictReader(io.StringIO(out)))["label"] == '\'=x,"y"'


def results():
    return sorted(Path("out").glob("[!.]*"))


def shards():
    for part in range(5):
        Path(f"{part}.jsonl.gz").write_bytes(gzip.compress(as_lines(RECORDS[40 * part : 40 * part + 40])))
    return "classify m.bin " + " ".join(f"{part}.jsonl.gz" for part in range(5)) + " -output out"


@pytest.mark.parametrize("threads_per_file", [1, 2])
def test_a_rerun_does_only_the_files_that_are_missing(cli, model, monkeypatch, threads_per_file):
    monkeypatch.setattr(running, "THREADS_PER_FILE", threads_per_file)
    command, whole = shards(), Path("2.jsonl.gz").read_bytes()
    Path("2.jsonl.gz").write_bytes(whole[:-30])
    assert "1 of 5 files failed" in cli(command, expect=1).err
    assert [path.name for path in results()] == [f"{part}.jsonl.gz" for part in (0, 1, 3, 4)]
    Path("2.jsonl.gz").write_bytes(whole)
    assert "Classified 40 records. Skipped 4 files" in cli(command).err
    assert_labelled([record for path in results() for record in read_json(path)], model)


def rewrite_unnoticed(path, content):
    """With the size and the time of the old content."""
    status = Path(path).stat()
    Path(path).write_bytes(content.ljust(status.st_size)[: status.st_size])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "model": lambda: embedgpu.supervised(["__label__x w1_1"], dim=2, device="cpu").save("m.bin"),
    "input": lambda: rewrite_unnoticed("a.txt", b"w2_1\n"),
    "cut result": lambda: Path("out/a.txt").write_bytes(b""),
    "unwritten result": lambda: rewrite_unnoticed("out/a.txt", bytes(99)),
    "lost result": lambda: Path("out/a.txt").unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_result_is_made_again_when_anything_has_changed(cli, change):
    Path("a.txt").write_bytes(b"w1_1\n")
    cli("classify m.bin a.txt -output out/")
    assert "Skipped 1 file" in cli("classify m.bin ./a.txt -output out -thread 1").err
    CHANGES[change]()
    assert "Skipped" not in cli("classify m.bin a.txt -output out/").err
    assert Path("out/a.txt").read_bytes() == cli("classify m.bin a.txt").out


def test_a_result_of_other_flags_or_of_another_file_of_that_name_is_not_taken(cli):
    Path("feb").mkdir()
    Path("a.txt").write_bytes(b"w1_1\n")
    Path("feb/a.txt").write_bytes(b"w2_1\n")
    for words in ("a.txt", "a.txt -keep 1", "a.txt -threshold 2", "a.txt", "feb/a.txt", "a.txt"):
        assert "Skipped" not in cli(f"classify m.bin {words} -output out/").err
        assert Path("out/a.txt").read_bytes() == cli(f"classify m.bin {words}").out


def test_a_result_may_not_replace_another_input_through_a_link(cli):
    Path("out").mkdir()
    for name in ("a.txt", "b.txt"):
        Path(name).write_bytes(b"w1_1\n")
    Path("out/a.txt").symlink_to("../b.txt")
    assert "also an input" in cli("classify m.bin a.txt b.txt -output out", expect=1).err


def test_what_predict_and_embed_write_is_what_its_name_says(cli):
    cli("predict m.bin -output out.ndjson.gz", stdin=b"w1_1\n")
    assert json.loads(gzip.decompress(Path("out.ndjson.gz").read_bytes()))["text"] == "w1_1"
    for words in ("predict m.bin -output out.parquet", "embed m.bin -output out.tsv", "embed m.bin -output out.npy.gz"):
        assert "should not be named" in cli(words, stdin=b"w1_1\n", expect=1).err


def test_a_terminal_gets_a_bar(cli, monkeypatch):
    monkeypatch.setattr(corpus, "can_show_bar", lambda: True)
    Path("in.jsonl").write_bytes(as_lines(RECORDS))
    assert "%|" in cli("classify m.bin in.jsonl -output out.jsonl").err


@needs_mpi
def test_ranks_share_out_the_files(model, device):
    result = ranks(2, f"{shards()} -distributed mpi -device {device}")
    assert result.stderr.count("Classified") == 1 and "Classified 200 records in 5 files." in result.stderr
    assert_labelled([record for path in results() for record in read_json(path)], model)
