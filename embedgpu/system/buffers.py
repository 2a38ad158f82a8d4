"""Large byte buffers that are used again, since fresh or pinned pages cost more than filling them."""

import weakref
from collections import defaultdict
from collections.abc import Callable

import numpy as np

_SMALLEST, _LARGEST = 1 << 16, 1 << 25


class Buffers:
    """Any thread may take one. It comes back when the last view of it is dropped."""

    def __init__(self, allocate: Callable[[int], np.ndarray] = lambda size: np.empty(size, np.uint8)) -> None:
        self._allocate = allocate
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)  # By capacity.

    def take(self, size: int) -> np.ndarray:
        if not _SMALLEST < size <= _LARGEST:
            return np.empty(size, np.uint8)
        free = self._free[capacity := 1 << (size - 1).bit_length()]
        try:
            memory = free.pop()
        except IndexError:
            memory = self._allocate(capacity)
        view = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(view, free.append, memory)
        return view


_shared: weakref.WeakValueDictionary[None, Buffers] = weakref.WeakValueDictionary()


def shared_buffers() -> Buffers:
    """The same for all who hold them at one time, so that a job's files use one another's memory again."""
    return _shared.setdefault(None, Buffers())
