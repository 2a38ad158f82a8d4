"""Vectors for items that nobody has yet, from their features."""

from typing import Any, NamedTuple

import numpy as np

from embedgpu.core.pooling import unit_rows
from embedgpu.errors import DataError
from embedgpu.model import Model
from embedgpu.recommend.features import FeatureTable, require_same_form
from embedgpu.recommend.ids import Ids
from embedgpu.recommend.interactions import matrix_of

_RIDGE = 1.0  # Against vectors of length 1.
_MOST_REGRESSED, _FEWEST_GUESSED, _MOST_GUESSED = 100_000, 50, 2000  # Items.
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


def evenly(numbers: np.ndarray, most: int) -> np.ndarray:
    """At most so many of them, from all over."""
    return numbers[:: max(1, -(-len(numbers) // most))]


class FeatureMap(NamedTuple):
    """A ridge regression from the sum of an item's features' vectors to its input and its output.

    That sum alone would lack what the items' own rows have in common.
    """

    weights: np.ndarray  # Its last row is the intercept.
    scale: float | None  # Of the outputs. In files before version 3 they get the length 1 instead,
    encoder: Model | Projection | None = None  # and the features have random vectors.

    @classmethod
    def fitted(
        cls, table: FeatureTable, inputs: np.ndarray, outputs: np.ndarray, users: np.ndarray, thresholds: np.ndarray,
        listed_share: float,
    ) -> "FeatureMap":  # fmt: skip
        """`users` are some users' vectors. `listed_share` of all items score above each one's threshold.

        A guess lies in the middle of its kind, where at full length it would beat every real item. So the scale is
        the one at which the average guess is listed as often as the average item. It is measured on the new items,
        or if those are few, on guesses for the known ones, which are somewhat too good.
        """
        has_features, is_trained = np.diff(table.matrix.indptr) > 0, outputs.any(axis=1)
        usable, new = np.flatnonzero(has_features & is_trained), np.flatnonzero(has_features & ~is_trained)
        if not len(usable):
            raise DataError("No item has both features and interactions. Do the two name items in the same way?")
        usable = evenly(usable, _MOST_REGRESSED)
        sums, wanted = unit_rows(table.matrix[usable] @ table.vectors), np.hstack([inputs[usable], outputs[usable]])
        centre = sums.mean(axis=0)
        centred = sums - centre
        weights = np.linalg.solve(centred.T @ centred + _RIDGE * np.eye(len(centre)), centred.T @ wanted)
        unscaled = cls(np.vstack([weights, wanted.mean(axis=0) - centre @ weights]).astype(np.float32), 1.0)
        guessed = evenly(new if len(new) >= _FEWEST_GUESSED else usable, _MOST_GUESSED)
        guesses = unscaled.vectors_for(unit_rows(table.matrix[guessed] @ table.vectors))[1]
        ratios = (users @ guesses.T)[thresholds > 0] / thresholds[thresholds > 0, None]
        least_listed = np.quantile(ratios, 1 - listed_share) if ratios.size else 1
        return unscaled._replace(scale=float(np.clip(1 / max(least_listed, 1e-9), *_SCALES)))

    def vectors_for(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inputs and the outputs for some unit sums of features. They are 0 where the sum is."""
        both = np.where(sums.any(axis=1, keepdims=True), sums @ self.weights[:-1] + self.weights[-1], 0)
        inputs, outputs = np.hsplit(both, 2)
        return inputs, unit_rows(outputs) if self.scale is None else self.scale * outputs

    def sums_of(self, values: Any, table: FeatureTable | None) -> np.ndarray:
        if table:
            return table.embed(values)
        assert self.encoder
        require_same_form(values, of_matrix=isinstance(self.encoder, Projection))
        return self.encoder.embed(values)
