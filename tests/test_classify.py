"""`embedgpu classify` on lines, JSON Lines and Parquet."""

import gzip
import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import topic_lines
from test_distributed import needs_mpi, ranks

import embedgpu
from embedgpu.cli import classify
from embedgpu.inference import pipeline
from embedgpu.records import parquet

TEXTS = [line.rpartition(" ")[0].replace(" ", "\n", 1) + ' "caf\u00e9"' for line in topic_lines(200, 1).splitlines()]
RECORDS = [{"id": 2**60 + i, "text": text, "meta": {"text": "x", "tags": [i, None]}} for i, text in enumerate(TEXTS)]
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


def test_plain_lines(cli, device, model):
    lines = "".join(text.replace("\n", " ") + "\r\n" for text in [*TEXTS, ""]).encode()
    found = model.predict([*TEXTS, ""], 1)
    result = cli(f"classify m.bin -device {device}", stdin=lines)
    labels, scores = zip(*(line.split("\t") for line in result.out.decode().splitlines()), strict=True)
    assert list(labels) == found.labels[:, 0].tolist() and "Classified 201 records." in result.err
    np.testing.assert_allclose(np.array(scores, float), found.scores[:, 0], atol=1e-5)
    kept = [
        line for line, label in zip(lines.splitlines(), labels, strict=True) if label in ("__label__3", "__label__4")
    ]
    assert cli(f"classify m.bin -keep 3,__label__4 -device {device}", stdin=lines).out.splitlines() == kept
    assert cli("classify m.bin -threshold 2", stdin=lines).out == b"\t\n" * 201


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
    b"[1]": "not an object",
    b'{"text": 7}': "no text",
    b'{"text": null}': "no text",
    b"{}": "no text",
    b'{"a": ' + b"[" * 5000 + b"}": "not JSON",
}


@pytest.mark.parametrize("bad", BAD, ids=range(len(BAD)))
def test_a_bad_record_is_reported_and_shifts_nothing(cli, model, bad):
    Path("in.jsonl").write_bytes(as_lines(RECORDS[:150]) + bad + b"\n\n" + as_lines(RECORDS[150:]))
    result, count = cli("classify m.bin in.jsonl"), len(bad.splitlines())
    assert f"'in.jsonl', line 151: it {'has' if BAD[bad] == 'no text' else 'is'} {BAD[bad]}" in result.err
    assert f"{count} bad" in result.err
    lines = result.out.splitlines()
    assert lines[150 : 151 + count] == [*bad.splitlines(), b""]
    assert_labelled(list(map(json.loads, lines[:150] + lines[151 + count :])), model)
    assert len(cli("classify m.bin in.jsonl -keep 0,1,2,3,4,5,6,7,8,9,10,11").out.splitlines()) == 200


def test_parquet(cli, device, model, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 8000)
    table = pa.Table.from_pylist([*RECORDS, {"id": 1}]).replace_schema_metadata({"source": "test"})
    pq.write_table(table, "in.parquet", row_group_size=77, compression="zstd")
    assert "'in.parquet', row 201: it has no text" in cli(f"classify m.bin in.parquet -output out -device {device}").err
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
        ("in.jsonl -field body -output out", "No record can be classified. 'in.jsonl', line 1"),
        ("in.parquet -field body -output out", "no column 'body'. Choose one with -field: id, text, meta"),
        ("in.parquet -field id -output out", "must hold strings, not int64"),
        ("in.parquet -scoreField id -output out", "Name another with -scoreField"),
        ("cut.parquet -output out", "'cut.parquet' cannot be read"),
        ("cut.jsonl.zst -output out", "'cut.jsonl.zst' cannot be read"),
        ("in.jsonl -output out.parquet", "should not be named"),
        ("in.jsonl -keep 111", "no label '111' to keep. Did you mean 11?"),
        ("in.jsonl -output in.jsonl", "also an input"),
        ("in.jsonl in.parquet -output .", "also an input"),
        ("in.jsonl ./in.jsonl -output out", "2 inputs are named"),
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


def test_without_pyarrow_only_records_are_refused(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "extra `arrow`" in cli("classify m.bin -field text", stdin=as_lines(RECORDS), expect=1).err


def shards():
    for part in range(5):
        Path(f"{part}.jsonl.gz").write_bytes(gzip.compress(as_lines(RECORDS[40 * part : 40 * part + 40])))
    return "classify m.bin " + " ".join(f"{part}.jsonl.gz" for part in range(5)) + " -output out"


@pytest.mark.parametrize("threads_per_file", [1, 2])
def test_a_rerun_does_only_the_files_that_are_missing(cli, model, monkeypatch, threads_per_file):
    monkeypatch.setattr(classify, "_THREADS_PER_FILE", threads_per_file)
    command, whole = shards(), Path("2.jsonl.gz").read_bytes()
    Path("2.jsonl.gz").write_bytes(whole[:-30])
    assert "1 of 5 files failed" in cli(command, expect=1).err
    assert sorted(path.name for path in Path("out").iterdir()) == [f"{part}.jsonl.gz" for part in (0, 1, 3, 4)]
    Path("2.jsonl.gz").write_bytes(whole)
    assert "Classified 40 records. Skipped 4 files" in cli(command).err
    assert_labelled([record for path in sorted(Path("out").iterdir()) for record in read_json(path)], model)


def test_a_terminal_gets_a_bar(cli, monkeypatch):
    monkeypatch.setattr(classify, "can_show_bar", lambda: True)
    Path("in.jsonl").write_bytes(as_lines(RECORDS))
    assert "%|" in cli("classify m.bin in.jsonl -output out.jsonl").err


@needs_mpi
def test_ranks_share_out_the_files(model, device):
    result = ranks(2, f"{shards()} -distributed mpi -device {device}")
    assert result.stderr.count("Classified") == 1 and "Classified 200 records in 5 files." in result.stderr
    assert_labelled([record for path in sorted(Path("out").iterdir()) for record in read_json(path)], model)
