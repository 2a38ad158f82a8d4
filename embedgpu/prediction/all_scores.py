"""Every candidate's score, where no order is needed. On the CPU, sorting them would take ten times as long."""

from typing import Any

import numpy as np

from embedgpu.backends.base import RAW, Ranking, Scorer, TopK, Vectors
from embedgpu.backends.cpu.ranking import CpuScorer
from embedgpu.compiled.jit import compiled
from embedgpu.core.exclusions import Exclusions
from embedgpu.prediction.ranking import Ranker


@compiled
def _score_all(queries: np.ndarray, by_dimension: np.ndarray, out: Ranking) -> None:
    dim, candidates = by_dimension.shape
    for query in range(len(queries)):
        scores, ids = out.top_scores[query], out.top_ids[query]
        for candidate in range(candidates):
            scores[candidate], ids[candidate] = 0, candidate
        for column in range(dim):
            factor, values = queries[query, column], by_dimension[column]
            for candidate in range(candidates):
                scores[candidate] += factor * values[candidate]


class _UnsortedScorer(CpuScorer):
    """It uses one thread, since a pipeline brings its own."""

    def __init__(self, candidates: np.ndarray) -> None:
        super().__init__(candidates, threads=lambda: 1)
        self._by_dimension = np.ascontiguousarray(candidates.T)

    def call(
        self, queries: np.ndarray, listing: TopK, out: Ranking, answers: np.ndarray | None = None,
        excluded: Exclusions | None = None,
    ) -> tuple[Any, ...]:  # fmt: skip
        assert listing == TopK(self._size, RAW) and answers is None and excluded is None
        return _score_all, queries, self._by_dimension, out


def in_any_order(scorer: Scorer, candidates: Vectors) -> Scorer:
    """For a scorer of these candidates that will only be asked to list them all."""
    return _UnsortedScorer(candidates.array) if isinstance(scorer, CpuScorer) else scorer


class AllScores(Ranker):
    """Its listings must have every candidate, and have them in any order."""

    def _scorer_of(self, candidates: Vectors) -> Scorer:
        return in_any_order(super()._scorer_of(candidates), candidates)
