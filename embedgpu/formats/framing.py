"""The safetensors container, which holds both models and prepared corpora.

The library's NumPy interface copies whole tensors in both directions. These few lines of framing let tensors
be written in parts and mapped instead, and the tests hold them against the library.
"""

import json
import math
import os
import struct
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from embedgpu.config.settings import HUGGING_FACE, Settings
from embedgpu.core.dictionary import Dictionary, Spelling
from embedgpu.core.symbols import PADDING, Strings
from embedgpu.formats import checksums
from embedgpu.formats.contents import Damaged, Seal, as_damage
from embedgpu.system.paths import FilePath
from embedgpu.text.huggingface import HuggingFace
from embedgpu.text.sentencepiece import SentencePiece
from embedgpu.text.words import Words

_LENGTH = struct.Struct("<Q")
_HEAD_BYTES = _LENGTH.size + 1
_DTYPE_NAMES: dict[np.dtype, str] = {
    np.dtype("<i8"): "I64",
    np.dtype("<i4"): "I32",
    np.dtype("<f4"): "F32",
    np.dtype("<f2"): "F16",
    np.dtype("u1"): "U8",
}
_ITEM_SIZES = {name: dtype.itemsize for dtype, name in _DTYPE_NAMES.items()}
_FOREIGN_DTYPES = {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in {"f": (2, 4, 8), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8)}.items()
    for size in sizes
}
_ALIGNMENT = 64
DICTIONARY_TENSORS = "tokenizer", "sizes", "counts", "symbol_starts", "symbol_bytes"
TensorType = tuple[tuple[int, ...], Any]  # Shape and dtype.


def recognises(head: bytes) -> bool:
    return head[5:9] == b"\0\0\0{"


def frame(metadata: Mapping[str, str], layouts: Mapping[str, TensorType]) -> tuple[bytes, dict[str, int]]:
    """The header, and where each tensor starts in the file.

    Wider dtypes come first, so that all are aligned. The checksums come last.
    """
    layouts = {**layouts, checksums.NAME: ((checksums.size_for(layouts.values()),), np.uint8)}
    header: dict[str, Any] = {"__metadata__": metadata}
    starts, offset = {}, 0
    for name, (shape, dtype) in sorted(layouts.items(), key=lambda item: -np.dtype(item[1][1]).itemsize):
        starts[name], offset = offset, offset + math.prod(shape) * np.dtype(dtype).itemsize
        header[name] = {"dtype": _DTYPE_NAMES[np.dtype(dtype)], "shape": shape, "data_offsets": [starts[name], offset]}
    head = _head(header)
    return head, {name: len(head) + start for name, start in starts.items()}


def _head(header: Mapping[str, Any]) -> bytes:
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH.size + len(text)) % _ALIGNMENT)
    return _LENGTH.pack(len(text)) + text


def plain(name: str, array: np.ndarray) -> list[Any]:
    """A file for another library, with one tensor and no checksums."""
    entry = {"dtype": _DTYPE_NAMES[array.dtype], "shape": array.shape, "data_offsets": [0, array.nbytes]}
    return [_head({name: entry}), np.ascontiguousarray(array).data]


def encode(descriptions: Mapping[str, Any], tensors: Mapping[str, np.ndarray], threads: int) -> Iterator[Any]:
    """A whole file, whose metadata has each description as JSON."""
    metadata = {kind: json.dumps(each) for kind, each in descriptions.items()}
    header, starts = frame(metadata, {name: (array.shape, array.dtype) for name, array in tensors.items()})
    yield header
    yield from checksums.appended(metadata, {name: tensors[name] for name in starts if name in tensors}, threads)


def dictionary_tensors(dictionary: Dictionary) -> dict[str, np.ndarray]:
    symbols, tokenizer = dictionary.symbols, dictionary.spelling.tokenizer
    return ({"tokenizer": np.frombuffer(tokenizer.stored(), np.uint8)} if tokenizer else {}) | {
        "sizes": np.array([dictionary.word_count, dictionary.token_count], np.int64),
        "counts": dictionary.counts,
        "symbol_starts": symbols.starts,
        "symbol_bytes": np.append(symbols.data[: symbols.starts[-1]], np.zeros(PADDING, np.uint8)),
    }


def _header_end(head: bytes, file_size: int) -> int:
    end = _LENGTH.size + _LENGTH.unpack_from(head)[0]
    if end > file_size:
        raise Damaged("it is cut short in its header")
    return end


