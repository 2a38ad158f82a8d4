"""`predict_proba`, and all that must agree with it."""

import functools
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from classified import REPEATABLE, as_lines, calibration_error, indicators, uncertain_texts
from scipy.special import expit, softmax

import embedgpu
from embedgpu.sklearn import FastTextClassifier, StarSpaceClassifier

KINDS = ["one", "several", "softmax", "ova", "hs", "calibrated hs", "calibrated ns", "with offsets"]
QUERIES = [*uncertain_texts(150, seed=9)[0], "unseen", ""]


@functools.cache
def model_of(kind):
    several = kind in ("several", "ova", "with offsets")
    (texts, labels), (held, held_labels) = uncertain_texts(2000, 0, several), uncertain_texts(2000, 1, several)
    if kind == "with offsets":
        y = np.array([[f"c{label}" in own for label in range(8)] for own in labels])
        return StarSpaceClassifier(**REPEATABLE).fit(texts, y).model_
    if kind in ("one", "several"):
        model = embedgpu.train(texts, labels=labels, loss="fullSoftmax", **REPEATABLE)
    else:
        model = embedgpu.supervised(texts, labels=labels, loss=kind.split()[-1], lr=0.3, **REPEATABLE)
    return model if kind in ("softmax", "ova", "hs") else model.calibrated(held, labels=held_labels)


def assert_calibrated(model, several, most=0.04):
    texts, labels = uncertain_texts(6000, 2, several)
    chances, truth = model.predict_proba(texts), indicators(model, labels)
    best = np.arange(len(texts)), chances.argmax(axis=1)
    assert calibration_error(chances, truth) < most and calibration_error(chances[best], truth[best]) < most
    assert chances.sum(axis=1).mean() == pytest.approx(2 if several else 1, rel=0.05)
    assert best[1].tolist() == model.predict(texts, k=1).indices[:, 0].tolist()


@pytest.mark.parametrize("kind", ["one", "several", "calibrated hs", "calibrated ns"])
def test_calibrated_probabilities_come_true_as_often_as_they_say(kind):
    assert_calibrated(model_of(kind), several=kind == "several")


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("objective", ["starspace", "supervised"])
def test_tune_calibrates_the_model_that_it_trains_on_everything(objective, several):
    texts, labels = uncertain_texts(8000, 0, several)
    model = embedgpu.tune(texts, labels, objective=objective, trials=1, epoch=5, bucket=2000, **REPEATABLE)
    assert model.is_calibrated
    assert_calibrated(model, several)


@pytest.mark.parametrize("keywords", [{}, {"objective": "supervised", "model_size": "30k", "bucket": 2000}])
@pytest.mark.parametrize("has_validation", [False, True])
def test_tune_calibrates_with_validation_data_and_within_a_size(keywords, has_validation):
    held, labels = uncertain_texts(2000, 1)
    validation = {"validation_data": held, "validation_labels": [["new"], *labels[1:]]} if has_validation else {}
    settings = {"epoch": 5, "bucket": 2000, **REPEATABLE, **keywords, **validation}
    embedgpu.tune(*uncertain_texts(8000, 0), trials=1, **settings).save("m")
    assert_calibrated(embedgpu.load("m"), several=False)
    assert not keywords or Path("m").stat().st_size <= 30_000


@pytest.mark.parametrize(("count", "copies"), [(40, 1), (5, 30)])
def test_too_few_different_texts_give_no_calibration(caplog, count, copies):
    texts, labels = uncertain_texts(count, 0)
    model = embedgpu.tune(texts * copies, labels * copies, trials=1, bucket=100, **REPEATABLE)
    assert not model.has_probabilities and "not calibrated. Calibrating needs 20 held-out texts" in caplog.text


