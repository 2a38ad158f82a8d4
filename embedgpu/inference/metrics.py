"""The numbers that a test gives."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from embedgpu.core.lists import Lists

Label = str | int


@dataclass(frozen=True)
class LabelScores:
    """One label's scores, when each example is given its k best candidates."""

    __module__ = "embedgpu"  # Pickles name the public path.
    precision: float
    recall: float
    f1: float
    support: int


@dataclass(frozen=True)
class Metrics:
    """Hits, mean rank and MRR are about one drawn answer per example. The rest are about all its true answers."""

    __module__ = "embedgpu"  # Pickles name the public path.
    hit_at_1: float
    hit_at_10: float
    hit_at_20: float
    hit_at_50: float
    mean_rank: float
    mrr: float
    examples: int
    k: int | None = None
    precision_at_k: float | None = None  # None if no true answer is among the candidates.
    recall_at_k: float | None = None
    per_label: dict[Label, LabelScores] = field(default_factory=dict, repr=False)

    @classmethod
    def of_ranks(cls, ranks: np.ndarray) -> "Metrics":
        hit_at_1, hit_at_10, hit_at_20, hit_at_50 = (float(np.mean(ranks <= k)) for k in (1, 10, 20, 50))
        return cls(
            hit_at_1, hit_at_10, hit_at_20, hit_at_50, float(ranks.mean()), float(np.mean(1 / ranks)), len(ranks)
        )


class TopCounts:
    """Compares the examples' best candidates with their true answers, some examples at a time."""

    def __init__(self, kinds: np.ndarray, truth: Lists) -> None:
        """`kinds` has a number for each candidate, which equal ones share. `truth` lists each example's, once each."""
        self._kinds, self._truth = kinds, truth
        self._predicted, self._correct = np.zeros((2, len(kinds)), np.int64)
        self.found = 0  # True answers that were listed. A document that stands twice among the candidates is one.

    def add(self, examples: slice, top_ids: np.ndarray) -> None:
        starts, size = self._truth.starts[examples.start : examples.stop + 1], len(self._kinds)
        true = np.repeat(np.arange(len(top_ids)), np.diff(starts)) * size + self._truth.items[starts[0] : starts[-1]]
        ids = top_ids[top_ids >= 0]
        listed = np.nonzero(top_ids >= 0)[0] * size + self._kinds[ids]
        hits = np.isin(listed, true)
        self._predicted += np.bincount(ids, minlength=size)
        self._correct += np.bincount(ids[hits], minlength=size)
        self.found += len(np.unique(listed[hits]))

    @property
    def precision(self) -> float:
        return float(self._correct.sum() / max(1, self._predicted.sum()))

    def label_scores(self, name_of: Callable[[int], Label]) -> dict[Label, LabelScores]:
        """For every candidate that is true or predicted somewhere."""
        support = np.bincount(self._truth.items, minlength=len(self._kinds))[self._kinds]
        counts = zip(self._predicted.tolist(), self._correct.tolist(), support.tolist(), strict=True)
        return {
            name_of(label): LabelScores(right / max(1, given), right / max(1, true), 2 * right / (given + true), true)
            for label, (given, right, true) in enumerate(counts)
            if given or true
        }
