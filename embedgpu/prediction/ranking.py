"""Ranking queries against candidates on a backend, in batches."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from embedgpu.backends.base import RAW, Ranking, Scorer, TopK, Vectors
from embedgpu.compiled.jit import compiled
from embedgpu.core.corpus import Bags
from embedgpu.core.encoder import DAMAGED, EMPTY, KNOWN
from embedgpu.core.exclusions import Exclusions, Mask
from embedgpu.core.model_data import ModelData
from embedgpu.core.tables import Side
from embedgpu.prediction.encoder import DeviceEncoder, GivenVectors, Queries, finite, refuse_damage
from embedgpu.system.threads import chunks, usable_threads

NUMBERS_PER_BATCH = 1 << 24  # Features, and the elements of vectors and results.
NUMBERS_PER_PLACE = 8  # What a place in a listing takes on its way to the caller.
SCORING_SPEED = 2.5e10  # Multiply-adds a second on one core.
PROJECTION_SPEED = 2e9


def cpu_seconds(model: ModelData, queries: int, candidates: int, features: int) -> float:
    """A rough time for projecting and ranking on the CPU."""
    dim = model.settings.dim
    seconds = queries * candidates * (dim + 8) / SCORING_SPEED + features * dim / PROJECTION_SPEED
    return seconds / usable_threads(model.settings.thread)


class Found(NamedTuple):
    """Some queries' results. A place without a candidate has the id -1 and the score NaN."""

    ranking: Ranking
    known: np.ndarray  # bool

    def forget(self, queries: np.ndarray) -> None:
        """Make these unknown, and blank their listings."""
        if len(queries):
            self.known[queries] = False
            self.ranking.top_ids[queries], self.ranking.top_scores[queries] = -1, np.nan


@compiled
def settle(contents: np.ndarray, needed: int, scores: np.ndarray, ids: np.ndarray, known: np.ndarray) -> bool:
    """Blank the listings of queries that hold less than is `needed`. Returns whether all that is left is finite."""
    is_sound = True
    for query in range(len(contents)):
        known[query] = contents[query] == KNOWN
        is_sound &= contents[query] != DAMAGED
        for place in range(ids.shape[1]):
            if contents[query] < needed or ids[query, place] < 0:
                scores[query, place], ids[query, place] = np.nan, -1
            else:
                is_sound &= np.isfinite(scores[query, place])
    return is_sound


class Ranker:
    """Candidates, embedded once."""

    link = RAW

    def __init__(
        self, encoder: DeviceEncoder, candidates: Bags | GivenVectors, side: Side = Side.RIGHT, needed: int = EMPTY
    ) -> None:
        """`side` is that of the candidates. A query gets a listing only if it holds what is `needed`, or more."""
        self.encoder, self.size, self.needed = encoder, candidates.size, needed
        self.scorer = self._scorer_of(encoder.embed(candidates, side)[0])

    def _scorer_of(self, candidates: Vectors) -> Scorer:
        return self.encoder.backend.scorer(candidates)

    def listing(self, k: int, threshold: float = -np.inf) -> TopK:
        """The best k, or all candidates if there are fewer or k is -1."""
        return TopK(self.size if k < 0 else min(int(k), self.size), self.link, float(threshold))

    def test_listing(self, k: int) -> TopK:
        """For a test, which shows scores as they are."""
        return self.listing(k)._replace(link=RAW)

    def rank(
        self, queries: Queries, listing: TopK, answers: Bags | None = None,
        excluded: Exclusions | Mask | None = None,
    ) -> Found:  # fmt: skip
        parts = [found for _, found in self.batches(queries, listing, answers, excluded)]
        if len(parts) == 1:
            return parts[0]
        rankings, known = zip(Found(Ranking.empty(0, listing.k, False), np.empty(0, bool)), *parts, strict=True)
        return Found(Ranking(*map(np.concatenate, zip(*rankings, strict=True))), np.concatenate(known))

    def batches(
        self, queries: Queries, listing: TopK, answers: Bags | None = None,
        excluded: Exclusions | Mask | None = None,
    ) -> Iterator[tuple[slice, Found]]:  # fmt: skip
        """Like `rank`, for a stretch of the queries at a time, in bounded memory."""
        most = NUMBERS_PER_BATCH // self._numbers_per_query(listing, bool(answers or excluded))
        parts = excluded.batches(most) if excluded else ((each, None) for each in chunks(queries.size, most))
        for part, left_out in parts:
            vectors, contents = self.encoder.embed(queries.take(part))
            left_out = left_out if left_out and len(left_out.ids) else None
            ranking = self._rank_batch(vectors, listing, answers and answers.take(part), left_out)
            if isinstance(queries, Bags):  # A reader checks its texts itself.
                finite(ranking.answer_scores if answers else self.encoder.backend.to_host(vectors))
            known = np.empty_like(contents, bool)
            if not settle(contents, self.needed, ranking.top_scores, ranking.top_ids, known):
                refuse_damage()
            yield part, Found(ranking, known)

    def _numbers_per_query(self, listing: TopK, has_answers_or_exclusions: bool) -> int:
        return self.encoder.dim + NUMBERS_PER_PLACE * listing.k

    def _rank_batch(
        self, queries: Vectors, listing: TopK, answers: Bags | None, excluded: Exclusions | None
    ) -> Ranking:
        return self.scorer.rank(queries, listing, answers and self.encoder.project(answers, Side.RIGHT), excluded)
