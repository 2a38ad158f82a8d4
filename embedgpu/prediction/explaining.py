"""Which of a text's words and n-grams a label's score comes from."""

from collections import defaultdict

import numpy as np

from embedgpu.core.corpus import Bags
from embedgpu.core.model_data import ModelData
from embedgpu.core.pooling import SMALLEST_NORM, Pooling
from embedgpu.core.tree import paths_to_root
from embedgpu.prediction.candidates import Candidates
from embedgpu.prediction.features import Feature


def _direction(model: ModelData, label: int) -> np.ndarray:
    """The vector that a text's vector is multiplied by."""
    settings = model.settings
    if not settings.traits.is_classifier:
        bag = Bags.of_rows(model.tables.regions.ids("labels")[[label]])
        return Candidates(bag, are_labels=True, indices=np.zeros(1)).embedded(model)[0]
    outputs = model.tables.region("labels")
    if settings.training_loss.follows_paths:
        paths = paths_to_root(model.dictionary.counts[model.tables.regions.span("labels")], 0)
        nodes, _ = paths.joined(np.array([label]))
        return outputs[nodes[nodes >= 0]].sum(axis=0) - outputs[-1 - nodes[nodes < 0]].sum(axis=0)
    # A softmax sees only how the scores differ.
    return outputs[label] - outputs.mean(axis=0) if settings.training_loss.is_softmax else outputs[label]


def contributions(model: ModelData, features: list[Feature], label: int) -> list[tuple[str, float]]:
    """What each name adds to the score of the label with this number, the largest in size first."""
    rows = np.array([feature.row for feature in features], np.int64)
    vectors = model.sums(Bags.of_rows(rows)) * np.array([feature.weight for feature in features])[:, None]
    pooling = Pooling.of(model.settings)
    if pooling.cosine:
        divisor = max(float(np.linalg.norm(vectors.sum(axis=0))), SMALLEST_NORM)
    else:
        divisor = max(1, len(set(rows.tolist()) if model.settings.log_counts else rows)) ** pooling.length_power
    sums: dict[bytes, float] = defaultdict(float)
    for feature, share in zip(features, (vectors @ _direction(model, label) / divisor).tolist(), strict=True):
        sums[feature.name] += share
    return [(name.decode(errors="surrogateescape"), sums[name]) for name in sorted(sums, key=lambda it: -abs(sums[it]))]
