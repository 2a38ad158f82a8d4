"""Each query's best candidates so far, as a heap with the worst first. `cuda_kernels/heap.cuh` is the twin."""

import numpy as np

from embedgpu.compiled.jit import helper, inlined

ABSENT = np.float32(-np.inf)


@inlined
def clear(scores: np.ndarray, ids: np.ndarray) -> None:
    for place in range(len(ids)):
        scores[place], ids[place] = ABSENT, -1


@inlined
def is_worse(score: np.float32, candidate: int, other_score: np.float32, other: int) -> bool | np.bool:
    return score < other_score or (score == other_score and candidate < other)


@helper
def replace_worst(scores: np.ndarray, ids: np.ndarray, size: int, score: np.float32, candidate: int) -> None:
    node, child = 0, 1
    while child < size:
        if child + 1 < size and is_worse(scores[child + 1], ids[child + 1], scores[child], ids[child]):
            child += 1
        if is_worse(score, candidate, scores[child], ids[child]):
            break
        scores[node], ids[node] = scores[child], ids[child]
        node, child = child, 2 * child + 1
    scores[node], ids[node] = score, candidate


@inlined
def sort(scores: np.ndarray, ids: np.ndarray) -> None:
    """Best first."""
    for last in range(len(ids) - 1, 0, -1):
        score, candidate = scores[last], np.int64(ids[last])
        scores[last], ids[last] = scores[0], ids[0]
        replace_worst(scores, ids, last, score, int(candidate))
