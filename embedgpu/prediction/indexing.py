"""Making, joining, loading and saving the content of an `Index`."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from embedgpu.core.corpus import Bags
from embedgpu.core.lists import expand_ranges, offsets_of
from embedgpu.core.model_data import ModelData
from embedgpu.core.pooling import unit_rows
from embedgpu.errors import DataError, SettingsError
from embedgpu.formats import index as index_file
from embedgpu.prediction.candidates import Candidates, read_index_file
from embedgpu.prediction.documents import Documents
from embedgpu.prediction.feeds import checked_vectors
from embedgpu.prediction.ids import key_of
from embedgpu.prediction.index import CandidateIndex
from embedgpu.system.paths import FilePath

if TYPE_CHECKING:
    from embedgpu.prediction.bm25 import DocumentTerms


class Segment(NamedTuple):
    """Documents that were embedded together. All its lists are in the order of the candidates."""

    candidates: Candidates
    texts: list[Any]
    ids: list[Any] | None
    terms: "DocumentTerms | None"

    @classmethod
    def of(cls, model: ModelData, documents: Documents, vectors: Any, language: str | None) -> "Segment":
        """With a `language`, it has terms for BM25. Its indices start at 0."""
        if not documents.texts:
            raise DataError("There are no documents to index.")
        candidates = Candidates.of_documents(
            documents.texts,
            model,
            keeps_blanks=documents.ids is not None or vectors is not None,
            warns_of_unknown=vectors is None and language is None,
        )
        if vectors is None:
            candidates = replace(candidates, vectors=candidates.embedded(model))
        else:
            candidates = replace(candidates, vectors=_given(vectors, candidates.size, model), are_given=True)
        texts = [documents.texts[place] for place in candidates.indices.tolist()]
        return cls(candidates, texts, documents.ids, _terms_of(texts, language) if language else None)

    @classmethod
    def held_by(cls, index: CandidateIndex) -> "Segment":
        require_documents(index)
        candidates = replace(index.candidates, vectors=index.candidates.embedded(index.model))
        return cls(candidates, index.all_names(), index.all_ids(), index.bm25.terms if index.bm25 else None)

    def numbered_from(self, first: int) -> "Segment":
        return self._replace(candidates=replace(self.candidates, indices=self.candidates.indices + first))


def require_documents(index: CandidateIndex) -> None:
    if index.candidates.are_labels:
        raise SettingsError("This index holds a classifier's labels, which rank by probability. It cannot be changed.")


def _given(vectors: Any, count: int, model: ModelData) -> np.ndarray:
    values = checked_vectors(vectors, model.settings.dim)
    if len(values) != count:
        raise DataError(f"There are {len(values):,} vectors for {count:,} documents.")
    return unit_rows(values) if model.by_angle().settings.cosine else values.copy()


def _terms_of(texts: list[Any], language: str) -> "DocumentTerms":
    from embedgpu.prediction.bm25 import DocumentTerms

    return DocumentTerms.of(texts, language)


def _joined_bags(parts: Sequence[Bags], chosen: np.ndarray) -> Bags:
    """The chosen ones of all the parts' bags, without the features of any other."""
    firsts = offsets_of(np.array([len(part.tokens) for part in parts]))
    spans = np.concatenate([part.spans + first for part, first in zip(parts, firsts, strict=False)])[chosen]
    starts, stops = spans.reshape(-1, 2).T
    positions = expand_ranges(starts, stops - starts)
    weights = np.empty(0, np.float32)
    if any(len(part.weights) for part in parts):
        every = [part.weights if len(part.weights) else np.ones(len(part.tokens), np.float32) for part in parts]
        weights = np.concatenate(every)[positions]
    tokens = np.concatenate([part.tokens for part in parts])[positions]
    return Bags.between(tokens, weights, offsets_of(stops - starts)[::2])


