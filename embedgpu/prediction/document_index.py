"""The public `Index`: documents that can be searched, added to, removed from and saved."""

import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from embedgpu.core.model_data import ModelData
from embedgpu.errors import DataError, SettingsError
from embedgpu.formats.index import holds_index
from embedgpu.formats.names import require_fitting_name
from embedgpu.prediction import indexing
from embedgpu.prediction.candidates import Candidates
from embedgpu.prediction.documents import Columns, read_documents
from embedgpu.prediction.fusion import resolve_lexical_weight
from embedgpu.prediction.ids import key_of
from embedgpu.prediction.index import CandidateIndex
from embedgpu.prediction.indexing import Segment
from embedgpu.system import atomic
from embedgpu.system.paths import FilePath
from embedgpu.tabular.cells import cells_of


class Index:
    """Documents that are embedded once, for many calls of `Model.predict`. `Model.index` makes one, or loads it.

    Threads may share it. A query sees each `add` and `remove` either whole or not at all.
    """

    def __init__(self, content: CandidateIndex, next_index: int) -> None:
        self._model, self._content, self._next_index = content.model, content, next_index
        # Changes wait for the next query, so that many small ones cost no more than one large one.
        self._added: list[Segment] = []
        self._removed: set[int] = set()
        self._indices: dict[str, int] | None = None  # By the keys of the present ids, from the first change on.
        self._lock = threading.RLock()

    def _current(self) -> CandidateIndex:
        with self._lock:
            if self._added or self._removed:
                segments = [Segment.held_by(self._content), *self._added]
                self._content = indexing.joined(self._model, segments, self._removed, self.lexical_weight)
                self._added, self._removed = [], set()
            return self._content

    def __len__(self) -> int:
        with self._lock:
            return len(self._content if self._indices is None else self._indices)

    def __contains__(self, document_id: Any) -> bool:
        with self._lock:
            return key_of(document_id) in self._indices_by_key()

    def __repr__(self) -> str:
        bm25 = f", lexical weight {self.lexical_weight:g}" if self.lexical_weight else ""
        return f"<embedgpu.Index: {len(self):,} candidates{bm25}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("An Index cannot be pickled. Use its method save, and give the file to Model.index.")

    @property
    def lexical_weight(self) -> float:
        """The share of BM25 in the ranking, from 0 to 1. It can be set, also to "auto"."""
        return self._content.lexical_weight

    @lexical_weight.setter
    def lexical_weight(self, weight: float | str) -> None:
        with self._lock:
            self._content = indexing.reweighted(self._current(), resolve_lexical_weight(weight, self._model))

    @property
    def language(self) -> str | None:
        """Whose stems and stop words BM25 uses. None without BM25."""
        bm25 = self._content.bm25
        return bm25.terms.language if bm25 else None

    def _indices_by_key(self) -> dict[str, int]:
        if self._indices is None:
            self._indices = dict(zip(self._content.all_keys(), self._content.candidates.indices.tolist(), strict=True))
        return self._indices

    def add(self, documents: Any, *, ids: Any = None, vectors: Any = None, **table: Any) -> None:
        """Embed further documents, in any form that `Model.index` takes. On an error, none of them is added.

        They need ids if the index has its own, and `vectors` if it was made from vectors.
        """
        indexing.require_documents(self._content)
        read = read_documents(documents, ids, Columns.of(table), self._model)
        if not read.texts:
            return
        if (read.ids is None) != (self._content.ids is None):
            have = "have no ids, and these have" if read.ids else "have ids, and these need them too"
            raise DataError(f"The documents of this index {have}.")
        if vectors is None and self._content.candidates.are_given:
            raise DataError("This index was made from given vectors, so further documents need vectors too.")
        if vectors is not None and not self._content.candidates.are_given:
            raise DataError("The model embedded the documents of this index, so further ones take no vectors.")
        language = self.language
        segment = Segment.of(self._model, read, vectors, language)
        with self._lock:
            present = self._indices_by_key()
            for each in read.ids or ():
                if key_of(each) in present:
                    raise DataError(f"The index has a document with the id {each!r} already. Remove that first.")
            if language != self.language:  # Another thread has turned BM25 on meanwhile.
                segment = Segment.of(self._model, read, vectors, self.language)
            segment = segment.numbered_from(self._next_index)
            indices = segment.candidates.indices.tolist()
            present.update(zip(map(key_of, read.ids or indices), indices, strict=True))
            self._added.append(segment)
            self._next_index += len(read.texts)

    def remove(self, ids: Any) -> None:
        """Take out the documents with these ids, or with this one. If one is not there, none is removed.

        Documents without ids of their own go by their `indices`. The others keep theirs.
        """
        indexing.require_documents(self._content)
        is_one = isinstance(ids, str) or not isinstance(ids, Iterable)
        wanted = {key_of(each): each for each in ([ids] if is_one else cells_of(ids, "ids"))}
        with self._lock:
            present = self._indices_by_key()
            for key, given in wanted.items():
                if key not in present:
                    raise DataError(f"The index has no document with the id {given!r}, so nothing was removed.")
            self._removed.update(map(present.pop, wanted))

    def save(self, path: FilePath) -> None:
        """Write all that the index holds to the file `path`, atomically. `Model.index` loads it."""
        require_fitting_name(path, "An index")
        atomic.check_output(path)
        self._model.origin.verify()
        with self._lock:
            content, next_index = self._current(), self._next_index
        atomic.write_files({path: indexing.encode(content, next_index)})


def content_of(index: Index) -> CandidateIndex:
    """What a query searches. Later changes to the index leave it as it is."""
    return index._current()  # noqa: SLF001  # It is no part of the public class.


def open_index(
    model: ModelData, documents: Any, *, ids: Any = None, vectors: Any = None,
    lexical_weight: float | str | None = None, language: str = "auto", table: Mapping[str, Any],
) -> Index:  # fmt: skip
    """The arguments are those of `Model.index`."""
    weight = None if lexical_weight is None else resolve_lexical_weight(lexical_weight, model)
    columns = Columns.of(table)
    if isinstance(documents, str | os.PathLike) and holds_index(documents):
        if ids is not None or vectors is not None or columns != Columns():
            raise SettingsError(f"'{documents}' is a saved index, so it takes no ids, no vectors and no columns.")
        content, next_index = indexing.load(documents, model, weight)
        weight = content.lexical_weight if weight is None else weight
        _require_use_for(language, weight)
        return Index(indexing.reweighted(content, weight, language), next_index)
    _require_use_for(language, weight)
    read = read_documents(documents, ids, columns, model)
    if read.ids is None and vectors is None and not weight:
        # These may also name labels, and the device embeds them.
        content = CandidateIndex(model, Candidates.from_list(read.texts, model), read.texts.__getitem__)
    else:
        segment = Segment.of(model, read, vectors, language if weight else None)
        content = indexing.joined(model, [segment], set(), weight or 0.0)
    return Index(content, next_index=len(read.texts))


def _require_use_for(language: str, lexical_weight: float | None) -> None:
    if language != "auto" and not lexical_weight:
        raise SettingsError("Only BM25 has a language. Give a lexical weight above 0 too.")
