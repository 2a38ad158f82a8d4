"""CRC-32s, and the last tensor of embedgpu's safetensors files, which shows whether the rest is as it was written.

That holds little-endian CRC-32s: one of the metadata, then one for each part of each other tensor, in order of name.
Parts let threads share the work, and the end of the file lets a writer send it down a pipe.
"""

import json
import math
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine  # Several times as fast as zlib's.

from embedgpu.system.threads import chunks, ordered_map

NAME = "checksums"
_CRC = np.dtype("<u4")
_PART_BYTES = 1 << 22  # Part of the format.
_WRITING_THREADS = 4  # Enough to stay ahead of one writer.


def crc_of(data: np.ndarray, threads: int) -> int:
    """The CRC-32 of an array of bytes."""
    parts = [data[part] for part in chunks(len(data), _PART_BYTES)]
    total = 0
    for part, crc in zip(parts, ordered_map(crc32, parts, threads), strict=True):
        total = crc32_combine(total, crc, len(part))
    return total


def summed_in_passing(parts: Iterable[Any], threads: int) -> Generator[Any, None, int]:
    """Yield the parts, and return the CRC-32 of them all. Other threads sum the next while the caller writes one."""
    total = 0
    for part, crc in ordered_map(lambda part: (part, crc32(part)), parts, min(threads, 2)):
        total = crc32_combine(total, crc, memoryview(part).nbytes)
        yield part
    return total


def _pieces(shape: tuple[int, ...], dtype: Any) -> list[slice]:
    """Each has as many whole rows as fit in `_PART_BYTES`, and at least one."""
    return list(chunks(shape[0], _PART_BYTES // max(1, math.prod(shape[1:]) * np.dtype(dtype).itemsize)))


def size_for(layouts: Iterable[tuple[tuple[int, ...], Any]]) -> int:
    """The bytes of the checksums of tensors with these shapes and dtypes."""
    return _CRC.itemsize * (1 + sum(len(_pieces(shape, dtype)) for shape, dtype in layouts))


def _summed(tensors: Mapping[str, np.ndarray], threads: int) -> Iterator[tuple[str, np.ndarray, int]]:
    """For each part: its tensor's name, its bytes and their CRC."""

    def sum_piece(task: tuple[str, slice]) -> tuple[str, np.ndarray, int]:
        name, rows = task
        part = np.ascontiguousarray(tensors[name][rows]).reshape(-1).view(np.uint8)
        return name, part, crc32(part.data)

    tasks = ((name, rows) for name, array in tensors.items() for rows in _pieces(array.shape, array.dtype))
    is_small = sum(math.prod(array.shape) for array in tensors.values()) < _PART_BYTES
    return ordered_map(sum_piece, tasks, 1 if is_small else threads)


def _packed(metadata: Mapping[str, str], crcs: list[tuple[str, int]]) -> np.ndarray:
    first = crc32(json.dumps(metadata, sort_keys=True).encode())
    return np.array([first, *(crc for _, crc in sorted(crcs, key=lambda each: each[0]))], _CRC).view(np.uint8)


def appended(metadata: Mapping[str, str], tensors: Mapping[str, np.ndarray], threads: int) -> Iterator[np.ndarray]:
    """The tensors' bytes, and then their checksums. Other threads sum the next parts while the caller writes one."""
    crcs = []
    for name, part, crc in _summed(tensors, min(threads, _WRITING_THREADS)):
        crcs.append((name, crc))
        yield part
    yield _packed(metadata, crcs)


def of_tensors(metadata: Mapping[str, str], tensors: Mapping[str, Any], threads: int) -> np.ndarray:
    """The checksums of arrays, or of anything else that has a shape and a dtype and can be sliced."""
    return _packed(metadata, [(name, crc) for name, _, crc in _summed(tensors, threads)])
