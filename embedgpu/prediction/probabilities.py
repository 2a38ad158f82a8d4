"""Ranking a supervised model's labels, by the probabilities that fastText gives them."""

from embedgpu.backends.base import BY_SIGMOID, BY_SOFTMAX, Ranking, Scorer, TopK, Vectors
from embedgpu.core.corpus import Bags
from embedgpu.core.encoder import UNKNOWN
from embedgpu.core.exclusions import Exclusions
from embedgpu.core.tables import Side
from embedgpu.core.tree import Tree
from embedgpu.prediction.encoder import DeviceEncoder, GivenVectors
from embedgpu.prediction.host_scores import ranked, tree_chances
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

    def _rank_batch(
        self, queries: Vectors, listing: TopK, answers: Bags | None, excluded: Exclusions | None
    ) -> Ranking:
        if not (answers or excluded):
            return self.scorer.rank(queries, listing)
        model = self.encoder.model
        chances = tree_chances(self.encoder.backend.to_host(queries) @ model.output_rows()[1].T, self._tree)
        labels = answers.tokens[answers.spans[:, 0]] - model.dictionary.word_count if answers else None
        return ranked(chances, chances, listing, labels, excluded)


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
