"""What one model makes of records: the fields that it gives them, and whether they pass its rule."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embedgpu.backends.base import CHANCE_OFFSET
from embedgpu.compiled.jit import compiled
from embedgpu.config.specs import suggestion
from embedgpu.curation.writers import Field
from embedgpu.errors import SettingsError
from embedgpu.prediction.calibrated import has_probabilities
from embedgpu.prediction.feeds import require_words
from embedgpu.prediction.index import CandidateIndex
from embedgpu.prediction.pipeline import Ask
from embedgpu.prediction.predictor import Predictor
from embedgpu.prediction.ranking import Found

BINS_PER_UNIT = 20  # Of the histogram.
_MOST_SORTED = 256  # Labels. Among more, the device lists only those that reach the threshold.


class Rule(NamedTuple):
    """What the user has asked of one model."""

    keep: Sequence[str] = ()
    threshold: float = -np.inf
    top: float = 0.0  # The share to keep, while the threshold for that is not known yet.
    score_of: Sequence[str] = ()
    label_field: str = "label"
    score_field: str = "score"


class Verdicts(NamedTuple):
    """For each record of a part."""

    labels: np.ndarray  # -1 for none.
    scores: np.ndarray  # A row for the label's score, and one for that of each label in `score_of`. NaN is none.
    deciding: np.ndarray  # The score that the rule looks at.
    passes: np.ndarray
    are_unknown: np.ndarray  # It is good, and its text has no feature that the model knows.

    @property
    def columns(self) -> list[np.ndarray]:
        """For the judge's fields."""
        return [self.labels, *self.scores]


class _Terms(NamedTuple):
    """A rule, for compiled code."""

    filters: bool
    compares: bool  # A label that is kept need not be the best, if it has the `least` score.
    least: np.float32
    is_kept: np.ndarray  # By label.
    rows_of_scores: np.ndarray  # By label: its row in `Verdicts.scores`, or 0.


@compiled
def _judge(
    terms: _Terms, ids: np.ndarray, scores: np.ndarray, known: np.ndarray, are_good: np.ndarray, out: Verdicts
) -> None:
    """From listings, which have the best label first."""
    none = np.float32(np.nan)
    for record in range(len(ids)):
        for row in range(len(out.scores)):
            out.scores[row, record] = none
        kept, kept_score = np.int32(-1), none
        for place in range(ids.shape[1] if are_good[record] else 0):
            label = ids[record, place]
            if label >= 0 and terms.rows_of_scores[label]:
                out.scores[terms.rows_of_scores[label], record] = scores[record, place]
            if label >= 0 and kept < 0 and terms.is_kept[label]:
                kept, kept_score = label, scores[record, place]
        label, score = (ids[record, 0], scores[record, 0]) if are_good[record] else (np.int32(-1), none)
        deciding = out.scores[1, record] if len(out.scores) > 1 else score
        if not terms.filters:
            passes = are_good[record]
            if score < terms.least:
                label, score = np.int32(-1), none
        elif terms.compares:
            passes, deciding = kept_score >= terms.least, kept_score
            if passes:
                label, score = kept, kept_score
        else:
            passes = label >= 0 and label == kept
        out.labels[record], out.scores[0, record], out.deciding[record] = label, score, deciding
        out.passes[record], out.are_unknown[record] = passes, are_good[record] and not known[record]


def _scored_labels(predictor: Predictor) -> CandidateIndex:
    """By probability, if the model has any. fastText's own softmax is that already, and is the quickest."""
    model = predictor.model
    is_fasttexts_softmax = not model.calibration and model.settings.loss_traits.sums_to_one
    if has_probabilities(model) and not is_fasttexts_softmax:
        return predictor.probable_labels
    return predictor.labels


class Judge:
    def __init__(self, predictor: Predictor, rule: Rule) -> None:
        self.predictor, self.rule, model = predictor, rule, predictor.model
        labels = _scored_labels(predictor)
        require_words(model)
        self.is_probability = has_probabilities(model) or model.settings.traits.is_classifier
        # fastText adds it to the scores that it writes, and not to those that it holds against a threshold.
        # In a tree it adds it to each branch, so a label's score may still be smaller.
        is_tree = model.settings.traits.is_classifier and model.settings.training_loss.follows_paths
        self.offset = CHANCE_OFFSET if labels is predictor.labels and labels.classifies and not is_tree else 0.0
        self._compares = bool(rule.top) or rule.threshold > -np.inf
        listed = self._listed(len(labels))
        least = rule.threshold if listed > _MOST_SORTED and not (rule.score_of or is_tree) else -np.inf
        self.unlisted_is_zero = self.is_probability and least == -np.inf  # It is then in the histogram's first bin.
        search = predictor.search(labels, listed, least)
        self.ask, self.names = Ask(predictor.devices, search), search.names_for_writing()
        is_kept, rows_of_scores = np.zeros(len(labels), bool), np.zeros(len(labels), np.int64)
        is_kept[[self._label_id(name, "to keep") for name in rule.keep]] = True
        for row, name in enumerate(rule.score_of, 1):
            rows_of_scores[self._label_id(name, "to score")] = row
        self._terms = _Terms(bool(rule.keep), self._compares, self.least_score(rule.threshold), is_kept, rows_of_scores)
        self.fields = [Field(rule.label_field, "labelField", self.names), Field(rule.score_field, "scoreField")]
        self.fields += [Field(f"{rule.score_field}_{self._short(name)}", "scoreField") for name in rule.score_of]

    def _short(self, label: str) -> str:
        return label.removeprefix(self.predictor.model.settings.label)

    def _listed(self, labels: int) -> int:
        """How many of the best labels the verdicts need."""
        rule, predictor = self.rule, self.predictor
        if rule.score_of or rule.top:
            return labels
        if not (rule.keep and self._compares):
            return 1
        sums_to_one = has_probabilities(predictor.model) and not predictor.calibration.is_multilabel
        if sums_to_one and rule.threshold * labels > 1:  # A label further down is in the histogram's first bin.
            return min(labels, max(int(1 / rule.threshold) + 1, BINS_PER_UNIT))
        return labels

    def _label_id(self, name: str, purpose: str) -> int:
        dictionary, prefix = self.predictor.model.dictionary, self.predictor.model.settings.label
        row = dictionary.find_label(os.fsencode(name), os.fsencode(prefix))
        if row < 0:
            known = [self._short(os.fsdecode(each)) for each in self.names.strings.as_list()]
            hint = suggestion(self._short(name), known) or f" Its first labels are {', '.join(known[:10])}."
            raise SettingsError(f"The model has no label {name!r} {purpose}.{hint}")
        return row - dictionary.word_count

    def least_score(self, threshold: float) -> np.float32:
        """The lowest score, as it is written, that reaches a threshold."""
        with np.errstate(over="ignore"):
            return np.float32(threshold + self.offset)

    @property
    def deciding_labels(self) -> Sequence[str]:
        """Those whose best score is the deciding one. Without any, it is the best label's."""
        return self.rule.keep if self.rule.keep and self._compares else self.rule.score_of[:1]

    def verdicts(self, found: Found, are_good: np.ndarray) -> Verdicts:
        count = len(are_good)
        scores, deciding = np.empty((len(self.fields) - 1, count), np.float32), np.empty(count, np.float32)
        out = Verdicts(np.empty(count, np.int32), scores, deciding, np.empty(count, bool), np.empty(count, bool))
        _judge(self._terms, found.ranking.top_ids, found.ranking.top_scores, found.known, are_good, out)
        return out
