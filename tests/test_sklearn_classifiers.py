"""Probabilities and several labels, for both of the scikit-learn classifiers."""

import pickle

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.metrics import f1_score

from embedgpu.sklearn import FastTextClassifier, StarSpaceClassifier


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
    copy = pickle.loads(pickle.dumps(estimator))  # It chooses its own device, whose rounding may differ.
    np.testing.assert_allclose(copy.predict_proba(texts), chances, rtol=0 if estimator.device == "cpu" else 1e-5)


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
