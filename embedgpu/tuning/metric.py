"""What a search makes as high as it can."""

import math
import os
import re
from typing import NamedTuple

from embedgpu.core.model_data import ModelData
from embedgpu.errors import SettingsError
from embedgpu.evaluation.meter import Meter
from embedgpu.evaluation.metrics import Metrics
from embedgpu.evaluation.unknowns import Examples
from embedgpu.prediction.predictor import Predictor

_AT_K = {"precision": "precision_at_k", "recall": "mean_recall_at_k", "ndcg": "ndcg_at_k"}
_K = r"@(?P<k>-1|[1-9][0-9]{0,5})"
_OF_FASTTEXT = re.compile(
    rf"(?P<kind>f1|(?P<curve>precisionAtRecall|recallAtPrecision))({_K})?"
    r"(?(curve):(?P<percent>[0-9]+(\.[0-9]*)?))(:(?P<label>.+))?"
)


class RankingMetric(NamedTuple):
    name: str
    field: str  # Of `Metrics`.
    k: int = 0  # The candidates that must be listed for it.
    threshold: float = -math.inf

    def of(self, metrics: Metrics) -> float:
        if (value := getattr(metrics, self.field)) is None:
            raise SettingsError(f"{self.name} needs the held-out answers to be among the candidates. Use mrr.")
        return value


class MicroF1(RankingMetric):
    """Of the labels that are likelier than not."""

    def of(self, metrics: Metrics) -> float:
        precision, recall = metrics.precision_at_k or 0, metrics.recall_at_k or 0
        return 2 * precision * recall / (precision + recall) if recall else 0


MICRO_F1 = MicroF1("micro-f1", "", k=-1, threshold=0.5)


class FastTextMetric(NamedTuple):
    """One of those of fastText's autotune."""

    name: str
    kind: str
    k: int
    share: float
    label: str | None

    def of(self, model: ModelData, examples: Examples) -> float:
        if not model.settings.traits.is_classifier:
            raise SettingsError(f"{self.name} is a metric for `supervised`. Use precision@K or recall@K.")
        dictionary, label = model.dictionary, -1
        if self.label:
            label = dictionary.find_label(*map(os.fsencode, (self.label, model.settings.label))) - dictionary.word_count
            if label < 0:
                raise SettingsError(f"The metric names the label {self.label!r}, which the training data lacks.")
        parts = [examples.as_peers_read(model.settings)]
        negatives = examples.negatives(model.settings)
        if negatives.lines and self.kind != "f1":  # Along a curve, a threshold lets a line go without a label.
            parts.append(negatives)
        meter = Meter(Predictor(model), parts, self.k, keeps_scores=self.kind != "f1")
        at = meter.precision_at_recall if self.kind == "precisionAtRecall" else meter.recall_at_precision
        score = meter.f1(label) if self.kind == "f1" else at(self.share, label)
        return 0 if math.isnan(score) else score


Metric = RankingMetric | FastTextMetric


def metric_named(name: str) -> Metric:
    kind, _, k = str(name).lower().partition("@")
    if (kind, k) == (MICRO_F1.name, ""):
        return MICRO_F1
    if (kind, k) == ("mrr", "") or (kind == "hit" and k in ("1", "10", "20", "50")):
        return RankingMetric(name, f"hit_at_{k}" if k else "mrr")
    if kind in _AT_K and re.fullmatch(_K, f"@{k}") and int(k) > 0:
        return RankingMetric(name, _AT_K[kind], int(k))
    if parts := _OF_FASTTEXT.fullmatch(str(name)):
        share = float(parts["percent"] or 0) / 100
        return FastTextMetric(name, parts["kind"], int(parts["k"] or 1), share, parts["label"])
    raise SettingsError(
        "The metric must be mrr, hit@1, hit@10, hit@20, hit@50, precision@K, recall@K or ndcg@K, or for `supervised` "
        "f1, precisionAtRecall:PERCENT or recallAtPrecision:PERCENT, with :LABEL after it or not, or micro-f1. "
        f"It is {name!r}."
    )
