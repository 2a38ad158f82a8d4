"""Finding each vector's nearest centroids. `cuda_kernels/centroids.cu` is the twin."""

import numpy as np

from embedgpu.compiled.intrinsics import trailing_zeros
from embedgpu.compiled.jit import compiled
from embedgpu.compiled.simd import LANES, at_least, least, lesser, load, splat, store
from embedgpu.core.quantized import CODES, Codebook
from embedgpu.system.threads import chunks, for_each

_ROWS_PER_TASK = 2048


@compiled
def _assign(vectors: np.ndarray, out: Codebook, distances: np.ndarray) -> None:
    for run in range(out.codes.shape[1]):
        first, stop = run * out.run, min(run * out.run + out.run, vectors.shape[1])
        for row in range(len(vectors)):
            nearest = splat(np.float32(np.inf))
            for code in range(0, CODES, 2 * LANES):
                lower = upper = splat(np.float32(0))
                for column in range(np.uint64(first), np.uint64(stop)):
                    value, place = splat(-vectors[row, column]), np.int64(column) * CODES + code
                    low, high = load(out.centroids, place) + value, load(out.centroids, place + LANES) + value
                    lower, upper = lower + low * low, upper + high * high
                store(distances, code, lower)
                store(distances, code + LANES, upper)
                nearest = lesser(nearest, lesser(lower, upper))
            nearest, found = splat(least(nearest)), 0
            for block in range(CODES - 64, -1, -64):
                marks = np.uint64(0)
                for lane in range(0, 64, LANES):
                    marks |= at_least(nearest, load(distances, block + lane)) << np.uint64(lane)
                found = block + trailing_zeros(marks) if marks else found
            out.codes[row, run] = found


def nearest_codes(vectors: np.ndarray, centroids: np.ndarray, run: int, threads: int) -> np.ndarray:
    codes = np.empty((len(vectors), -(-len(centroids) // run)), np.uint8)

    def assign(rows: slice) -> None:
        _assign(vectors[rows], Codebook(codes[rows], centroids, run), np.empty(CODES, np.float32))

    for_each(assign, chunks(len(vectors), _ROWS_PER_TASK), threads)
    return codes
