"""What a threshold on the probabilities does to precision and recall."""

import bisect
import math
from typing import NamedTuple

import numpy as np

from embedgpu.config.specs import suggestion
from embedgpu.core.model_data import Label
from embedgpu.errors import SettingsError

# A test notes a text's labels from this probability up. If they add up to 1, there are at most so many.
LEAST_PROBABILITY, MOST_LABELS = 0.02, 50
OUTCOME = np.dtype([("label", np.int32), ("probability", np.float32), ("is_true", bool), ("is_best", bool)])
_ROUNDING = 2e-6  # Two devices may give probabilities that differ by so much.


class Curve(NamedTuple):
    """A point for each probability that occurs, from the lowest up. What reaches a threshold is predicted."""

    precisions: np.ndarray
    recalls: np.ndarray
    thresholds: np.ndarray

    def point_with(self, precision: float) -> int | None:
        """That with the most recall, among those that reach the precision."""
        reaching = np.flatnonzero(self.precisions >= precision)
        return int(reaching[0]) if len(reaching) else None

    def round_threshold(self, point: int) -> float:
        """A short number that lets the same predictions pass."""
        exact = float(self.thresholds[point])
        lower = float(self.thresholds[point - 1]) if point else LEAST_PROBABILITY
        for digits in range(3, 7):
            rounded = math.floor((exact - _ROUNDING) * 10**digits) / 10**digits
            if rounded > lower + _ROUNDING:
                return rounded
        return exact


class Outcomes(NamedTuple):
    """The likely labels of a test's texts."""

    pairs: np.ndarray  # An `OUTCOME` for each pair of a text and a label, in the order of the labels.
    numbers: dict[Label, int]  # Of the model's labels, and then of the true labels that it lacks.
    support: np.ndarray  # For each number, the texts that have this label.
    texts: int  # That have a label.
    prefix: str  # A label may be named without it.

    def _number(self, label: Label) -> int:
        for name in (label, f"{self.prefix}{label}"):
            if name in self.numbers:
                return self.numbers[name]
        raise SettingsError(f"There is no label {label!r}.{suggestion(str(label), map(str, self.numbers))}")

    def curve(self, label: Label | None, *, every_label: bool) -> Curve:
        """For one label, for all labels of each text, or else for its best."""
        if label is not None:
            if every_label:
                raise SettingsError("Give a label or every_label, not both.")
            number, labels = self._number(label), self.pairs["label"]
            pairs = self.pairs[bisect.bisect_left(labels, number) : bisect.bisect_right(labels, number)]
            wanted = self.support[number]
        elif every_label:
            pairs, wanted = self.pairs, self.support.sum()
        else:
            pairs, wanted = self.pairs[self.pairs["is_best"]], self.texts
        thresholds, points, counts = np.unique(pairs["probability"], return_inverse=True, return_counts=True)
        right = np.cumsum(np.bincount(points[pairs["is_true"]], minlength=len(counts))[::-1])[::-1]
        predicted = np.cumsum(counts[::-1])[::-1]
        return Curve(right / predicted, right / max(1, wanted), thresholds)
