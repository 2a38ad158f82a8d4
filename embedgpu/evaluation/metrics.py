"""The numbers that a test gives."""

from dataclasses import dataclass, field

import numpy as np

from embedgpu.core.model_data import Label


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
    """Hits, mean rank and MRR are about one drawn answer per example. The rest are about all its true answers.

    What the model cannot answer counts as missed.
    """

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
    # Means over the examples. Metrics that an earlier release pickled lack them, and still equal a new test's.
    mean_recall_at_k: float | None = field(default=None, compare=False)
    ndcg_at_k: float | None = field(default=None, compare=False)


def recalls_and_gains(hits: np.ndarray, answers: np.ndarray, k: int) -> np.ndarray:
    """The sums of the examples' recalls and NDCGs. `hits` marks the true answers in their listings of at most k."""
    discounts = 1 / np.log2(np.arange(2, 2 + max(hits.shape[1], min(k, answers.max(initial=0)))))
    ideals = np.cumsum(discounts)[answers.clip(1, k) - 1]
    return np.array([np.sum(hits.sum(axis=1) / answers.clip(1)), np.sum(hits @ discounts[: hits.shape[1]] / ideals)])
