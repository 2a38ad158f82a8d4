"""Every way of asking gives the same answers: one text or many, Arrow, vectors, a saved index, any page size."""

import csv
import dataclasses
import io
import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import assert_same_but_for_rounding, topic_lines

import embedgpu
from embedgpu.backends import choice
from embedgpu.core.model_data import ModelData
from embedgpu.prediction import pipeline
from embedgpu.system.mapping import is_mapped

LINES = topic_lines(300, 0).splitlines()
TEXTS = [line.rpartition(" ")[0] for line in topic_lines(60, 1).splitlines()] + ["", "unknown words", "w1_1\nw1_2\r\n"]
KINDS = ["starspace", "softmax", "ova", "hs"]
FIXTURES = Path(__file__).parents[1] / "fixtures"


def trained(kind, **more):
    if kind == "starspace":
        return embedgpu.train(LINES, **{"dim": 8, "ngrams": 2, "bucket": 50, "device": "cpu"} | more)
    keywords = {"dim": 8, "loss": kind.replace("hs", "ova"), "word_ngrams": 2, "bucket": 50, "lr": 1, "device": "cpu"}
    data = embedgpu.supervised(LINES, **keywords | more).predictor.model
    return embedgpu.Model(data.with_settings(dataclasses.replace(data.settings, loss=kind)))  # Any rows serve a tree.


def assert_same(actual, expected, atol=2e-6):
    np.testing.assert_allclose(actual.scores, expected.scores, atol=atol)
    for name in ("labels", "indices", "known"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), strict=True)


def rows_of(found, rows):
    return embedgpu.Predictions(*(array[rows] for array in dataclasses.astuple(found)))


@pytest.mark.parametrize("kind", KINDS)
def test_both_devices_and_the_short_way_agree(device, kind):
    model = trained(kind)
    many = TEXTS * 2  # Too many for the short way.
    found, vectors = model.predict(many, 3, device=device), model.embed(many, device=device)
    for count in (2, 20, len(TEXTS)):
        assert_same(model.predict(TEXTS[:count], 3), rows_of(found, slice(count)))
        np.testing.assert_allclose(model.embed(TEXTS[:count]), vectors[:count], atol=2e-6)
    for row, text in enumerate(TEXTS):
        assert_same(model.predict(text, 3), rows_of(found, slice(row, row + 1)))
        np.testing.assert_allclose(model.embed(text), vectors[row : row + 1], atol=2e-6)


def test_threads_share_the_short_way_and_keep_their_results():
    model = trained("softmax")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda row: model.predict(TEXTS[row % 60], 1 + row % 11), range(600)))
    whole = model.predict(TEXTS, -1)
    for row, found in enumerate(results):
        np.testing.assert_array_equal(found.indices[0], whole.indices[row % 60, : 1 + row % 11])


@pytest.mark.parametrize("kind", KINDS)
def test_all_labels_and_a_threshold(device, kind):
    model = trained(kind)
    whole, some = (model.predict(TEXTS, -1, threshold=each, device=device) for each in (None, 0.3))
    assert whole.scores.shape == (len(TEXTS), len(model.labels))
    assert sorted(whole.labels[0]) == sorted(model.labels)
    passes = whole.scores >= 0.3 + 1e-5 * (kind != "starspace")
    assert passes.any() and not passes.all()
    np.testing.assert_array_equal(some.indices, np.where(passes, whole.indices, -1))
    np.testing.assert_array_equal(some.scores, np.where(passes, whole.scores, np.nan))
    assert_same(model.predict(TEXTS[0], -1, threshold=0.3), rows_of(some, slice(1)))

    lines = topic_lines(60, 1).splitlines()
    right = sum(line.split()[-1] in labels for line, labels in zip(lines, some.labels, strict=False))
    metrics = model.evaluate(lines, k=-1, threshold=0.3, device=device)
    assert (metrics.precision_at_k, metrics.recall_at_k) == pytest.approx((right / passes[:60].sum(), right / 60))


@pytest.mark.parametrize("keywords", [{"k": -2}, {"threshold": float("nan")}, {"threshold": "0.5"}])
def test_a_wrong_k_or_threshold_is_refused(keywords):
    with pytest.raises(embedgpu.SettingsError, match="must be"):
        trained("softmax").predict("w1_1", **keywords)


