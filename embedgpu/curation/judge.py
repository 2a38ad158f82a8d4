"""What one model makes of records: the fields that it gives them, and whether they pass its rule."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embedgpu.backends.base import CHANCE_OFFSET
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
_FARTHEST_BIN = 1 << 40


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

    columns: list[np.ndarray]  # For the judge's fields. The first has the labels.
    passes: np.ndarray
    deciding: np.ndarray  # The score that the rule looks at, or NaN.
    is_unknown: np.ndarray  # It is good, and its text has no feature that the model knows.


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
        self.offset = CHANCE_OFFSET if labels is predictor.labels and labels.classifies else 0.0
        self._compares = bool(rule.top) or rule.threshold > -np.inf
        listed = self._listed(len(labels))
        least = rule.threshold if listed > _MOST_SORTED and not rule.score_of else -np.inf
        search = predictor.search(labels, listed, least)
        self.ask, self.names = Ask(predictor.devices, search), search.names_for_writing()
        self._is_kept = np.zeros(len(labels) + 1, bool)  # The last is for the id -1.
        self._is_kept[[self._label_id(name, "to keep") for name in rule.keep]] = True
        self._scored = [self._label_id(name, "to score") for name in rule.score_of]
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
        ids, scores = found.ranking.top_ids, found.ranking.top_scores
        ids[~are_good], scores[~are_good] = -1, np.nan
        named = [_first_among(ids == label, ids, scores)[1] for label in self._scored]
        labels, best = ids[:, 0].copy(), scores[:, 0].copy()
        least, deciding = self.least_score(self.rule.threshold), named[0] if named else scores[:, 0]
        if not self.rule.keep:
            passes = are_good
            labels[best < least], best[best < least] = -1, np.nan
        elif self._compares:
            kept_labels, deciding = _first_among(self._is_kept[ids], ids, scores)
            passes = deciding >= least
            labels, best = np.where(passes, kept_labels, labels), np.where(passes, deciding, best)
        else:
            passes = self._is_kept[labels]
        return Verdicts([labels, best, *named], passes, deciding, is_unknown=are_good & ~found.known)

    def bins(self, verdicts: Verdicts) -> np.ndarray:
        """For the histogram of the deciding scores. Bin 0 starts at 0."""
        scores = verdicts.deciding
        if not self.is_probability:
            bins = np.floor(scores[~np.isnan(scores)].astype(np.float64) * BINS_PER_UNIT)
            return bins.clip(-_FARTHEST_BIN, _FARTHEST_BIN).astype(np.int64)
        is_listed = ~np.isnan(scores)
        if self.deciding_labels:  # A label that is not listed has next to no chance.
            is_listed, scores = is_listed | (verdicts.columns[0] >= 0), np.nan_to_num(scores)
        bins = (scores[is_listed] - np.float32(self.offset)) * np.float32(BINS_PER_UNIT)
        return bins.astype(np.int64).clip(0, BINS_PER_UNIT - 1)


def _first_among(are_wanted: np.ndarray, ids: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In each listing, the best of the wanted labels and its score, or -1 and NaN."""
    places = np.arange(len(ids)), are_wanted.argmax(axis=1)
    is_there = are_wanted[places]
    return np.where(is_there, ids[places], np.int32(-1)), np.where(is_there, scores[places], np.float32(np.nan))
