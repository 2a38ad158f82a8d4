"""The numbers that a test gives."""

import contextlib
import numbers
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING

import numpy as np

from embedgpu.core.model_data import Label
from embedgpu.errors import DataError, SettingsError
from embedgpu.evaluation.thresholds import LEAST_PROBABILITY, Curve, Outcomes
from embedgpu.prediction.calibrated import HOW_TO_CALIBRATE
from embedgpu.prediction.index import data_frame

if TYPE_CHECKING:
    import pandas

Confusion = tuple[Label, Label, int]  # A true label, the wrong one that was predicted, and how often.
_USUAL_PRECISIONS = 0.5, 0.8, 0.9, 0.95, 0.99


@dataclass(frozen=True)
class LabelScores:
    """One label's scores. `support` is the number of examples that have it."""

    __module__ = "embedgpu"  # Pickles name the public path.
    precision: float
    recall: float
    f1: float
    support: int


def label_scores(right: int, predicted: int, support: int) -> LabelScores:
    """From how often a label was rightly predicted, was predicted, and was true. With nothing to divide by, it is 0."""
    f1 = 2 * right / max(1, predicted + support)
    return LabelScores(right / max(1, predicted), right / max(1, support), f1, support)


@dataclass(frozen=True)
class Metrics:
    """Hits, mean rank and MRR are about one drawn answer per example. The rest are about all its true answers.

    What the model cannot answer counts as missed.
    """

    __module__ = "embedgpu"  # Pickles name the public path.
    hit_at_1: float
    hit_at_10: float
    hit_at_20: float
    hit_at_50: float
    mean_rank: float
    mrr: float
    examples: int
    k: int | None = None
    precision_at_k: float | None = None  # None if no true answer is among the candidates.
    recall_at_k: float | None = None
    per_label: dict[Label, LabelScores] = field(default_factory=dict, repr=False)
    # Means over the examples. Metrics that an earlier release pickled lack them, and still equal a new test's.
    mean_recall_at_k: float | None = field(default=None, compare=False)
    ndcg_at_k: float | None = field(default=None, compare=False)
    # Of a classifier, which gives a text its best label, or with a threshold the listed ones. Old pickles lack them.
    accuracy: float | None = field(default=None, compare=False)  # How often the best label is a true one.
    macro_f1: float | None = field(default=None, compare=False)
    classification_report: dict[Label, LabelScores] | None = field(default=None, compare=False, repr=False)
    confusions: tuple[Confusion, ...] = field(default=(), compare=False, repr=False)  # The commonest first.

    @property
    def has_probabilities(self) -> bool:
        """Whether the test had those that a threshold is chosen by."""
        return "_outcomes" in vars(self)

    def _curve(self, label: Label | None, every_label: bool) -> Curve:
        if not self.has_probabilities:
            raise SettingsError(
                "A threshold is chosen by a test of a model with probabilities, among its labels and with a k that is "
                f"not 0. If the model has none: {HOW_TO_CALIBRATE}"
            )
        return Outcomes(**vars(self)["_outcomes"]).curve(label, every_label=every_label)

    def precision_recall_curve(
        self, label: Label | None = None, *, every_label: bool = False
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Precisions, recalls and rising thresholds, as from scikit-learn: the first two end in a further 1 and 0.

        The arguments are those of `threshold_for_precision`.
        """
        curve = self._curve(label, every_label)
        return np.append(curve.precisions, 1), np.append(curve.recalls, 0), curve.thresholds

    def threshold_for_precision(
        self, precision: float, label: Label | None = None, *, every_label: bool = False
    ) -> float:
        """The lowest probability from which on the test's predictions have this precision. `DataError` if none has.

        The predictions are each text's best label, as in `classify -threshold`. With a `label`, they are that label
        for each text, as in `classify -keep`. With `every_label`, they are all the labels for each text.
        """
        if not (isinstance(precision, numbers.Real) and 0 < precision <= 1):
            raise SettingsError(f"precision must be above 0 and at most 1, not {precision!r}")
        curve = self._curve(label, every_label)
        point = curve.point_with(precision)
        if point is not None:
            return curve.round_threshold(point)
        problem = f"No threshold gives a precision of {precision:g}" + ("" if label is None else f" for {label!r}")
        if not len(curve.precisions):
            raise DataError(f"{problem}: no probability reaches {LEAST_PROBABILITY:g}.")
        raise DataError(f"{problem}. The highest on this test set is {curve.precisions.max():.4g}.")

    def to_frame(self, *, at_k: bool = False) -> "pandas.DataFrame":
        """A pandas frame of `classification_report`, with a row for each label.

        With `at_k`, or where the model is no classifier, it is one of `per_label`.
        """
        scores = self.per_label if at_k or self.classification_report is None else self.classification_report
        columns = {each.name: [getattr(row, each.name) for row in scores.values()] for each in fields(LabelScores)}
        return data_frame({"label": list(scores)} | columns).set_index("label")


def usual_thresholds(
    metrics: Metrics, label: Label | None = None, *, every_label: bool = False
) -> dict[float, float | None]:
    """`threshold_for_precision` for the precisions that a report shows, with None where one cannot be reached."""
    thresholds: dict[float, float | None] = dict.fromkeys(_USUAL_PRECISIONS)
    for precision in thresholds:
        with contextlib.suppress(DataError):
            thresholds[precision] = metrics.threshold_for_precision(precision, label, every_label=every_label)
    return thresholds


def recalls_and_gains(hits: np.ndarray, answers: np.ndarray, k: int) -> np.ndarray:
    """The sums of the examples' recalls and NDCGs. `hits` marks the true answers in their listings of at most k."""
    discounts = 1 / np.log2(np.arange(2, 2 + max(hits.shape[1], min(k, answers.max(initial=0)))))
    ideals = np.cumsum(discounts)[answers.clip(1, k) - 1]
    return np.array([np.sum(hits.sum(axis=1) / answers.clip(1)), np.sum(hits @ discounts[: hits.shape[1]] / ideals)])


def keep_outcomes(metrics: Metrics, outcomes: Outcomes) -> None:
    """They are no field, so that `asdict` gives only what JSON can hold."""
    vars(metrics)["_outcomes"] = outcomes._asdict()  # A pickle then names no internal class.