@pytest.mark.parametrize("kind", ["softmax", "hs"])
def test_a_folded_classifier_gives_the_same_probabilities(device, kind, monkeypatch):
    model, folds, fold = trained(kind, dim=80), [], ModelData.folded
    monkeypatch.setattr(ModelData, "folded", lambda self: folds.append(self) or fold(self))
    by_vector = model.predict(vectors=model.embed(TEXTS[:60] * 2), k=3, device=device)
    assert not folds
    assert_same(model.predict(TEXTS[:60] * 2, 3, device=device), by_vector)
    assert folds


@pytest.mark.parametrize("kind", KINDS)
def test_queries_by_vector(device, kind):
    model = trained(kind)
    vectors = model.embed(TEXTS[:60]) * (7 if kind == "starspace" else 1)
    assert_same(model.predict(vectors=vectors, k=2, device=device), model.predict(TEXTS[:60], 2))
    assert model.nearest(vectors=model.word_vectors("w3_3")[0], device=device).labels[0, 0] == "w3_3"
    assert not model.predict(vectors=np.zeros(8), device=device).known[0]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"vectors": np.zeros((2, 7))}, r"shape \(n, 8\)"),
        ({"vectors": [[0] * 8, [1e99] * 8]}, "Row 1"),
        ({"vectors": "text"}, "array of numbers"),
        ({"vectors": np.ones(8), "texts": "a"}, "one or the other"),
        ({"texts": pa.array([1, 2])}, "must hold strings, not int64"),
    ],
)
def test_wrong_inputs_are_refused(keywords, message):
    with pytest.raises(embedgpu.DataError, match=message):
        trained("starspace").predict(**keywords)


