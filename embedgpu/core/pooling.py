"""From bags to vectors, on the CPU."""

from typing import NamedTuple

import numpy as np

from embedgpu.compiled.jit import compiled, inlined
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Bags
from embedgpu.core.tables import Rows
from embedgpu.system.threads import chunks, for_each

SMALLEST_NORM = 2.0**-23
_BAGS_PER_TASK = 1024


class Pooling(NamedTuple):
    """How the sum of a bag's rows is normalised. `cuda_kernels/pooling.cuh` is the twin."""

    cosine: bool  # It is divided by its length,
    length_power: float  # or else by the number of rows to this power.

    @classmethod
    def of(cls, settings: Settings) -> "Pooling":
        return cls(settings.cosine, float(settings.p))


SUM, MEAN = Pooling(cosine=False, length_power=0.0), Pooling(cosine=False, length_power=1.0)


@inlined
def normalize(vector: np.ndarray, size: int, pooling: Pooling) -> None:
    """`vector` is the sum of `size` rows."""
    divisor = float(max(size, 1)) ** pooling.length_power
    if pooling.cosine:
        square = 0.0
        for column in range(len(vector)):
            square += np.float64(vector[column]) * np.float64(vector[column])
        divisor = max(np.sqrt(square), SMALLEST_NORM)
    for column in range(len(vector)):
        vector[column] /= np.float32(divisor)


@compiled
def _pool(rows: Rows, bags: Bags, pooling: Pooling, out: np.ndarray) -> None:
    for bag in range(len(bags.spans)):
        vector, size = out[bag], 0
        for span in (0, 2):
            for position in range(bags.spans[bag, span], bags.spans[bag, span + 1]):
                number = bags.tokens[position]
                if 0 <= number - rows.first_apart < len(rows.apart):
                    row = rows.apart[number - rows.first_apart]
                else:
                    row = rows.table[number if number < rows.first_apart else number - len(rows.apart)]
                weight = bags.weights[position] if len(bags.weights) else np.float32(1)
                size += 1
                for column in range(len(vector)):
                    vector[column] += weight * row[column]
        normalize(vector, size, pooling)


def pool(rows: Rows, bags: Bags, dim: int, pooling: Pooling, threads: int) -> np.ndarray:
    """Sum each bag's rows, and normalise the sum."""
    out, parts = np.zeros((bags.size, dim), np.float32), list(chunks(bags.size, _BAGS_PER_TASK))
    threads = max(1, min(threads, len(parts)))
    for_each(lambda part: _pool(rows, bags.take(part), pooling, out[part]), parts, threads)
    return out


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    """Rows of zeros stay so."""
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30)).astype(np.float32)
