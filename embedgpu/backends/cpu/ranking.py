"""Scoring queries against every candidate, and listing the best. `cuda_kernels/rank.cu` is the twin."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from embedgpu.backends.base import (
    BY_SIGMOID,
    BY_SOFTMAX,
    CHANCE_OFFSET,
    RAW,
    SIGMOID_REACH,
    SIGMOID_STEPS,
    Ranking,
    TopK,
    Vectors,
)
from embedgpu.backends.cpu import heaps
from embedgpu.backends.cpu.heaps import ABSENT
from embedgpu.compiled.intrinsics import trailing_zeros
from embedgpu.compiled.jit import compiled, inlined
from embedgpu.compiled.simd import LANES, at_least, exp, load, multiply_add, splat, store, total
from embedgpu.core.exclusions import Exclusions
from embedgpu.core.tables import aligned_zeros
from embedgpu.system.threads import chunks, for_each

_QUERIES_PER_TASK = 512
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
def _add_mass(scores: np.ndarray, count: int, mass: np.ndarray) -> None:
    """`mass` has the highest score so far, and the sum of all the exponentials relative to it."""
    highest, sums = np.float32(mass[0]), splat(np.float32(0))
    for i in range(np.uint64(count)):
        highest = max(highest, scores[i])
    for i in range(count, count + -count % LANES):
        scores[i] = ABSENT
    for start in range(0, count, LANES):
        sums += exp(load(scores, start) + splat(-highest))
    mass[1] = (mass[1] * np.exp(mass[0] - highest) if mass[1] else 0) + total(sums)
    mass[0] = highest


@inlined
def _tally(scores: np.ndarray, count: int, first: int, query: int, out: Ranking) -> None:
    """Take in one query's scores for a strip. NaN marks a candidate that does not compete."""
    for i in range(count, count + -count % LANES):
        scores[i] = np.nan
    if len(out.better):
        answer, better, tied = out.answer_scores[query], np.int32(0), np.int32(0)
        for i in range(np.uint64(count)):
            better = np.int32(better + np.int32(scores[i] > answer))
            tied = np.int32(tied + np.int32(scores[i] == answer))
        out.better[query] += better
        out.tied[query] += tied
    k = out.top_ids.shape[1]
    if k:
        top_scores, top_ids = out.top_scores[query], out.top_ids[query]
        for start in range(0, count, LANES):
            promising = at_least(load(scores, start), splat(top_scores[0]))
            while promising:
                place = start + trailing_zeros(promising)
                promising &= promising - np.uint64(1)
                if scores[place] >= top_scores[0]:
                    heaps.replace_worst(top_scores, top_ids, k, scores[place], first + place)


@inlined
def _report(listing: TopK, mass: np.ndarray, scores: np.ndarray, ids: np.ndarray) -> None:
    """From a heap of scores to the listing."""
    heaps.sort(scores, ids)
    for place in range(len(ids)):
        value = np.float64(scores[place])
        if listing.link == BY_SOFTMAX:
            value = np.exp(value - mass[0]) / mass[1]
        elif listing.link == BY_SIGMOID:
            steps = np.floor((scores[place] + np.float32(SIGMOID_REACH)) * np.float32(SIGMOID_STEPS))
            tabled = 1 / (1 + np.exp(SIGMOID_REACH - np.float64(steps) / SIGMOID_STEPS))
            value = np.float64(value > 0) if abs(value) > SIGMOID_REACH else tabled
        if ids[place] < 0 or np.float32(value) < np.float32(listing.least):
            scores[place], ids[place] = ABSENT, -1
        elif listing.link != RAW:
            scores[place] = value + CHANCE_OFFSET