COLUMNS = {
    "string": pa.array,
    "large": lambda texts: pa.array(texts, pa.large_string()),
    "view": lambda texts: pa.array(texts, pa.string_view()),
    "dictionary": lambda texts: pa.array(texts).dictionary_encode(),
    "sliced chunks": lambda texts: pa.chunked_array([pa.array(["x", *texts[:9]])[1:], [], texts[9:]], pa.string()),
    "pandas": lambda texts: pd.Series(texts, dtype="string[pyarrow]"),
    "pandas with Arrow's type": lambda texts: pd.Series(texts, dtype=pd.ArrowDtype(pa.string())),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_arrow_columns_never_become_python_strings(device, kind, monkeypatch):
    model, texts = trained("softmax"), [*TEXTS, None, "caf\u00e9"]
    expected = model.predict(texts, device=device)
    monkeypatch.setattr("embedgpu.prediction.feeds.cells_of", None)
    assert_same(model.predict(COLUMNS[kind](texts), device=device), expected)
    assert model.embed(COLUMNS[kind](texts)[:0], device=device).shape == (0, 8)


@pytest.mark.parametrize("page", [8, 64, 700])
@pytest.mark.parametrize("more", [{}, {"normalize_text": True}], ids=["raw", "read on the host"])
def test_the_size_of_pages_changes_no_byte(cli, device, monkeypatch, page, more):
    trained("starspace", **more).save("m")
    Path("in.txt").write_text("\n".join([*TEXTS, "w1_1 __weight__:3 w2_2", " ".join(TEXTS)]))
    command = f"predict m in.txt -K -1 -device {device}"
    whole, _ = cli(command).out, cli(f"embed m in.txt -output whole.npy -device {device}")
    monkeypatch.setattr(pipeline, "SMALLEST_PAGE", page)
    monkeypatch.setattr(pipeline, "LARGEST_PAGE", page)
    cli(f"embed m in.txt -output paged.npy -device {device}")
    np.testing.assert_allclose(np.load("paged.npy"), np.load("whole.npy"), atol=2e-6)
    for paged in (cli(command).out, cli(command.replace("in.txt", "-"), stdin=Path("in.txt").read_bytes()).out):
        assert_same_but_for_rounding(paged, whole)


def test_any_bytes_are_written_as_python_would_write_them(cli):
    generator = random.Random(0)
    pieces = [
        bytes([byte]) for byte in b"\"\\\t\r\0\x08\x1f\x7f a'=-\x80\xbf\xc0\xc2\xe0\xa0\xed\x9f\xf0\x90\xf4\x8f\xf5"
    ]
    lines = [
        b"w1_1 "[: generator.choice([0, 5])] + b"".join(generator.choices(pieces, k=6)) + b"z" for _ in range(3000)
    ]
    trained("softmax").save("m.bin")
    texts = [line.decode(errors="surrogateescape") for line in lines]
    written = cli("predict m.bin -K 0 -format jsonl", stdin=b"\n".join(lines)).out.split(b"\n")[:-1]
    assert [line.partition(b', "known"')[0] + b"}" for line in written] == [
        json.dumps({"text": text}, ensure_ascii=False).encode(errors="backslashreplace") for text in texts
    ]
    table = cli("predict m.bin -K 0", stdin=b"\n".join(lines)).out.decode(errors="surrogateescape")
    assert [row[0] for row in csv.reader(io.StringIO(table, newline=""), delimiter="\t")] == [
        "'" * text.lstrip("'").startswith(("=", "-")) + text.replace("\r", " ") for text in texts
    ]


def test_predict_refuses_json_lines(cli):
    trained("softmax").save("m.bin")
    assert "looks like JSON" in cli("predict m.bin", stdin=b'{"text": "w1_1"}\n', expect=1).err
    assert not cli("predict m.bin", stdin=b"{w1_1}\n").err


def test_auto_counts_the_size_of_the_input(monkeypatch):
    model, asked, real = trained("starspace", device="auto", thread=1), [], choice.open_backend
    monkeypatch.setattr(choice, "open_backend", lambda device, *more: asked.append(device) or real("cpu", *more))
    monkeypatch.setattr(choice, "GPU_START_SECONDS", 0.001)
    model.predict(TEXTS)
    assert asked == ["cpu"]
    model.predict(TEXTS * 500)
    assert asked == ["cpu", "gpu"]


@pytest.mark.parametrize("kind", ["starspace", "hs"])
@pytest.mark.parametrize(
    "documents", [[*TEXTS[:20], "", b"w1_1 \xff", "w2_2 \udcff"], ["__label__3", 5]], ids=["texts", "labels"]
)
def test_an_index_is_saved_and_loaded(cli, device, kind, documents):
    model = trained(kind)
    model.index(documents).save("index")
    model.save("m.safetensors")
    loaded = embedgpu.load("m.safetensors")
    found = loaded.predict(TEXTS, 2, candidates=loaded.index("index"), device=device)
    assert_same(found, model.predict(TEXTS, 2, candidates=documents))
    line = cli("predict m.safetensors -basedoc index -K 1", stdin=TEXTS[0].encode()).out
    assert int(line.split(b"\t")[1]) == found.indices[0, 0]


def test_an_index_of_another_model_or_a_damaged_one_is_refused():
    model = trained("starspace")
    model.index(TEXTS[:20]).save("index")
    for other in (trained("starspace", seed=1), trained("starspace", bucket=10), embedgpu.train(LINES[:50], dim=8)):
        with pytest.raises(embedgpu.DataError, match="made by another model"):
            other.index("index")
    content = Path("index").read_bytes()
    for damaged in (content[:-200], content[:-200] + b"?" + content[-199:], content[:60]):
        Path("index").write_bytes(damaged)
        with pytest.raises(embedgpu.DataError, match="The index 'index' cannot be used"):
            model.index("index")


def test_the_first_version_of_an_index_still_loads():
    model = embedgpu.load(FIXTURES / "index_v1" / "model.tsv")
    found = model.predict("oak", candidates=FIXTURES / "index_v1" / "documents.index")
    assert (found.labels.tolist(), found.indices.tolist()) == ([["oak", "oak elm", "elm"]], [[3, 0, 1]])
    np.testing.assert_allclose(found.scores, [[1, 0.5**0.5, 0]], atol=1e-6)


@pytest.mark.parametrize("mmap", [None, False, True])
def test_a_bin_is_mapped_only_when_asked(device, mmap):
    model = trained("softmax", minn=2, maxn=3)
    model.save("m.bin")
    loaded = embedgpu.load("m.bin", mmap=mmap, device=device)
    assert_same(loaded.predict(TEXTS), model.predict(TEXTS))
    assert is_mapped(loaded.predictor.model.tables.region("words")) == bool(mmap)
    np.testing.assert_array_equal(loaded.lhs_table, model.lhs_table)
