"""The last tensor of embedgpu's safetensors files, which shows whether the rest is as it was written.

It holds little-endian CRC-32s: one of the metadata, then one for each part of each other tensor, in order of name.
Pieces let threads share the work, and the end of the file lets a writer send it down a pipe.
"""

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from embedgpu.formats import framing
from embedgpu.formats.contents import Damaged
from embedgpu.system.threads import chunks, ordered_map

NAME = "checksums"
_CRC = np.dtype("<u4")
_PART_BYTES = 1 << 22  # Part of the format.
_WRITING_THREADS = 4  # Enough to stay ahead of one writer.


def _pieces(shape: tuple[int, ...], dtype: Any) -> list[slice]:
    """Each has as many whole rows as fit in `_PART_BYTES`, and at least one."""
    return list(chunks(shape[0], _PART_BYTES // max(1, math.prod(shape[1:]) * np.dtype(dtype).itemsize)))


def frame(descriptions: Mapping[str, Any], layouts: Mapping[str, framing.TensorType]) -> tuple[bytes, dict[str, int]]:
    """Like `framing.frame`, with a place for the checksums at the end."""
    count = 1 + sum(len(_pieces(*layout)) for layout in layouts.values())
    return framing.frame(descriptions, {**layouts, NAME: ((count * _CRC.itemsize,), np.uint8)})


def _summed(tensors: Mapping[str, np.ndarray], threads: int) -> Iterator[tuple[str, np.ndarray, int]]:
    """For each part: its tensor's name, its bytes and their CRC."""

    def sum_piece(task: tuple[str, slice]) -> tuple[str, np.ndarray, int]:
        name, rows = task
        part = np.ascontiguousarray(tensors[name][rows]).reshape(-1).view(np.uint8)
        return name, part, zlib.crc32(part.data)

    tasks = ((name, rows) for name, array in tensors.items() for rows in _pieces(array.shape, array.dtype))
    return ordered_map(sum_piece, tasks, threads)


def _packed(metadata: Mapping[str, str], crcs: list[tuple[str, int]]) -> np.ndarray:
    first = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    return np.array([first, *(crc for _, crc in sorted(crcs, key=lambda each: each[0]))], _CRC).view(np.uint8)


def encode_file(descriptions: Mapping[str, Any], tensors: Mapping[str, np.ndarray], threads: int) -> Iterator[Any]:
    """A whole file. Other threads sum the next parts while the caller writes one."""
    header, starts = frame(descriptions, {name: (array.shape, array.dtype) for name, array in tensors.items()})
    yield header
    crcs, in_file_order = [], {name: tensors[name] for name in starts if name != NAME}
    for name, part, crc in _summed(in_file_order, min(threads, _WRITING_THREADS)):
        crcs.append((name, crc))
        yield part
    yield _packed(framing.as_metadata(descriptions), crcs)


def of_tensors(metadata: Mapping[str, str], tensors: Mapping[str, Any], threads: int) -> np.ndarray:
    """The checksums of arrays, or of anything else that has a shape and a dtype and can be sliced."""
    return _packed(metadata, [(name, crc) for name, _, crc in _summed(tensors, threads)])


def verify(framed: framing.Framed, threads: int) -> bool:
    """Read the whole file. Returns whether it has checksums at all, which older files do not."""
    if NAME not in framed.names:
        return False
    tensors = {name: framed.rows_as_bytes(name) for name in framed.names if name != NAME}
    if not np.array_equal(framed.tensor(NAME, np.uint8), of_tensors(framed.metadata, tensors, threads)):
        raise Damaged("its checksums do not match, so it was damaged or changed after it was written")
    return True
