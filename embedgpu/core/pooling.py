"""From bags to vectors, on the CPU."""

import numpy as np

from embedgpu.compiled.jit import compiled
from embedgpu.core.corpus import Bags
from embedgpu.system.threads import chunks, for_each

SMALLEST_NORM = 2.0**-23
_BAGS_PER_TASK = 1024


@compiled
def _pool(table: np.ndarray, bags: Bags, cosine: bool, length_power: float, out: np.ndarray) -> None:
    for bag in range(len(bags.spans)):
        vector, size = out[bag], 0
        for span in (0, 2):
            for position in range(bags.spans[bag, span], bags.spans[bag, span + 1]):
                row = table[bags.tokens[position]]
                weight = bags.weights[position] if len(bags.weights) else np.float32(1)
                size += 1
                for column in range(len(vector)):
                    vector[column] += weight * row[column]
        divisor = float(max(size, 1)) ** length_power
        if cosine:
            square = 0.0
            for column in range(len(vector)):
                square += np.float64(vector[column]) * np.float64(vector[column])
            divisor = max(np.sqrt(square), SMALLEST_NORM)
        for column in range(len(vector)):
            vector[column] /= np.float32(divisor)


def pool(table: np.ndarray, bags: Bags, dim: int, cosine: bool, length_power: float, threads: int) -> np.ndarray:
    """Sum each bag's rows. Divide by the sum's length under cosine, and otherwise by their number to a power."""
    out, parts = np.zeros((bags.size, dim), np.float32), list(chunks(bags.size, _BAGS_PER_TASK))
    threads = max(1, min(threads, len(parts)))
    for_each(lambda part: _pool(table, bags.take(part), cosine, length_power, out[part]), parts, threads)
    return out
