"""Vectors of items or of users, among which queries find their best on a device."""

from dataclasses import replace
from typing import Any

import numpy as np

from embedgpu.backends.base import TopK
from embedgpu.config.settings import Settings
from embedgpu.core.exclusions import Kinds, Owned
from embedgpu.prediction.encoder import DeviceEncoder, GivenVectors
from embedgpu.prediction.predictor import Predictor
from embedgpu.prediction.ranking import Ranker, cpu_seconds

NO_SCORE = np.finfo(np.float32).min  # As in `implicit`.


class Catalogue:
    def __init__(self, vectors: np.ndarray, settings: Settings, numbers: np.ndarray | None = None) -> None:
        """It holds the vectors with these `numbers`. By default those are all that are not 0."""
        self.numbers = np.flatnonzero(vectors.any(axis=1)) if numbers is None else np.unique(numbers)
        self._vectors, self._kinds = vectors, Kinds.of(self.numbers)
        self._predictor = Predictor.of_vectors(replace(settings, dim=vectors.shape[1]))
        self._rankers: dict[DeviceEncoder, Ranker] = {}

    def best(self, queries: np.ndarray, k: int, banned: np.ndarray, owned: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """Each query's k best numbers and scores, with -1 and `NO_SCORE` where there are too few.

        No query gets those that are `banned`, or those in its row of the sparse matrix `owned`.
        """
        numbers, scores = np.full((len(queries), k), -1), np.full((len(queries), k), NO_SCORE)
        k = min(k, len(self.numbers))
        own = None if owned is None else Owned(*(each.astype(np.int64) for each in owned.tocoo().coords))
        mask = self._kinds.withheld(np.zeros(len(queries), np.int64), Owned(np.zeros_like(banned), banned), own)

        def rank(encoder: DeviceEncoder) -> None:
            if encoder not in self._rankers:
                self._rankers[encoder] = Ranker(encoder, GivenVectors(self._vectors[self.numbers]))
            for part, (ranking, _) in self._rankers[encoder].batches(GivenVectors(queries), TopK(k), excluded=mask):
                is_listed = ranking.top_ids >= 0
                numbers[part, :k] = np.where(is_listed, self.numbers[ranking.top_ids], -1)
                scores[part, :k] = np.where(is_listed, ranking.top_scores, NO_SCORE)

        if k:
            self._predictor.run(None, cpu_seconds(self._predictor.model, len(queries), len(self.numbers), 0), rank)
        return numbers, scores
