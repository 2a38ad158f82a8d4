"""A stored file's bytes as an array that nothing can change afterwards."""

import os
from typing import BinaryIO

import numpy as np

from embedgpu.system.memory import host_memory_limit, require_memory
from embedgpu.system.threads import chunks, for_each

_ALIGNMENT = 64
_PART_BYTES = 1 << 23


def version_of(status: os.stat_result) -> tuple[int, int]:
    """What changes when something writes into a file."""
    return status.st_size, status.st_mtime_ns


def _read_at(file: BinaryIO, offset: int, target: memoryview) -> None:
    while target:
        if hasattr(os, "preadv"):
            size = os.preadv(file.fileno(), [target], offset)
        else:
            file.seek(offset)
            size = file.readinto(target)  # type: ignore[attr-defined]
        if not size:
            raise OSError("it became shorter while it was read")
        offset += size
        target = target[size:]


def read_whole(file: BinaryIO, threads: int, aligned_byte: int = 0) -> np.ndarray:
    """Read a regular file in parallel parts. The byte at the offset `aligned_byte` starts a cache line."""
    before = os.fstat(file.fileno())
    size = before.st_size
    remedy = "With -mmap 1, a safetensors or .bin file is used where it lies."
    require_memory(size, host_memory_limit(), f"Reading '{file.name}'", "this machine", remedy)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -(memory.ctypes.data + aligned_byte) % _ALIGNMENT
    data = memory[start : start + size]
    if size <= _PART_BYTES or not hasattr(os, "preadv"):
        threads = 1
    for_each(lambda part: _read_at(file, part.start, data[part].data), chunks(size, _PART_BYTES), threads)
    if version_of(os.fstat(file.fileno())) != version_of(before):
        raise OSError("it was changed while it was read")
    return data
