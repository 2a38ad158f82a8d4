"""From scores to probabilities that come true as often as they say. A few factors are fitted on held-out texts."""

from typing import NamedTuple

import numpy as np

_RIDGE = 0.01  # It keeps the factors finite where the held-out texts are all right.
_NEWTON_STEPS = 50
_OFFSET_ROUNDS = 10
_IMAGINED_TEXTS = 20  # Of each class, for which no offset is needed. They keep a rare class's offset near 0.


class Calibration(NamedTuple):
    factors: np.ndarray
    priors: np.ndarray  # Each class's share of the texts.
    offsets: np.ndarray  # Each class's own term.
    is_multilabel: bool  # Each class then has a probability of its own. Otherwise a text's add up to 1.

    def _terms(self, scores: np.ndarray) -> np.ndarray:
        """Shape (terms, texts, classes). Sampled negatives leave a class's frequency out of its scores."""
        frequency = np.log(self.priors + 1e-9)
        more = [scores.max(axis=1, keepdims=True), np.ones(1)] if self.is_multilabel else []
        return np.array(np.broadcast_arrays(scores, frequency, *more), float)

    def _chances(self, terms: np.ndarray) -> np.ndarray:
        logits = np.tensordot(self.factors, terms, 1) + self.offsets
        log_mass = np.logaddexp(0, logits) if self.is_multilabel else np.logaddexp.reduce(logits, 1, keepdims=True)
        return np.exp(logits - log_mass)

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        return self._chances(self._terms(scores))

    def _loss(self, terms: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> float:
        chances = self._chances(terms)
        right = np.where(truth, chances, 1 - chances if self.is_multilabel else 1)
        return _RIDGE / 2 * self.factors @ self.factors - weights @ np.log(right + 1e-300).sum(axis=1)

    @classmethod
    def fitted(
        cls, scores: np.ndarray, truth: np.ndarray, weights: np.ndarray, priors: np.ndarray, is_multilabel: bool
    ) -> "Calibration":
        """`truth` is a boolean matrix like `scores`."""
        best = cls(np.zeros(4 if is_multilabel else 2), priors, np.zeros(len(priors)), is_multilabel)
        terms = best._terms(scores)
        best = best._with_best_factors(terms, truth, weights)
        for _ in range(_OFFSET_ROUNDS):  # Each class should be expected as often as it occurs.
            expected = weights @ best._chances(terms) + _IMAGINED_TEXTS * np.exp(best.offsets)
            best = best._replace(offsets=best.offsets + np.log((weights @ truth + _IMAGINED_TEXTS) / expected))
        return best._with_best_factors(terms, truth, weights)

    def _with_best_factors(self, terms: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> "Calibration":
        """By Newton's method."""
        best, is_multilabel, loss = self, self.is_multilabel, self._loss(terms, truth, weights)
        for _ in range(_NEWTON_STEPS):
            chances = best._chances(terms)
            slope = np.einsum("atc,tc->a", terms, weights[:, None] * (chances - truth)) + _RIDGE * best.factors
            centred = terms if is_multilabel else terms - (terms * chances).sum(axis=2, keepdims=True)
            spread = weights[:, None] * chances * (1 - chances if is_multilabel else 1)
            step = np.linalg.solve(
                np.tensordot(centred * spread, centred, ([1, 2], [1, 2])) + _RIDGE * np.eye(len(slope)), slope
            )
            trials = (best._replace(factors=best.factors - step / 2**halvings) for halvings in range(20))
            if not (better := next((each for each in trials if each._loss(terms, truth, weights) < loss - 1e-6), None)):
                break
            best, loss = better, better._loss(terms, truth, weights)
        return best
