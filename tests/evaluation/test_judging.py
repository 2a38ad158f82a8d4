"""What judges a classifier, against scikit-learn's numbers."""

import dataclasses
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from classified import REPEATABLE, as_lines, indicators, uncertain_texts
from sklearn import metrics as theirs

import embedgpu
from embedgpu.text import reader, source

TEXTS, LABELS = uncertain_texts(600, seed=2)
TRUE = np.array([own[0] for own in LABELS])


@pytest.fixture(scope="module", params=["calibrated", "softmax", "hs"])
def model(request):
    texts, labels = uncertain_texts(2000, 0)
    if request.param != "calibrated":
        return embedgpu.supervised(texts, labels=labels, loss=request.param, lr=0.3, **REPEATABLE)
    held, held_labels = uncertain_texts(500, 1)
    return embedgpu.train(texts, labels=labels, **REPEATABLE).calibrated(held, labels=held_labels)


@pytest.mark.parametrize("k", [1, 5, -1])
def test_accuracy_macro_f1_and_confusions_are_those_of_the_best_label(model, device, k):
    texts, true = [*TEXTS, "unseen", "w1 w2"], [*TRUE, "c1", "new"]
    result = model.evaluate(texts, labels=true, k=k, device=device)
    predicted = [label or "none" for label in model.predict(texts, k=1).labels[:, 0]]
    names = sorted(set(true))
    assert result.accuracy == pytest.approx(theirs.accuracy_score(true, predicted))
    assert result.macro_f1 == pytest.approx(theirs.f1_score(true, predicted, labels=names, average="macro"))
    expected = theirs.precision_recall_fscore_support(true, predicted, labels=names, average=None, zero_division=0)
    frame = result.to_frame()
    assert list(frame) == ["precision", "recall", "f1", "support"] and sorted(frame.index) == names
    np.testing.assert_allclose(frame.loc[names].T, expected)
    assert result.to_frame(at_k=True).loc["c0"].tolist() == list(dataclasses.astuple(result.per_label["c0"]))
    matrix = theirs.confusion_matrix(true, predicted, labels=names)
    confusions = {
        (names[row], names[column], matrix[row, column]) for row, column in np.argwhere(matrix) if row != column
    }
    counts = [count for _, _, count in result.confusions]
    assert set(result.confusions) == confusions and counts == sorted(counts, reverse=True)


def assert_best_threshold(threshold, wanted, chances, truth):
    """It reaches the precision, with the most recall that any threshold of scikit-learn's has."""
    precisions, recalls, _ = theirs.precision_recall_curve(truth, chances)
    assert theirs.precision_score(truth, chances >= threshold) >= wanted
    assert theirs.recall_score(truth, chances >= threshold) == pytest.approx(recalls[precisions >= wanted].max())


def test_a_threshold_gives_the_wanted_precision_in_predict_proba_and_classify(cli, model, device):
    result, chances = model.evaluate(TEXTS, labels=TRUE, device=device), model.predict_proba(TEXTS)
    truth, lines = indicators(model, LABELS), "\n".join(TEXTS).encode()
    best = np.arange(len(TEXTS)), chances.argmax(axis=1)
    overall, of_one = result.threshold_for_precision(0.8), result.threshold_for_precision(0.4, "c2")
    assert_best_threshold(overall, 0.8, chances[best], truth[best])
    column = model.labels.index("c2")
    assert_best_threshold(of_one, 0.4, chances[:, column], truth[:, column])
    assert_best_threshold(result.threshold_for_precision(0.5, every_label=True), 0.5, chances.ravel(), truth.ravel())
    model.save("m")
    answered = [line != b"\t" for line in cli(f"classify m -threshold {overall}", stdin=lines).out.splitlines()]
    assert answered == (chances[best] >= overall).tolist()
    kept = cli(f"classify m -keep c2 -threshold {of_one}", stdin=lines).out.splitlines()
    assert len(kept) == (chances[:, column] >= of_one).sum()
    checked = model.evaluate(TEXTS, labels=TRUE, k=1, threshold=overall, probabilities=True, device=device)
    assert checked.precision_at_k == pytest.approx(truth[best][answered].mean())
    ours = result.precision_recall_curve("c2")
    for own, expected in zip(ours, theirs.precision_recall_curve(truth[:, column], chances[:, column]), strict=True):
        np.testing.assert_allclose(own[-100:], expected[-100:], atol=1e-4)


