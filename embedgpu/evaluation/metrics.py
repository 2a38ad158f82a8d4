"""The numbers that a test gives."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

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


class RankSums:
    """The ranks of the answers so far."""

    def __init__(self, candidates: int, seed: int) -> None:
        self._last_rank = candidates + 1
        self._coin = np.random.default_rng(seed)
        self._sums = np.zeros(6)
        self.examples = 0

    def add(self, better: np.ndarray, tied: np.ndarray) -> np.ndarray:
        """Take how many candidates beat each answer and tie with it, and return the ranks. A coin decides ties."""
        ranks = 1 + better + self._coin.binomial(tied, 0.5)
        self._sums += [*(np.sum(ranks <= k) for k in (1, 10, 20, 50)), ranks.sum(), np.sum(1 / ranks)]
        self.examples += len(ranks)
        return ranks

    def add_missed(self, examples: int) -> None:
        """Their answers rank after every candidate. They are no hits at any k, and add nothing to the MRR."""
        self._sums += [0, 0, 0, 0, examples * self._last_rank, 0]
        self.examples += examples

    def metrics(self) -> Metrics:
        hit_at_1, hit_at_10, hit_at_20, hit_at_50, mean_rank, mrr = (self._sums / self.examples).tolist()
        return Metrics(hit_at_1, hit_at_10, hit_at_20, hit_at_50, mean_rank, mrr, self.examples)


def recalls_and_gains(hits: np.ndarray, answers: np.ndarray, k: int) -> np.ndarray:
    """The sums of the examples' recalls and NDCGs. `hits` marks the true answers in their listings of at most k."""
    discounts = 1 / np.log2(np.arange(2, 2 + max(hits.shape[1], min(k, answers.max(initial=0)))))
    ideals = np.cumsum(discounts)[answers.clip(1, k) - 1]
    return np.array([np.sum(hits.sum(axis=1) / answers.clip(1)), np.sum(hits @ discounts[: hits.shape[1]] / ideals)])


class TopCounts(NamedTuple):
    """How the examples' best candidates compare with their true answers. The counts of several sets add up."""

    predicted: np.ndarray  # These three have a number for each candidate.
    correct: np.ndarray
    support: np.ndarray
    found: int  # True answers that were listed. A document that stands twice among the candidates is one.
    answers: int  # Also those that are not among the candidates.
    examples: int
    sums: np.ndarray  # See `recalls_and_gains`.
    unfilled: int = 0  # Places in the listings of examples that the model could not answer.

    @classmethod
    def of(
        cls, kinds: np.ndarray, truth: Lists, answers: np.ndarray, listings: Iterable[tuple[slice, np.ndarray]], k: int
    ) -> "TopCounts":
        """`kinds` has a number for each candidate, which equal ones share. `truth` lists each example's, once each.

        `answers` counts each example's true answers, also those that are no candidates.
        """
        size, found, sums = len(kinds), 0, np.zeros(2)
        predicted, correct = np.zeros((2, size), np.int64)
        for examples, top_ids in listings:
            starts = truth.starts[examples.start : examples.stop + 1]
            true = np.repeat(np.arange(len(top_ids)), np.diff(starts)) * size + truth.items[starts[0] : starts[-1]]
            ids = top_ids[top_ids >= 0]
            listed = np.nonzero(top_ids >= 0)[0] * size + kinds[ids]
            hits = np.isin(listed, true)
            predicted += np.bincount(ids, minlength=size)
            correct += np.bincount(ids[hits], minlength=size)
            first_hits = np.zeros(top_ids.shape, bool)
            first_hits.flat[np.flatnonzero(top_ids >= 0)[hits][np.unique(listed[hits], return_index=True)[1]]] = True
            found += int(first_hits.sum())
            sums += recalls_and_gains(first_hits, answers[examples], k)
        support = np.bincount(truth.items, minlength=size)[kinds]
        return cls(predicted, correct, support, found, int(answers.sum()), len(answers), sums)

    def plus(self, other: "TopCounts | None") -> "TopCounts":
        return TopCounts._make(map(operator.add, self, other)) if other else self

    @property
    def precision(self) -> float:
        return float(self.correct.sum() / max(1, self.predicted.sum() + self.unfilled))

    def label_scores(self, name_of: Callable[[int], Label]) -> dict[Label, LabelScores]:
        """For every candidate that is true or predicted somewhere."""
        counts = zip(self.predicted.tolist(), self.correct.tolist(), self.support.tolist(), strict=True)
        return {
            name_of(label): LabelScores(right / max(1, given), right / max(1, true), 2 * right / (given + true), true)
            for label, (given, right, true) in enumerate(counts)
            if given or true
        }
