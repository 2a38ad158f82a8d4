"""The part of a tally that judges a classifier: the labels that it decides on, and their probabilities."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embedgpu.core.lists import Lists
from embedgpu.core.model_data import Label, ModelData
from embedgpu.evaluation.metrics import Confusion, LabelScores, label_scores
from embedgpu.evaluation.thresholds import OUTCOME, Outcomes


class TrueLabels(NamedTuple):
    """The distinct labels of some texts. Those that the model lacks are numbered after its own."""

    lists: Lists
    unknown_names: Sequence[Label]

    def of(self, texts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All labels of these texts, each with the place of its text among them."""
        labels, sizes = self.lists.joined(texts)
        return np.repeat(np.arange(len(texts)), sizes), labels

    def are_among(self, texts: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """For each place of the texts' listings, whether it has a true label."""
        rows, labels = self.of(texts)
        # A pair of a row and a label is one number.
        return np.isin((np.arange(len(texts))[:, None] << 32) + ids, (rows << 32) + labels) & (ids >= 0)


class Decisions:
    def __init__(self, model: ModelData, *, has_threshold: bool) -> None:
        """A text is given its best label, or with a threshold all the labels that are listed."""
        self._model, self._has_threshold, self._size = model, has_threshold, model.dictionary.label_count
        self.texts = self._right_texts = 0  # Among those that have a label.
        self._predicted, self._correct, self._support = np.zeros((3, self._size), np.int64)
        self._unknown_support: Counter[int] = Counter()
        self._unknown_names: Sequence[Label] = ()
        self._confusions: Counter[tuple[int, int]] = Counter()
        self._outcomes: list[np.ndarray] = []

    def add_truth(self, truth: TrueLabels) -> None:
        """They count as missed until a listing has them."""
        starts, labels = truth.lists
        self.texts += int(np.count_nonzero(np.diff(starts)))
        self._support += np.bincount(labels[labels < self._size], minlength=self._size)
        self._unknown_support.update(labels[labels >= self._size].tolist())
        self._unknown_names = truth.unknown_names  # Those of earlier texts keep their numbers.

    def add_listings(self, truth: TrueLabels, examples: slice, top_ids: np.ndarray) -> None:
        """Take a row of best labels for each of these texts of `truth`. An empty place has the id -1."""
        texts, ids = np.arange(examples.start, examples.stop), top_ids if self._has_threshold else top_ids[:, :1]
        are_true = truth.are_among(texts, ids)
        self._right_texts += int(np.count_nonzero(are_true[:, 0]))
        self._predicted += np.bincount(ids[ids >= 0], minlength=self._size)
        self._correct += np.bincount(ids[are_true], minlength=self._size)
        wrong = np.flatnonzero(~are_true[:, 0] & (ids[:, 0] >= 0))
        places, labels = truth.of(texts[wrong])
        self._confusions.update(zip(labels.tolist(), ids[wrong[places], 0].tolist(), strict=True))

    def add_probabilities(self, truth: TrueLabels, examples: slice, top_ids: np.ndarray, chances: np.ndarray) -> None:
        """Take listings that have every label which a threshold could let pass."""
        rows, places = np.nonzero(top_ids >= 0)
        outcomes = np.empty(len(rows), OUTCOME)
        outcomes["label"], outcomes["probability"] = top_ids[rows, places], chances[rows, places].clip(max=1)
        outcomes["is_true"] = truth.are_among(np.arange(examples.start, examples.stop), top_ids)[rows, places]
        outcomes["is_best"] = places == 0
        self._outcomes.append(outcomes)

    def _name(self, label: int) -> Label:
        if label >= self._size:
            return self._unknown_names[label - self._size]
        return self._model.name_of(self._model.dictionary.word_count + label)

    def accuracy(self) -> float:
        return self._right_texts / self.texts

    def report(self) -> dict[Label, LabelScores]:
        """For every label that is true or predicted somewhere."""
        report = {}
        for label in np.flatnonzero(self._predicted + self._support).tolist():
            counts = self._correct[label], self._predicted[label], self._support[label]
            report[self._name(label)] = label_scores(*map(int, counts))
        for label, support in self._unknown_support.items():
            report[self._name(label)] = label_scores(right=0, predicted=0, support=support)
        return report

    def confusions(self) -> tuple[Confusion, ...]:
        """The commonest first, and among equals in the order of the labels."""
        ordered = sorted(self._confusions.items(), key=lambda entry: (-entry[1], entry[0]))
        return tuple((self._name(true), self._name(predicted), count) for (true, predicted), count in ordered)

    def outcomes(self) -> Outcomes | None:
        if not self._outcomes:
            return None
        labels = [*range(self._size), *self._unknown_support]
        support = np.append(self._support, list(self._unknown_support.values())).astype(np.int64)
        pairs = np.concatenate(self._outcomes)
        pairs = pairs[np.argsort(pairs["label"], kind="stable")]
        numbers = {self._name(label): number for number, label in enumerate(labels)}
        return Outcomes(pairs, numbers, support, self.texts, self._model.settings.label)
