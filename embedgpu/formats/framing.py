"""The safetensors container, which holds both models and prepared corpora.

The library's NumPy interface copies whole tensors in both directions. These few lines of framing let tensors
be written in parts and mapped instead, and the tests hold them against the library.
"""

import contextlib
import json
import math
import os
import struct
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.dictionary import Dictionary, Spelling
from embedgpu.core.symbols import PADDING, Strings
from embedgpu.formats.contents import Damaged
from embedgpu.text.sentencepiece import SentencePiece
from embedgpu.text.words import Words

_LENGTH = struct.Struct("<Q")
_DTYPE_NAMES: dict[np.dtype, str] = {
    np.dtype("<i8"): "I64",
    np.dtype("<i4"): "I32",
    np.dtype("<f4"): "F32",
    np.dtype("u1"): "U8",
}
_ITEM_SIZES = {name: dtype.itemsize for dtype, name in _DTYPE_NAMES.items()}
_ALIGNMENT = 64
DICTIONARY_TENSORS = "tokenizer", "sizes", "counts", "symbol_starts", "symbol_bytes"
TensorType = tuple[tuple[int, ...], Any]  # Shape and dtype.


def recognises(head: bytes) -> bool:
    return head[5:9] == b"\0\0\0{"


def as_metadata(descriptions: Mapping[str, Any]) -> dict[str, str]:
    return {kind: json.dumps(each) for kind, each in descriptions.items()}


def frame(descriptions: Mapping[str, Any], layouts: Mapping[str, TensorType]) -> tuple[bytes, dict[str, int]]:
    """The header, and where each tensor starts in the file. Wider dtypes come first, so that all are aligned."""
    header: dict[str, Any] = {"__metadata__": as_metadata(descriptions)}
    starts, offset = {}, 0
    for name, (shape, dtype) in sorted(layouts.items(), key=lambda item: -np.dtype(item[1][1]).itemsize):
        starts[name], offset = offset, offset + math.prod(shape) * np.dtype(dtype).itemsize
        header[name] = {"dtype": _DTYPE_NAMES[np.dtype(dtype)], "shape": shape, "data_offsets": [starts[name], offset]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH.size + len(text)) % _ALIGNMENT)
    return _LENGTH.pack(len(text)) + text, {name: _LENGTH.size + len(text) + start for name, start in starts.items()}


def dictionary_tensors(dictionary: Dictionary) -> dict[str, np.ndarray]:
    symbols, tokenizer = dictionary.symbols, dictionary.spelling.tokenizer
    return ({"tokenizer": np.frombuffer(tokenizer.stored(), np.uint8)} if tokenizer else {}) | {
        "sizes": np.array([dictionary.word_count, dictionary.token_count], np.int64),
        "counts": dictionary.counts,
        "symbol_starts": symbols.starts,
        "symbol_bytes": np.append(symbols.data[: symbols.starts[-1]], np.zeros(PADDING, np.uint8)),
    }


@contextlib.contextmanager
def as_damage(part: str = "its header") -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise Damaged(f"{part} is damaged") from error


def read_metadata(file: BinaryIO) -> dict[str, str]:
    """The metadata alone, or none if the file is no such container."""
    head = file.read(_LENGTH.size + 1)
    if not recognises(head):
        return {}
    (length,) = _LENGTH.unpack_from(head)
    if _LENGTH.size + length > os.fstat(file.fileno()).st_size:
        raise Damaged("it is cut short in its header")
    file.seek(_LENGTH.size)
    with as_damage():
        return dict(json.loads(file.read(length)).get("__metadata__", {}))


class Framed:
    """A container's tensors, as views of its bytes."""

    def __init__(self, data: np.ndarray) -> None:
        if not recognises(data[: _LENGTH.size + 1].tobytes()):
            raise Damaged("its header is damaged")
        body_start = _LENGTH.size + _LENGTH.unpack_from(data.data)[0]
        if body_start > len(data):
            raise Damaged("it is cut short in its header")
        with as_damage():
            self._header, self._body = json.loads(data[_LENGTH.size : body_start].tobytes()), data[body_start:]
            self.metadata: dict[str, str] = dict(self._header.pop("__metadata__", {}))
            self.names: list[str] = list(self._header)

    def require_only(self, names: Container[str]) -> None:
        """The checksums leave out the tensors' names, types and shapes, so this notices damage to those."""
        with as_damage():
            for name, entry in self._header.items():
                start, stop = entry["data_offsets"]
                if name not in names or stop - start != math.prod(entry["shape"]) * _ITEM_SIZES[entry["dtype"]]:
                    raise ValueError(name)

    def rows_as_bytes(self, name: str) -> np.ndarray:
        with as_damage():
            entry = self._header[name]
            (start, stop), rows = entry["data_offsets"], (entry["shape"] or [1])[0]
            if stop > len(self._body):
                raise Damaged("it is cut short")
            return self._body[start:stop].reshape((rows, -1) if stop > start else (0, 0))

    def tensor(self, name: str, dtype: Any, dimensions: int = 1) -> np.ndarray:
        with as_damage():
            entry = self._header[name]
            (start, stop), shape = entry["data_offsets"], entry["shape"]
            if stop > len(self._body):
                raise Damaged("it is cut short")
            if entry["dtype"] != _DTYPE_NAMES[np.dtype(dtype)] or len(shape) != dimensions or min(start, *shape) < 0:
                raise ValueError(entry)
            array = self._body[start:stop].view(dtype).reshape(shape)
        return array if array.flags.aligned else array.copy()

    def dictionary(self, spelling: Spelling, settings: Settings) -> Dictionary:
        """Every reader needs it, so this is also where a cut or zeroed end is noticed."""
        for name in self.names:
            self.rows_as_bytes(name)
        if settings.tokenizer == "sentencepiece":
            with as_damage("its tokenizer"):
                spelling = replace(spelling, tokenizer=SentencePiece(self.tensor("tokenizer", np.uint8).tobytes()))
        elif settings.tokenizer == "words":
            spelling = replace(spelling, tokenizer=Words())
        sizes, counts, starts = (self.tensor(name, np.int64) for name in ("sizes", "counts", "symbol_starts"))
        symbols = Strings(self.tensor("symbol_bytes", np.uint8), starts)
        if not symbols.data[:-PADDING].all():  # The symbols come after the tables, and never hold a NUL.
            raise Damaged("its end is filled with zeros, as after an unfinished copy or download")
        fits = 0 < len(counts) == symbols.size and starts[0] == 0 and starts[-1] <= len(symbols.data) - PADDING
        if not (fits and (starts[1:] >= starts[:-1]).all() and len(sizes) == 2 and 0 <= sizes[0] <= len(counts)):
            raise Damaged("its dictionary is damaged")
        return Dictionary(symbols, counts, int(sizes[0]), int(sizes[1]), spelling)
