"""Projecting bags and ranking candidates, compiled."""

import numpy as np

from embedgpu.backends.base import Ranking
from embedgpu.compiled.intrinsics import trailing_zeros
from embedgpu.compiled.jit import compiled, helper, inlined
from embedgpu.compiled.simd import LANES, at_least, load, multiply_add, splat, store
from embedgpu.core.exclusions import Exclusions

QUERY_BLOCK = 4
PANEL = 2 * LANES  # Candidates that are scored together, stored dimension by dimension.
STRIP = 16 * PANEL  # Candidates that stay in cache while a thread's queries pass over them.


@inlined
def _score_panel(
    queries: np.ndarray, query: int, last: int, panels: np.ndarray, panel: int, scores: np.ndarray, index: int
) -> None:
    """Score four queries against a panel. Every score sums its terms in the same order, so equal vectors tie."""
    q0, q1, q2, q3 = (
        queries[query], queries[min(query + 1, last)], queries[min(query + 2, last)], queries[min(query + 3, last)]
    )  # fmt: skip
    a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = splat(np.float32(0))
    for column in range(queries.shape[1]):
        low, high = load(panels, panel + column * PANEL), load(panels, panel + column * PANEL + LANES)
        x0, x1, x2, x3 = splat(q0[column]), splat(q1[column]), splat(q2[column]), splat(q3[column])
        a0, b0 = multiply_add(x0, low, a0), multiply_add(x0, high, b0)
        a1, b1 = multiply_add(x1, low, a1), multiply_add(x1, high, b1)
        a2, b2 = multiply_add(x2, low, a2), multiply_add(x2, high, b2)
        a3, b3 = multiply_add(x3, low, a3), multiply_add(x3, high, b3)
    store(scores, index, a0)
    store(scores, index + LANES, b0)
    store(scores, index + STRIP, a1)
    store(scores, index + STRIP + LANES, b1)
    store(scores, index + 2 * STRIP, a2)
    store(scores, index + 2 * STRIP + LANES, b2)
    store(scores, index + 3 * STRIP, a3)
    store(scores, index + 3 * STRIP + LANES, b3)


@inlined
def _is_worse(score: np.float32, candidate: int, other_score: np.float32, other: int) -> bool | np.bool:
    return score < other_score or (score == other_score and candidate < other)


@helper
def _replace_worst(scores: np.ndarray, ids: np.ndarray, score: np.float32, candidate: int) -> None:
    """The arrays are a heap with the worst entry first."""
    node, child = 0, 1
    while child < len(ids):
        if child + 1 < len(ids) and _is_worse(scores[child + 1], ids[child + 1], scores[child], ids[child]):
            child += 1
        if _is_worse(score, candidate, scores[child], ids[child]):
            break
        scores[node], ids[node] = scores[child], ids[child]
        node, child = child, 2 * child + 1
    scores[node], ids[node] = score, candidate


@inlined
def _tally(scores: np.ndarray, first: int, query: int, out: Ranking) -> None:
    """Take in one query's scores for a strip. NaN marks a candidate that does not compete."""
    answer, better, tied = out.answer_scores[query], np.int32(0), np.int32(0)
    for i in range(STRIP):
        better = np.int32(better + np.int32(scores[i] > answer))
        tied = np.int32(tied + np.int32(scores[i] == answer))
    out.better[query] += better
    out.tied[query] += tied
    if out.top_ids.shape[1]:
        top_scores, top_ids = out.top_scores[query], out.top_ids[query]
        for start in range(0, STRIP, LANES):
            promising = at_least(load(scores, start), splat(top_scores[0]))
            while promising:
                i = start + trailing_zeros(promising)
                promising &= promising - np.uint64(1)
                if scores[i] >= top_scores[0]:
                    _replace_worst(top_scores, top_ids, scores[i], first + i)


@compiled
def sort_by_strip(excluded: Exclusions, cursors: np.ndarray, out: np.ndarray) -> None:
    """List the excluded scores in the order that `rank` meets them, each as query * STRIP + place in the strip.

    `cursors` starts as zeros, one more than there are strips. It ends as each strip's end in `out`.
    """
    for candidate in excluded.ids:
        cursors[np.uint32(candidate) // np.uint32(STRIP) + np.uint32(1)] += 1
    for i in range(1, len(cursors)):
        cursors[i] += cursors[i - 1]
    for query in range(len(excluded.starts) - 1):
        for candidate in excluded.ids[excluded.starts[query] : excluded.starts[query + 1]]:
            strip = np.uint32(candidate) // np.uint32(STRIP)
            out[np.uint64(cursors[strip])] = query * STRIP + candidate % STRIP
            cursors[strip] += 1


@compiled
def rank(
    queries: np.ndarray, answers: np.ndarray, candidates: np.ndarray, excluded: np.ndarray, strip_ends: np.ndarray,
    panels: np.ndarray, scores: np.ndarray, out: Ranking,
) -> None:  # fmt: skip
    """`excluded` and `strip_ends` come from `sort_by_strip`. `panels` and `scores` are scratch space."""
    (stop, dim), entry = queries.shape, 0
    for query in range(stop):
        sums = splat(np.float32(0))
        for column in range(dim):
            sums = multiply_add(splat(queries[query, column]), splat(answers[query, column]), sums)
        store(scores, 0, sums)
        out.answer_scores[query] = scores[0]
    for first in range(0, len(candidates), STRIP):
        count, strip_end = min(STRIP, len(candidates) - first), strip_ends[first // STRIP]
        for i in range(count):
            for column in range(dim):
                panels[(i // PANEL * dim + column) * PANEL + i % PANEL] = candidates[first + i, column]
        for block in range(0, stop, QUERY_BLOCK):
            for i in range(0, count, PANEL):
                _score_panel(queries, block, stop - 1, panels, i * dim, scores, i)
            while entry < strip_end and excluded[np.uint64(entry)] < (block + QUERY_BLOCK) * STRIP:
                scores[np.uint64(excluded[np.uint64(entry)] - block * STRIP)] = np.nan
                entry += 1
            for query in range(block, min(block + QUERY_BLOCK, stop)):
                row = scores[(query - block) * STRIP :]
                for i in range(count, STRIP):
                    row[i] = np.nan
                _tally(row, first, query, out)