def read_metadata(path: FilePath) -> dict[str, str]:
    """The metadata alone, or none if the file is no such container."""
    with Path(path).open("rb") as file:
        head = file.read(_HEAD_BYTES)
        if not recognises(head):
            return {}
        rest = file.read(_header_end(head, os.fstat(file.fileno()).st_size))
    return Framed(np.frombuffer(head + rest, np.uint8)).metadata


def is_one_byte_off(found: Sequence[Any], expected: Sequence[Any]) -> bool:
    return len(found) == len(expected) and sum(one != other for one, other in zip(found, expected, strict=True)) == 1


class Framed:
    """A container's tensors, as views of its bytes."""

    def __init__(self, data: np.ndarray) -> None:
        head = data[:_HEAD_BYTES].tobytes()
        if not recognises(head):
            raise Damaged("its header is damaged")
        body_start = _header_end(head, len(data))
        with as_damage():
            self._header, self._body = json.loads(data[_LENGTH.size : body_start].tobytes()), data[body_start:]
            self.metadata: dict[str, str] = dict(self._header.pop("__metadata__", {}))
            self.names: list[str] = list(self._header)

    def seal(self, known_names: Container[str]) -> Seal | None:
        """Files of the first release have no checksums, and neither have those that another program has edited."""
        if any(is_one_byte_off(name, checksums.NAME) for name in self.names):
            raise Damaged("its header is damaged")
        if checksums.NAME not in self.names:
            return None
        recorded = self.tensor(checksums.NAME, np.uint8).copy()  # A mapped file may change.
        tensors = {name: self._rows_as_bytes(name) for name in self.names if name != checksums.NAME}
        with as_damage():  # The checksums leave out the tensors' names, types and shapes.
            for name, entry in self._header.items():
                start, stop = entry["data_offsets"]
                is_known = name == checksums.NAME or name in known_names
                if not is_known or stop - start != math.prod(entry["shape"]) * _ITEM_SIZES[entry["dtype"]]:
                    raise ValueError(name)

        def matches(threads: int) -> bool:
            return np.array_equal(recorded, checksums.of_tensors(self.metadata, tensors, threads))

        return Seal(checksums.crc32(recorded.data), matches)

    def _rows_as_bytes(self, name: str) -> np.ndarray:
        with as_damage():
            entry = self._header[name]
            (start, stop), rows = entry["data_offsets"], (entry["shape"] or [1])[0]
            if stop > len(self._body):
                raise Damaged("it is cut short")
            return self._body[start:stop].reshape((rows, -1) if stop > start else (0, 0))

    def has_dtype(self, name: str, dtype: Any) -> bool:
        with as_damage():
            return self._header[name]["dtype"] == _DTYPE_NAMES[np.dtype(dtype)]

    def tensor(self, name: str, dtype: Any, dimensions: int = 1) -> np.ndarray:
        with as_damage():
            content, entry = self._rows_as_bytes(name), self._header[name]
            shape, start = entry["shape"], entry["data_offsets"][0]
            if entry["dtype"] != _DTYPE_NAMES[np.dtype(dtype)] or len(shape) != dimensions or min(start, *shape) < 0:
                raise ValueError(entry)
            array = content.reshape(-1).view(dtype).reshape(shape)
        return array if array.flags.aligned else array.copy()

    def numbers(self, name: str, dimensions: int = 1) -> np.ndarray:
        """Another library's tensor, whose elements may be of any common type."""
        with as_damage(f"its tensor {name} is damaged, or has elements of an unknown type"):
            content, entry = self._rows_as_bytes(name).reshape(-1), self._header[name]
            if len(entry["shape"]) != dimensions:
                raise ValueError(entry)
            if entry["dtype"] == "BF16":  # It is the upper half of a float32.
                return (content.view("<u2").astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])
            return content.view(_FOREIGN_DTYPES[entry["dtype"]]).reshape(entry["shape"])

    def dictionary(self, spelling: Spelling, settings: Settings) -> Dictionary:
        """Every reader needs it, so this is also where a cut or zeroed end is noticed."""
        for name in self.names:
            self._rows_as_bytes(name)
        if settings.tokenizer == "sentencepiece":
            with as_damage("its tokenizer is damaged"):
                spelling = replace(spelling, tokenizer=SentencePiece(self.tensor("tokenizer", np.uint8).tobytes()))
        elif settings.tokenizer == HUGGING_FACE:
            with as_damage("its tokenizer is damaged"):
                spelling = replace(
                    spelling, tokenizer=HuggingFace.checked(self.tensor("tokenizer", np.uint8).tobytes())
                )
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
