"""Reading what a call asks about into the model's numbers, and giving the answers their ids."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from embedgpu.errors import DataError
from embedgpu.recommend.arguments import Axis, HistoryReader, asked_ids
from embedgpu.recommend.attributes import Features
from embedgpu.recommend.catalogue import Best
from embedgpu.recommend.factors import Factors
from embedgpu.recommend.filters import Filters
from embedgpu.recommend.histories import Histories
from embedgpu.recommend.roles import TableReading
from embedgpu.recommend.serving import Server, batches_of
from embedgpu.tabular.ids import Ids

Found = tuple[np.ndarray, np.ndarray]
Batch = tuple[np.ndarray, np.ndarray, np.ndarray]  # Whose the lists are, their ids, and their scores.


def user_axis(factors: Factors) -> Axis:
    return Axis("user", factors.users, len(factors.users), factors.columns.recalled_by(TableReading()))


def item_axis(factors: Factors) -> Axis:
    reading = factors.columns.recalled_by(TableReading())
    return Axis("item", factors.items, factors.used_items, reading, is_timed=factors.recency > 0)


class AskedUsers(NamedTuple):
    reader: HistoryReader
    numbers: np.ndarray  # -1 for those that the model does not know.
    given: Histories | None  # What the call says they have,
    are_given: np.ndarray  # for these.
    features: Any  # Rows for `Factors.summed`.

    @classmethod
    def of(cls, factors: Factors, userid: Any, user_items: Any, user_features: Any = None) -> "AskedUsers":
        users = user_axis(factors)
        names, is_one = asked_ids(userid, users, "userid")
        reader, numbers = HistoryReader(names, is_one, users, item_axis(factors), "user_items"), users.ids.find(names)
        given, are_given = (None, np.zeros(len(names), bool)) if user_items is None else reader.read(user_items)
        features = factors.features_of(numbers)
        if user_features is not None:
            features = _given_features(factors, reader, user_features, features)
        return cls(reader, numbers, given, are_given, features)

    def histories(self, factors: Factors, part: np.ndarray, *, recalculates: bool) -> tuple[Histories, Histories]:
        """For some of the users: what their vectors come from, and what they have."""
        known = factors.histories.take(self.numbers[part])
        if self.given is None:
            return known, known
        are_given = self.are_given[part]
        owned = self.given.take(part)
        if not are_given.all():
            owned = known.replaced(np.flatnonzero(are_given), owned.take(np.flatnonzero(are_given)))
        if recalculates:
            return owned, owned
        is_telling = (known.weights > 0) & (factors.inputs[known.items, 0] != 0)
        anew = np.flatnonzero(known.only(is_telling).sizes == 0)  # Nothing is known of these but what was given.
        return (known.replaced(anew, owned.take(anew)) if len(anew) else known), owned

    def answers(
        self, server: Server, k: int, filters: Filters, *, recalculates: bool, repeats: bool
    ) -> Iterator[tuple[slice, Best]]:
        for part in batches_of(len(self.numbers), k):
            rows = np.arange(part.start, part.stop)
            inputs, owned = self.histories(server.factors, rows, recalculates=recalculates)
            features = None if self.features is None else self.features[part]
            yield part, server.recommend(inputs, features, owned, k, filters.take(rows), repeats=repeats)


def _given_features(factors: Factors, reader: HistoryReader, given: Any, known: Any) -> Any:
    """A matrix has a row for each user that is asked about. Other forms name their users, and may leave some out."""
    table = factors.user_features
    if not table:
        raise DataError("user_features needs a model that was fitted with user_features.")
    if sparse.issparse(given) or (isinstance(given, np.ndarray) and given.dtype.kind in "biuf"):
        rows = Features.of_matrix(reader.asked, given.reshape(1, -1) if given.ndim == 1 else given).values
        if rows.shape[0] != len(reader.asked):
            raise DataError(f"user_features must have a row for each of the {len(reader.asked):,} users.")
        return table.rows_of(rows)
    if reader.is_one and isinstance(given, str | list | set):
        given = {reader.asked.tolist()[0]: given}
    features = Features.of(given, "user", Ids.distinct(reader.asked), reader.owners.reading)
    places = Ids(features.owners).find(reader.asked)
    if (places < 0).all() and len(places):
        raise DataError("user_features names none of the users that are asked about. Give a dictionary by user.")
    sources = np.where(places < 0, np.arange(len(places)), len(places) + places)
    return sparse.vstack([known, table.rows_of(features.values)], format="csr")[sources]


def most_listed(count: int, filters: Filters, among: int) -> int:
    """How many places the rows of an answer get."""
    if filters.allowed is not None:
        among = len(np.unique(filters.allowed))
    return min(count, among)


def named(ids: Ids, best: Best, filters: Filters, *, is_one: bool) -> Found:
    """A single row has no gaps. A list to rank comes back whole, with what its user has at the end."""
    numbers, scores = best
    if filters.allowed is not None and not len(filters.banned) and not filters.own_banned:
        for row in np.flatnonzero((numbers < 0).any(axis=1)):
            gaps = numbers[row] < 0
            numbers[row, gaps] = np.setdiff1d(filters.allowed, numbers[row])[: gaps.sum()]
    if is_one:
        return ids.names_of(numbers[numbers >= 0]), scores[numbers >= 0]
    return ids.names_of(numbers), scores
