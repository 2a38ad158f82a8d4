"""Ranking a supervised model's labels, by the probabilities that fastText gives them."""

import numpy as np

from embedgpu.backends.base import BY_SIGMOID, BY_SOFTMAX, CHANCE_OFFSET, Ranking, Scorer, TopK, Vectors
from embedgpu.core.corpus import Bags
from embedgpu.core.encoder import UNKNOWN
from embedgpu.core.exclusions import Exclusions
from embedgpu.core.tables import Side
from embedgpu.core.tree import Tree
from embedgpu.prediction.encoder import DeviceEncoder, GivenVectors
from embedgpu.prediction.ranking import Ranker


class LabelRanker(Ranker):
    def __init__(self, encoder: DeviceEncoder, labels: Bags) -> None:
        # From the end of the line alone, fastText predicts what is usual. A model without `</s>` predicts nothing.
        super().__init__(encoder, labels, needed=UNKNOWN)
        self.link = BY_SOFTMAX if encoder.model.settings.training_loss.is_softmax else BY_SIGMOID


class TreeRanker(LabelRanker):
    """For hierarchical softmax, where a label's probability is a product along its path.

    A listing needs few of the branches. An answer's rank or an exclusion needs them all, and those go to the host.
    """

    def _scorer_of(self, candidates: Vectors) -> Scorer:
        model = self.encoder.model
        self._tree = Tree.of(model.dictionary.counts[model.tables.regions.span("labels")])
        return self.encoder.backend.tree_scorer(candidates, self._tree)

    def test_listing(self, k: int) -> TopK:
        """fastText does not follow a branch below its offset, so its precision leaves such labels out."""
        return self.listing(k, 0.0)

    def _numbers_per_query(self, listing: TopK, has_answers_or_exclusions: bool) -> int:
        nodes = self.size if has_answers_or_exclusions else self._tree.depth
        return super()._numbers_per_query(listing, has_answers_or_exclusions) + 3 * nodes

    def _chances(self, inputs: np.ndarray) -> np.ndarray:
        turns_right = 0.5 + 0.5 * np.tanh((self.encoder.model.output_rows()[1] @ inputs.T).astype(np.float64) / 2)
        nodes = np.ones((2 * self.size - 1, len(inputs)))
        for inner, (left, right) in reversed(list(enumerate(self._tree.children.tolist()))):
            nodes[left] = nodes[self.size + inner] * (1 - turns_right[inner] + CHANCE_OFFSET)
            nodes[right] = nodes[self.size + inner] * (turns_right[inner] + CHANCE_OFFSET)
        return nodes[: self.size].T

    def _rank_batch(
        self, queries: Vectors, listing: TopK, answers: Bags | None, excluded: Exclusions | None
    ) -> Ranking:
        if not (answers or excluded):
            return self.scorer.rank(queries, listing)
        chances = self._chances(self.encoder.backend.to_host(queries))
        places, words = np.arange(len(chances)), self.encoder.model.dictionary.word_count
        own = chances[places, answers.tokens[answers.spans[:, 0]] - words if answers else 0][:, None]
        if excluded:
            chances[np.repeat(places, np.diff(excluded.starts)), excluded.ids] = -1
        better, tied = (compared.sum(axis=1, dtype=np.int32) for compared in (chances > own, chances == own))
        ids = np.argsort(chances[:, : self.size if listing.k else 0], kind="stable")[:, ::-1][:, : listing.k]
        scores = np.take_along_axis(chances, ids, 1)
        ids = np.where(scores < max(0, listing.least + CHANCE_OFFSET), -1, ids).astype(np.int32, "C")
        return Ranking(own[:, 0].astype(np.float32), better, tied, scores.astype(np.float32, "C"), ids)


def ranker_of(
    encoder: DeviceEncoder,
    candidates: Bags | GivenVectors,
    are_outputs: bool,
    side: Side = Side.RIGHT,
) -> Ranker:
    """`are_outputs` says that the candidates are all the labels. A fastText model compares anything else by angle."""
    settings = encoder.model.settings
    if not (are_outputs and settings.traits.is_classifier):
        return Ranker(encoder.by_angle(), candidates, side)
    assert isinstance(candidates, Bags)
    return (TreeRanker if settings.training_loss.follows_paths else LabelRanker)(encoder, candidates)
