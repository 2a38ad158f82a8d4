"""From scores to probabilities that come true as often as they say. A few factors are fitted on held-out texts."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_softmax

_RIDGE = 0.01  # It keeps the factors finite where the held-out texts are all right.
_OFFSET_RIDGE = 10  # It keeps a rare class's offset near 0.
_LEAST_FACTOR = 1e-3  # Of scores with a spread of 1. A higher score never gives a lower probability.
_EVIDENCE = 3  # Nats by which further terms must lower the loss, beyond what they would by chance.


class HeldOut(NamedTuple):
    """What a model made of texts that it was not trained on. Each matrix has a row a text and a column a class."""

    scores: np.ndarray
    truth: np.ndarray
    weights: np.ndarray  # One for each text.


class Calibration(NamedTuple):
    """A class's logit is a weighted sum of terms, of which its score is the first, plus its offset."""

    factors: np.ndarray
    priors: np.ndarray  # Each class's share of the texts.
    offsets: np.ndarray
    is_multilabel: bool  # Each class then has a probability of its own. Otherwise a text's add up to 1.

    def logits(self, scores: np.ndarray) -> np.ndarray:
        terms = _terms(scores, self.priors, self.is_multilabel)
        return sum((factor * term for factor, term in zip(self.factors, terms, strict=True)), start=self.offsets)

    @classmethod
    def fitted(cls, held: HeldOut, priors: np.ndarray, *, is_multilabel: bool, may_reorder: bool) -> "Calibration":
        """The likeliest calibration of the held-out texts.

        With one class for each text, a temperature alone keeps the order of the classes. Their frequencies and their
        offsets can change it, so they are used only if `may_reorder`, and only where they clearly help.
        """
        spread = spread_of(held.scores, is_multilabel=is_multilabel)
        problem = _Regression(held._replace(scores=held.scores / spread), priors, is_multilabel)
        factor_count, classes = len(problem.terms), len(priors)
        if is_multilabel:
            best, _ = problem.solve(free=factor_count + classes)
        else:
            best, lowest = problem.solve(free=1)
            if may_reorder:
                for free, by_chance in ((factor_count, 0), (factor_count + classes, classes / 2)):
                    solution, loss = problem.solve(free=free)
                    if loss < lowest - by_chance - _EVIDENCE:
                        best, lowest = solution, loss
        factors, offsets = np.split(best, [factor_count])
        factors[::2] /= spread  # The terms that are scores.
        return cls(factors, priors, offsets, is_multilabel)


def spread_of(scores: np.ndarray, *, is_multilabel: bool) -> float:
    """The standard deviation of scores, or 1 if they are all equal. A softmax sees only differences within a text."""
    if not scores.size:
        return 1.0
    centred = scores if is_multilabel else scores - scores.mean(axis=1, keepdims=True)
    return float(centred.std()) or 1.0


def _terms(scores: np.ndarray, priors: np.ndarray, is_multilabel: bool) -> list[np.ndarray]:
    """Each broadcasts to the shape of `scores`. Sampled negatives leave a class's frequency out of its scores."""
    terms = [scores.astype(float), np.log(priors + 1e-9)]
    if is_multilabel:
        terms += [terms[0].max(axis=1, keepdims=True), np.ones(1)]
    return terms


class _Regression:
    """A logistic regression whose parameters are the factors, followed by the offsets."""

    def __init__(self, held: HeldOut, priors: np.ndarray, is_multilabel: bool) -> None:
        self._held, self._priors, self._is_multilabel = held, priors, is_multilabel
        self.terms = _terms(held.scores, priors, is_multilabel)
        self._ridges = np.repeat([_RIDGE, _OFFSET_RIDGE], [len(self.terms), len(priors)])

    def _loss_and_gradient(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scores, truth, weights = self._held
        factors, offsets = np.split(parameters, [len(self.terms)])
        logits = Calibration(factors, self._priors, offsets, self._is_multilabel).logits(scores)
        if self._is_multilabel:
            losses, chances = np.logaddexp(0, np.where(truth, -logits, logits)), expit(logits)
        else:
            log_chances = log_softmax(logits, axis=1)
            losses, chances = np.where(truth, -log_chances, 0), np.exp(log_chances)
        errors = weights[:, None] * (chances - truth)
        gradient = np.append([(errors * term).sum() for term in self.terms], errors.sum(axis=0))
        return weights @ losses.sum(axis=1) + self._ridges @ parameters**2 / 2, gradient + self._ridges * parameters

    def solve(self, free: int) -> tuple[np.ndarray, float]:
        """The best parameters of which all but the first `free` are 0, and their loss."""
        count = len(self._ridges)
        bounds = [(_LEAST_FACTOR, None)] + [(None, None)] * (free - 1) + [(0, 0)] * (count - free)
        start = np.zeros(count)
        start[0] = 1
        found = minimize(self._loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-7)
        return found.x, found.fun
