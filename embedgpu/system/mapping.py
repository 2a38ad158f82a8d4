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
        self._bytes = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        self.__array_interface__ = self._bytes.__array_interface__ | {"data": (self._bytes.ctypes.data, False)}


def map_file(file: BinaryIO) -> np.ndarray:
    return np.asarray(_Mapping(file))


def is_mapped(array: Any) -> bool:
    while array is not None and not isinstance(array, _Mapping):
        array = getattr(array, "base", None)
    return array is not None