def test_several_labels_and_texts_without_any(device):
    def examples(seed):
        texts, labels = uncertain_texts(1000, seed, several=True)
        return texts, [[label for label in own if label != "c0"] for own in labels]

    model = embedgpu.supervised(examples(0)[0], labels=examples(0)[1], loss="ova", lr=0.3, **REPEATABLE)
    texts, labels = examples(1)
    chances, truth = model.predict_proba(texts), indicators(model, labels)
    result = model.evaluate(texts, labels=labels, k=-1, threshold=0.4, probabilities=True, device=device)
    assert result.macro_f1 == pytest.approx(theirs.f1_score(truth, chances >= 0.4, average="macro"))
    result = model.evaluate(texts, labels=labels, device=device)
    best = np.arange(len(texts)), chances.argmax(axis=1)
    assert result.accuracy == pytest.approx(truth[best][truth.any(axis=1)].mean())
    assert_best_threshold(result.threshold_for_precision(0.8), 0.8, chances[best], truth[best])
    assert_best_threshold(result.threshold_for_precision(0.7, every_label=True), 0.7, chances.ravel(), truth.ravel())


def test_a_threshold_that_cannot_be_given_is_explained(model):
    result = model.evaluate([TEXTS[0]] * 4, labels=[model.predict(TEXTS[0]).labels[0, 0], "new", "new", "new"])
    with pytest.raises(embedgpu.DataError, match=r"precision of 0\.9\. The highest on this test set is 0\.25"):
        result.threshold_for_precision(0.9)
    with pytest.raises(embedgpu.DataError, match="for 'new': no probability"):
        result.threshold_for_precision(0.9, "new")
    with pytest.raises(embedgpu.SettingsError, match="no label 'c11'"):
        result.threshold_for_precision(0.9, "c11")
    for precision in (0, 95, "high", np.nan):
        with pytest.raises(embedgpu.SettingsError, match="precision must be"):
            result.threshold_for_precision(precision)


def test_a_model_without_probabilities_has_an_accuracy_and_no_thresholds():
    model = embedgpu.train(TEXTS, labels=TRUE, **REPEATABLE)
    result = model.evaluate(TEXTS, labels=TRUE)
    assert result.accuracy == result.hit_at_1 and model.evaluate(TEXTS, labels=TRUE, k=0).accuracy is None
    with pytest.raises(embedgpu.SettingsError, match="`tune`"):
        result.threshold_for_precision(0.9)


def test_metrics_pickle_whole_and_old_ones_still_equal_new_ones(model):
    result = model.evaluate(TEXTS, labels=TRUE)
    assert pickle.loads(pickle.dumps(result)).threshold_for_precision(0.8) == result.threshold_for_precision(0.8)
    assert json.loads(json.dumps(dataclasses.asdict(result)))["accuracy"] == result.accuracy
    old = pickle.loads((Path(__file__).parents[1] / "fixtures/release_0_2/metrics.pickle").read_bytes())
    assert old == dataclasses.replace(old, accuracy=1.0, macro_f1=1.0, confusions=result.confusions)
    assert (old.accuracy, old.confusions, old.has_probabilities) == (None, (), False)
    assert old.to_frame().index.tolist() == list(old.per_label)


def test_the_command_reports_them_whatever_the_parts(cli, monkeypatch):
    Path("test.txt").write_text("w1 __label__new\n" + as_lines(TEXTS, LABELS) + "w1 __label__newer __label__new\n")
    model = embedgpu.supervised(as_lines(*uncertain_texts(2000, 0)).splitlines(), lr=0.3, output="m", **REPEATABLE)
    result = model.evaluate("test.txt")
    monkeypatch.setattr(source, "BLOCK_SIZE", 3000)
    monkeypatch.setattr(reader, "PART_BYTES", 5000)
    out = cli("test m.bin test.txt -allMetrics 1 -json out.json").out.decode()
    true, predicted, count = result.confusions[0]
    assert f"accuracy: {result.accuracy:g} macro-F1: {result.macro_f1:g}\n" in out
    assert f"confused: {count:<7} {true} taken for {predicted}\n" in out
    assert f"threshold for precision 0.8: {result.threshold_for_precision(0.8)} recall: 0." in out
    written = json.loads(Path("out.json").read_text())
    assert (written["macro_f1"], list(map(tuple, written["confusions"]))) == (result.macro_f1, list(result.confusions))
    assert written["thresholds"]["per_label"]["__label__c1"]["0.5"] == result.threshold_for_precision(0.5, "c1")
    assert written["thresholds"]["per_label"]["__label__new"]["0.5"] is None
    assert written["classification_report"]["__label__new"]["support"] == 2


def test_predictions_as_a_data_frame(monkeypatch):
    model = embedgpu.train(["a", "b"] * 9, labels=[2**60 + 1, 7] * 9, **REPEATABLE)
    found = model.predict(["a", "b", "unseen"], k=2)
    frame = found.to_frame()
    assert list(frame) == ["label", "score", "label_2", "score_2", "known"]
    assert frame["label"].tolist() == [2**60 + 1, 7, None] and frame["known"].tolist() == [True, True, False]
    np.testing.assert_array_equal(frame[["score", "score_2"]], found.scores)
    assert model.predict(["a", "b"], k=1).to_frame()["label"].dtype == np.int64
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(embedgpu.SettingsError, match="needs pandas"):
        found.to_frame()
