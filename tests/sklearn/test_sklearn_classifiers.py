"""Probabilities and several labels, for both of the scikit-learn classifiers."""

import copy
import pickle

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score

import embedgpu
from embedgpu.sklearn import FastTextClassifier, StarSpaceClassifier, StarSpaceTransformer


@pytest.fixture(params=[StarSpaceClassifier, FastTextClassifier])
def estimator(request, device):
    return request.param(dim=16, epoch=10, lr=0.05 if request.param is StarSpaceClassifier else 0.5, device=device)


def noisy_texts(count, seed):
    """A cue word names the class in most texts. The other words are rare noise, which a model learns by heart."""
    generator = np.random.default_rng(seed)
    y = generator.choice(3, count, p=[0.7, 0.2, 0.1])
    cues = np.where(generator.random(count) < 0.6, y, generator.integers(3, size=count))
    noise = generator.integers(25_000, size=(count, 3))
    return [f"cue{cue} {' '.join(map(str, words))}" for cue, words in zip(cues, noise, strict=True)], np.array(
        [*"abc"]
    )[y]


def test_probabilities_come_true_as_often_as_they_say(estimator):
    if isinstance(estimator, StarSpaceClassifier):  # On labels this noisy, a hinge's scores follow no smooth curve.
        estimator.set_params(loss="fullSoftmax", epoch=3)
    estimator.fit(*noisy_texts(25_000, 0))
    texts, y = noisy_texts(20_000, 1)
    chances, truth = estimator.predict_proba(texts), y[:, None] == estimator.classes_
    np.testing.assert_allclose(chances.sum(axis=1), 1)
    for part in np.array_split(np.argsort(chances.ravel()), 4):
        assert chances.ravel()[part].mean() == pytest.approx(truth.ravel()[part].mean(), abs=0.04)
    assert -np.log(chances[truth]).mean() < 0.76  # The classes' shares alone give 0.80.
    np.testing.assert_allclose(estimator.predict_proba(["unseen"]), [[0.7, 0.2, 0.1]], atol=0.02)
    loaded = pickle.loads(pickle.dumps(estimator))  # It chooses its own device, whose rounding may differ.
    np.testing.assert_allclose(loaded.predict_proba(texts), chances, rtol=0 if estimator.device == "cpu" else 1e-5)


@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_several_labels_for_a_text(estimator, form):
    y = np.random.default_rng(0).random((1500, 5)) < 0.3
    y[:, 4], y[~y[:, :4].any(axis=1), 0] = False, True
    texts = [" ".join(f"topic{label}" for label in np.flatnonzero(row)) for row in y]
    fitted = clone(estimator).fit(texts[:1000], form(y[:1000].astype(int)))
    assert fitted.classes_.tolist() == [0, 1, 2, 3, 4]
    predicted = fitted.predict(texts[1000:])
    assert f1_score(y[1000:], predicted, average="micro") > 0.9 and not predicted[:, 4].any()
    np.testing.assert_array_equal(fitted.decision_function(texts[1000:]) > 0, predicted)


def test_a_handful_of_texts_is_enough(estimator):
    estimator.set_params(epoch=100).fit(["good fine", "bad awful"] * 3, ["yes", "no"] * 3, sample_weight=[1, 2] * 3)
    assert estimator.predict(["good", "awful"]).tolist() == ["yes", "no"]
    assert estimator.predict_proba(["good", "awful"]).argmax(axis=1).tolist() == [1, 0]


def overlapping_texts(count, classes=10, seed=0):
    """Neighbouring classes share most of their words, so that no model is sure."""
    generator = np.random.default_rng(seed)
    y = generator.integers(0, classes, count)
    words = ([*generator.integers(20 * c, 20 * c + 60, 3), *generator.integers(0, 300, 4)] for c in y)
    return [" ".join(f"w{word}" for word in text) for text in words], y


def confidence_gap(fitted, texts, y):
    chances = fitted.predict_proba(texts)
    return chances.max(axis=1).mean() - (fitted.classes_[chances.argmax(axis=1)] == y).mean()


@pytest.mark.parametrize("classes", [2, 10])
def test_one_model_gives_classes_scores_and_probabilities(estimator, classes):
    texts, y = overlapping_texts(1500, classes)
    weights = 1 + 3 * (y == 1)
    estimator.fit(texts[:1000], y[:1000], sample_weight=weights[:1000])
    queries = [*texts[1000:], "", "unseen"]
    predicted, scores = estimator.predict(queries), estimator.decision_function(queries)
    np.testing.assert_array_equal(estimator.predict_proba(queries).argmax(axis=1), predicted)
    np.testing.assert_array_equal(scores > 0 if classes == 2 else scores.argmax(axis=1), predicted)
    uncalibrated = estimator.model_.predict(texts[1000:], k=1).labels[:, 0]
    before = np.average(uncalibrated == y[1000:], weights=weights[1000:])
    assert estimator.score(texts[1000:], y[1000:], weights[1000:]) > before - 0.03
    assert len(pickle.dumps(estimator)) < 1.5 * len(pickle.dumps(estimator.model_))


