"""Files as arrays, without reading them."""

import mmap
from typing import Any, BinaryIO

import numpy as np


class _Mapping:
    """Presents a read-only mapping to NumPy as writable. Nothing may write to it.

    A copy-on-write mapping is charged in full against the process's memory, and Numba would compile every
    function a second time for read-only arrays.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._bytes = np.frombuffer(self.pages, np.uint8)
        self.__array_interface__ = self._bytes.__array_interface__ | {"data": (self._bytes.ctypes.data, False)}


def map_file(file: BinaryIO) -> np.ndarray:
    return np.asarray(_Mapping(file))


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
