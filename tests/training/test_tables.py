"""Training from tables, folders and labelled paths gives what `convert` and then training gives."""

import csv
import gzip
import json
import logging
import shlex
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import embedgpu
import embedgpu.fasttext
from embedgpu.backends import choice
from embedgpu.config.fasttext import settings_for
from embedgpu.config.settings import Settings, make_settings
from embedgpu.core.corpus import Share
from embedgpu.system.streams import compress
from embedgpu.text import source
from embedgpu.text.collection import examples_at
from embedgpu.text.input_files import least_text_size
from embedgpu.text.source import joined

SAME = {"dim": 4, "epoch": 2, "deterministic": True}
FLAGS = "-dim 4 -epoch 2 -deterministic 1"


def records(count, seed=0, topic=None):
    """Half of a text's words are its topic's."""
    generator = np.random.default_rng(seed)
    topics = [topic] * count if topic else generator.choice(["good", "hot drinks"], count).tolist()
    words = generator.integers(20, size=(count, 6))
    return [
        {"text": "\n".join(f"{name[0]}{a}  w{b}" for a, b in row.reshape(3, 2)), "label": name}
        for name, row in zip(topics, words, strict=True)
    ]


def write(path, content):
    """Text as it is, and records in the format that the name says."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        return parquet.write_table(pyarrow.Table.from_pylist(content), path, row_group_size=50)
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            return csv.writer(file).writerows([list(content[0]), *(row.values() for row in content)])
    text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
    data = text.encode(errors="surrogateescape")
    return path.write_bytes(compress(data, path.suffix[1:]) if path.suffix in (".gz", ".zst") else data)


def lines_of(data, share=Share(), **keywords):  # noqa: B008
    return b"".join(map(joined, examples_at(data, Settings(**keywords)).part(share).blocks())).decode()


def assert_same(first, second):
    assert (first.words, first.labels) == (second.words, second.labels)
    np.testing.assert_array_equal(first.lhs_table, second.lhs_table)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(source, "BLOCK_SIZE", 2000)


@pytest.fixture
def shards(cli):
    """A tree of every format, and its conversion as lines.txt."""
    names = ["a/1.jsonl", "a/2.jsonl.zst", "b/3.jsonl.gz", "b/4.parquet", "c.csv"]
    for seed, name in enumerate(names):
        write(f"tree/{name}", records(120, seed))
    Path("lines.txt").write_bytes(b"".join(cli(f"convert tree/{name} -text text -labels label").out for name in names))
    write("tree/README.md", "A corpus.")
    write("tree/a/3.jsonl", "")


@pytest.fixture
def two_folders():
    for seed, topic in enumerate(["good", "random"]):
        texts = [{"text": row["text"]} for row in records(300, seed, topic)]
        write(f"{topic}/0.jsonl.gz", texts[:150])
        write(f"{topic}/1.txt", "".join(row["text"].replace("\n", " ") + "\n" for row in texts[150:]))


@pytest.mark.parametrize("train", [embedgpu.train, embedgpu.supervised])
@pytest.mark.parametrize("thread", [1, 3])
def test_a_tree_trains_as_its_conversion(shards, device, train, thread, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "embedgpu")
    expected = train("lines.txt", device=device, **SAME)
    if device == "gpu":
        monkeypatch.setattr(choice, "_GPU_READS_FROM", 0)
        monkeypatch.setattr("embedgpu.backends.gpu.corpus._PAGE_BYTES", 2000)
        monkeypatch.setattr("embedgpu.backends.gpu.corpus._SLAB_BYTES", 5000)
        monkeypatch.setattr("embedgpu.text.reader.tokenize", None)
    assert_same(train("tree", device=device, thread=thread, **SAME), expected)
    assert "passed over 'tree/README.md'" in caplog.text
    Path("lines.gz").write_bytes(gzip.compress(Path("lines.txt").read_bytes()))
    assert_same(train("lines.gz", device=device, thread=thread, **SAME), expected)


@pytest.mark.gpu
def test_the_host_reads_again_what_the_gpu_gave_up(cli, monkeypatch):
    monkeypatch.setattr(choice, "_GPU_READS_FROM", 0)
    write("long.jsonl", [*records(20), {"text": "ab " * 400_000, "label": "good"}, {"text": {}}])
    words = "supervised -output m -dim 2 -epoch 0 -device gpu -debug 1 -input"
    err = cli(f"{words} long.jsonl").err
    assert "the host reads the text" in err and err.count("bad records skipped") == 1
    expected = embedgpu.load("m.bin").words
    cli(f"{words} -", stdin=Path("long.jsonl").read_bytes())
    assert embedgpu.load("m.bin").words == expected


def test_named_columns_in_every_form(cli):
    rows = [{"title": "a b", "body": row["text"], "tags": f"{row['label']}|all"} for row in records(5000)]
    write("t.csv", rows)
    cli("convert t.csv -text title,body -labels tags -labelSep | -output lines.txt")
    expected = embedgpu.supervised("lines.txt", **SAME)
    named = {"field": "title,body", "label_field": "tags", "label_sep": "|"}
    for data in "t.csv", "*.csv", pyarrow.Table.from_pylist(rows):
        model = embedgpu.supervised(data, **named, **SAME)
        assert_same(model, expected)
    assert model.settings == expected.settings
    assert model.evaluate("t.csv", **named) == model.evaluate("lines.txt")
    flags = f"-field title,body -labelField tags -labelSep | {FLAGS}"
    cli(f"supervised -input - -output m {flags}", stdin=Path("t.csv").read_bytes())
    assert_same(embedgpu.load("m.bin"), expected)
    assert embedgpu.fasttext.train_supervised("t.csv", dim=2, **named).labels == list(expected.labels)


@pytest.mark.parametrize(
    ("content", "keywords", "lines"),
    [
        ("x;é b\n", {"header": False, "field": "2", "label_field": "1", "separator": ";"}, "__label__x é b\n"),
        ("q\ta\nwhy so\tthis\n", {"field": "q,a", "file_format": "labelDoc"}, "why so\tthis\n"),
        ("text\tlabel\nwhy so\tthis\n", {"file_format": "labelDoc"}, "text\tlabel\nwhy so\tthis\n"),
        ('{"text": "a", "label": "x"}\n', {"train_mode": 5}, "a\n"),
        ('{"items": ["x", "y"]}\n', {"train_mode": 1, "label_field": "items"}, "__label__x __label__y\n"),
        ('{"m": {"t": "#a"}, "label": 1}\n', {"field": "m.t", "label": "#"}, "#1 \\#a\n"),
        ('{"text": "a"}\n', {"lines": True}, '{"text": "a"}\n'),
        ("__label__x \udce9\n", {"encoding": "cp1252"}, "__label__x é\n"),
    ],
)
def test_the_lines_of_a_table(content, keywords, lines):
    write("table", content)
    assert lines_of("table", **keywords) == lines


def test_paths_give_labels_and_text_stays_text(caplog):
    write("wiki/a.txt", "__label__x one\n\n__weight__:9\ttwo")
    write("crawl/b.jsonl", [{"text": "three </s>", "label": "spam"}])
    lines = "__label__{0} \\__label__x one\n__label__{0} __weight\\__:9 two\n__label__{1} three \\</s>\n"
    assert lines_of("very good=wiki/,random=crawl/*.jsonl") == lines.format("very_good", "random")
    assert "the column 'label' of 'crawl/b.jsonl' is not read" in caplog.text
    assert lines_of("wiki/,crawl") == lines.format("wiki", "crawl")
    assert lines_of({1: Path("wiki"), 0: "crawl"}) == lines.format(1, 0)
    write("x=wiki/c.txt", "__label__y own\n")
    assert lines_of("x=wiki") == lines_of("x=wiki/*.txt") == "__label__y own\n"


def test_data_that_is_sorted_by_label_trains_well(two_folders, device):
    write("test.jsonl", records(50, 7, "good") + records(50, 8, "random"))
    model = embedgpu.supervised({"good": "good", "random": "random"}, dim=8, lr=0.5, device=device)
    assert model.evaluate("test.jsonl", k=1).precision_at_k == 1


def test_bad_records_are_skipped_and_placed(caplog):
    lines = [json.dumps(row) for row in records(200)]
    write("whole.jsonl", "\n".join(lines))
    write("data/a.jsonl", "\n".join(["{broken", *lines[:100]]))
    write("data/b.jsonl.gz", "\n".join([*lines[100:190], "", '{"text": "\udcff", "label": 1}', "[1]", *lines[190:]]))
    assert lines_of("data") == lines_of("whole.jsonl")
    assert "bad records skipped in 2 files: 3" in caplog.text
    assert "Line 1 of 'data/a.jsonl' is not JSON" in caplog.text
    assert "Line 92 of 'data/b.jsonl.gz' is not UTF-8" in caplog.text


def test_a_message_names_the_true_line():
    write("data/a.txt", "__label__x a:1\n" * 300)
    rows = [{"text": "a", "label": "x"}] * 200 + [{"text": "", "label": "x"}, {"text": "a:inf", "label": "x"}]
    write("data/b.jsonl", rows)
    with pytest.raises(embedgpu.DataError, match=r"'data', line 202 of 'data/b\.jsonl': the weight"):
        embedgpu.train("data", use_weight=True)
    with pytest.raises(embedgpu.DataError, match=r"'data/b\.jsonl', line 202: the weight"):
        embedgpu.train("data/b.jsonl", use_weight=True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-input pages", "give the input as pages/a,pages/b"),
        ("-input plain", "give the input as plain/a,plain/b"),
        ("-input pages/a", "good=wiki/,random=crawl/"),
        ("-input t.jsonl -field body", "has no column 'body'; it has 'text', 'label'"),
        ("-input t.jsonl -field text,titel", "has no column 'titel'"),
        ("-input t.parquet -labelField topic", "has no column 'topic'"),
        ("-input t.jsonl -separator tab", "has no -separator"),
        ("-input t.jsonl,t.parquet", "neither a folder nor LABEL=PATH"),
        ("-input pages/a,absent", "'absent' in 'pages/a,absent' is neither"),
        ("-input pages/a,plain/a", "the same name"),
        ("-input x=pages,y=pages/a", "would be read twice"),
        ("-input x=absent", "'absent' cannot be opened"),
        ("-input empty.jsonl", "has no usable rows; rows skipped: 1 with no text"),
        ("-input broken.jsonl", "Most of its records are bad"),
        ("-input alike.jsonl", "Line 2 of 'alike.jsonl' has 'a_b'"),
        ("-input x=cut", "'cut/a.jsonl.gz' cannot be read"),
        ("-input x=plain -checkpoint plain/a/0.txt", "also an input"),
    ],
)
def test_what_cannot_be_read_is_explained(cli, flags, cause):
    for name in "ab":
        write(f"pages/{name}/0.jsonl", [{"text": "some words"}])
        write(f"plain/{name}/0.txt", "some words\n")
    write("t.jsonl", records(5))
    write("t.parquet", records(5))
    write("empty.jsonl", [{"text": " ", "label": "x"}])
    write("broken.jsonl", '{"text": "a", "label": 1}\n{"text\n{"text\n')
    write("alike.jsonl", [{"text": "a", "label": "a b"}, {"text": "a", "label": "a_b"}])
    write("cut/a.jsonl.gz", records(5000))
    Path("cut/a.jsonl.gz").write_bytes(Path("cut/a.jsonl.gz").read_bytes()[:-99])
    assert cause in cli(f"supervised -output m {flags}", expect=1).err


def test_no_flag_is_ignored_in_silence(cli, shards, two_folders, caplog):
    train = "supervised -output m -dim 2 -epoch 1 -input"
    assert "-field has no effect" in cli(f"{train} lines.txt -field body").err
    assert "-labelField has no effect" in cli(f"{train} good,random -labelField topic").err
    assert "no effect" not in cli(f"{train} lines.txt -field text -validationFile tree").err
    assert "-field" in cli(f"{train} - -field body", stdin=b"__label__x a\n", expect=1).err
    assert "does not use -field" in cli("predict m.bin lines.txt -field body").err
    embedgpu.supervised(["a"], labels=["x"], field="body", dim=2)
    assert "-field has no effect" in caplog.text
    embedgpu.load("m.bin", label_sep="|")
    assert "label_sep describes a table" in caplog.text


def test_every_command_reads_a_tree(cli, shards):
    def outcome(words, file=None):
        results = []
        for data in "lines.txt", "tree":
            out = cli(words.format(data)).out
            results.append(Path(file).read_bytes() if file else out.splitlines()[-2:])
        assert results[0] == results[1]

    outcome(f"supervised -input {{0}} -validationFile {{0}} -wordNgrams 2 -bucket 999 -output m {FLAGS}", "m.bin")
    outcome("test m.bin {}")
    outcome("fasttext test m.bin {}")
    outcome("quantize m.bin -input {} -retrain -cutoff 300 -deterministic 1 -output q.ftz", "q.ftz")
    outcome("prepare -trainFile {} -output corpus", "corpus")
    assert "also an input" in cli("test m.bin tree -predictionFile tree/c.csv", expect=1).err
    assert "also an input" in cli("prepare -trainFile tree -output tree/c.csv", expect=1).err
    cli(f"supervised -input lines.txt -output m -checkpoint c {FLAGS}")
    cli(f"supervised -input tree -output m -checkpoint c -resume 1 {FLAGS}")  # The data has the same digest.
    assert len(embedgpu.skipgram("tree", dim=2, bucket=9).words) == 61


def test_a_table_is_written_in_the_format_of_the_model(cli, shards):
    cli(f"train -trainFile tree -model m -label # {FLAGS}")
    assert b"Total examples : 600" in cli("test -testFile tree -model m").out
    assert sorted(embedgpu.train("tree", init_model="m", epoch=1).labels) == ["#good", "#hot_drinks"]


def test_the_command_that_tune_prints_gives_its_model(cli, two_folders):
    pytest.importorskip("optuna")
    data = {"good": "good", "random": "random"}
    model = embedgpu.tune(data, objective="supervised", trials=2, field="text", output="tuned", bucket=99, **SAME)
    assert model.tuning.score > 0.9
    Path("tuned.bin").unlink(missing_ok=True)
    cli(*shlex.split(model.tuning.command)[1:])
    assert_same(embedgpu.load(next(Path().glob("tuned.[bs]*"))), model)


@pytest.mark.parametrize("files", [1, 6])
def test_ranks_share_the_lines_of_each_label(files):
    for number in range(files):
        for topic in "good", "random":
            write(f"{topic}/{number}.jsonl", [{"text": f"{number}-{row:03}"} for row in range(600 // files)])
    parts = [lines_of("good,random", Share(number, 3)) for number in range(3)]
    assert sorted("".join(parts).splitlines()) == sorted(lines_of("good,random").splitlines())
    assert all(195 <= part.count(label) <= 205 for part in parts for label in ("good", "random"))


def test_the_size_of_a_tree_counts_as_unpacked():
    write("tree/a/0.txt", "a\n" * 50)
    write("tree/b/1.txt.gz", "a\n" * 50)
    size = 100 + 3 * Path("tree/b/1.txt.gz").stat().st_size
    assert [least_text_size(data) for data in ("tree", "tree/**", "tree/*/*.txt*", "tree/a,y=tree/b")] == [size] * 4
    assert examples_at("tree", make_settings(settings_for("skipgram", {}))).text_size == size
    assert least_text_size("absent") == least_text_size("-") == 0


def test_links_that_lead_in_circles_are_followed_once():
    write("tree/a/0.txt", "a\n" * 50)
    Path("tree/a/up").symlink_to("..")
    Path("tree/a/up again").symlink_to("..")
    assert least_text_size("tree") == least_text_size("tree/**/*.txt") == 100
    with pytest.raises(embedgpu.DataError, match="No file matches"):
        embedgpu.supervised("tree/**/*.csv")
