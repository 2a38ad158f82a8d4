"""What a model cannot answer counts as missed in our own metrics. The peers' printed ones keep the peers' rule."""

import json
import random
from pathlib import Path

import pytest
from helpers import metrics_of, topic_lines

import embedgpu
from embedgpu.text import reader

SMALL = {"dim": 8, "epoch": 30, "thread": 1, "lr": 0.2}
TRAINING = ["__label__pos good fine", "__label__neg bad awful"] * 50


@pytest.fixture(params=["train", "supervised"])
def model(request, device):
    return getattr(embedgpu, request.param)(TRAINING, device=device, **SMALL)


@pytest.mark.parametrize("missed", ["__label__new bad", "__label__neg unheard", "__label__new unheard"])
def test_a_new_label_or_an_unknown_text_is_missed_in_every_metric(model, missed):
    metrics = model.evaluate(["__label__pos good", "", "no answer", *[missed] * 9], k=1)
    shares = [getattr(metrics, name) for name in ("hit_at_1", "hit_at_50", "mrr", "precision_at_k", "recall_at_k")]
    assert [*shares, metrics.mean_recall_at_k, metrics.ndcg_at_k] == pytest.approx([0.1] * 7)
    assert (metrics.examples, metrics.mean_rank) == (10, pytest.approx((1 + 9 * 3) / 10))
    assert metrics.per_label[missed.split()[0]] == embedgpu.LabelScores(0, 0, 0, 9)


def test_each_unknown_label_of_a_line_is_missed(model):
    metrics = model.evaluate(["__label__pos __label__x __label__y good"] * 600, k=1)
    assert (metrics.precision_at_k, metrics.recall_at_k) == (1, pytest.approx(1 / 3))
    assert metrics.hit_at_1 == pytest.approx(1 / 3, abs=0.06)


def test_labels_from_memory_are_named_as_they_were_given():
    model = embedgpu.supervised(["good", "bad"] * 50, labels=[1, 2] * 50, **SMALL)
    metrics = model.evaluate(["good", "bad", "bad"], labels=[1, 3, [2, 3]], k=1)
    assert {label: each.support for label, each in metrics.per_label.items()} == {1: 1, 2: 1, 3: 2}
    assert (metrics.per_label[2].precision, metrics.recall_at_k) == (0.5, 0.5)


@pytest.mark.parametrize("kind", ["train", "supervised", "pruned"])
@pytest.mark.parametrize("threshold", [None, 0.3])
def test_precision_and_recall_are_those_of_predict_in_parts_of_any_size(monkeypatch, kind, threshold):
    training, generator = topic_lines(600, 0, labels=2).splitlines(), random.Random(0)
    if kind == "train":
        model = embedgpu.train(training, ngrams=2, bucket=300, **SMALL)
    else:
        model = embedgpu.supervised(training, word_ngrams=2, bucket=300, **SMALL)
        model = embedgpu.quantize(model, cutoff=300) if kind == "pruned" else model
    lines = [
        [token + "x" * (generator.random() < 0.4) for token in line.split()]
        for line in topic_lines(300, 1, labels=2).splitlines()
    ]
    Path("test.txt").write_text("".join(" ".join(line) + "\n" for line in lines))
    found = model.predict([" ".join(line[:-2]) for line in lines], k=3, threshold=threshold)
    right = sum(len(set(listed) & set(line[-2:])) for listed, line in zip(found.labels.tolist(), lines, strict=True))
    places = (found.indices >= 0).sum() if threshold else 3 * len(lines)
    whole = model.evaluate("test.txt", k=3, threshold=threshold)
    assert (whole.precision_at_k, whole.recall_at_k) == pytest.approx((right / places, right / (2 * len(lines))))
    assert sum(each.support for each in whole.per_label.values()) == 2 * whole.examples == 600
    monkeypatch.setattr("embedgpu.text.source.BLOCK_SIZE", 500)
    monkeypatch.setattr(reader, "PART_BYTES", 1000)
    parts = model.evaluate("test.txt", k=3, threshold=threshold)
    assert (parts.per_label, parts.mrr) == (whole.per_label, pytest.approx(whole.mrr))


