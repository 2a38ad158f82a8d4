"""Vectors for items that nobody has yet, from their features."""

from typing import Any, NamedTuple

import numpy as np

from embedgpu.api import train
from embedgpu.errors import DataError
from embedgpu.model import Model
from embedgpu.recommend.attributes import ItemFeatures

_DIM = 1024
_RIDGE = 1.0  # Against vectors of length 1.


class FeatureMap(NamedTuple):
    """A ridge regression from what features say of an item to the vectors that interactions gave it."""

    reader: Model  # It is untrained, and turns features into vectors by their rarity.
    weights: np.ndarray  # Its last row is the intercept.

    @classmethod
    def fitted(cls, features: ItemFeatures, vectors: np.ndarray, **running: Any) -> "FeatureMap":
        """`vectors` has a row for each text, which is 0 if the item has no interactions."""
        if not any(map(bytes.strip, features.texts)):
            raise DataError("item_features holds no features.")
        reading = {"use_weight": True} if features.are_columns else {"tokenizer": "words"}
        reader = train(
            features.texts,
            labels=[None] * len(vectors),
            train_mode=5,
            idf=True,
            epoch=0,
            dim=_DIM,
            **reading,
            **running,
        )
        inputs = reader.embed(features.texts)
        if not (usable := inputs.any(axis=1) & vectors.any(axis=1)).any():
            raise DataError("No item has both features and interactions. Do the two name items in the same way?")
        inputs, vectors = inputs[usable], vectors[usable]
        inputs -= (centre := inputs.mean(axis=0))
        weights = np.linalg.solve(inputs.T @ inputs + _RIDGE * np.eye(_DIM), inputs.T @ vectors)
        return cls(reader, np.vstack([weights, vectors.mean(axis=0) - centre @ weights]).astype(np.float32))

    def vectors_for(self, features: ItemFeatures) -> np.ndarray:
        """0 for an item none of whose features are known."""
        if features.are_columns != self.reader.settings["use_weight"]:
            raise DataError(
                "Give these features in the form that those of `fit` had: a matrix or vectors, or else texts, tags "
                "and attributes."
            )
        inputs = self.reader.embed(features.texts)
        return (inputs @ self.weights[:-1] + self.weights[-1]) * inputs.any(axis=1, keepdims=True)
