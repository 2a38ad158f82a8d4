"""The file of an `Index`: a safetensors container with the candidates' names, bags and vectors.

Version 2 adds their ids, vectors that the model did not make, and BM25's terms.
"""

import json
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from embedgpu.core.corpus import Bags
from embedgpu.core.lists import Lists
from embedgpu.core.model_data import ModelData
from embedgpu.formats import framing
from embedgpu.formats.contents import Damaged, as_damage, require_known_version
from embedgpu.system.mapping import first_bytes
from embedgpu.system.threads import usable_threads

VERSION = 2
_KIND = "embedgpu_index"
_HEAD = b'{"__metadata__":{"%s"' % _KIND.encode()
_NAMES = (
    *Bags._fields, "indices", "vectors", "are_bytes", "names",
    "ids", "probes", "vocabulary", "term_starts", "terms", "posting_scores", "posting_documents", "posting_starts",
)  # fmt: skip


class Postings(NamedTuple):
    """For each term, its documents and what it adds to their BM25 scores. The names are those of a CSC matrix."""

    data: np.ndarray  # float32
    indices: np.ndarray  # int32
    indptr: np.ndarray  # int64


class StoredTerms(NamedTuple):
    language: str
    vocabulary: list[str]
    lists: Lists  # Each document's terms, from which the postings are made again after a change.
    postings: Postings


class Stored(NamedTuple):
    bags: Bags
    are_labels: bool
    indices: np.ndarray
    names: list[Any]
    vectors: np.ndarray
    next_index: int  # That of the next document to be added. A removed one's is not given again.
    ids: list[Any] | None = None
    probes: np.ndarray | None = None  # If the vectors were given: the model's own for a few of the bags.
    terms: StoredTerms | None = None
    lexical_weight: float = 0.0


def holds_index(path: Any) -> bool:
    """Whether it starts as an index does, but for one damaged byte at most. Otherwise it would be read as text."""
    head = first_bytes(path, 8 + len(_HEAD))[8:]
    return head == _HEAD or framing.is_one_byte_off(head, _HEAD)


def _layout(model: ModelData) -> list[int]:
    """Equal for models whose rows mean the same."""
    symbols = model.dictionary.symbols
    crc = zlib.crc32(symbols.data[: symbols.starts[-1]].data, zlib.crc32(symbols.starts.data))
    return [crc, model.tables.rows, model.settings.dim]


def _as_json(name: Any) -> Any:
    """What JSON has no type for is kept as its text."""
    return name.item() if isinstance(name, np.number | np.bool) else str(name)


def _json_tensor(values: list[Any]) -> np.ndarray:
    return np.frombuffer(json.dumps(values, default=_as_json).encode(), np.uint8)


def _json_in(framed: framing.Framed, name: str) -> list[Any]:
    return json.loads(framed.tensor(name, np.uint8).tobytes())


def _term_tensors(terms: StoredTerms) -> dict[str, np.ndarray]:
    return {
        "vocabulary": _json_tensor(terms.vocabulary),
        "term_starts": terms.lists.starts,
        "terms": terms.lists.items,
        "posting_scores": terms.postings.data,
        "posting_documents": terms.postings.indices,
        "posting_starts": terms.postings.indptr,
    }


def _terms_in(framed: framing.Framed, language: str) -> StoredTerms:
    lists = Lists(framed.tensor("term_starts", np.int64), framed.tensor("terms", np.int32))
    postings = Postings(
        framed.tensor("posting_scores", np.float32),
        framed.tensor("posting_documents", np.int32),
        framed.tensor("posting_starts", np.int64),
    )
    return StoredTerms(language, _json_in(framed, "vocabulary"), lists, postings)


def encode(stored: Stored, model: ModelData) -> Iterator[Any]:
    """An index that needs nothing of version 2 has version 1, so that earlier releases read it."""
    are_bytes = np.array([isinstance(name, bytes) for name in stored.names], np.uint8)
    names = [name.decode("latin-1") if isinstance(name, bytes) else name for name in stored.names]
    tensors = stored.bags._asdict() | {"indices": stored.indices, "vectors": stored.vectors, "are_bytes": are_bytes}
    tensors["names"] = _json_tensor(names)
    description = {"model": _layout(model), "are_labels": stored.are_labels, "next_index": stored.next_index}
    further = {}
    if stored.ids is not None:
        further["ids"] = _json_tensor(stored.ids)
    if stored.probes is not None:
        further["probes"] = stored.probes
    if stored.terms:
        further |= _term_tensors(stored.terms)
        description |= {"language": stored.terms.language, "lexical_weight": stored.lexical_weight}
    description = {"version": VERSION if further else 1} | description
    return framing.encode({_KIND: description}, tensors | further, usable_threads(model.settings.thread))


def read(data: np.ndarray, model: ModelData) -> Stored:
    framed = framing.Framed(data)
    with as_damage():
        description = json.loads(framed.metadata[_KIND])
        require_known_version(description["version"], VERSION)
        seal = framed.seal(_NAMES)
        if not seal:
            raise Damaged("it has no checksums")
        seal.verify(usable_threads(model.settings.thread))
        if description["model"] != _layout(model):
            raise Damaged("it was made by another model")
        bags = Bags(
            framed.tensor("tokens", np.int32), framed.tensor("weights", np.float32), framed.tensor("spans", np.int64, 2)
        )
        names = _json_in(framed, "names")
        for place in np.flatnonzero(framed.tensor("are_bytes", np.uint8)).tolist():
            names[place] = names[place].encode("latin-1")
        indices, vectors = framed.tensor("indices", np.int64), framed.tensor("vectors", np.float32, 2)
        return Stored(
            bags,
            description["are_labels"],
            indices,
            names,
            vectors,
            next_index=description.get("next_index", int(indices.max()) + 1),
            ids=_json_in(framed, "ids") if "ids" in framed.names else None,
            probes=framed.tensor("probes", np.float32, 2) if "probes" in framed.names else None,
            terms=_terms_in(framed, description["language"]) if "terms" in framed.names else None,
            lexical_weight=description.get("lexical_weight", 0.0),
        )
