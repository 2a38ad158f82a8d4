"""Vectors for items that nobody has yet, from their features."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from embedgpu.core.pooling import unit_rows
from embedgpu.model import Model
from embedgpu.recommend.features import FeatureTable, require_same_form
from embedgpu.recommend.interactions import matrix_of
from embedgpu.tabular.ids import Ids

_RIDGE = 1.0  # Against vectors of length 1.
_SCALES = 0.25, 4.0


class Projection(NamedTuple):
    """A random vector for each column of a matrix of features, as files before version 3 keep."""

    columns: np.ndarray  # The numbers of those that were used.
    vectors: np.ndarray  # One for each of them.

    def embed(self, matrix: Any) -> np.ndarray:
        """A unit vector for each row, or 0 if none of its columns is known."""
        entries = matrix.tocoo()
        used, places = np.unique(entries.col, return_inverse=True)
        peaks = np.zeros(matrix.shape[0], np.float32)
        np.maximum.at(peaks, entries.row, np.abs(entries.data))
        weights = entries.data / peaks[entries.row]  # So that no length overflows.
        shape = matrix.shape[0], len(self.columns)
        return unit_rows(matrix_of(entries.row, Ids(self.columns).find(used)[places], weights, shape) @ self.vectors)


class FeatureMap(NamedTuple):
    """A ridge regression from an item's features to its input and its output.

    The trained sum of its features' vectors would guess worse, since it lacks what the items' own rows have in common.
    """

    weights: np.ndarray  # Its last row is the intercept.
    scale: float | None  # Of the outputs. In files before version 3 they get the length 1 instead,
    encoder: Model | Projection | None = None  # and the features have random vectors.

    @classmethod
    def fitted(cls, sketches: Any, inputs: np.ndarray, outputs: np.ndarray) -> "FeatureMap":
        """Each argument has a row for each of some trained items."""
        sketches, wanted = sketches.toarray(), np.hstack([inputs, outputs])
        centre = sketches.mean(axis=0)
        sketches -= centre
        weights = np.linalg.solve(sketches.T @ sketches + _RIDGE * np.eye(len(centre)), sketches.T @ wanted)
        return cls(np.vstack([weights, wanted.mean(axis=0) - centre @ weights]).astype(np.float32), scale=1.0)

    def calibrated(self, sketches: Any, users: np.ndarray, thresholds: np.ndarray, listed_share: float) -> "FeatureMap":
        """With the scale at which these items are listed as often as trained ones are.

        `users` are some users' vectors, and `listed_share` of the trained items score above each one's threshold.
        A guess lies in the middle of its kind, where at full length it would beat every real item.
        """
        ratios = (users @ self.vectors_for(sketches)[1].T)[thresholds > 0] / thresholds[thresholds > 0, None]
        least_listed = np.quantile(ratios, 1 - listed_share) if ratios.size else 1
        return self._replace(scale=float(np.clip(1 / max(least_listed, 1e-9), *_SCALES)))

    def sketches(self, values: Any, table: FeatureTable | None) -> Any:
        if table:
            return table.sketches(values)
        assert self.encoder
        require_same_form(values, of_matrix=isinstance(self.encoder, Projection))
        return sparse.csr_array(self.encoder.embed(values))

    def vectors_for(self, sketches: Any) -> tuple[np.ndarray, np.ndarray]:
        """The inputs and the outputs. They are 0 for an item without a known feature."""
        has_features = np.diff(sketches.indptr)[:, None] > 0
        inputs, outputs = np.hsplit(np.where(has_features, sketches @ self.weights[:-1] + self.weights[-1], 0), 2)
        return inputs, unit_rows(outputs) if self.scale is None else self.scale * outputs