def test_a_supervised_model_has_its_own_without_offset_and_table():
    for loss, link in (("softmax", functools.partial(softmax, axis=1)), ("ova", expit)):
        model = model_of(loss)
        outputs = model.rhs_table[len(model.words) : len(model.words) + len(model.labels)]
        expected = link(model.embed(QUERIES[:-2]).astype(float) @ outputs.T)
        np.testing.assert_allclose(model.predict_proba(QUERIES[:-2]), expected, rtol=1e-4)
    chances, found = model_of("hs").predict_proba(QUERIES[:-2]), model_of("hs").predict(QUERIES[:-2], k=-1)
    np.testing.assert_allclose(chances.sum(axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(np.take_along_axis(chances, found.indices, 1), found.scores, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_a_text_without_a_known_word_gets_the_labels_shares(kind):
    model = model_of(kind)
    shares = model.counts[len(model.words) :] / 2000
    np.testing.assert_allclose(model.predict_proba(["unseen", "", None]), [shares] * 3, rtol=0.03)
    assert model.predict_proba([]).shape == (0, 8)


@pytest.mark.parametrize("kind", KINDS)
def test_every_way_of_asking_gives_the_same(kind, device):
    model = model_of(kind)
    chances = model.predict_proba(QUERIES, device=device)
    assert (chances.shape, chances.dtype) == ((len(QUERIES), 8), np.float32)
    np.testing.assert_allclose(np.vstack([model.predict_proba(text) for text in QUERIES]), chances, atol=1e-5)
    for texts, k in ((QUERIES, 1), (QUERIES, -1), (QUERIES[-9:], 3), (QUERIES, 0)):
        found = model.predict(texts, k, threshold=0.3, probabilities=True, device=device)
        own = chances[-len(texts) :]
        expected = -np.sort(-own, axis=1)[:, : found.scores.shape[1]]
        expected[(expected < 0.3) | ~found.known[:, None]] = np.nan
        np.testing.assert_allclose(found.scores, expected, atol=1e-5)
        listed = np.where(found.indices >= 0, np.take_along_axis(own, found.indices, 1), np.nan)
        np.testing.assert_allclose(listed, expected, atol=1e-5)
        assert found.known.tolist() == [True] * (len(texts) - 2) + [False] * 2


@pytest.mark.parametrize("kind", ["one", "several"])
def test_an_excluded_label_leaves_the_others_probabilities_as_they_are(kind, device):
    ask = functools.partial(model_of(kind).predict, ["w1 w40"], -1, labels=[["c0"]], probabilities=True, device=device)
    whole, rest = ask(), ask(exclude_input=True)
    np.testing.assert_allclose(rest.scores[0, :-1], whole.scores[whole.labels != "c0"], atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_classify_uses_them(cli, kind, device):
    model = model_of(kind)
    model.save("m")
    chances, lines = model.predict_proba(QUERIES[:-2]), "\n".join(QUERIES).encode() + b"\n"
    rows = [line.split("\t") for line in cli(f"classify m -device {device}", stdin=lines).out.decode().splitlines()]
    assert [label for label, _ in rows] == [*(str(model.labels[best]) for best in chances.argmax(axis=1)), "", ""]
    np.testing.assert_allclose([float(score) for _, score in rows[:-2]], chances.max(axis=1), atol=1e-4)
    kept = cli(f"classify m -keep {model.labels[1]} -threshold 0.15 -device {device}", stdin=lines).out.decode()
    assert kept.splitlines() == [QUERIES[row] for row in np.flatnonzero(chances[:, 1] >= 0.15)] != []


@pytest.mark.parametrize("estimator", [StarSpaceClassifier, FastTextClassifier])
@pytest.mark.parametrize("several", [False, True])
def test_an_estimators_model_has_its_probabilities(estimator, several):
    texts, labels = uncertain_texts(500, 0, several)
    y = np.array([[f"c{label}" in own for label in range(1, 8)] for own in labels])  # Some rows have no class.
    fitted = estimator(**REPEATABLE).fit(texts, y if several else y.argmax(axis=1))
    fitted.model_.save("m.safetensors")
    model = embedgpu.load("m.safetensors")
    columns = [model.labels.index(label) for label in fitted.classes_]
    np.testing.assert_allclose(model.predict_proba(QUERIES)[:, columns], fitted.predict_proba(QUERIES), atol=1e-6)


def test_a_threshold_on_the_other_scores_is_pointed_out(cli, caplog):
    model = pickle.loads(pickle.dumps(model_of("one")))
    similarities = model.predict(QUERIES, threshold=0.3, probabilities=False).scores
    assert not caplog.text
    for _ in range(2):
        np.testing.assert_array_equal(model.predict(QUERIES, threshold=0.3).scores, similarities)
    assert caplog.text.count("pass probabilities=True") == 1
    model.save("m")
    Path("test.txt").write_text(as_lines(*uncertain_texts(20, 0)))
    for command in ("predict m test.txt", "test m test.txt -allMetrics 1"):
        assert "uncalibrated" in cli(f"{command} -threshold 0.5").err and "uncalibrated" not in cli(command).err


def test_a_model_without_true_probabilities_says_how_to_get_them():
    texts, labels = uncertain_texts(50, 0, several=True)
    for model, message in (
        (embedgpu.train(texts, labels=labels, dim=4), "similarities.*`tune`.*`calibrated`"),
        (embedgpu.supervised(texts, labels=labels, dim=4, loss="ns"), "-loss ns.*`tune`"),
        (embedgpu.train(labels=labels, dim=4, train_mode=1), "gives labels to texts"),
    ):
        assert not model.has_probabilities
        with pytest.raises(embedgpu.SettingsError, match=message):
            model.predict_proba(texts)
        with pytest.raises(embedgpu.SettingsError, match=message):
            model.predict(texts, probabilities=True)
        with pytest.raises(embedgpu.SettingsError, match=message):
            model.evaluate(texts, labels=labels, probabilities=True)
    with pytest.raises(embedgpu.SettingsError, match="no candidates"):
        model_of("one").predict(texts, candidates=["c0"], probabilities=True)
    with pytest.raises(embedgpu.DataError, match="needs 20 held-out texts"):
        model_of("one").calibrated(texts[:5], labels=labels[:5])


@pytest.mark.parametrize(("kind", "name"), [("several", "m"), ("one", "m.safetensors"), ("calibrated ns", "m.bin")])
def test_a_calibration_is_stored(cli, kind, name):
    model = model_of(kind)
    model.save(name)
    cli(f"export {name} again.safetensors")
    for same in (embedgpu.load(name), embedgpu.load("again.safetensors"), pickle.loads(pickle.dumps(model))):
        assert same.is_calibrated
        np.testing.assert_allclose(same.predict_proba(QUERIES), model.predict_proba(QUERIES), atol=1e-5)


@pytest.mark.parametrize("change", [{"factors": "AACAPw=="}, {"priors": ""}, {"offsets": "?"}, {"multilabel": 0}])
def test_a_damaged_calibration_is_refused(change):
    model_of("one").save("m")
    table, start, text = Path("m").read_bytes().rpartition(b"\nembedgpu ")
    description = json.loads(text) | {"version": 1}  # That version needs no checksum.
    del description["checksum"]
    description["calibration"] |= change
    Path("m").write_bytes(table + start + json.dumps(description).encode())
    with pytest.raises(embedgpu.ModelFileError, match="its calibration is damaged"):
        embedgpu.load("m")


def test_a_calibration_that_no_longer_holds_is_dropped(caplog):
    model, (texts, labels) = model_of("one"), uncertain_texts(50, 0)
    model.save("m")
    assert embedgpu.load("m", thread=1, seed=4).is_calibrated
    assert not embedgpu.load("m", normalize_text=True).is_calibrated and "calibration is not used" in caplog.text
    for start in (model, "m"):
        for more in (labels, [["new"], *labels[1:]]):
            assert not embedgpu.train(texts, labels=more, init_model=start).is_calibrated


def test_applying_a_calibration_needs_no_scipy():
    model_of("several").save("m")
    program = (
        "import sys; sys.modules['scipy'] = None; import embedgpu; print(embedgpu.load('m').predict_proba('w1')[0, 0])"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    assert float(printed) == pytest.approx(model_of("several").predict_proba("w1")[0, 0], abs=1e-5)
