"""A fitted model's answers, by the numbers of its users and items."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.pooling import unit_rows
from embedgpu.recommend.catalogue import Best, Catalogue
from embedgpu.recommend.factors import Factors
from embedgpu.recommend.filters import Filters
from embedgpu.recommend.histories import Histories
from embedgpu.system.threads import chunks, for_each, usable_threads

_USERS_AT_ONCE, _PLACES_AT_ONCE, _PAIRS_AT_ONCE = 1 << 15, 1 << 22, 1 << 14
_USERS_FOR_A_THREAD = 1 << 11


def batches_of(queries: int, k: int = 1) -> Iterator[slice]:
    """So many at a time that their lists of k, and their vectors, take little memory."""
    return chunks(queries, min(_USERS_AT_ONCE, _PLACES_AT_ONCE // max(1, k)))


class Server:
    """It keeps each kind of vectors on the device that has ranked them."""

    def __init__(self, factors: Factors, running: Settings) -> None:
        self.factors, self._running = factors, running
        self._catalogues: dict[str, Catalogue] = {}
        self._latest_allowed: tuple[Any, Catalogue] | None = None  # Callers give the same one batch after batch.

    @functools.cached_property
    def threads(self) -> int:
        return usable_threads(self._running.thread)

    @functools.cached_property
    def user_vectors(self) -> np.ndarray:
        factors, users = self.factors, np.arange(len(self.factors.users))
        return np.concatenate([factors.vectors_of(users[part], self.threads) for part in batches_of(len(users))])

    def _vectors(self, kind: str) -> np.ndarray:
        return self.user_vectors if kind == "users" else getattr(self.factors, kind)

    def _catalogue(self, kind: str, allowed: np.ndarray | None) -> Catalogue:
        if allowed is None:
            if kind not in self._catalogues:
                self._catalogues[kind] = Catalogue(self._vectors(kind), self._running)
            return self._catalogues[kind]
        key, latest = (kind, allowed.tobytes()), self._latest_allowed
        if not latest or latest[0] != key:
            vectors = self._vectors(kind)
            known = allowed[vectors[allowed].any(axis=1)] if kind == "outputs" else allowed
            self._latest_allowed = latest = key, Catalogue(vectors, self._running, known)
        return latest[1]

    def _best(self, kind: str, queries: np.ndarray, k: int, filters: Filters) -> Best:
        """`kind` is "users", or the name of some vectors in `Factors`."""
        if not filters.own_allowed:
            return self._catalogue(kind, filters.allowed).best(queries, k, filters.banned, filters.own_banned)
        vectors, owners, items = self._vectors(kind), filters.own_allowed.owners, filters.own_allowed.items
        passes = filters.passes(owners, items) & self._catalogue(kind, None).holds(items)
        owners, items, scores = owners[passes], items[passes], np.empty(passes.sum(), np.float32)
        for part in chunks(len(scores), _PAIRS_AT_ONCE):
            scores[part] = np.vecdot(queries[owners[part]], vectors[items[part]])
        return Best.among(owners, items, scores, len(queries), k)

    def popular(self, queries: int, k: int, filters: Filters) -> Best:
        return self._best("popularity", np.ones((queries, 1), np.float32), k, filters)

    def _with_repeats(self, queries: np.ndarray, histories: Histories, k: int, filters: Filters) -> Best:
        factors, repeats = self.factors, self.factors.repeats
        assert repeats
        best = self._best("outputs", queries, k, filters.also_banning(histories))
        temperature = factors.keywords.get("temperature") or 0.1

        def mix_in(part: slice) -> None:
            rows, new = np.arange(part.start, part.stop), Best(best.numbers[part], best.scores[part])
            liked = histories.take(rows).liked()
            scores = repeats.scores(liked, queries[part], new, factors.outputs, temperature)
            passes, is_listed = filters.take(rows).passes(liked.owners, liked.items), new.numbers >= 0
            best.numbers[part], best.scores[part] = Best.among(
                np.append(liked.owners[passes], np.nonzero(is_listed)[0]),
                np.append(liked.items[passes], new.numbers[is_listed]),
                np.append(scores[passes], new.scores[is_listed]),
                len(rows),
                k,
            )

        for_each(mix_in, list(chunks(len(queries), _USERS_FOR_A_THREAD)), self.threads)
        return best

    def recommend(
        self, inputs: Histories, features: Any, histories: Histories, k: int, filters: Filters, *, repeats: bool
    ) -> Best:
        """The users' vectors come from `inputs` and `features`. With `repeats`, items of `histories` may be listed."""
        queries = unit_rows(self.factors.summed(inputs, features, self.threads))
        if not repeats:
            filters = filters.also_banning(histories)
        cold = np.flatnonzero(~queries.any(axis=1))
        if len(cold) == len(queries):
            return self.popular(len(cold), k, filters)
        if repeats and self.factors.repeats:
            best = self._with_repeats(queries, histories, k, filters)
        else:
            best = self._best("outputs", queries, k, filters)
        if len(cold):
            best.numbers[cold], best.scores[cold] = self.popular(len(cold), k, filters.take(cold))
        return best

    def similar(self, kind: str, queries: np.ndarray, selves: np.ndarray, k: int, filters: Filters) -> Best:
        """Each of the `selves` comes first in its own list, if the filters allow it."""
        best = self._best(kind, queries, k, filters)
        best.forget(~queries.any(axis=1))  # Nothing is like that of which nothing is known.
        may_stand = self._catalogue(kind, filters.allowed).holds(selves) & ~np.isin(selves, filters.banned)
        # Those with the same interactions tie, and each is still its own nearest.
        for row in np.flatnonzero(may_stand & (best.numbers[:, :1] != selves[:, None]).any(axis=1)):
            others = np.flatnonzero(best.numbers[row] != selves[row])[: k - 1]
            best.numbers[row] = [selves[row], *best.numbers[row, others]]
            best.scores[row] = [1, *best.scores[row, others]]
        return best

    def neighbours(self, k: int, filters: Filters) -> Iterator[tuple[slice, Best]]:
        """Of each item in turn, without itself."""
        for part in batches_of(len(self.factors.items), k):
            selves, queries = np.arange(part.start, part.stop), self.factors.profiles[part]
            own = Histories.of_rows(
                selves - part.start, selves, np.ones(len(selves)), np.zeros_like(selves), user_count=len(selves)
            )
            best = self._best("profiles", queries, k, filters.also_banning(own))
            best.forget(~queries.any(axis=1))
            yield part, best
