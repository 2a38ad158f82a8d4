"""Counting in long arrays of int32. NumPy's own functions would first copy them into twice the memory."""

import numpy as np

from embedgpu.compiled.jit import compiled


@compiled
def _tally(numbers: np.ndarray, counts: np.ndarray, firsts: np.ndarray) -> None:
    for place in range(len(numbers)):
        number = np.uint32(numbers[place])
        if counts[number] == 0:
            firsts[number] = place
        counts[number] += 1


def _tallied(numbers: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    counts, firsts = np.zeros(limit, np.int64), np.full(limit, len(numbers))
    view = np.ascontiguousarray(numbers, np.int32).view()
    view.flags.writeable = False  # Arrow's arrays are so, and one compiled form then serves all.
    _tally(view, counts, firsts)
    return counts, firsts


def counts_of(numbers: np.ndarray, limit: int) -> np.ndarray:
    """How often each number below `limit` stands. There must be no others."""
    return _tallied(numbers, limit)[0]


def first_places(numbers: np.ndarray, limit: int) -> np.ndarray:
    """Where each number below `limit` first stands, or the length for one that does not. There must be no others."""
    return _tallied(numbers, limit)[1]