def test_an_unknown_entity_is_missed_in_a_filtered_test():
    facts = ["a likes __label__x", "a likes __label__y", "b likes __label__z"]
    model = embedgpu.train(facts * 30, loss="fullSoftmax", **SMALL)
    metrics = model.evaluate([*facts[:2], "a likes __label__new", "new new __label__x"], k=1, filter_by=[facts])
    assert (metrics.examples, metrics.mrr, metrics.recall_at_k) == (4, 0.5, 0.5)


@pytest.mark.parametrize(("mode", "share"), [(1, 2 / 3), (3, 1 / 3), (4, 0)])
def test_an_unknown_item_is_missed_as_often_as_it_is_drawn(mode, share):
    model = embedgpu.train(labels=[["a", "b"], ["c", "d"]] * 50, train_mode=mode, **SMALL)
    metrics = model.evaluate(labels=[["a", "new", "b"]] * 900, k=4)
    assert (metrics.examples, metrics.hit_at_10) == (900, pytest.approx(share, abs=0.05))
    assert metrics.recall_at_k == metrics.hit_at_10


def test_held_out_items_that_are_unknown_are_missed_in_hits_and_precision_too():
    model = embedgpu.train(labels=[["a", "b"], ["c", "d"]] * 50, train_mode=1, **SMALL)
    metrics = model.evaluate(labels=[["a"], ["c"], ["new"], ["a"]], held_out=[["b"], ["new"], ["a"], ["new"]], k=1)
    assert (metrics.examples, metrics.hit_at_10, metrics.precision_at_k, metrics.recall_at_k) == (4, 0.25, 0.25, 0.25)


@pytest.mark.parametrize("mode", [0, 3])
def test_an_unknown_document_is_missed(mode):
    documents = ["nice one", "poor one"]
    model = embedgpu.train(["good\tnice one", "bad\tpoor one"] * 50, file_format="labelDoc", train_mode=mode, **SMALL)
    rows = [("good", "nice one"), ("good rare", "nice rare"), ("good", "unheard of"), ("unheard", "nice one")]
    texts, answers = zip(*rows, strict=True)
    for data in ({"data": [*map("\t".join, rows), "", "good"]}, {"data": texts, "labels": answers}):
        metrics = model.evaluate(**data, basedoc=documents)
        assert (metrics.examples, metrics.hit_at_10) == (4, 0.5)


def test_a_test_set_that_the_model_knows_nothing_of_is_refused_with_the_likely_cause(model):
    with pytest.raises(embedgpu.DataError, match="Try -label '#'"):
        model.evaluate(["#pos good"] * 5)


def test_the_command_prints_the_peers_numbers_and_writes_our_own(cli):
    embedgpu.train(TRAINING, model="m", **SMALL)
    embedgpu.supervised(TRAINING, output="m", **SMALL)
    Path("test.txt").write_text("__label__pos good\n" + "__label__new bad\n" * 3)
    for flags in ("", "-json own.json -predictionFile listed"):
        printed = metrics_of(cli(f"test -testFile test.txt -model m {flags}").out)
        assert (printed["hit@1"], printed["examples"]) == (1, 1)
    starspace = json.loads(Path("own.json").read_text())
    assert Path("listed").read_text().count("Example ") == 1
    assert cli("test m.bin test.txt -json own.json").out == b"N\t1\nP@1\t1\nR@1\t1\n"
    for own in (starspace, json.loads(Path("own.json").read_text())):
        assert (own["examples"], own["hit_at_1"], own["recall_at_k"]) == (4, 0.25, 0.25)


@pytest.mark.parametrize("listing", ["", "2", "-1", "1 0.7", "1 1.5"])
def test_there_is_one_recall_and_it_is_fasttexts(cli, listing):
    model = embedgpu.supervised(TRAINING, output="m", **SMALL)
    Path("test.txt").write_text("__label__pos __label__pos good\n__label__neg bad\n__label__pos bad\n")
    theirs = cli(f"fasttext test m.bin test.txt {listing}").out
    assert cli(f"test m.bin test.txt {listing}").out == cli(f"test m.bin test.txt {listing} -json own").out == theirs
    assert theirs.endswith(b"\t%.3g\n" % json.loads(Path("own").read_text())["recall_at_k"])
    assert model.evaluate("test.txt", k=1).recall_at_k == 0.5
