"""What the pipeline can ask of its inputs: their vectors, or their best candidates."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from embedgpu.core.corpus import Bags
from embedgpu.core.encoder import KNOWN, Encoder
from embedgpu.core.exclusions import Mask, Owned
from embedgpu.core.pooling import SMALLEST_NORM
from embedgpu.core.tables import Side
from embedgpu.core.texts import Texts
from embedgpu.formats.results import Names
from embedgpu.prediction import batches, ranking
from embedgpu.prediction.alphabet import Alphabet
from embedgpu.prediction.batches import Batch
from embedgpu.prediction.encoder import DeviceEncoder, GivenVectors
from embedgpu.prediction.feeds import Inputs
from embedgpu.prediction.index import CandidateIndex
from embedgpu.prediction.pipeline import Cost
from embedgpu.prediction.ranking import NUMBERS_PER_PLACE, Found

_NUMBERS_PER_QUERY = 32  # Its offsets and spans.
_BYTES_PER_WORD, _SECONDS_PER_FEATURE, _SECONDS_PER_QUERY = 6, 3e-8, 1e-7
_UNREMEMBERED = 0.15  # The share of words whose character n-grams a thread has not summed lately.
_FOLDING_GAIN = 6  # A classifier is folded if its dim is so many times its labels,
_TABLE_BYTES_PER_BYTE = 256  # and if a pass over its table is little beside the text.


def _cost(encoder: Encoder, dim: int, *, as_bags: bool, scores: int, numbers: int) -> Cost:
    """Each query gets so many `scores`, and its result has so many `numbers`."""
    is_raw = encoder.is_fusable and not as_bags
    ngrams, subwords = encoder.model.settings.ngrams, encoder.subwords_per_byte
    features = ngrams / _BYTES_PER_WORD + subwords * (_UNREMEMBERED if is_raw else 1)
    return Cost(
        seconds_per_byte=features * (_SECONDS_PER_FEATURE + dim / ranking.PROJECTION_SPEED),
        seconds_per_query=_SECONDS_PER_QUERY + scores * (dim + 8) / ranking.SCORING_SPEED,
        numbers_per_byte=0 if is_raw else ngrams + subwords,
        numbers_per_query=_NUMBERS_PER_QUERY + numbers,
        table_bytes=4 * dim * encoder.model.tables.rows,
    )


class Embedding(NamedTuple):
    """The question for the inputs' vectors."""

    encoder: Encoder
    side: Side = Side.LEFT
    as_bags: bool = False

    def cost(self, size: int) -> Cost:
        return _cost(self.encoder, self.encoder.dim, as_bags=self.as_bags, scores=0, numbers=self.encoder.dim)

    def read(self, inputs: Inputs) -> Batch:
        return batches.read(inputs, self.encoder)

    def on(self, encoder: DeviceEncoder, size: int) -> Callable[[Batch], np.ndarray]:
        return lambda batch: encoder.vectors(batch.queries, self.side)


class Search:
    """The question for the inputs' best candidates."""

    def __init__(
        self, encoder: Encoder, alphabet: Alphabet | None, index: CandidateIndex, k: int, threshold: float, *,
        exclude_input: bool, by_vector: bool, has_labels: bool,
    ) -> None:  # fmt: skip
        self.encoder, self._model, self._index, self._candidates = encoder, encoder.model, index, index.candidates
        self._alphabet = alphabet if index.needed == KNOWN else None
        self.k = len(index) if k < 0 else min(k, len(index))
        self._numbers_per_place = NUMBERS_PER_PLACE
        self._threshold, self._exclude_input = threshold, exclude_input
        self._as_words = index.side is Side.LEFT and self._model.settings.traits.is_classifier
        self._as_bags = exclude_input or has_labels or self._as_words
        self._can_fold = index.classifies and not by_vector and _FOLDING_GAIN * index.candidates.size <= encoder.dim

    def _folds(self, size: int) -> bool:
        return self._can_fold and size * _TABLE_BYTES_PER_BYTE >= 4 * self._model.tables.rows * self.encoder.dim

    def cost(self, size: int) -> Cost:
        scores = self._candidates.size
        dim = scores if self._folds(size) else self.encoder.dim
        if self._index.classifies and self._model.settings.training_loss.follows_paths:
            scores = min(scores, (self.k + 1) * 4 * scores.bit_length())
        return _cost(self.encoder, dim, as_bags=self._as_bags, scores=scores, numbers=self.k * self._numbers_per_place)

    def read(self, inputs: Inputs) -> Batch:
        if isinstance(inputs, GivenVectors) and not self._index.classifies and self._model.by_angle().settings.cosine:
            lengths = np.sqrt(np.square(inputs.values, dtype=np.float64).sum(axis=1, keepdims=True))
            inputs = GivenVectors((inputs.values / lengths.clip(SMALLEST_NORM)).astype(np.float32))
        batch = batches.read(inputs, self.encoder, as_bags=self._as_bags, as_words=self._as_words)
        if isinstance(inputs, Texts) and self._alphabet:
            return batch._replace(foreign=self._alphabet.foreign(inputs))
        return batch

    def on(self, encoder: DeviceEncoder, size: int) -> Callable[[Batch], Found]:
        ranker = self._index.ranker(encoder.folded() if self._folds(size) else encoder)
        top_k = ranker.listing(self.k, self._threshold)

        def answer(batch: Batch) -> Found:
            found = ranker.rank(batch.queries, top_k, excluded=self._mask(batch))
            if batch.foreign is not None:
                found.forget(batch.foreign)
            return found

        return answer

    def _own_parts(self, bags: Bags, batch: Batch) -> Owned:
        """Each input's symbols, or among documents the whole input and each of its labels or documents."""
        candidates, dictionary = self._candidates, self._model.dictionary
        owners, rows = bags.flattened()
        if candidates.are_labels:
            return Owned(owners, rows)
        whole = Owned(np.arange(bags.size), candidates.keys(bags))
        if batch.documents:
            return whole.joined(candidates.items(batch.documents))
        labels = (dictionary.word_count <= rows) & (rows < len(dictionary))
        return whole.joined(Owned(owners[labels], candidates.keys(Bags.of_rows(rows[labels]))))

    def _mask(self, batch: Batch) -> Mask | None:
        candidates, not_offered, queries = self._candidates, self._index.not_offered, batch.queries
        own = self._own_parts(queries, batch) if self._exclude_input and isinstance(queries, Bags) else None
        if not (own or len(not_offered)):
            return None
        for_all = Owned(np.zeros_like(not_offered), candidates.keys(candidates.bags.take(not_offered)))
        return candidates.kinds.withheld(np.zeros(queries.size, np.int64), for_all, own)

    def names_for_writing(self) -> Names:
        """Parts become smaller, to leave room for their text."""
        names = Names.of(self._index.all_names(), self._candidates.indices)
        self._numbers_per_place = 4 * NUMBERS_PER_PLACE + len(names.strings.data) // names.strings.size
        return names
