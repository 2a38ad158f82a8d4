"""Scores, probabilities and listings in NumPy, from a whole matrix. A device gives the same, and stores none."""

import numpy as np

from embedgpu.backends.base import (
    BY_SOFTMAX,
    CHANCE_OFFSET,
    RAW,
    SIGMOID_REACH,
    SIGMOID_STEPS,
    Ranking,
    TopK,
)
from embedgpu.core.exclusions import Exclusions
from embedgpu.core.tree import Tree


def linked(scores: np.ndarray, link: int) -> np.ndarray:
    """As they are, or as fastText's probabilities, with their offset."""
    if link == RAW:
        return scores
    if link == BY_SOFTMAX:
        powers = np.exp(scores - scores.max(axis=1, keepdims=True), dtype=np.float64)
        return powers / powers.sum(axis=1, keepdims=True) + CHANCE_OFFSET
    steps = np.floor((scores.clip(-SIGMOID_REACH, SIGMOID_REACH) + np.float32(SIGMOID_REACH)) * SIGMOID_STEPS)
    tabled = 1 / (1 + np.exp(SIGMOID_REACH - steps.astype(np.float64) / SIGMOID_STEPS))
    return np.where(np.abs(scores) > SIGMOID_REACH, scores > 0, tabled) + CHANCE_OFFSET


def tree_chances(node_scores: np.ndarray, tree: Tree) -> np.ndarray:
    """Under hierarchical softmax, each label's probability is a product along its path."""
    turns_right = 0.5 + 0.5 * np.tanh(node_scores.T.astype(np.float64) / 2)
    nodes = np.ones((2 * tree.labels - 1, len(node_scores)))
    for inner, (left, right) in reversed(list(enumerate(tree.children.tolist()))):
        nodes[left] = nodes[tree.labels + inner] * (1 - turns_right[inner] + CHANCE_OFFSET)
        nodes[right] = nodes[tree.labels + inner] * (turns_right[inner] + CHANCE_OFFSET)
    return nodes[: tree.labels].T


def ranked(
    scores: np.ndarray, values: np.ndarray, top_k: TopK, answers: np.ndarray | None, excluded: Exclusions | None
) -> Ranking:
    """Candidates are ordered by `scores`, which this may change, and listed with `values`. `answers` are candidates."""
    queries = np.arange(len(scores))
    own = np.empty((0, 1)) if answers is None else scores[queries, answers][:, None]
    if excluded:
        scores[np.repeat(queries, np.diff(excluded.starts)), excluded.ids] = -np.inf
    rivals = scores[: len(own)]
    better, tied = (rivals > own).sum(axis=1, dtype=np.int32), (rivals == own).sum(axis=1, dtype=np.int32)
    ids = np.argsort(scores if top_k.k else scores[:, :0], kind="stable")[:, ::-1][:, : top_k.k]
    listed = np.take_along_axis(values, ids, 1).astype(np.float32, "C")
    least = np.float32(top_k.least + (0 if top_k.link == RAW else CHANCE_OFFSET))
    is_left_out = (listed < least) | (np.take_along_axis(scores, ids, 1) == -np.inf)
    return Ranking(
        own[:, 0].astype(np.float32), better, tied, listed, np.where(is_left_out, -1, ids).astype(np.int32, "C")
    )