def test_calibration_allows_for_the_steps_that_the_held_out_texts_add():
    """This short a run is still taking off, so a fifth more texts make its scores several times as large."""
    texts, y = overlapping_texts(4500)
    fitted = FastTextClassifier(dim=32, thread=1, device="cpu").fit(texts[:2500], y[:2500])
    assert abs(confidence_gap(fitted, texts[2500:], y[2500:])) < 0.1


@pytest.mark.parametrize(("distinct", "copies"), [(80, 1), (300, 3)])
def test_few_texts_and_copies_give_no_false_confidence(estimator, distinct, copies):
    generator = np.random.default_rng(0)
    texts = [" ".join(f"w{word}" for word in generator.integers(0, 600, 8)) for _ in range(distinct + 1000)]
    y = generator.integers(0, 4, len(texts))
    spellings = [" ".join(generator.permutation(text.split())) for text in texts[:distinct] * copies]
    estimator.set_params(epoch=50).fit(spellings, np.tile(y[:distinct], copies))
    assert confidence_gap(estimator, texts[distinct:], y[distinct:]) < 0.15
    assert estimator.score(texts[:distinct], y[:distinct]) > 0.9


def texts_mostly_without_a_class():
    generator = np.random.default_rng(0)
    toxic = generator.random(1500) < 0.2
    y = np.stack([toxic, toxic & (generator.random(1500) < 0.5), toxic & (generator.random(1500) < 0.2)], axis=1)
    marks = ([f"{'tih'[c]}{word}" for c in np.flatnonzero(row) for word in generator.integers(10, size=2)] for row in y)
    return [" ".join([*own, *map(str, generator.integers(300, size=8))]) for own in marks], y.astype(int)


@pytest.mark.parametrize(
    "classifier",
    [FastTextClassifier(loss=loss, lr=0.5) for loss in ("ova", "softmax", "ns", "hs")]
    + [StarSpaceClassifier(lr=0.05)]
    + [StarSpaceClassifier(loss=loss, temperature=0.1) for loss in ("softmax", "fullSoftmax")],
    ids=lambda each: f"{type(each).__name__}-{each.loss}",
)
def test_rows_without_a_class_are_negatives_for_every_class(classifier, device, caplog):
    texts, y = texts_mostly_without_a_class()
    classifier = clone(classifier).set_params(dim=16, epoch=20, device=device).fit(texts[:1000], y[:1000])
    assert roc_auc_score(y[1000:, 0], classifier.predict_proba(texts[1000:])[:, 0]) > 0.95
    assert classifier.predict(texts[1000:])[y[1000:, 0] == 0].mean() < 0.02
    assert "skipped" not in caplog.text


def test_the_transformer_learns_from_rows_without_a_class():
    texts, y = texts_mostly_without_a_class()
    vectors = StarSpaceTransformer(dim=16, lr=0.05).fit(texts[:1000], y[:1000]).transform(texts)
    assert LogisticRegression().fit(vectors[:1000], y[:1000, 0]).score(vectors[1000:], y[1000:, 0]) > 0.95


def test_a_target_without_any_class_is_refused(estimator):
    with pytest.raises(embedgpu.DataError, match="No row of y has a class"):
        estimator.fit(["a", "b"], np.zeros((2, 3), int))


def test_the_pickle_of_a_fitted_estimator_holds_no_path(tmp_path):
    texts, y = ["good fine", "bad awful"] * 3, [0, 1] * 3
    path = tmp_path / "secret.vec"
    embedgpu.supervised(texts, labels=y, dim=4).save(path)
    estimator = FastTextClassifier(dim=4, pretrained_vectors=path)
    assert pickle.loads(pickle.dumps(estimator)).pretrained_vectors == path
    stored = pickle.dumps(estimator.fit(texts, y))
    assert b"secret" not in stored and copy.deepcopy(estimator).pretrained_vectors == path
    with pytest.raises(embedgpu.SettingsError, match=r"set_params\(pretrained_vectors"):
        pickle.loads(stored).fit(texts, y)


def test_a_newer_pickle_asks_for_an_upgrade():
    with pytest.raises(embedgpu.ModelFileError, match="Upgrade"):
        StarSpaceClassifier().__setstate__(StarSpaceClassifier().__getstate__() | {"_pickle_version": 99})


def test_data_that_suffices_for_the_model_suffices_for_its_calibration():
    classes = np.arange(60) % 2
    texts = [f"class{label} own{number}" for number, label in enumerate(classes)]
    estimator = StarSpaceClassifier(min_count_label=30, dim=8, thread=1).fit(texts, classes)
    assert (estimator.predict_proba(texts).argmax(axis=1) == classes).all()
