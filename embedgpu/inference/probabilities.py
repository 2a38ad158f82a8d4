"""The probabilities of a supervised model's labels, computed as fastText computes them."""

import numpy as np

from embedgpu.backends.base import Ranking
from embedgpu.core.corpus import Bags
from embedgpu.core.exclusions import Exclusions
from embedgpu.core.tables import Side
from embedgpu.inference.embedder import Embedder
from embedgpu.inference.ranking import Ranker
from embedgpu.system.threads import chunks

_OFFSET = 1e-5  # fastText adds this to every probability.
_SIGMOID_REACH, _SIGMOID_STEPS = 8, 32  # Its sigmoid is a table with so many steps a unit.
_SCORES_AT_ONCE = 1 << 22


def _tabled_sigmoid(scores: np.ndarray) -> np.ndarray:
    shifted = np.clip(scores, -_SIGMOID_REACH, _SIGMOID_REACH) + np.float32(_SIGMOID_REACH)
    chances = 1 / (1 + np.exp(_SIGMOID_REACH - np.floor(shifted * _SIGMOID_STEPS) / _SIGMOID_STEPS))
    return np.where(np.abs(scores) > _SIGMOID_REACH, scores > 0, chances)


def _log_masses(inputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    out = np.empty(len(inputs))
    for part in chunks(len(inputs), _SCORES_AT_ONCE // len(labels)):
        scores = inputs[part] @ labels.T
        highest = scores.max(axis=1, keepdims=True)
        out[part] = highest[:, 0] + np.log(np.exp(scores - highest).sum(axis=1, dtype=np.float64))
    return out


def _are_empty(queries: Bags) -> np.ndarray:
    """fastText predicts nothing for a line without a feature, which only a model that lacks `</s>` can meet."""
    return (queries.spans[:, ::2] == queries.spans[:, 1::2]).all(axis=1)


def _huffman_merges(counts: np.ndarray) -> list[tuple[int, int]]:
    """The two children of each inner node. Leaves are the labels, most frequent first; inner nodes follow them."""
    weights, leaf, inner = counts.tolist(), len(counts) - 1, len(counts)
    merges: list[tuple[int, int]] = []
    while len(merges) < len(counts) - 1:
        children = []
        for _ in range(2):
            takes_leaf = leaf >= 0 and (inner == len(weights) or weights[leaf] < weights[inner])
            children.append(leaf if takes_leaf else inner)
            leaf, inner = leaf - takes_leaf, inner + (not takes_leaf)
        weights.append(weights[children[0]] + weights[children[1]])
        merges.append((children[0], children[1]))
    return merges


class LabelRanker(Ranker):
    """Ranks a supervised model's labels. With `as_probabilities`, the listed scores are probabilities."""

    def __init__(self, embedder: Embedder, labels: Bags, as_probabilities: bool) -> None:
        super().__init__(embedder, labels)
        self._labels, self._as_probabilities = self._model.output_rows()[1], as_probabilities

    def _rank_batch(self, queries: Bags, answers: Bags | None, k: int, excluded: Exclusions) -> Ranking:
        ranking = super()._rank_batch(queries, answers, k, excluded)
        ranking.top_ids[_are_empty(queries)] = -1
        if not self._as_probabilities:
            return ranking
        if self._model.settings.loss == "softmax":
            chances = np.exp(ranking.top_scores - _log_masses(self._embedder.vectors(queries), self._labels)[:, None])
        else:
            chances = _tabled_sigmoid(ranking.top_scores)
        return ranking._replace(top_scores=(chances + _OFFSET).astype(np.float32))


class TreeRanker(LabelRanker):
    """For hierarchical softmax, where a label's probability is a product along its path. It scores on the host."""

    def __init__(self, embedder: Embedder, labels: Bags, as_probabilities: bool) -> None:
        super().__init__(embedder, labels, as_probabilities)
        self._merges = _huffman_merges(self._model.dictionary.counts[self._model.tables.regions.span("labels")])

    def _batch_size(self, k: int) -> int:
        return 4 * _SCORES_AT_ONCE // self._size

    def _chances(self, inputs: np.ndarray) -> np.ndarray:
        turns_right = 0.5 + 0.5 * np.tanh((self._labels @ inputs.T).astype(np.float64) / 2)
        nodes = np.ones((2 * self._size - 1, len(inputs)))
        for inner, (left, right) in reversed(list(enumerate(self._merges))):
            nodes[left] = nodes[self._size + inner] * (1 - turns_right[inner] + _OFFSET)
            nodes[right] = nodes[self._size + inner] * (turns_right[inner] + _OFFSET)
        return nodes[: self._size].T

    def _rank_batch(self, queries: Bags, answers: Bags | None, k: int, excluded: Exclusions) -> Ranking:
        chances, places = self._chances(self._embedder.vectors(queries)), np.arange(queries.size)
        labels = answers.tokens[answers.spans[:, 0]] - self._model.dictionary.word_count if answers else 0
        own = chances[places, labels][:, None]
        chances[np.repeat(places, np.diff(excluded.starts)), excluded.ids] = -np.inf
        ids = np.argpartition(-chances, max(0, k - 1))[:, :k]
        scores = np.take_along_axis(chances, ids, 1).astype(np.float32)
        better, tied = (compared.sum(axis=1, dtype=np.int32) for compared in (chances > own, chances == own))
        # fastText does not follow a branch below this chance, so its precision leaves such labels out.
        least = 0 if self._as_probabilities else _OFFSET
        top_ids = np.where(scores >= least, ids, -1).astype(np.int32)
        top_ids[_are_empty(queries)] = -1
        return Ranking(own[:, 0].astype(np.float32), better, tied, scores, top_ids).sorted()


def ranker_of(
    embedder: Embedder, candidates: Bags, are_outputs: bool, side: Side = Side.RIGHT, as_probabilities: bool = True
) -> Ranker:
    """`are_outputs` says that the candidates are all the labels. A fastText model compares anything else by angle."""
    settings = embedder.model.settings
    if not (are_outputs and settings.traits.is_classifier):
        return Ranker(embedder.by_angle(), candidates, side)
    return (TreeRanker if settings.loss == "hs" else LabelRanker)(embedder, candidates, as_probabilities)
