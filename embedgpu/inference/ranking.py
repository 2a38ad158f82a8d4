"""Ranking queries against candidates on a backend, in batches."""

from collections.abc import Iterator

import numpy as np

from embedgpu.backends.base import Ranking
from embedgpu.core.corpus import Bags
from embedgpu.core.exclusions import Exclusions, Withheld
from embedgpu.core.model_data import ModelData
from embedgpu.core.tables import Side
from embedgpu.inference.embedder import Embedder, finite
from embedgpu.system.threads import usable_threads

_FLOATS_PER_BATCH = 1 << 24
FLOATS_PER_PLACE = 8  # What a place in a listing takes while it is sorted.
_SCORING_SPEED = 2.5e10  # Multiply-adds a second on one core.
_PROJECTION_SPEED = 2e9


def cpu_seconds(model: ModelData, queries: int, candidates: int, features: int) -> float:
    """A rough time for projecting and ranking on the CPU."""
    dim = model.settings.dim
    seconds = queries * candidates * (dim + 8) / _SCORING_SPEED + features * dim / _PROJECTION_SPEED
    return seconds / usable_threads(model.settings.thread)


class Ranker:
    """Candidates, projected once."""

    def __init__(self, embedder: Embedder, candidates: Bags, side: Side = Side.RIGHT) -> None:
        """`side` is that of the candidates."""
        self._embedder, self._model, self._size = embedder, embedder.model, candidates.size
        self._candidates = embedder.project(candidates, side)

    def rank(
        self, queries: Bags, answers: Bags | None, k: int, excluded: Exclusions | Withheld | None = None
    ) -> Ranking:
        """The best k, or all candidates if there are fewer. Without answers, only the listing has a meaning."""
        batches = (ranking for _, ranking in self.batches(queries, answers, k, excluded))
        return Ranking(*map(np.concatenate, zip(Ranking.blank(0, min(k, self._size)), *batches, strict=True)))

    def batches(
        self, queries: Bags, answers: Bags | None, k: int, excluded: Exclusions | Withheld | None = None
    ) -> Iterator[tuple[slice, Ranking]]:
        """Like `rank`, for a stretch of the queries at a time, in bounded memory."""
        k = min(k, self._size)
        for part, left_out in (excluded or Exclusions.none(queries.size)).batches(self._batch_size(k)):
            ranking = self._rank_batch(queries.take(part), answers and answers.take(part), k, left_out)
            finite(ranking.answer_scores)
            yield part, ranking

    def _batch_size(self, k: int) -> int:
        return _FLOATS_PER_BATCH // (self._model.settings.dim + FLOATS_PER_PLACE * k)

    def _rank_batch(self, queries: Bags, answers: Bags | None, k: int, excluded: Exclusions) -> Ranking:
        left = self._embedder.project(queries)
        right = left if answers is None else self._embedder.project(answers, Side.RIGHT)
        return self._embedder.backend.rank(left, right, self._candidates, excluded, k)
