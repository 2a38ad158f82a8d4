"""The best labels under hierarchical softmax. `descend` in `cuda_kernels/rank.cu` is the twin."""

from typing import Any

import numpy as np

from embedgpu.backends.base import CHANCE_OFFSET, PRUNING_MARGIN, Ranking, TopK, Vectors
from embedgpu.backends.cpu import heaps
from embedgpu.compiled.jit import compiled
from embedgpu.compiled.simd import LANES, load_some, splat, total
from embedgpu.core.exclusions import Exclusions
from embedgpu.core.tree import Tree


@compiled
def _descend(
    queries: np.ndarray, nodes: np.ndarray, tree: Tree, listing: TopK, waiting: np.ndarray, chances: np.ndarray,
    out: Ranking,
) -> None:  # fmt: skip
    """Depth first, and the likelier child first. `waiting` and `chances` are the stack."""
    dim, least = queries.shape[1], listing.least + CHANCE_OFFSET
    for query in range(len(queries) if listing.k else 0):
        scores, ids, height = out.top_scores[query], out.top_ids[query], 1
        heaps.clear(scores, ids)
        waiting[0], chances[0] = 2 * tree.labels - 2, 1
        while height:
            height -= 1
            node, chance = waiting[height], chances[height]
            if node < tree.labels:
                if chance >= least and heaps.is_worse(scores[0], ids[0], np.float32(chance), node):
                    heaps.replace_worst(scores, ids, listing.k, np.float32(chance), node)
            elif chance * PRUNING_MARGIN >= max(least, scores[0]):
                inner, sums = node - tree.labels, splat(np.float32(0))
                for column in range(0, dim, LANES):
                    left = dim - column
                    sums += load_some(queries, query * dim + column, left) * load_some(
                        nodes, inner * dim + column, left
                    )
                score = np.float64(total(sums))
                likelier, odds = int(score > 0), 1 / (1 + np.exp(-abs(score)))
                waiting[height], chances[height] = (
                    tree.children[inner, 1 - likelier],
                    chance * (1 - odds + CHANCE_OFFSET),
                )
                waiting[height + 1], chances[height + 1] = (
                    tree.children[inner, likelier],
                    chance * (odds + CHANCE_OFFSET),
                )
                height += 2
        heaps.sort(scores, ids)


class CpuTreeScorer:
    def __init__(self, nodes: np.ndarray, tree: Tree) -> None:
        self._nodes, self._tree = nodes, tree

    def call(self, queries: np.ndarray, listing: TopK, out: Ranking) -> tuple[Any, ...]:
        """The compiled function that fills `out`, and its arguments."""
        stack = np.empty(self._tree.depth + 1, np.int64), np.empty(self._tree.depth + 1)
        return _descend, queries, self._nodes, self._tree, listing, *stack, out

    def rank(
        self, queries: Vectors, listing: TopK, answers: Vectors | None = None, excluded: Exclusions | None = None
    ) -> Ranking:
        assert answers is None and excluded is None
        function, *arguments = self.call(
            queries.array, listing, out := Ranking.empty(len(queries.array), listing.k, False)
        )
        function(*arguments)
        return out
