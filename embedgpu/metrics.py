"""The numbers that a test gives."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from embedgpu.exclusions import Exclusions

Label = str | int


@dataclass(frozen=True)
class LabelScores:
    """One label's scores, when each example is given its k best candidates."""

    precision: float
    recall: float
    f1: float
    support: int


@dataclass(frozen=True)
class Metrics:
    """Hits, mean rank and MRR are about one drawn answer per example. The rest are about all its true answers."""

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


def hits_among(top_ids: np.ndarray, truth: Exclusions, candidates: int) -> np.ndarray:
    """Which entries of each query's listing are true."""
    owners = np.repeat(np.arange(len(top_ids)), np.diff(truth.starts))
    listed = np.arange(len(top_ids))[:, None] * candidates + top_ids
    return np.isin(listed, owners * candidates + truth.ids) & (top_ids >= 0)


def label_scores(
    top_ids: np.ndarray, hits: np.ndarray, truth: Exclusions, name_of: Callable[[int], Label]
) -> dict[Label, LabelScores]:
    """For every label that is true or predicted somewhere."""
    size = 1 + max(top_ids.max(initial=0), truth.ids.max(initial=0))
    predicted, correct, support = (
        np.bincount(ids, minlength=size).tolist() for ids in (top_ids[top_ids >= 0], top_ids[hits], truth.ids)
    )
    return {
        name_of(label): LabelScores(right / max(1, given), right / max(1, true), 2 * right / (given + true), true)
        for label, (given, right, true) in enumerate(zip(predicted, correct, support, strict=True))
        if given or true
    }
