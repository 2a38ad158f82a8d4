"""Under one-vs-all, a text may be known to have no label. Tests and searches must count it as that."""

import numpy as np
import pytest
from sklearn.metrics import precision_score, recall_score

import embedgpu

SMALL = {"dim": 8, "epoch": 20, "lr": 0.5, "thread": 1}


def examples(count, seed):
    """A third of the texts have no label. The words of neighbouring kinds overlap, so a model makes mistakes."""
    generator = np.random.default_rng(seed)
    kinds = generator.integers(3, size=count)
    texts = [" ".join(f"w{word}" for word in generator.integers(10 * kind, 10 * kind + 25, 4)) for kind in kinds]
    return texts, [[[0], [], [1]][kind] for kind in kinds]


@pytest.fixture
def model(device):
    texts, labels = examples(600, seed=0)
    return embedgpu.supervised(texts, labels=labels, loss="ova", device=device, **SMALL)


def test_what_reaches_a_threshold_counts_against_precision(model, caplog):
    texts, labels = examples(300, seed=1)
    found = model.predict(texts, k=-1, threshold=0.5).labels.tolist()
    truth, given = ([[label in row for label in (0, 1)] for row in rows] for rows in (labels, found))
    assert any(any(row) for row, true in zip(given, labels, strict=True) if not true)
    metrics = model.evaluate(texts, labels=labels, k=-1, threshold=0.5)
    assert metrics.precision_at_k == pytest.approx(precision_score(truth, given, average="micro"))
    assert metrics.recall_at_k == pytest.approx(recall_score(truth, given, average="micro"))
    assert metrics.mean_recall_at_k == pytest.approx(metrics.recall_at_k)
    assert metrics.per_label[1].precision == pytest.approx(precision_score(truth, given, average=None)[1])
    assert metrics.examples == sum(map(bool, labels)) and not caplog.text


def test_they_take_no_part_in_ranks(model):
    texts, labels = examples(300, seed=1)
    rest = [row for row, each in enumerate(labels) if each]
    alone = model.evaluate([texts[row] for row in rest], labels=[labels[row] for row in rest], k=1)
    assert model.evaluate(texts, labels=labels, k=1, prediction_file="listed") == alone


def test_a_gap_is_no_negative(model):
    metrics = model.evaluate(["w0 w1", "w1 w2", "unheard"], labels=[[0], None, []], k=-1, threshold=0.5)
    assert metrics.precision_at_k == 1
    assert model.evaluate(["w0 w1", "w1 w2"], labels=[[0], []], k=-1, threshold=0.5).precision_at_k == 0.5


def test_tune_learns_from_them_and_scores_them():
    (texts, labels), (later, truth) = examples(600, seed=0), examples(300, seed=1)
    validation = {"validation_data": later, "validation_labels": truth}
    tuned = embedgpu.tune(texts, labels, objective="supervised", trials=1, bucket=99, **validation, **SMALL)
    assert (tuned.settings["loss"], tuned.tuning.metric) == ("ova", "micro-f1")
    metrics = tuned.evaluate(later, labels=truth, k=-1, threshold=0.5)
    assert tuned.tuning.score == pytest.approx(2 / (1 / metrics.precision_at_k + 1 / metrics.recall_at_k))


@pytest.mark.parametrize("size", [None, "14K"])
@pytest.mark.parametrize("metric", [None, "precision@1", "mrr", "f1", "recallAtPrecision:90"])
def test_held_out_ones_are_not_taken_for_missed_answers(metric, size):
    texts = [f"{word} own{row}" for row in range(150) for word in ("spam", "ham", "eggs")]
    labels = [["spam"], [], ["eggs"]] * 150
    search = {"objective": "supervised", "trials": 1, "bucket": 500, "model_size": size}
    assert embedgpu.tune(texts, labels, metric=metric, **search, **SMALL).tuning.score == 1


def test_a_curve_counts_what_is_predicted_for_them():
    texts, labels = ["spam", "eggs"] * 100, [["spam"], ["eggs"]] * 100
    validation = {"validation_data": ["spam", "spam"], "validation_labels": [["spam"], []]}
    search = {"objective": "supervised", "loss": "ova", "trials": 1, "bucket": 99, "metric": "precisionAtRecall:50"}
    assert embedgpu.tune(texts, labels, **validation, **search, **SMALL).tuning.score == 0.5


def test_one_label_against_none_can_be_tuned():
    texts = [f"{word} own{row}" for row in range(100) for word in ("spam", "ham")]
    tuned = embedgpu.tune(texts, [["spam"], []] * 100, objective="supervised", trials=1, bucket=99, **SMALL)
    assert tuned.predict(["spam", "ham"], k=1, threshold=0.5).labels.tolist() == [["spam"], [None]]