def _joined_vectors(parts: Sequence[np.ndarray], chosen: np.ndarray) -> np.ndarray:
    """Each goes straight to its place, since they are most of an index's memory."""
    places = np.full(sum(map(len, parts)), len(chosen))  # A spare last row takes those that were not chosen.
    places[chosen] = np.arange(len(chosen))
    vectors, first = np.empty((len(chosen) + 1, parts[0].shape[1]), np.float32), 0
    for part in parts:
        vectors[places[first : first + len(part)]] = part
        first += len(part)
    return vectors[:-1]


def joined(model: ModelData, segments: Sequence[Segment], removed: Set[int], lexical_weight: float) -> CandidateIndex:
    """The segments' documents, but for those whose indices were `removed`. Nothing is embedded."""
    parts, first = [segment.candidates for segment in segments], segments[0]
    indices = np.concatenate([part.indices for part in parts])
    places = np.flatnonzero(~np.isin(indices, list(removed))).tolist()
    if not places:
        raise DataError("The index is empty: all its documents have been removed.")
    ids = None
    if first.ids is not None:
        # Among equal scores the later candidate wins. In this order, ties fall as they do in trec_eval.
        every_id = [each for segment in segments for each in segment.ids or ()]
        places.sort(key=lambda place: key_of(every_id[place]))
        ids = [every_id[place] for place in places]
    texts, chosen = [text for segment in segments for text in segment.texts], np.array(places)
    candidates = replace(
        first.candidates,
        bags=_joined_bags([part.bags for part in parts], chosen),
        indices=indices[chosen],
        vectors=_joined_vectors([part.embedded(model) for part in parts], chosen),
    )
    index = _named(model, candidates, [texts[place] for place in places], ids)
    if not first.terms:
        return index
    from embedgpu.prediction.bm25 import Bm25, DocumentTerms

    terms = DocumentTerms.joined([segment.terms for segment in segments if segment.terms], chosen)
    return index.with_bm25(Bm25(terms), lexical_weight)


def _named(model: ModelData, candidates: Candidates, texts: list[Any], ids: list[Any] | None) -> CandidateIndex:
    name_of = dict(zip(candidates.indices.tolist(), texts, strict=True)).__getitem__
    return CandidateIndex(model, candidates, name_of, ids=ids)


def reweighted(index: CandidateIndex, lexical_weight: float, language: str = "auto") -> CandidateIndex:
    """The same documents with another share of BM25. It costs nothing if they have their terms already."""
    if index.bm25 and language in ("auto", index.bm25.terms.language):
        return index.with_bm25(index.bm25, lexical_weight)
    if not lexical_weight:
        return index.with_bm25(None, 0.0)
    from embedgpu.prediction.bm25 import Bm25

    held = Segment.held_by(index)
    bm25 = Bm25(_terms_of(held.texts, language))
    return _named(index.model, held.candidates, held.texts, held.ids).with_bm25(bm25, lexical_weight)


def load(path: FilePath, model: ModelData, lexical_weight: float | None = None) -> tuple[CandidateIndex, int]:
    """Also the index that the next document gets. A `lexical_weight` of 0 needs no library for BM25."""
    candidates, stored = read_index_file(path, model)
    index = _named(model, candidates, stored.names, stored.ids)
    if stored.terms and lexical_weight != 0:
        from embedgpu.prediction.bm25 import Bm25

        index = index.with_bm25(Bm25.loaded(stored.terms), stored.lexical_weight)
    return index, stored.next_index


def encode(index: CandidateIndex, next_index: int) -> Iterator[Any]:
    model, candidates = index.model, index.candidates
    stored = index_file.Stored(
        candidates.bags,
        candidates.are_labels,
        candidates.indices,
        index.all_names(),
        candidates.embedded(model),
        next_index,
        ids=index.all_ids(),
        probes=candidates.probes(model) if candidates.are_given else None,
        terms=index.bm25.stored() if index.bm25 and index.lexical_weight else None,
        lexical_weight=index.lexical_weight,
    )
    return index_file.encode(stored, model)
