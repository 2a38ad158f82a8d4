"""What a search makes as high as it can."""

import math
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from embedgpu.core.model_data import ModelData
from embedgpu.errors import SettingsError
from embedgpu.evaluation.evaluator import Conditions, Rule
from embedgpu.evaluation.tally import ALL_LABELS, Tally

_AT_K = {"precision": "precision_at_k", "recall": "mean_recall_at_k", "ndcg": "ndcg_at_k"}
_CURVES = {"precisionAtRecall": Tally.precision_at_recall, "recallAtPrecision": Tally.recall_at_precision}
_K = r"@(?P<k>-1|[1-9][0-9]{0,5})"
_OF_FASTTEXT = re.compile(
    rf"(f1|(?P<curve>{'|'.join(_CURVES)}))({_K})?(?(curve):(?P<percent>[0-9]+(\.[0-9]*)?))(:(?P<label>.+))?"
)


class Metric(NamedTuple):
    name: str
    read: Callable[[Tally, int], float | None]  # It also gets the label's number.
    conditions: Conditions
    rule: Rule = Rule.OWN
    needs_classifier: bool = False
    label: str | None = None

    def of(self, tally: Tally, model: ModelData) -> float:
        dictionary, label = model.dictionary, ALL_LABELS
        if self.label:
            label = dictionary.find_label(*map(os.fsencode, (self.label, model.settings.label))) - dictionary.word_count
            if label < 0:
                raise SettingsError(f"The metric names the label {self.label!r}, which the training data lacks.")
        score = self.read(tally, label)
        if score is None:
            raise SettingsError(f"{self.name} needs the held-out answers to be among the candidates. Use mrr.")
        return 0 if math.isnan(score) else score


# Of the labels that are likelier than not.
MICRO_F1 = Metric("micro-f1", Tally.f1, Conditions(k=-1, threshold=0.5), needs_classifier=True)


def _of_ranking(name: str, field: str, k: int = 0) -> Metric:
    return Metric(name, lambda tally, _: getattr(tally.metrics(), field), Conditions(k))


def _of_fasttext(parts: re.Match[str]) -> Metric:
    """One of those of fastText's autotune."""
    curve = _CURVES.get(parts["curve"])

    def read(tally: Tally, label: int) -> float:
        return curve(tally, float(parts["percent"]) / 100, label) if curve else tally.f1(label)

    conditions = Conditions(int(parts["k"] or 1), keeps_outcomes=bool(curve))
    return Metric(parts.string, read, conditions, Rule.FASTTEXT, needs_classifier=True, label=parts["label"])


def metric_named(name: str) -> Metric:
    kind, _, k = str(name).lower().partition("@")
    if (kind, k) == (MICRO_F1.name, ""):
        return MICRO_F1
    if (kind, k) == ("mrr", "") or (kind == "hit" and k in ("1", "10", "20", "50")):
        return _of_ranking(name, f"hit_at_{k}" if k else "mrr")
    if kind in _AT_K and re.fullmatch(_K, f"@{k}") and int(k) > 0:
        return _of_ranking(name, _AT_K[kind], int(k))
    if parts := _OF_FASTTEXT.fullmatch(str(name)):
        return _of_fasttext(parts)
    raise SettingsError(
        "The metric must be mrr, hit@1, hit@10, hit@20, hit@50, precision@K, recall@K or ndcg@K, or for `supervised` "
        "f1, precisionAtRecall:PERCENT or recallAtPrecision:PERCENT, with :LABEL after it or not, or micro-f1. "
        f"It is {name!r}."
    )
