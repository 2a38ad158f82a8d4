"""Vectors of items or of users, among which queries find their best on a device."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from embedgpu.backends.base import TopK
from embedgpu.config.settings import Settings
from embedgpu.core.exclusions import Mask
from embedgpu.core.float_order import ordered_bits
from embedgpu.core.lists import Lists, offsets_of
from embedgpu.prediction.encoder import DeviceEncoder, GivenVectors, finite
from embedgpu.prediction.predictor import Predictor
from embedgpu.prediction.ranking import Ranker, cpu_seconds
from embedgpu.recommend.histories import Histories
from embedgpu.recommend.screening import Screen
from embedgpu.system.threads import usable_threads

NO_SCORE = np.finfo(np.float32).min  # As in `implicit`.
NOTHING = np.empty(0, np.int64)
QUERIES_BEFORE_SCREEN = 10  # Making it costs about as much as so many.


class Best(NamedTuple):
    """A row for each query, with the best first. A place without an item has -1 and `NO_SCORE`."""

    numbers: np.ndarray
    scores: np.ndarray

    @classmethod
    def blank(cls, queries: int, k: int) -> "Best":
        return cls(np.full((queries, k), -1), np.full((queries, k), NO_SCORE))

    @classmethod
    def among(cls, owners: np.ndarray, numbers: np.ndarray, scores: np.ndarray, queries: int, k: int) -> "Best":
        """Of scored pairs of a query and an item."""
        # One key sorts several times as fast as `np.lexsort` sorts two.
        order = np.argsort((owners.astype(np.int64) << 32) - ordered_bits(scores), kind="stable")
        places = np.arange(len(order)) - offsets_of(np.bincount(owners, minlength=queries))[owners[order]]
        best, order, places = cls.blank(queries, k), order[places < k], places[places < k]
        best.numbers[owners[order], places], best.scores[owners[order], places] = numbers[order], scores[order]
        return best

    def forget(self, queries: Any) -> None:
        self.numbers[queries], self.scores[queries] = -1, NO_SCORE


class Catalogue:
    def __init__(self, vectors: np.ndarray, settings: Settings, numbers: np.ndarray | None = None) -> None:
        """It holds the vectors with these `numbers`. By default those are all that are not 0."""
        self.numbers = np.flatnonzero(vectors.any(axis=1)) if numbers is None else np.unique(numbers)
        self._vectors = vectors if len(self.numbers) == len(vectors) else vectors[self.numbers]
        self._threads, self._insists_on_gpu = usable_threads(settings.thread), settings.device.startswith("gpu")
        self._single_queries = 0
        # An item is a kind of candidates, with one member or none.
        is_held = np.bincount(self.numbers, minlength=len(vectors))
        self._members = Lists(offsets_of(is_held), np.arange(len(self.numbers), dtype=np.int32))
        self._predictor = Predictor.of_vectors(replace(settings, dim=vectors.shape[1]))
        self._rankers: dict[DeviceEncoder, Ranker] = {}

    def holds(self, numbers: np.ndarray) -> np.ndarray:
        return (numbers >= 0) & (self._members.starts[numbers + 1] > self._members.starts[numbers])

    def _mask(self, queries: int, banned: np.ndarray, owned: Histories | None) -> Mask:
        banned = banned[banned >= 0].astype(np.int32)
        shared, nothing = Lists(np.array([0, len(banned)]), banned), Lists(np.zeros(queries + 1, np.int64), banned[:0])
        own = nothing if owned is None else Lists(owned.starts, owned.items)
        return Mask(self._members, shared, np.zeros(queries, np.int64), own, nothing)

    @functools.cached_property
    def _screen(self) -> Screen:
        return Screen.of(self._vectors, self._threads)

    def _best_for_one(self, query: np.ndarray, k: int, left_out: np.ndarray) -> Best:
        """On the host, where a device's pipeline would cost more than it saves."""
        left_out = self._members.starts[left_out[self.holds(left_out)]]
        self._single_queries += 1
        if self._single_queries > QUERIES_BEFORE_SCREEN and finite(query).any():
            rows = self._screen.candidates(query, k, left_out)
            numbers, scores = self.numbers[rows], np.vecdot(self._vectors[rows], query)
        else:
            numbers, scores = self.numbers, finite(np.vecdot(self._vectors, query))
            scores[left_out] = NO_SCORE
        least = np.partition(scores, -k)[-k] if len(scores) > k else NO_SCORE
        listed = np.flatnonzero((scores >= least) & (scores > NO_SCORE))
        listed = listed[np.argsort(scores[listed], kind="stable")[::-1][:k]]  # As a device breaks ties.
        best = Best.blank(1, k)
        best.numbers[0, : len(listed)], best.scores[0, : len(listed)] = numbers[listed], scores[listed]
        return best

    def best(self, queries: np.ndarray, k: int, banned: np.ndarray = NOTHING, owned: Histories | None = None) -> Best:
        """No query gets those that are `banned`, or the items of its own history among `owned`."""
        if len(queries) == 1 and k and len(self.numbers) and not self._insists_on_gpu:
            return self._best_for_one(queries[0], k, banned if owned is None else np.append(banned, owned.items))
        best, mask = Best.blank(len(queries), k), self._mask(len(queries), banned, owned)
        k = min(k, len(self.numbers))

        def rank(encoder: DeviceEncoder) -> None:
            if encoder not in self._rankers:
                self._rankers[encoder] = Ranker(encoder, GivenVectors(self._vectors))
            for part, (ranking, _) in self._rankers[encoder].batches(GivenVectors(queries), TopK(k), excluded=mask):
                is_listed = ranking.top_ids >= 0
                best.numbers[part, :k] = np.where(is_listed, self.numbers[ranking.top_ids], -1)
                best.scores[part, :k] = np.where(is_listed, ranking.top_scores, NO_SCORE)

        if k:
            self._predictor.run(None, cpu_seconds(self._predictor.model, len(queries), len(self.numbers), 0), rank)
        return best
