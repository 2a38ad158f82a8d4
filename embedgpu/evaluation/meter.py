"""fastText's measures of a classifier: precision, recall and F1, and the curve that a threshold moves along."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from embedgpu.core.corpus import Bags, Corpus
from embedgpu.prediction.encoder import DeviceEncoder
from embedgpu.prediction.predictor import Predictor
from embedgpu.prediction.probabilities import ranker_of
from embedgpu.prediction.ranking import Ranker, cpu_seconds

_MISSED = np.float32(-1)  # The score of a true label that was not predicted.


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.nan


class _Outcomes(NamedTuple):
    labels: np.ndarray
    scores: np.ndarray
    are_true: np.ndarray


class Meter:
    """Where a method takes a `label`, that is its number among the labels, or -1 for them all together."""

    def __init__(
        self, predictor: Predictor, parts: Iterable[Corpus], k: int, threshold: float = 0, keeps_scores: bool = False
    ) -> None:
        """The curve needs the scores."""
        self._model, self._k, self._threshold, self._keeps_scores = predictor.model, k, threshold, keeps_scores
        self.examples, self._counts = 0, np.zeros((3, self._model.dictionary.label_count), np.int64)
        self._outcomes: list[_Outcomes] = []
        self._rankers: dict[DeviceEncoder, Ranker] = {}
        self._predictor, self._cpu_seconds = predictor, 0.0
        for corpus in parts:
            self.add(corpus)

    def add(self, corpus: Corpus) -> None:
        self._cpu_seconds += cpu_seconds(self._model, corpus.lines, self._counts.shape[1], len(corpus.tokens))
        counts, outcomes = self._predictor.run(None, self._cpu_seconds, lambda it: self._measure(it, corpus))
        self.examples += corpus.lines
        self._counts += counts
        self._outcomes += outcomes

    def _measure(self, encoder: DeviceEncoder, corpus: Corpus) -> tuple[np.ndarray, list[_Outcomes]]:
        regions, counts, kept = self._model.tables.regions, np.zeros_like(self._counts), []
        if encoder not in self._rankers:
            self._rankers[encoder] = ranker_of(encoder, Bags.of_rows(regions.ids("labels")), True)
        ranker, inputs = self._rankers[encoder], Bags.of_corpus(corpus).take(corpus.line_starts[:-1])
        are_labels = corpus.are_items & (np.diff(corpus.bag_starts) > 0)
        lines = corpus.lines_of_bags[are_labels]
        truths = lines * ranker.size + corpus.tokens[corpus.bag_starts[:-1][are_labels]] - regions.words
        for part, (ranking, _) in ranker.batches(inputs, ranker.listing(self._k, self._threshold)):
            true, is_listed = truths[slice(*np.searchsorted(lines, [part.start, part.stop]))], ranking.top_ids >= 0
            labels = ranking.top_ids[is_listed]
            listed = (part.start + np.nonzero(is_listed)[0]) * ranker.size + labels
            are_true = np.isin(listed, true)
            counts += [np.bincount(it, minlength=ranker.size) for it in (labels[are_true], labels, true % ranker.size)]
            if self._keeps_scores:
                missed = true[~np.isin(true, listed)] % ranker.size
                kept.append(_Outcomes(labels, ranking.top_scores[is_listed].clip(max=1), are_true))
                kept.append(_Outcomes(missed, np.full(len(missed), _MISSED), np.ones(len(missed), bool)))
        return counts, kept

    def _of(self, label: int) -> np.ndarray:
        """How often it was rightly predicted, was predicted, and was true."""
        return self._counts.sum(axis=1) if label < 0 else self._counts[:, label]

    def precision(self, label: int = -1) -> float:
        right, predicted, _ = self._of(label)
        return _share(right, predicted)

    def recall(self, label: int = -1) -> float:
        right, _, true = self._of(label)
        return _share(right, true)

    def f1(self, label: int = -1) -> float:
        right, predicted, true = self._of(label)
        return _share(2 * right, predicted + true)

    def outcomes(self, label: int = -1) -> tuple[np.ndarray, np.ndarray]:
        """Scores from the lowest up, and whether each label was true."""
        if len(self._outcomes) > 1:
            self._outcomes = [_Outcomes(*map(np.concatenate, zip(*self._outcomes, strict=True)))]
        labels, scores, are_true = self._outcomes[0]
        scores, are_true = (each[(labels == label) | (label < 0)] for each in (scores, are_true))
        order = np.lexsort((are_true, scores))
        return scores[order], are_true[order]

    def curve(self, label: int = -1) -> tuple[np.ndarray, np.ndarray]:
        """Precision and recall as the threshold falls, until all is found. The point (1, 0) follows."""
        scores, are_true = self.outcomes(label)
        scores, found, true = scores[scores >= 0][::-1], np.cumsum(are_true[scores >= 0][::-1]), self._of(label)[2]
        if not len(scores):
            return np.empty(0), np.empty(0)
        ends = np.flatnonzero(np.diff(scores, append=_MISSED))
        ends = ends[: np.searchsorted(found[ends], true) + 1]
        return np.append(found[ends] / (ends + 1), 1), np.append(found[ends] / (true or math.nan), 0)

    def precision_at_recall(self, recall: float, label: int = -1) -> float:
        precisions, recalls = self.curve(label)
        return float(precisions[recalls >= recall].max(initial=0))

    def recall_at_precision(self, precision: float, label: int = -1) -> float:
        precisions, recalls = self.curve(label)
        return float(np.nanmax(recalls[precisions >= precision], initial=0))
