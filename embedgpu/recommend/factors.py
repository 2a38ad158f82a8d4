"""What a fitted recommender consists of, and the vectors that follow from that."""

import functools
import logging
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from embedgpu.core.corpus import Bags
from embedgpu.core.counting import counts_of
from embedgpu.core.lists import evenly
from embedgpu.core.pooling import SUM, pool, unit_rows
from embedgpu.core.tables import Rows
from embedgpu.errors import DataError
from embedgpu.recommend.attributes import Features
from embedgpu.recommend.features import FeatureTable
from embedgpu.recommend.histories import Histories
from embedgpu.recommend.interactions import Columns
from embedgpu.recommend.new_items import FeatureMap
from embedgpu.recommend.repeats import Repeats
from embedgpu.tabular.ids import Ids

log = logging.getLogger("embedgpu.data")
_MOST_TASTES = 100_000  # Users.


class ItemState(NamedTuple):
    """What further training needs of each item."""

    lengths: np.ndarray  # Its output times this is its trained row. It is 0 for an item that was never trained.
    squares: np.ndarray  # (2, items): Adagrad's sums for its input and its output.


def lengths_by_popularity(counts: np.ndarray, bias: float) -> np.ndarray:
    """For the outputs of items with so many users. That of a typical interaction's item is 1.

    Training knows only directions. Those of rare items are the least certain, so their best scores are too high.
    """
    logs = np.log(counts.clip(1))
    return np.exp(bias * (logs - logs @ counts / max(1, counts.sum()))).astype(np.float32)


def _padded(values: np.ndarray, count: int, axis: int = 0, filler: float = 0) -> np.ndarray:
    widths = [(0, count - size if number == axis else 0) for number, size in enumerate(values.shape)]
    return np.pad(values, widths, constant_values=filler) if values.shape[axis] < count else values


@dataclass(frozen=True, eq=False)
class Factors:
    users: Ids
    items: Ids
    histories: Histories
    usual_weight: float
    inputs: np.ndarray  # For each item, what it adds to a user's vector.
    outputs: np.ndarray  # For each item, the vector that users are compared with, or 0 if nothing is known of it.
    state: ItemState
    keywords: dict[str, Any]  # That it was trained with.
    columns: Columns  # Of the table that it was fitted on.
    latest_times: np.ndarray | None = None  # Of each user's rows, or -inf, if the rows had times.
    user_features: FeatureTable | None = None
    item_features: FeatureTable | None = None
    feature_map: FeatureMap | None = None

    @property
    def recency(self) -> float:
        return self.keywords.get("recency", 0.0)

    def summed(self, histories: Histories, features: Any, threads: int) -> np.ndarray:
        """The inputs of each history's items, and the vectors of its row of `features`, if there are any."""
        bags = Bags.between(histories.items, histories.strengths(self.usual_weight, self.recency), histories.starts)
        sums = pool(Rows.of(self.inputs), bags, self.inputs.shape[1], SUM, threads)
        if self.user_features:
            sums += features @ self.user_features.vectors
        return sums

    def features_of(self, users: np.ndarray) -> Any:
        """Rows for `summed`. The user -1 has no features."""
        return self.user_features and self.user_features.matrix[users].multiply((users >= 0)[:, None]).tocsr()

    def vectors_of(self, users: np.ndarray, threads: int) -> np.ndarray:
        """A unit vector for each of these users, or 0 if nothing is known of one."""
        return unit_rows(self.summed(self.histories.take(users), self.features_of(users), threads))

    @functools.cached_property
    def _tastes(self) -> np.ndarray:
        """A root of the users' covariance."""
        users = self.vectors_of(evenly(np.arange(len(self.users)), _MOST_TASTES), threads=1)
        spreads, directions = np.linalg.eigh(np.atleast_2d(np.cov(users, rowvar=False, bias=True)))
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
    def counts(self) -> np.ndarray:
        """For each item, the users who like it."""
        return counts_of(self.histories.liked().items, len(self.items))

    @functools.cached_property
    def popularity(self) -> np.ndarray:
        """For each item, the share of the users who like it, as a vector of one number."""
        return (self.counts / len(self.users)).astype(np.float32).reshape(-1, 1)

    @functools.cached_property
    def repeats(self) -> Repeats | None:
        return Repeats.of(self.histories, self.counts)

    @functools.cached_property
    def used_items(self) -> int:
        """How many items there are up to the last that has an interaction."""
        return int(self.histories.items.max(initial=-1)) + 1

    def grown(
        self, users: Ids, items: Ids, user_features: Features | None = None, item_features: Features | None = None
    ) -> "Factors":
        """With these ids, which start with its own, and any that the features name. New items have no vectors yet."""
        if user_features and not self.user_features:
            raise DataError("user_features needs a model that was fitted with user_features.")
        if item_features and not self.feature_map:
            raise DataError("New items need a model that was fitted with item_features.")
        users = users.grown(user_features.owners) if user_features else users
        items = items.grown(item_features.owners) if item_features else items
        return replace(
            self,
            users=users,
            items=items,
            histories=self.histories.with_users(len(users)),
            latest_times=None if self.latest_times is None else _padded(self.latest_times, len(users), filler=-np.inf),
            inputs=_padded(self.inputs, len(items)),
            outputs=_padded(self.outputs, len(items)),
            state=ItemState(_padded(self.state.lengths, len(items)), _padded(self.state.squares, len(items), axis=1)),
            user_features=self.user_features and self.user_features.with_owners(users, user_features),
            item_features=self.item_features and self.item_features.with_owners(items, item_features),
        )

    def with_guesses(self, features: Features) -> "Factors":
        """Those of the features' items that were never trained get vectors from them. All must be among its ids."""
        assert self.feature_map
        numbers = self.items.find(features.owners)
        are_new = self.state.lengths[numbers] == 0
        guesses = self.feature_map.vectors_for(self.feature_map.sketches(features.values, self.item_features)[are_new])
        inputs, outputs = self.inputs.copy(), self.outputs.copy()
        inputs[numbers[are_new]], outputs[numbers[are_new]] = guesses
        lacking = features.owners[are_new][~guesses[1].any(axis=1)].tolist()
        if lacking:
            log.warning(f"{len(lacking):,} items have no known feature, so no user gets them; first {lacking[0]!r}")
        return replace(self, inputs=inputs, outputs=outputs)
