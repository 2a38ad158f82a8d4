"""Vectors of items or of users, among which queries find their best on a device."""

from typing import Any

import numpy as np

from embedgpu.backends.base import Backend, Scorer, TopK
from embedgpu.backends.choice import Backends
from embedgpu.config.settings import Settings
from embedgpu.core.exclusions import Kinds, Owned
from embedgpu.prediction.ranking import NUMBERS_PER_BATCH, NUMBERS_PER_PLACE, SCORING_SPEED
from embedgpu.system.threads import usable_threads

NO_SCORE = np.finfo(np.float32).min  # As in `implicit`.


class Catalogue:
    def __init__(self, vectors: np.ndarray, settings: Settings, numbers: np.ndarray | None = None) -> None:
        """It holds the vectors with these `numbers`. By default those are all that are not 0."""
        self.numbers = np.flatnonzero(vectors.any(axis=1)) if numbers is None else np.unique(numbers)
        self._vectors, self._kinds = vectors, Kinds.of(self.numbers)
        self._backends, self._threads = Backends(settings), usable_threads(settings.thread)
        self._scorers: dict[str, Scorer] = {}

    def best(self, queries: np.ndarray, k: int, banned: np.ndarray, owned: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """Each query's k best numbers and scores, with -1 and `NO_SCORE` where there are too few.

        No query gets those that are `banned`, or those in its row of the sparse matrix `owned`.
        """
        numbers, scores = np.full((len(queries), k), -1), np.full((len(queries), k), NO_SCORE)
        listing, groups = TopK(min(k, len(self.numbers))), np.zeros(len(queries), np.int64)
        own = None if owned is None else Owned(*(each.astype(np.int64) for each in owned.tocoo().coords))
        withheld = self._kinds.withheld(groups, Owned(np.zeros_like(banned), banned), own)

        def rank(backend: Backend) -> None:
            if backend.name not in self._scorers:
                self._scorers[backend.name] = backend.scorer(backend.from_host(self._vectors[self.numbers]))
            for part, excluded in withheld.batches(NUMBERS_PER_BATCH // (queries.shape[1] + NUMBERS_PER_PLACE * k)):
                vectors = backend.from_host(queries[part])
                found = self._scorers[backend.name].rank(
                    vectors, listing, None, excluded if len(excluded.ids) else None
                )
                is_listed, places = found.top_ids >= 0, (part, slice(listing.k))
                numbers[places] = np.where(is_listed, self.numbers[found.top_ids], -1)
                scores[places] = np.where(is_listed, found.top_scores, NO_SCORE)

        if listing.k:
            self._backends.run(None, queries.size * len(self.numbers) / SCORING_SPEED / self._threads, rank)
        return numbers, scores
