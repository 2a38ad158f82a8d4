"""Vectors for items that nobody has yet, from their features."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from embedgpu.api import train
from embedgpu.core.pooling import unit_rows
from embedgpu.errors import DataError
from embedgpu.model import Model
from embedgpu.recommend.attributes import ItemFeatures
from embedgpu.recommend.ids import Ids
from embedgpu.recommend.interactions import matrix_of

_DIM = 1024
_RIDGE = 1.0  # Against vectors of length 1.
_LEAST_IDF = 0.01


class Projection(NamedTuple):
    """A random projection of a matrix' rows, in which each column counts by its IDF."""

    columns: np.ndarray  # The numbers of those that were used.
    vectors: np.ndarray  # One for each of them.

    @classmethod
    def fitted(cls, matrix: Any) -> "Projection":
        columns, counts = np.unique(matrix.indices, return_counts=True)
        filled_rows = np.count_nonzero(np.diff(matrix.indptr))
        vectors = np.random.default_rng(0).standard_normal((len(columns), _DIM), np.float32)
        vectors *= np.log((filled_rows + 1) / (counts[:, None] + 0.5)).clip(_LEAST_IDF)
        return cls(columns, vectors)

    def embed(self, matrix: Any) -> np.ndarray:
        """A unit vector for each row, or 0 if none of its columns is known."""
        entries = matrix.tocoo()
        used, places = np.unique(entries.col, return_inverse=True)
        peaks = np.zeros(matrix.shape[0], np.float32)
        np.maximum.at(peaks, entries.row, np.abs(entries.data))
        weights = entries.data / peaks[entries.row]  # So that no length overflows.
        shape = matrix.shape[0], len(self.columns)
        return unit_rows(matrix_of(entries.row, Ids(self.columns).find(used)[places], weights, shape) @ self.vectors)


def _encoder_for(values: Any, running: dict[str, Any]) -> Model | Projection:
    """For texts, an untrained model with IDF is the random projection."""
    if sparse.issparse(values):
        if values.nnz:
            return Projection.fitted(values)
    elif any(map(bytes.strip, values)):
        labels = [None] * len(values)
        return train(values, labels=labels, train_mode=5, tokenizer="words", idf=True, epoch=0, dim=_DIM, **running)
    raise DataError("item_features holds no features.")


class FeatureMap(NamedTuple):
    """A ridge regression from what features say of an item to the vectors that interactions gave it."""

    encoder: Model | Projection
    weights: np.ndarray  # Its last row is the intercept.

    @classmethod
    def fitted(cls, features: ItemFeatures, vectors: np.ndarray, **running: Any) -> "FeatureMap":
        """`vectors` has a row for each of the features' items, which is 0 if the item has no interactions."""
        encoder = _encoder_for(features.values, running)
        inputs = encoder.embed(features.values)
        are_usable = inputs.any(axis=1) & vectors.any(axis=1)
        if not are_usable.any():
            raise DataError("No item has both features and interactions. Do the two name items in the same way?")
        inputs, vectors = inputs[are_usable], vectors[are_usable]
        centre = inputs.mean(axis=0)
        inputs -= centre
        weights = np.linalg.solve(inputs.T @ inputs + _RIDGE * np.eye(_DIM), inputs.T @ vectors)
        return cls(encoder, np.vstack([weights, vectors.mean(axis=0) - centre @ weights]).astype(np.float32))

    def vectors_for(self, features: ItemFeatures) -> np.ndarray:
        """A row for each of the features' items, which is 0 if none of its features is known."""
        if sparse.issparse(features.values) != isinstance(self.encoder, Projection):
            raise DataError(
                "Give these features in the form that those of `fit` had: a matrix or vectors, or else texts, tags "
                "and attributes."
            )
        inputs = self.encoder.embed(features.values)
        return np.where(inputs.any(axis=1, keepdims=True), inputs @ self.weights[:-1] + self.weights[-1], 0)
