"""The question for the best documents by vectors and BM25. The device finds the nearest, and the host adds BM25."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from embedgpu.backends.base import Ranking, TopK
from embedgpu.core.encoder import Encoder
from embedgpu.core.texts import Texts
from embedgpu.errors import SettingsError
from embedgpu.prediction.alphabet import Alphabet
from embedgpu.prediction.batches import Batch
from embedgpu.prediction.encoder import DeviceEncoder
from embedgpu.prediction.feeds import Inputs
from embedgpu.prediction.fusion import Scaling, list_best, scaling_of
from embedgpu.prediction.index import CandidateIndex
from embedgpu.prediction.pipeline import Cost
from embedgpu.prediction.questions import Search
from embedgpu.prediction.ranking import NUMBERS_PER_PLACE, Found

_FEWEST_NEAREST = 64  # The more the device lists, the fewer other documents can still win.
_PLAIN_BM25 = Scaling(by_similarity=0.0, by_bm25=1.0, offset=0.0)


class Nearest(NamedTuple):
    """What the device says of some queries."""

    vectors: np.ndarray
    ids: np.ndarray  # (queries, places): the nearest documents, or -1 for a query without a known word.


class HybridSearch(Search):
    """`fused` makes a listing of each of its answers."""

    def __init__(
        self, encoder: Encoder, alphabet: Alphabet | None, index: CandidateIndex, k: int, threshold: float, *,
        exclude_input: bool, by_vector: bool, has_labels: bool,
    ) -> None:  # fmt: skip
        if by_vector or has_labels:
            raise SettingsError(
                f"An index with BM25 is searched with texts, and takes no {'vectors' if by_vector else 'labels'}. "
                "Set its lexical_weight to 0 for those."
            )
        super().__init__(encoder, alphabet, index, k, threshold, exclude_input=False, by_vector=False, has_labels=False)
        self._equal_texts = index.places_by_text if exclude_input else {}
        self._depth = min(max(self.k, _FEWEST_NEAREST), len(index))

    def cost(self, size: int) -> Cost:
        cost = super().cost(size)
        numbers = self.encoder.dim + NUMBERS_PER_PLACE * self._depth
        return cost._replace(numbers_per_query=cost.numbers_per_query + numbers)

    def on(self, encoder: DeviceEncoder, size: int) -> Callable[[Batch], Any]:
        """Its answers are `Nearest`."""
        if self._index.lexical_weight == 1:
            return lambda batch: Nearest(
                np.zeros((batch.queries.size, encoder.dim), np.float32), np.empty((batch.queries.size, 0), np.int32)
            )
        ranker = self._index.ranker(encoder)

        def answer(batch: Batch) -> Nearest:
            found = ranker.rank(batch.queries, TopK(self._depth))
            if batch.foreign is not None:
                found.forget(batch.foreign)
            return Nearest(ranker.encoder.vectors(batch.queries), found.ranking.top_ids)

        return answer

    def fused(self, inputs: Inputs, answer: Nearest) -> Found:
        index, vectors = self._index, self._candidates.vectors
        assert isinstance(inputs, Texts) and index.bm25 and index.spread and vectors is not None
        texts = inputs.as_list()
        ranking, known = Ranking.empty(len(texts), self.k, has_answers=False), np.empty(len(texts), bool)
        queries = np.where((answer.ids >= 0).any(axis=1, keepdims=True), answer.vectors, np.float32(0))
        means, deviations = index.spread.of_similarities(queries)
        for row, bm25 in enumerate(index.bm25.scores(texts)):
            query, nearest = queries[row], answer.ids[row][answer.ids[row] >= 0]
            known[row] = len(nearest) or bm25.any()
            if index.lexical_weight == 1:
                scaling = _PLAIN_BM25
            else:
                scaling = scaling_of(means[row], deviations[row], bm25, index.lexical_weight)
            if not len(nearest):  # Only a shared term speaks for a document.
                bm25[bm25 == 0] = -1
            bm25[self._equal_texts.get(texts[row], [])] = -1
            if self.k:
                list_best(query, vectors, nearest, bm25, scaling, ranking.top_scores[row], ranking.top_ids[row])
        is_left_out = (ranking.top_ids < 0) | (ranking.top_scores < np.float32(self._threshold))
        ranking.top_ids[is_left_out], ranking.top_scores[is_left_out] = -1, np.nan
        return Found(ranking, known)