@compiled
def _sort_by_strip(excluded: Exclusions, cursors: np.ndarray, out: np.ndarray) -> None:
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
def _arrange(candidates: np.ndarray, panels: np.ndarray) -> None:
    count, dim = candidates.shape
    for i in range(count):
        for column in range(dim):
            panels[(i // PANEL * dim + column) * PANEL + i % PANEL] = candidates[i, column]


class _Task(NamedTuple):
    """Some queries, and a thread's scratch space for them."""

    queries: np.ndarray
    answers: np.ndarray
    excluded: np.ndarray  # These two come from `_sort_by_strip`.
    strip_ends: np.ndarray
    scores: np.ndarray
    masses: np.ndarray  # float64 (queries, 2): see `_add_mass`.


@compiled
def _rank(task: _Task, panels: np.ndarray, candidates: int, listing: TopK, out: Ranking) -> None:
    queries, scores, excluded = task.queries, task.scores, task.excluded
    (stop, dim), entry = queries.shape, 0
    for query in range(stop):
        heaps.clear(out.top_scores[query], out.top_ids[query])
        task.masses[query, 0], task.masses[query, 1] = -np.inf, 0
    for query in range(len(out.better)):
        sums = splat(np.float32(0))
        for column in range(dim):
            sums = multiply_add(splat(queries[query, column]), splat(task.answers[query, column]), sums)
        store(scores, 0, sums)
        out.answer_scores[query], out.better[query], out.tied[query] = scores[0], 0, 0
    for first in range(0, candidates, STRIP):
        count, strip_end = min(STRIP, candidates - first), task.strip_ends[first // STRIP]
        for block in range(0, stop, QUERY_BLOCK):
            for i in range(0, count, PANEL):
                _score_panel(queries, block, stop - 1, panels, (first + i) * dim, scores, i)
            for query in range(block, min(block + QUERY_BLOCK, stop)):
                row = scores[(query - block) * STRIP :]
                if listing.link == BY_SOFTMAX:
                    _add_mass(row, count, task.masses[query])
                while entry < strip_end and excluded[np.uint64(entry)] < (query + 1) * STRIP:
                    row[np.uint64(excluded[np.uint64(entry)] - query * STRIP)] = np.nan
                    entry += 1
                _tally(row, count, first, query, out)
    for query in range(stop):
        _report(listing, task.masses[query], out.top_scores[query], out.top_ids[query])


class CpuScorer:
    def __init__(self, candidates: np.ndarray, threads: Callable[[], int]) -> None:
        self._size, dim = candidates.shape
        self._panels, self._threads = aligned_zeros((self._size + -self._size % PANEL) * dim), threads
        _arrange(candidates, self._panels)

    def call(
        self, queries: np.ndarray, listing: TopK, out: Ranking, answers: np.ndarray | None = None,
        excluded: Exclusions | None = None,
    ) -> tuple[Any, ...]:  # fmt: skip
        """The compiled function that fills `out` on one thread, and its arguments."""
        by_strip = np.empty(len(excluded.ids) if excluded else 0, np.int32)
        strip_ends = np.zeros(1 + -(-self._size // STRIP), np.int64)
        if excluded:
            _sort_by_strip(excluded, strip_ends, by_strip)
        scratch = aligned_zeros(STRIP * QUERY_BLOCK), np.empty((len(queries), 2))
        task = _Task(queries, queries if answers is None else answers, by_strip, strip_ends, *scratch)
        return _rank, task, self._panels, self._size, listing, out

    def rank(
        self, queries: Vectors, listing: TopK, answers: Vectors | None = None, excluded: Exclusions | None = None
    ) -> Ranking:
        count, threads = len(queries.array), self._threads()
        out = Ranking.empty(count, listing.k, answers is not None)

        def rank_part(part: slice) -> None:
            own = (
                Ranking(*(array[part] for array in out)),
                answers and answers.array[part],
                excluded and excluded.take(part),
            )
            function, *arguments = self.call(queries.array[part], listing, *own)
            function(*arguments)

        # Candidates that fit in one strip stay in cache however many queries pass.
        most = count if self._size <= STRIP and not excluded else _QUERIES_PER_TASK
        parts = list(chunks(count, min(most, max(32, -(-count // threads)))))
        for_each(rank_part, parts, max(1, min(threads, len(parts))))
        return out
