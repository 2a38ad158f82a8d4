"""The probabilities of a model's labels, as `predict_proba` gives them: calibrated, or a supervised model's own."""

from typing import NamedTuple

import numpy as np

from embedgpu.backends.base import BY_SOFTMAX, CHANCE_OFFSET, Ranking, Scorer, TopK, Vectors
from embedgpu.compiled.jit import compiled
from embedgpu.core.calibration import SCORE, Calibration
from embedgpu.core.corpus import Bags
from embedgpu.core.exclusions import Exclusions
from embedgpu.core.model_data import ModelData
from embedgpu.core.tree import Tree
from embedgpu.errors import SettingsError
from embedgpu.prediction.all_scores import in_any_order
from embedgpu.prediction.encoder import DeviceEncoder
from embedgpu.prediction.host_scores import ranked
from embedgpu.prediction.ranking import NUMBERS_PER_PLACE, Ranker

HOW_TO_CALIBRATE = (
    "Train it with `tune`, which calibrates it, or call its method `calibrated` with texts that it was not trained on."
)


def has_probabilities(model: ModelData) -> bool:
    """Sampled negatives make a supervised model's chances depend on -neg, so those of -loss ns do not count."""
    if model.calibration:
        return True
    loss = model.settings.loss_traits
    return model.settings.traits.is_classifier and (loss.sums_to_one or loss.scores_every_output)


def labels_texts(model: ModelData) -> bool:
    """Whether it is a classifier, of either tool."""
    settings = model.settings
    has_labels = model.dictionary.label_count > 0 and not (settings.label_doc or settings.traits.learns_words)
    return has_labels and settings.mode.words_are_input


def require_labelled_texts(model: ModelData) -> None:
    if not labels_texts(model):
        raise SettingsError(
            "Only a model that gives labels to texts has probabilities: one from `supervised`, or from -trainMode 0 in "
            "the fastText format."
        )


def _own_calibration(model: ModelData) -> Calibration:
    """It changes nothing of a supervised model's probabilities."""
    dictionary, is_multilabel = model.dictionary, not model.settings.loss_traits.sums_to_one
    counts = dictionary.counts[dictionary.word_count :]
    texts = dictionary.counts[dictionary.end_row] if is_multilabel and dictionary.end_row >= 0 else counts.sum()
    return Calibration.plain(counts / max(texts, counts.max(), 1), is_multilabel=is_multilabel)


def calibration_of(model: ModelData) -> Calibration:
    """What turns its `LabelScoring` into probabilities. A model that has none is refused."""
    if model.calibration:
        return model.calibration
    require_labelled_texts(model)
    if has_probabilities(model):
        return _own_calibration(model)
    if model.settings.traits.is_classifier:
        raise SettingsError(f"With -loss ns, a model's scores are no true probabilities. {HOW_TO_CALIBRATE}")
    raise SettingsError(f"This model's scores are similarities, and it has no probabilities. {HOW_TO_CALIBRATE}")


@compiled
def _descend(children: np.ndarray, nodes: np.ndarray, scores: np.ndarray) -> None:
    """Replace the scores of a tree's inner nodes by the logs of its labels' probabilities. `nodes` is scratch space."""
    labels = scores.shape[1]
    for row in range(len(scores)):
        nodes[2 * labels - 2] = 0
        for inner in range(labels - 2, -1, -1):
            score = np.float64(scores[row, inner])
            shared = nodes[labels + inner] - np.log1p(np.exp(-abs(score)))
            nodes[children[inner, 0]] = shared - max(score, 0.0)
            nodes[children[inner, 1]] = shared + min(score, 0.0)
        for label in range(labels):
            scores[row, label] = nodes[label]


class LabelScoring(NamedTuple):
    """The scores that a calibration takes: similarities, logits, or under hierarchical softmax log-probabilities."""

    tree: Tree | None

    @classmethod
    def of(cls, model: ModelData) -> "LabelScoring":
        if not model.settings.loss_traits.follows_paths:
            return cls(None)
        return cls(Tree.of(model.dictionary.counts[model.tables.regions.span("labels")]))

    def matrix(self, ranking: Ranking) -> np.ndarray:
        """A column for each label, from a listing of all their raw scores. An empty listing counts as zeros."""
        count, labels = ranking.top_ids.shape
        padded = np.zeros((count, labels + 1), np.float32)  # The last column is for the id -1.
        padded[np.arange(count)[:, None], ranking.top_ids] = ranking.top_scores
        scores = padded[:, :labels]
        if self.tree:
            scores = scores.copy()
            _descend(self.tree.children, np.empty(2 * labels - 1), scores)
        return scores


class ProbabilityRanker(Ranker):
    """It lists labels with their probabilities, and takes no answers.

    Where a calibration keeps the order of the scores, the device finds the best labels. Otherwise the host gets all.
    """

    def __init__(self, encoder: DeviceEncoder, labels: Bags, calibration: Calibration) -> None:
        self._calibration, self._scoring = calibration, LabelScoring.of(encoder.model)
        self._keeps_order = calibration.keeps_order and not self._scoring.tree
        self._is_softmax = self._keeps_order and not calibration.is_multilabel
        super().__init__(encoder, labels)

    def _scorer_of(self, candidates: Vectors) -> Scorer:
        backend = self.encoder.backend
        if self._is_softmax:  # The scores are then the logits.
            candidates = backend.from_host(backend.to_host(candidates) * np.float32(self._calibration.factors[SCORE]))
        scorer = backend.scorer(candidates)
        return scorer if self._keeps_order else in_any_order(scorer, candidates)

    def _needs_all(self, has_exclusions: bool) -> bool:
        """An excluded label may be the best, which the others' probabilities depend on."""
        return not self._is_softmax and (has_exclusions or not self._keeps_order)

    def _numbers_per_query(self, listing: TopK, has_answers_or_exclusions: bool) -> int:
        places = self.size if self._needs_all(has_answers_or_exclusions) else listing.k
        return self.encoder.dim + 2 * NUMBERS_PER_PLACE * places

    def _rank_batch(
        self, queries: Vectors, listing: TopK, answers: Bags | None, excluded: Exclusions | None
    ) -> Ranking:
        assert answers is None
        calibration = self._calibration
        if self._is_softmax:
            ranking = self.scorer.rank(queries, listing._replace(link=BY_SOFTMAX), None, excluded)
            return ranking._replace(top_scores=(ranking.top_scores - np.float32(CHANCE_OFFSET)).clip(0, 1))
        with np.errstate(invalid="ignore"):  # The caller reports a damaged row.
            if self._needs_all(has_exclusions=bool(excluded)):
                logits = calibration.logits(self._scoring.matrix(self.scorer.rank(queries, TopK(self.size))))
                return ranked(logits, calibration.probabilities(logits), listing, None, excluded)
            ranking = self.scorer.rank(queries, TopK(min(max(listing.k, 2), self.size)))
            chances = calibration.probabilities(calibration.logits(ranking.top_scores))[:, : listing.k]
        chances = chances.astype(np.float32, "C")
        ids = np.where(chances < np.float32(listing.least), np.int32(-1), ranking.top_ids[:, : listing.k])
        return ranking._replace(top_scores=chances, top_ids=np.ascontiguousarray(ids))
