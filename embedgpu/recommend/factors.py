"""What a fitted recommender consists of, and how it is trained."""

import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse

from embedgpu.api import train
from embedgpu.backends.choice import has_gpu
from embedgpu.config.settings import SPECS, Settings
from embedgpu.core.lists import offsets_of
from embedgpu.core.pooling import unit_rows
from embedgpu.errors import DataError
from embedgpu.planning.defaults import settings_for_histories
from embedgpu.recommend.attributes import ItemFeatures
from embedgpu.recommend.features import FeatureMap
from embedgpu.recommend.ids import Ids
from embedgpu.recommend.interactions import Interactions

log = logging.getLogger("embedgpu.data")
RUNNING = "device", "thread"
LONGEST_HISTORY = 256  # Each item is predicted from all the others, so longer ones are cut, to keep the work linear.


def _strengths(matrix: Any, usual_weight: float) -> Any:
    """A thousand plays do not say a thousand times as much as one. A negative weight says nothing of taste."""
    strengths = np.log1p(matrix.data.clip(0) / np.float64(usual_weight)) / np.log(2)
    return sparse.csr_array((strengths.astype(np.float32), matrix.indices, matrix.indptr), matrix.shape)


def _training_lines(strengths: Any, moments: np.ndarray | None, seed: int) -> Any:
    """The histories with two items or more, in stretches of time, or without times in random parts."""
    entries = strengths.tocoo()
    order = np.random.default_rng(seed).random(entries.nnz) if moments is None else moments
    order = np.lexsort((order, entries.row))
    sizes = np.bincount(entries.row[entries.data > 0], minlength=entries.shape[0])
    order = order[((entries.data > 0) & (sizes[entries.row] > 1))[order]]
    if not len(order):
        raise DataError("No user has two items, so there is nothing to learn from.")
    users, sizes = entries.row[order], np.where(sizes > 1, sizes, 0)
    parts, places = -(-sizes // LONGEST_HISTORY), np.arange(len(order)) - offsets_of(sizes)[users]
    lines = offsets_of(parts)[users] + places * parts[users] // sizes[users]
    return sparse.csr_array((entries.data[order], (lines, entries.col[order])), (parts.sum(), entries.shape[1]))


@dataclass(frozen=True, eq=False)
class Factors:
    users: Ids
    items: Ids
    histories: Any  # The matrix that it was fitted on.
    usual_weight: float
    inputs: np.ndarray  # For each item, what it adds to a user's vector.
    outputs: np.ndarray  # For each item, the unit vector that users are compared with, or 0 if nothing is known of it.
    keywords: dict[str, Any]  # Of `train`.
    feature_map: FeatureMap | None = None
    columns: dict[str, str] = field(default_factory=dict)  # The names in the table that it was fitted on, by role.

    @classmethod
    def trained(cls, data: Interactions, fixed: Mapping[str, Any], **watching: Any) -> "Factors":
        positive = data.matrix.data[data.matrix.data > 0]
        usual = float(np.median(positive)) if len(positive) else 1.0
        lines = _training_lines(_strengths(data.matrix, usual), data.moments, fixed.get("seed", 0))
        on_gpu = has_gpu(Settings(**{name: fixed[name] for name in RUNNING if name in fixed}))
        keywords = settings_for_histories(np.bincount(lines.indices), on_gpu, fixed)
        whole = Settings(**keywords | dict(fixed), train_mode=1)
        keywords = {name: value for name, value in keywords.items() if not SPECS[name].is_idle(whole)} | dict(fixed)
        model = train(labels=lines, train_mode=1, **keywords, **watching)
        inputs, outputs = np.zeros((2, len(data.items), model.dim), np.float32)
        numbers = np.array(model.labels, np.int64)
        inputs[numbers], outputs[numbers] = model.lhs_table, unit_rows(model.rhs_table)
        keywords = {name: value for name, value in keywords.items() if name not in RUNNING}
        return cls(data.users, data.items, data.matrix, usual, inputs, outputs, keywords, columns=data.columns)

    def of_histories(self, matrix: Any) -> np.ndarray:
        """A unit vector for each row, or 0 if none of its items is known."""
        return unit_rows(_strengths(matrix, self.usual_weight) @ self.inputs)

    @functools.cached_property
    def of_users(self) -> np.ndarray:
        return self.of_histories(self.histories)

    @functools.cached_property
    def _tastes(self) -> np.ndarray:
        """A root of the users' covariance."""
        spreads, directions = np.linalg.eigh(np.atleast_2d(np.cov(self.of_users, rowvar=False, bias=True)))
        return (directions * np.sqrt(spreads.clip(1e-9))).astype(np.float32)

    def profiles_of(self, vectors: np.ndarray) -> np.ndarray:
        """Unit vectors whose products say how two items' scores correlate among the users.

        The items' own vectors would not do: they also differ in directions that no user's vector has.
        """
        return unit_rows(vectors @ self._tastes)

    @functools.cached_property
    def profiles(self) -> np.ndarray:
        return self.profiles_of(self.outputs)

    @functools.cached_property
    def popularity(self) -> np.ndarray:
        """For each item, the share of the users who have it, as a vector of one number."""
        return np.asarray((self.histories > 0).mean(axis=0), np.float32).reshape(-1, 1)

    @functools.cached_property
    def used_items(self) -> int:
        """How many items there are up to the last that has an interaction."""
        return int(self.histories.indices.max(initial=-1)) + 1

    def with_feature_map(self, features: ItemFeatures, **running: Any) -> "Factors":
        numbers = self.items.find(features.items)
        vectors = np.hstack([self.inputs[numbers], self.outputs[numbers]])
        vectors[numbers < 0] = 0
        return replace(self, feature_map=FeatureMap.fitted(features, vectors, **running))

    def with_items(self, features: ItemFeatures) -> "Factors":
        """Items that have no vectors yet get them from their features."""
        if not self.feature_map:
            raise DataError("New items need a model that was fitted with item_features.")
        items = self.items.grown(features.items)
        inputs, outputs = (np.pad(each, ((0, len(items) - len(each)), (0, 0))) for each in (self.inputs, self.outputs))
        numbers = items.find(features.items)
        are_new = ~outputs[numbers].any(axis=1)
        as_inputs, as_outputs = np.hsplit(self.feature_map.vectors_for(features)[are_new], 2)
        inputs[numbers[are_new]], outputs[numbers[are_new]] = as_inputs, unit_rows(as_outputs)
        lacking = features.items[~outputs[numbers].any(axis=1)].tolist()
        if lacking:
            log.warning(f"{len(lacking):,} items have no known feature, so no user gets them; first {lacking[0]!r}")
        histories = self.histories.copy()
        histories.resize(len(self.users), len(items))
        return replace(self, items=items, histories=histories, inputs=inputs, outputs=outputs)
