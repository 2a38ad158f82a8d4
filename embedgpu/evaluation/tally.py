"""The sums of a test, from which every metric follows. It counts what it is given, and knows no rule of testing."""

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from embedgpu.core.lists import Lists
from embedgpu.core.model_data import Label, ModelData
from embedgpu.evaluation.decisions import Decisions
from embedgpu.evaluation.metrics import LabelScores, Metrics, keep_outcomes, label_scores, recalls_and_gains
from embedgpu.prediction.candidates import Candidates

ALL_LABELS = -1  # In the place of a label's number.
_MISSED = np.float32(-1)  # The score of a true label that was not listed.


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.nan


class Truth(NamedTuple):
    """The true answers of some examples. Candidates that are equal are one kind."""

    kinds: Lists  # For each example, the answers that are among the candidates.
    sizes: np.ndarray  # How many distinct answers each example has, among the candidates or not.
    repeats: int = 0  # Entries of `kinds` that their example has already.


class _Outcomes(NamedTuple):
    labels: np.ndarray
    scores: np.ndarray
    are_true: np.ndarray


class Tally:
    """It takes the rank of one answer of each example, and listings of the best k beside all the true answers."""

    def __init__(self, model: ModelData, candidates: Candidates, k: int, *, keeps_outcomes: bool = False) -> None:
        """A curve of precision and recall needs the outcomes: each listed label's score, and whether it was true."""
        self._model, self._candidates, self._k = model, candidates, k
        self._places = k if k > 0 else candidates.size
        self._coin = np.random.default_rng(model.settings.seed)
        self.ranked_examples = 0
        self._rank_sums = np.zeros(6)  # Hits at 1, 10, 20 and 50, ranks, and reciprocal ranks.

        self.listed_examples = 0
        self._predicted, self._correct, self._support = np.zeros((3, candidates.size), np.int64)
        self.unknown_labels: Counter[Label] = Counter()  # The support of labels that the model lacks.
        self._answers = 0  # Also those that are not among the candidates.
        self._found = 0  # Answers that were listed. A document that stands twice among the candidates is one.
        self._empty_places = 0
        self._recalls_and_gains = np.zeros(2)
        self._keeps_outcomes = keeps_outcomes
        self._outcomes: list[_Outcomes] = []
        self.decisions: Decisions | None = None  # In the test of a classifier.

    def add_ranks(self, better: np.ndarray, tied: np.ndarray) -> np.ndarray:
        """Take how many candidates beat each answer and tie with it, and return the ranks. A coin decides ties."""
        ranks = 1 + better + self._coin.binomial(tied, 0.5)
        self._rank_sums += [*(np.sum(ranks <= k) for k in (1, 10, 20, 50)), ranks.sum(), np.sum(1 / ranks)]
        self.ranked_examples += len(ranks)
        return ranks

    def add_missed_ranks(self, examples: int) -> None:
        """Their answers rank after every candidate. They are no hits at any k, and add nothing to the MRR."""
        self._rank_sums += [0, 0, 0, 0, examples * (self._candidates.size + 1), 0]
        self.ranked_examples += examples

    def add_truth(self, truth: Truth) -> None:
        """Take what there is to find. It counts as missed until a listing has it."""
        kinds = self._candidates.kinds.of_candidate
        self._support += np.bincount(truth.kinds.items, minlength=len(kinds))[kinds]
        self._answers += int(truth.sizes.sum()) + truth.repeats
        self.listed_examples += len(truth.sizes)

    def add_listings(self, truth: Truth, examples: slice, top_ids: np.ndarray, top_scores: np.ndarray) -> None:
        """Take a row of best candidates for each of these examples of `truth`. An empty place has the id -1."""
        size, starts = self._candidates.size, truth.kinds.starts[examples.start : examples.stop + 1]
        rows, places = np.nonzero(top_ids >= 0)
        ids = top_ids[rows, places]
        # A pair of a row and a kind is one number.
        listed = rows * size + self._candidates.kinds.of_candidate[ids]
        true = np.repeat(np.arange(len(top_ids)), np.diff(starts)) * size + truth.kinds.items[starts[0] : starts[-1]]
        are_true = np.isin(listed, true)
        self._predicted += np.bincount(ids, minlength=size)
        self._correct += np.bincount(ids[are_true], minlength=size)
        firsts = np.flatnonzero(are_true)[np.unique(listed[are_true], return_index=True)[1]]
        hits = np.zeros(top_ids.shape, bool)
        hits[rows[firsts], places[firsts]] = True
        self._found += len(firsts)
        self._recalls_and_gains += recalls_and_gains(hits, truth.sizes[examples], self._places)
        if self._keeps_outcomes:
            missed = true[~np.isin(true, listed)] % size
            self._outcomes.append(_Outcomes(ids, top_scores[rows, places].clip(max=1), are_true))
            self._outcomes.append(_Outcomes(missed, np.full(len(missed), _MISSED), np.ones(len(missed), bool)))

    def add_missed_listings(self, examples: int) -> None:
        """They have no listing, and each of its places counts as wrong."""
        self._empty_places += examples * min(self._places, self._candidates.size)

    def _counts(self, label: int) -> tuple[int, int, int]:
        """How often it was rightly predicted, was predicted, and was true."""
        if label == ALL_LABELS:
            return self._correct.sum(), self._predicted.sum() + self._empty_places, self._answers
        return self._correct[label], self._predicted[label], self._support[label]

    def precision(self, label: int = ALL_LABELS) -> float:
        """Like recall and F1, it is NaN where there is nothing to divide by."""
        right, predicted, _ = self._counts(label)
        return _share(right, predicted)

    def recall(self, label: int = ALL_LABELS) -> float:
        right, _, true = self._counts(label)
        return _share(self._found if label == ALL_LABELS else right, true)

    def f1(self, label: int = ALL_LABELS) -> float:
        right, predicted, true = self._counts(label)
        return _share(2 * right, predicted + true)

    def outcomes(self, label: int = ALL_LABELS) -> tuple[np.ndarray, np.ndarray]:
        """Scores from the lowest up, and whether each label was true."""
        if len(self._outcomes) > 1:
            self._outcomes = [_Outcomes(*map(np.concatenate, zip(*self._outcomes, strict=True)))]
        labels, scores, are_true = self._outcomes[0]
        if label != ALL_LABELS:
            scores, are_true = scores[labels == label], are_true[labels == label]
        order = np.lexsort((are_true, scores))
        return scores[order], are_true[order]

    def curve(self, label: int = ALL_LABELS) -> tuple[np.ndarray, np.ndarray]:
        """Precision and recall as the threshold falls, until all is found. The point (1, 0) follows."""
        scores, are_true = self.outcomes(label)
        listed = np.flatnonzero(scores >= 0)[::-1]
        if not len(listed):
            return np.empty(0), np.empty(0)
        _, _, true = self._counts(label)
        found = np.cumsum(are_true[listed])
        ends = np.flatnonzero(np.diff(scores[listed], append=_MISSED))  # Of each run of equal scores.
        ends = ends[: np.searchsorted(found[ends], true) + 1]
        return np.append(found[ends] / (ends + 1), 1), np.append(found[ends] / (true or math.nan), 0)

    def precision_at_recall(self, recall: float, label: int = ALL_LABELS) -> float:
        precisions, recalls = self.curve(label)
        return float(precisions[recalls >= recall].max(initial=0))

    def recall_at_precision(self, precision: float, label: int = ALL_LABELS) -> float:
        precisions, recalls = self.curve(label)
        return float(np.nanmax(recalls[precisions >= precision], initial=0))

    def _label_scores(self) -> dict[Label, LabelScores]:
        """For every label that is true or predicted somewhere."""
        scores = {}
        for label in np.flatnonzero(self._predicted + self._support).tolist():
            name = self._model.name_of(self._model.dictionary.word_count + label)
            scores[name] = label_scores(*map(int, self._counts(label)))
        return scores | {name: LabelScores(0.0, 0.0, 0.0, count) for name, count in self.unknown_labels.items()}

    def metrics(self) -> Metrics:
        """It needs ranks. The metrics at k are None unless there were listings, and something to find."""
        hit_at_1, hit_at_10, hit_at_20, hit_at_50, mean_rank, mrr = (self._rank_sums / self.ranked_examples).tolist()
        metrics = Metrics(hit_at_1, hit_at_10, hit_at_20, hit_at_50, mean_rank, mrr, self.ranked_examples, self._k)
        if not (self._support.any() or self.unknown_labels):
            return metrics
        mean_recall, ndcg = (self._recalls_and_gains / self.listed_examples).tolist()
        metrics = replace(
            metrics,
            precision_at_k=float(np.nan_to_num(self.precision())),
            recall_at_k=self.recall(),
            per_label=self._label_scores() if self._candidates.are_labels else {},
            mean_recall_at_k=mean_recall,
            ndcg_at_k=ndcg,
        )
        if not (self.decisions and self.decisions.texts):
            return metrics
        report = self.decisions.report()
        metrics = replace(
            metrics,
            accuracy=self.decisions.accuracy(),
            macro_f1=float(np.mean([scores.f1 for scores in report.values()])),
            classification_report=report,
            confusions=self.decisions.confusions(),
        )
        outcomes = self.decisions.outcomes()
        if outcomes:
            keep_outcomes(metrics, outcomes)
        return metrics
