"""safetensors: exact tables, the dictionary and all settings. Tables are mapped, not read.

The library's NumPy interface copies whole tensors in both directions, so the few lines of framing are
written here, and the tests hold them against the library.
"""

import json
import math
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from embedgpu.dictionary import Dictionary
from embedgpu.formats import contents
from embedgpu.formats.contents import Contents, Damaged
from embedgpu.model_data import ModelData
from embedgpu.parallel import chunks
from embedgpu.tables import Tables
from embedgpu.text.symbols import PADDING, Strings

_LENGTH = struct.Struct("<Q")
_DTYPES = {"I64": np.dtype("<i8"), "F32": np.dtype("<f4"), "U8": np.dtype("u1")}
_ALIGNMENT = 64
_FLOATS_PER_PIECE = 1 << 22


def recognises(head: bytes) -> bool:
    return head[5:9] == b"\0\0\0{"


def pieces(model: ModelData, threads: int) -> Iterator[Any]:
    dictionary, symbols = model.dictionary, model.dictionary.symbols
    tensors = {
        "sizes": ("I64", np.array([dictionary.word_count, dictionary.token_count], np.int64)),
        "counts": ("I64", dictionary.counts),
        "symbol_starts": ("I64", symbols.starts),
        "lhs": ("F32", model.tables.lhs),
        **({} if model.tables.shared else {"rhs": ("F32", model.tables.rhs)}),
        "symbol_bytes": ("U8", np.append(symbols.data[: symbols.starts[-1]], np.zeros(PADDING, np.uint8))),
    }
    header: dict[str, Any] = {"__metadata__": {"embedgpu": json.dumps(contents.describe(model))}}
    offset = 0
    for name, (dtype, array) in tensors.items():
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [offset, offset + array.nbytes]}
        offset += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH.size + len(text)) % _ALIGNMENT)
    yield _LENGTH.pack(len(text)) + text
    for _, array in tensors.values():
        for part in chunks(len(array), _FLOATS_PER_PIECE // math.prod(array.shape[1:])):
            yield np.ascontiguousarray(array[part]).data.cast("B")


def _view(body: np.ndarray, entry: dict[str, Any], dtype: str, dimensions: int) -> np.ndarray:
    start, stop = entry["data_offsets"]
    if stop > len(body):
        raise Damaged("it is cut short")
    if entry["dtype"] != dtype or len(entry["shape"]) != dimensions or min(start, *entry["shape"]) < 0:
        raise ValueError(entry)
    array = body[start:stop].view(_DTYPES[dtype]).reshape(entry["shape"])
    return array if array.flags.aligned else array.copy()


def read(data: np.ndarray) -> Contents:
    body_start = _LENGTH.size + _LENGTH.unpack_from(data.data)[0]
    if body_start > len(data):
        raise Damaged("it is cut short in its header")
    try:
        header, body = json.loads(data[_LENGTH.size : body_start].tobytes()), data[body_start:]
        if "embedgpu" not in header.get("__metadata__", {}):
            raise Damaged("it is a safetensors file, but not an embedgpu model")
        stored, spelling = contents.parse_description(header["__metadata__"]["embedgpu"])
        settings = contents.checked_settings(stored)
        word_count, token_count = _view(body, header["sizes"], "I64", 1).tolist()
        counts, starts = (_view(body, header[name], "I64", 1) for name in ("counts", "symbol_starts"))
        symbols = Strings(_view(body, header["symbol_bytes"], "U8", 1), starts)
        sides = [_view(body, header[name], "F32", 2) for name in (["lhs"] if settings.share_emb else ["lhs", "rhs"])]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise Damaged("its header is damaged") from error
    shape = len(counts) + settings.ngram_rows, settings.dim
    if any(side.shape != shape for side in sides):
        raise Damaged(f"its table does not have the {shape[0]} rows of {shape[1]} that its settings call for")
    fits = 0 < len(counts) == symbols.size and starts[0] == 0 and starts[-1] <= len(symbols.data) - PADDING
    if not (fits and (starts[1:] >= starts[:-1]).all() and 0 <= word_count <= len(counts)):
        raise Damaged("its dictionary is damaged")
    if sides[-1].ctypes.data == sides[0].ctypes.data + (len(sides) - 1) * sides[0].nbytes:
        storage = np.lib.stride_tricks.as_strided(sides[0], (len(sides), *shape), (sides[0].nbytes, *sides[0].strides))
    else:  # Another program has written the file again, in its own order.
        storage = np.stack(sides)
    return Contents(
        stored, Dictionary(symbols, counts, word_count, token_count, spelling), Tables(storage, settings.dim)
    )
