"""Finding the few vectors that could be among one query's best, from a copy with a byte for each number.

Reading the vectors is all the work of a single query, and the copy is a quarter of their size. Its rounding errors
are bounded, so the screen never loses a vector that belongs in the list.
"""

from typing import NamedTuple

import numpy as np

from embedgpu.compiled.jit import compiled
from embedgpu.prediction.encoder import finite
from embedgpu.system.threads import chunks, for_each

_LARGEST_CODE = 127
_NUMBERS_CODED_AT_ONCE, _NUMBERS_FOR_A_THREAD = 1 << 18, 1 << 25
_SLACK = 1e-4  # For the rounding of float32, as a share of the largest score that is possible.


def _rounded(vectors: np.ndarray, largest: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Whole numbers, the step that each row counts them in, and the length of each row's error."""
    steps = np.abs(vectors).max(axis=1).clip(1e-30) / np.float32(largest)
    codes = np.rint(vectors / steps[:, None])
    return codes, steps, np.linalg.norm(vectors - codes * steps[:, None], axis=1)


@compiled
def _multiply(codes: np.ndarray, steps: np.ndarray, query: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(codes)):
        total = np.int32(0)
        for place in range(len(query)):
            total = np.int32(total + np.int32(codes[row, place]) * np.int32(query[place]))
        out[row] = np.float32(total) * steps[row]


class Screen(NamedTuple):
    codes: np.ndarray  # int8
    steps: np.ndarray
    largest_error: float
    longest: float
    threads: int

    @classmethod
    def of(cls, vectors: np.ndarray, threads: int) -> "Screen":
        codes, (steps, errors, lengths) = np.empty(vectors.shape, np.int8), np.empty((3, len(vectors)), np.float32)

        def code(rows: slice) -> None:
            lengths[rows] = finite(np.linalg.norm(vectors[rows], axis=1))
            codes[rows], steps[rows], errors[rows] = _rounded(vectors[rows], _LARGEST_CODE)

        for_each(code, list(chunks(len(vectors), _NUMBERS_CODED_AT_ONCE // vectors.shape[1])), threads)
        return cls(codes, steps, float(errors.max()), float(lengths.max()), threads)

    def candidates(self, query: np.ndarray, k: int, left_out: np.ndarray) -> np.ndarray:
        """Ascending rows, among which are the k best of those that are not `left_out`."""
        largest = min(np.iinfo(np.int16).max, np.iinfo(np.int32).max // (_LARGEST_CODE * len(query)))
        (codes,), (step,), (error,) = _rounded(query[None], largest)
        codes, rough = codes.astype(np.int16), np.empty(len(self.codes), np.float32)
        parts = list(chunks(len(rough), _NUMBERS_FOR_A_THREAD // len(query)))
        for_each(lambda rows: _multiply(self.codes[rows], self.steps[rows], codes, rough[rows]), parts, self.threads)
        rough[left_out] = -np.inf
        length = float(np.linalg.norm(query))
        margin = self.largest_error * (length + error) + self.longest * (error + _SLACK * length)
        place = max(0, len(rough) - k)
        return np.flatnonzero(rough > np.partition(rough, place)[place] - 2 * margin / step)
