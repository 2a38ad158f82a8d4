"""The file of an `Index`: a safetensors container with the candidates' names, bags and vectors."""

import json
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from embedgpu.core.corpus import Bags
from embedgpu.core.model_data import ModelData
from embedgpu.formats import framing
from embedgpu.formats.contents import Damaged, as_damage, require_known_version
from embedgpu.system.mapping import first_bytes
from embedgpu.system.threads import usable_threads

VERSION = 1
_KIND = "embedgpu_index"
_HEAD = b'{"__metadata__":{"%s"' % _KIND.encode()
_NAMES = *Bags._fields, "indices", "vectors", "are_bytes", "names"


class Stored(NamedTuple):
    bags: Bags
    are_labels: bool
    indices: np.ndarray
    names: list[Any]
    vectors: np.ndarray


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


def encode(stored: Stored, model: ModelData) -> Iterator[Any]:
    are_bytes = np.array([isinstance(name, bytes) for name in stored.names], np.uint8)
    names = [name.decode("latin-1") if isinstance(name, bytes) else name for name in stored.names]
    tensors = stored.bags._asdict() | {"indices": stored.indices, "vectors": stored.vectors, "are_bytes": are_bytes}
    tensors["names"] = np.frombuffer(json.dumps(names, default=_as_json).encode(), np.uint8)
    description = {"version": VERSION, "model": _layout(model), "are_labels": stored.are_labels}
    return framing.encode({_KIND: description}, tensors, usable_threads(model.settings.thread))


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
        names = json.loads(framed.tensor("names", np.uint8).tobytes())
        for place in np.flatnonzero(framed.tensor("are_bytes", np.uint8)).tolist():
            names[place] = names[place].encode("latin-1")
        indices, vectors = framed.tensor("indices", np.int64), framed.tensor("vectors", np.float32, 2)
        return Stored(bags, description["are_labels"], indices, names, vectors)
