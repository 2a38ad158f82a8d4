"""From a model's scores to probabilities that come true as often as they say. `evaluation.calibration` fits them."""

from typing import NamedTuple

import numpy as np

# The places of the factors. With one label a text, there are only the first two.
SCORE, LOG_PRIOR, BEST_SCORE, CONSTANT, LEAD, IS_BEST, CURVE = range(7)
KNOTS = 8  # Of the curve.
MOST_FACTORS = CURVE + 2 * KNOTS
_FACTOR_COUNTS = {False: BEST_SCORE, True: MOST_FACTORS}  # By `is_multilabel`.
_LEAST_PRIOR = 1e-12


def log_priors(priors: np.ndarray) -> np.ndarray:
    return np.log(priors + 1e-9)


def two_best(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two columns: each row's highest score, and its second."""
    if scores.shape[1] == 1:
        return scores, scores
    highest = np.partition(scores, -2, axis=1)
    return highest[:, -1:], highest[:, -2:-1]


class Calibration(NamedTuple):
    """A label's logit is a weighted sum of terms, plus its offset.

    The terms are its score and the log of its prior, which sampled negatives leave out of a score. With several labels
    a text, they are also the text's best score, 1, the label's lead over all others, and whether it has one. A rising
    curve of the score is then added, since the odds grow far more slowly among high scores than among low ones.
    """

    factors: np.ndarray  # Those of the terms, then the curve's knots, then its heights. Old pickles end before `LEAD`.
    priors: np.ndarray  # Each label's share of the texts.
    offsets: np.ndarray  # Empty if all are 0.
    is_multilabel: bool  # Each label then has a probability of its own. Otherwise a text's add up to 1.

    @classmethod
    def plain(cls, priors: np.ndarray, *, is_multilabel: bool) -> "Calibration":
        """It takes the scores for logits."""
        factors = np.zeros(_FACTOR_COUNTS[is_multilabel], np.float32)
        factors[SCORE] = 1
        return cls(factors, priors.astype(np.float32), np.empty(0, np.float32), is_multilabel)

    @property
    def _curve(self) -> np.ndarray:
        """Two rows: the knots and the heights."""
        return self.factors[CURVE:].reshape(2, -1)

    def is_valid_for(self, label_count: int) -> bool:
        return bool(
            len(self.factors) == _FACTOR_COUNTS[self.is_multilabel]
            and len(self.priors) == label_count > 0
            and len(self.offsets) in (0, label_count)
            and np.isfinite(np.concatenate([self.factors, self.offsets])).all()
            and self.factors[SCORE] > 0
            and (self.factors[LEAD:CURVE] >= 0).all()
            and (np.diff(self._curve) >= 0).all()
            and ((self.priors >= 0) & (self.priors <= 1)).all()
        )

    @property
    def keeps_order(self) -> bool:
        """Whether a text's labels have the order of their scores."""
        return not (self.factors[LOG_PRIOR] or len(self.offsets))

    def logits(self, scores: np.ndarray) -> np.ndarray:
        """In float64. `scores` has a row a text, and a column a label.

        If it `keeps_order` and `is_multilabel`, some of each text's labels will do, among which are the best two.
        """
        factors, scores = self.factors.tolist(), scores.astype(float)
        logits = factors[SCORE] * scores
        if factors[LOG_PRIOR]:
            logits += factors[LOG_PRIOR] * log_priors(self.priors)
        if len(self.offsets):
            logits += self.offsets
        if self.is_multilabel and any(factors[BEST_SCORE:]):
            best, second = two_best(scores)
            logits += factors[BEST_SCORE] * best + factors[CONSTANT]
            if len(factors) > LEAD:
                logits += np.where(scores > second, factors[LEAD] * (scores - second) + factors[IS_BEST], 0)
                logits += np.interp(scores, *self._curve)
        return logits

    def logits_of_texts(self, scores: np.ndarray, known: np.ndarray) -> np.ndarray:
        """Like `logits`. A text that is not `known` gets those of the priors."""
        logits = self.logits(scores)
        if not known.all():
            priors = self.priors.astype(float).clip(_LEAST_PRIOR, 1 - _LEAST_PRIOR)
            logits[~known] = np.log(priors / (1 - priors) if self.is_multilabel else priors)
        return logits

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        if self.is_multilabel:
            return 1 / (1 + np.exp(np.minimum(-logits, 700)))  # More would overflow.
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        powers /= powers.sum(axis=1, keepdims=True)
        return powers
