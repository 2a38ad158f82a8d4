"""From one example's scores to its loss and the pull on each negative. `cuda_kernels/losses.cuh` is the twin.

Both functions list the negatives that take part in `picked`, with their coefficients in `pulls`, and return
(loss, how many were picked, the answer's coefficient). A negative that must be ignored scores -inf.
"""

import numpy as np

from embedgpu.compiled.intrinsics import trailing_zeros
from embedgpu.compiled.jit import inlined
from embedgpu.compiled.simd import LANES, at_least, load, splat

IGNORED = np.float32(-np.inf)


@inlined
def hinge(
    answer: np.float32, scores: np.ndarray, count: int, margin: np.float32, limit: int,
    picked: np.ndarray, pulls: np.ndarray,
) -> tuple[np.float32, int, np.float32]:  # fmt: skip
    loss, violators = np.float32(0), 0
    for first in range(0, count, LANES):
        violating = at_least(load(scores, first), splat(answer - margin))
        while violating and violators < limit:
            negative = first + trailing_zeros(violating)
            violating &= violating - np.uint64(1)
            excess = margin - answer + scores[negative]
            if excess > 0:
                loss += excess
                picked[violators] = negative
                violators += 1
    for i in range(violators):
        pulls[i] = np.float32(1) / np.float32(violators)
    return loss / np.float32(count), violators, np.float32(-1)


@inlined
def softmax(
    answer: np.float32, scores: np.ndarray, count: int, picked: np.ndarray, pulls: np.ndarray
) -> tuple[np.float32, int, np.float32]:
    highest, rivals = answer, 0
    for negative in range(count):
        highest = max(highest, scores[negative])
    rival_mass = np.float32(0)
    for negative in range(count):
        if scores[negative] != IGNORED:
            picked[rivals] = negative
            pulls[rivals] = np.exp(scores[negative] - highest)
            rival_mass += pulls[rivals]
            rivals += 1
    mass = rival_mass + np.exp(answer - highest)
    for i in range(rivals):
        pulls[i] /= mass
    return np.log(mass) + highest - answer, rivals, -rival_mass / mass
