"""The tree of hierarchical softmax. It follows from the outputs' counts, so no file holds it."""

from typing import NamedTuple

import numpy as np

from embedgpu.compiled.jit import compiled
from embedgpu.core.lists import Lists, offsets_of


@compiled
def _join(weights: np.ndarray, children: np.ndarray, depths: np.ndarray) -> None:
    """Huffman's rule, with ties broken as in fastText. The leaves' weights are in descending order."""
    leaves = len(children) + 1
    leaf, inner = leaves - 1, leaves
    for node in range(leaves, len(weights)):
        for side in range(2):
            takes_leaf = leaf >= 0 and (inner == node or weights[leaf] < weights[inner])
            children[node - leaves, side] = child = leaf if takes_leaf else inner
            weights[node] += weights[child]
            leaf, inner = leaf - int(takes_leaf), inner + int(not takes_leaf)
    for node in range(len(weights) - 1, leaves - 1, -1):
        depths[children[node - leaves, 0]] = depths[children[node - leaves, 1]] = depths[node] + 1


@compiled
def _climb(ways_up: np.ndarray, first_row: int, out: Lists) -> None:
    leaves = len(out.starts) - 1
    for leaf in range(leaves):
        node = leaf
        for place in range(out.starts[leaf], out.starts[leaf + 1]):
            inner, is_right = ways_up[node] >> 1, ways_up[node] & 1
            out.items[place] = first_row + inner if is_right else -1 - first_row - inner
            node = leaves + inner


def _joined(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each inner node's children, and each leaf's depth."""
    inner = max(0, len(counts) - 1)
    children, depths = np.empty((inner, 2), np.int32), np.zeros(len(counts) + inner, np.int64)
    _join(np.append(counts, np.zeros(inner, np.int64)), children, depths)
    return children, depths[: len(counts)]


class Tree(NamedTuple):
    """The outputs are the leaves, inner nodes are numbered after them, and the root is last.

    Inner node i has the row of output i, whose score gives the chance to turn right.
    """

    children: np.ndarray  # int32 (inner nodes, 2)
    labels: int
    depth: int

    @classmethod
    def of(cls, counts: np.ndarray) -> "Tree":
        children, depths = _joined(counts)
        return cls(children, len(counts), int(depths.max(initial=0)))


def paths_to_root(counts: np.ndarray, first_row: int) -> Lists:
    """For each output, the rows r of the nodes above it, or -1 - r where it lies to the left."""
    children, depths = _joined(counts)
    _climb(
        np.argsort(children.ravel()), first_row, paths := Lists(offsets_of(depths), np.empty(depths.sum(), np.int32))
    )
    return paths
