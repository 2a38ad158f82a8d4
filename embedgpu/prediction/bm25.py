"""BM25 scores of an index's documents, from the library bm25s."""

import array
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from embedgpu.core.lists import Lists, offsets_of
from embedgpu.formats.index import Postings, StoredTerms
from embedgpu.prediction.terms import Analyzer, check_language, language_of
from embedgpu.text.cells import spelled

import bm25s  # isort: skip  # After `terms`, which imports it safely and says what to install.

_K1, _B = 1.2, 0.75  # Lucene's.
_REMEMBERED_WORDS = 1 << 19


class _AsPythonLists:
    """bm25s passes over the documents three times. Making each list as it is needed saves most of the memory."""

    def __init__(self, lists: Lists) -> None:
        self._lists = lists

    def __len__(self) -> int:
        return len(self._lists.starts) - 1

    def __iter__(self) -> Iterator[list[int]]:
        starts, items = self._lists
        return (items[start:stop].tolist() for start, stop in itertools.pairwise(starts.tolist()))


class DocumentTerms:
    """Each document's terms, as places in a vocabulary."""

    def __init__(self, language: str, vocabulary: list[str], lists: Lists) -> None:
        self.language, self.vocabulary, self.lists = language, vocabulary, lists

    @classmethod
    def of(cls, texts: Sequence[Any], language: str) -> "DocumentTerms":
        language = language_of(texts) if language == "auto" else check_language(language)
        analyzer = Analyzer(language)
        places: dict[str, int] = {}

        @functools.lru_cache(_REMEMBERED_WORDS)
        def places_of(word: bytes) -> list[int]:
            return [places.setdefault(term, len(places)) for term in analyzer.document_terms(word)]

        items, starts = array.array("i"), [0]
        for text in texts:
            items.extend(itertools.chain.from_iterable(map(places_of, spelled(text).split())))
            starts.append(len(items))
        return cls(language, list(places), Lists(np.array(starts, np.int64), np.asarray(items, np.int32)))

    @classmethod
    def joined(cls, parts: Sequence["DocumentTerms"], chosen: np.ndarray) -> "DocumentTerms":
        """The `chosen` ones of all the parts' documents. A term that none of those has leaves the vocabulary."""
        places: dict[str, int] = {}
        items = []
        for part in parts:
            new_places = np.array([places.setdefault(term, len(places)) for term in part.vocabulary], np.int32)
            items.append(new_places[part.lists.items])
        starts = offsets_of(np.concatenate([np.diff(part.lists.starts) for part in parts]))
        terms, lengths = Lists(starts, np.concatenate(items)).joined(chosen)
        is_used = np.zeros(len(places), bool)
        is_used[terms] = True
        lists = Lists(offsets_of(lengths), (np.cumsum(is_used, dtype=np.int32) - 1)[terms])
        return cls(parts[0].language, list(itertools.compress(places, is_used.tolist())), lists)


class Bm25:
    """It never changes, so threads may share it."""

    def __init__(self, terms: DocumentTerms, postings: Postings | None = None) -> None:
        """With the `postings` of a saved index, nothing is counted again."""
        self.terms, self._size = terms, len(terms.lists.starts) - 1
        self._places = {term: place for place, term in enumerate(terms.vocabulary)}
        self._library = bm25s.BM25(k1=_K1, b=_B, method="lucene")
        self._postings = postings or self._counted()
        self._library.scores = self._postings._asdict() | {"num_docs": self._size}
        self._library.nonoccurrence_array = None  # Only other variants of BM25 have one.

    def _counted(self) -> Postings:
        if not self._places:
            return Postings(np.empty(0, np.float32), np.empty(0, np.int32), np.zeros(1, np.int64))
        every_term, documents = list(range(len(self._places))), _AsPythonLists(self.terms.lists)
        matrix = self._library.build_index_from_ids(every_term, documents, show_progress=False)
        return Postings(matrix["data"], matrix["indices"].astype(np.int32), matrix["indptr"].astype(np.int64))

    @classmethod
    def loaded(cls, stored: StoredTerms) -> "Bm25":
        return cls(DocumentTerms(check_language(stored.language), stored.vocabulary, stored.lists), stored.postings)

    def stored(self) -> StoredTerms:
        return StoredTerms(self.terms.language, self.terms.vocabulary, self.terms.lists, self._postings)

    def scores(self, queries: Sequence[bytes]) -> Iterator[np.ndarray]:
        """For each query, a new float32 array with every document's score. It is 0 where they share no term."""
        analyzer = Analyzer(self.terms.language)
        for query in queries:
            places = [self._places[term] for term in analyzer.query_terms(query) if term in self._places]
            yield self._library.get_scores_from_ids(places) if places else np.zeros(self._size, np.float32)
