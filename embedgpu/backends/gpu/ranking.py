"""Scoring queries against candidates on a GPU, and listing the best."""

from typing import Any, NamedTuple

import numpy as np

from embedgpu.backends.base import BY_SOFTMAX, Ranking, TopK, Vectors
from embedgpu.backends.gpu.device import THREADS, WARP, Gpu, blocks_for
from embedgpu.core.exclusions import Exclusions
from embedgpu.core.tree import Tree
from embedgpu.system.threads import chunks

_SIDE = 128  # Of the square of scores that a block computes.
_WINDOW_SCORES = 1 << 26
_WINDOW_CANDIDATES = 8192


class Window(NamedTuple):
    """See `rank.cu`."""

    scores: Any
    first_query: int
    queries: int
    first_candidate: int
    candidates: int
    pitch: int


def _downloaded(ranking: Any) -> Ranking:
    return Ranking(*(array.get() if array.size else np.empty(array.shape, array.dtype) for array in ranking))


class GpuScorer:
    def __init__(self, gpu: Gpu, candidates: Any) -> None:
        self._gpu, self._candidates = gpu, candidates
        self._none_excluded = Exclusions(gpu.empty(0, np.int32), gpu.empty(0, np.int64))
        names = "score_answers", "score", "tally", "report"
        self._score_answers, self._score, self._tally, self._report = (gpu.kernel("rank.cu", name) for name in names)

    def rank(
        self, queries: Vectors, listing: TopK, answers: Vectors | None = None, excluded: Exclusions | None = None
    ) -> Ranking:
        gpu, (count, width), size = self._gpu, queries.array.shape, len(self._candidates)
        with gpu.active():
            out = Ranking.empty(count, listing.k, bool(answers), gpu.zeros if answers else gpu.empty)
            excluded = gpu.upload_fields(excluded) if excluded else self._none_excluded
            masses = gpu.empty((count * (listing.link == BY_SOFTMAX), 2), np.float64)
            if answers:
                arguments = queries.array, answers.array, count, width, out.answer_scores
                self._score_answers.launch(blocks_for(count), THREADS, *arguments)
            pitch = _SIDE * max(1, blocks_for(min(size, _WINDOW_CANDIDATES), _SIDE))
            most = _WINDOW_SCORES // pitch
            scores = gpu.empty((_SIDE * blocks_for(min(count, most), _SIDE), pitch), np.float32)
            for rows in chunks(count, most):
                for columns in chunks(size, _WINDOW_CANDIDATES):
                    height, breadth = rows.stop - rows.start, columns.stop - columns.start
                    window = Window(scores, rows.start, height, columns.start, breadth, pitch)
                    grid = blocks_for(breadth, _SIDE), blocks_for(height, _SIDE)
                    self._score.launch(grid, THREADS, queries.array, self._candidates, width, window)
                    self._tally.launch(blocks_for(height * WARP), THREADS, window, excluded, listing, masses, out)
            self._report.launch(blocks_for(count), THREADS, count, listing, masses, out)
            return _downloaded(out)


class GpuTreeScorer:
    def __init__(self, gpu: Gpu, nodes: Any, tree: Tree) -> None:
        self._gpu, self._nodes, self._tree = gpu, nodes, gpu.upload_fields(tree)
        self._descend = gpu.kernel("rank.cu", "descend")

    def rank(
        self, queries: Vectors, listing: TopK, answers: Vectors | None = None, excluded: Exclusions | None = None
    ) -> Ranking:
        assert answers is None and excluded is None
        gpu, (count, width) = self._gpu, queries.array.shape
        with gpu.active():
            out = Ranking.empty(count, listing.k, False, gpu.empty)
            stacks = [gpu.empty((self._tree.depth + 1, count), dtype) for dtype in (np.int32, np.float64)]
            arguments = queries.array, count, self._nodes, width, self._tree, listing, *stacks, out
            self._descend.launch(blocks_for(count), THREADS, *arguments)
            return _downloaded(out)
