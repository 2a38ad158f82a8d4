"""A file's bytes as an array: mapped, or read so that nothing can change them afterwards."""

import contextlib
import mmap
import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from embedgpu.system.memory import host_memory_limit, require_memory
from embedgpu.system.threads import chunks, for_each

_ALIGNMENT = 64
_PART_BYTES = 1 << 23


class _Mapping:
    """Presents a read-only mapping to NumPy as writable. Nothing may write to it.

    A copy-on-write mapping is charged in full against the process's memory, and Numba would compile every
    function a second time for read-only arrays.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._bytes = np.frombuffer(self.pages, np.uint8)
        self.__array_interface__ = self._bytes.__array_interface__ | {"data": (self._bytes.ctypes.data, False)}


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


def bytes_of(file: BinaryIO, threads: int, *, mapped: bool, aligned_byte: int = 0) -> np.ndarray:
    """Map a regular file, or read it in parallel parts so that the byte at `aligned_byte` starts a cache line."""
    before = os.fstat(file.fileno())
    size = before.st_size
    if mapped and size:
        return np.asarray(_Mapping(file))
    remedy = "With -mmap 1, a safetensors or .bin file is used where it lies."
    require_memory(size, host_memory_limit(), f"Reading '{file.name}'", "this machine", remedy)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -(memory.ctypes.data + aligned_byte) % _ALIGNMENT
    data = memory[start : start + size]
    parts = list(chunks(size, _PART_BYTES))
    for_each(lambda part: _read_at(file, part.start, data[part].data), parts, threads if hasattr(os, "preadv") else 1)
    if version_of(os.fstat(file.fileno())) != version_of(before):
        raise OSError("it was changed while it was read")
    return data


def first_bytes(path: Any, size: int) -> bytes:
    """The start of a regular file that can be read. Anything else gives none, so nothing is taken from a pipe."""
    with contextlib.suppress(OSError, TypeError, ValueError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return file.read(size)
    return b""


def _mapping_of(array: Any) -> _Mapping | None:
    while array is not None and not isinstance(array, _Mapping):
        array = getattr(array, "base", None)
    return array


def is_mapped(array: Any) -> bool:
    return _mapping_of(array) is not None


def release_pages(array: np.ndarray) -> None:
    """If it is part of a mapped file, stop counting its pages as this process's. They stay readable."""
    if (mapping := _mapping_of(array)) and array.size and hasattr(mmap, "MADV_DONTNEED"):
        start = array.ctypes.data - mapping.__array_interface__["data"][0]
        mapping.pages.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, array.nbytes + start % mmap.PAGESIZE)
