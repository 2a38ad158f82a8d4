"""The arguments of queries: whom they ask about, which ids they filter or rank, and the histories that they bring.

Each has several natural forms. One that can be read in two ways is refused.
"""

import numbers
import os
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from embedgpu.errors import DataError
from embedgpu.recommend.events import as_weights, opened
from embedgpu.recommend.forms import has_default_index
from embedgpu.recommend.histories import Histories
from embedgpu.recommend.interactions import as_matrix
from embedgpu.recommend.roles import TableReading, is_amount
from embedgpu.tabular.cells import is_missing, library_of
from embedgpu.tabular.ids import Ids, read_ids
from embedgpu.tabular.names import plain
from embedgpu.tabular.opening import format_named, is_frame
from embedgpu.tabular.rows import fields_of, is_collection, is_pandas

_LONG_ROW = 8  # A list of more numbers than this, half of them zeros, is no list of ids.


class Axis(NamedTuple):
    """A model's users or its items."""

    role: str
    ids: Ids
    used: int  # How many come up to the last that has an interaction. The others came from features.
    reading: TableReading
    is_timed: bool = False  # The times in a table of them matter.

    def is_one(self, value: Any) -> bool:
        """Whether the value is a single id. A tuple is one if the model's ids are tuples."""
        if isinstance(value, tuple) and tuple in self.ids.kinds:
            return value in self.ids or not any(isinstance(part, tuple) or part in self.ids for part in value)
        return not is_collection(value) or (library_of(value) == "pyarrow" and hasattr(value, "as_py"))


class Weighted(NamedTuple):
    names: np.ndarray
    weights: np.ndarray
    moments: np.ndarray  # As in `Histories`.

    @classmethod
    def unordered(cls, names: np.ndarray, weights: np.ndarray) -> "Weighted":
        return cls(names, weights, np.zeros(len(names), np.int32))

    @classmethod
    def evenly(cls, names: np.ndarray) -> "Weighted":
        """A list goes from the oldest to the newest. An id that it repeats has the weight 1 in all."""
        numbers = Ids.distinct(names).find(names)
        return cls(names, 1 / np.bincount(numbers)[numbers], np.arange(1, len(names) + 1))


def _single(value: Any) -> Any:
    if hasattr(value, "as_py"):
        return [value.as_py()]
    return np.asarray(value).reshape(1) if hasattr(value, "__array__") else [value]


def _flat(given: Any, axis: Axis, name: str) -> np.ndarray:
    """The ids of a list, an array, a column or any other iterable."""
    if hasattr(given, "__array__") and not library_of(given):
        given = np.asanyarray(given) if np.ma.isMaskedArray(given) else np.asarray(given)
        if given.ndim == 2 and 1 in given.shape:
            given = given.ravel()
        if given.ndim != 1:
            raise DataError(f"{name} must be a flat list of {axis.role}s, and has the shape {given.shape}.")
    elif not library_of(given):
        given = list(given)
    if isinstance(given, list) and not all(type(each) in (int, str) or axis.is_one(each) for each in given):
        raise DataError(f"{name} must be a flat list of {axis.role}s, and holds lists, pairs or other collections.")
    names = read_ids(given, name)
    if names.dtype == object and bool not in axis.ids.kinds and any(isinstance(n, bool | np.bool) for n in names):
        raise DataError(f"{name} holds True and False, and must hold the {axis.role}s' ids.")
    return names


def asked_ids(given: Any, axis: Axis, name: str) -> tuple[np.ndarray, bool]:
    """The ids that a query is about, and whether it was a single one."""
    if axis.is_one(given):
        return _flat(_single(given), axis, name), True
    if sparse.issparse(given) or is_frame(given):
        raise DataError(f"{name} must be an id or a list of ids, not a {type(given).__name__}.")
    return _flat(given, axis, name), False


def _refuse_dense_row(names: np.ndarray, axis: Axis, name: str) -> None:
    """A row of a dense matrix has weights in the places of ids."""
    if names.dtype == object:
        if not all(each is None or isinstance(each, numbers.Real) for each in names):
            return
        has_fractions = any(isinstance(each, float | np.floating) for each in names) and float not in axis.ids.kinds
        blanks = sum(not each for each in names)
    else:
        has_fractions, blanks = False, int(np.count_nonzero(names == 0))
    is_binary = len(names) > 2 and set(names.tolist()) <= {0, 1}
    fits = axis.used <= len(names) <= len(axis.ids) and (blanks > 1 or is_binary)
    if has_fractions or fits or _LONG_ROW < len(names) <= 2 * blanks:
        raise DataError(
            f"{name} looks like a row of a dense matrix. Give the {axis.role}s' ids without repeats, a dictionary of "
            "ids and weights, or scipy.sparse.csr_array(row)."
        )


def _fitting_matrix(given: Any, axis: Axis, name: str) -> Any:
    """A sparse matrix with a column for each of the axis' ids."""
    if not axis.ids.are_places:
        raise DataError(
            f"The model was fitted on a table, so it is unclear which {axis.role} each column of {name} stands for. "
            f"Give a table, or the {axis.role}s' ids."
        )
    matrix = as_matrix(given)
    if not axis.used <= matrix.shape[1] <= len(axis.ids):
        raise DataError(
            f"{name} must have a column for each of the model's {len(axis.ids):,} {axis.role}s, "
            f"and has {matrix.shape[1]:,}."
        )
    matrix.resize(matrix.shape[0], len(axis.ids))
    return matrix


def _is_path(given: Any, axis: Axis) -> bool:
    """A string is an id, unless it is none and ends as a table's name does."""
    if isinstance(given, str):
        return given not in axis.ids and format_named(given) is not None
    return isinstance(given, os.PathLike) and given not in axis.ids


def is_table(given: Any, axis: Axis) -> bool:
    """Whether it is a table, a dictionary of columns or a list of records, with the axis' ids in a column."""
    if isinstance(given, list) and given and not is_pandas(given[0], 1) and not sparse.issparse(given[0]):
        columns = fields_of(given[0])
    elif isinstance(given, Mapping):
        columns = given if all(map(is_collection, given.values())) else None
    else:
        return is_frame(given) or _is_path(given, axis) or (is_pandas(given, 1) and given.index.nlevels > 1)
    if not columns:
        return False
    return axis.reading.find(axis.role, [name for name in columns if name not in axis.ids]) is not None


def _holds_weights(series: Any, axis: Axis, name: str) -> bool:
    """Whether a Series has weights by id, as `value_counts` gives. Otherwise its values are the ids."""
    if axis.reading.find(axis.role, [series.name]) is not None or plain(series.name) == "id":
        return False
    is_numeric = series.dtype.kind in "biuf"
    if is_numeric and (axis.reading.find(axis.role, [series.index.name]) is not None or is_amount(series.name)):
        return True
    if has_default_index(series) or not any(label in axis.ids for label in series.index):
        return False
    has_known_value = series.dtype.kind != "b" and any(value in axis.ids for value in series.dropna().tolist())
    may_number_rows = series.name is not None and series.index.name is None and series.index.dtype.kind == "i"
    if has_known_value and not is_numeric:
        return False
    if not (has_known_value or may_number_rows):
        return True
    raise DataError(
        f"The {axis.role}s of {name} could be the Series' values or its index. Give its tolist(), or its to_dict()."
    )


def weighted_ids(given: Any, axis: Axis, name: str) -> Weighted:
    """One id, a list, a dictionary or Series of weights, a table with a column of the ids, or a sparse row."""
    if sparse.issparse(given):
        matrix = _fitting_matrix(given, axis, name)
        if matrix.shape[0] != 1:
            raise DataError(f"{name} must be one row, and has {matrix.shape[0]:,}.")
        return Weighted.unordered(matrix.indices, matrix.data)
    if is_collection(given) and not hasattr(given, "__len__") and not is_frame(given):
        given = list(given)
    if is_table(given, axis):
        with opened(given, axis.reading) as source:
            rows = source.events(source.choose([axis.role], with_times=axis.is_timed))
        return Weighted(rows.ids[axis.role].values, rows.weights, rows.moments)
    if axis.is_one(given):
        return Weighted.evenly(_flat([] if is_missing(given) else _single(given), axis, name))
    if isinstance(given, Mapping):
        if any(map(is_collection, given.values())):
            raise DataError(f"The dictionary in {name} must map {axis.role}s to weights, and holds lists.")
        return Weighted.unordered(_flat(given, axis, name), as_weights(list(given.values())))
    if is_pandas(given, 1) and _holds_weights(given, axis, name):
        present = given.dropna()
        return Weighted.unordered(_flat(present.index, axis, name), as_weights(present.tolist()))
    names = _flat(given, axis, name)
    _refuse_dense_row(names, axis, name)
    if isinstance(given, Set):
        return Weighted.unordered(names, np.ones(len(names)))
    return Weighted.evenly(names)


def listed_ids(given: Any, axis: Axis, name: str) -> np.ndarray:
    """The ids of a filter, or of a list to rank. It holds for the whole batch."""
    if is_pandas(given, 1) and given.index.nlevels == 1 and _holds_weights(given, axis, name):
        given = dict(given.dropna().items())
    if isinstance(given, Mapping) and any(value is None or isinstance(value, str) for value in given.values()):
        given = list(given)  # The values are remarks, such as why each is blocked.
    if is_table(given, axis):
        with opened(given, axis.reading) as source:
            other = "item" if axis.role == "user" else "user"
            rows = source.events(source.choose([axis.role, other] if source.has(other) else [axis.role]))
        if len(source.table.names) == 1 and source.table.names[0] in axis.ids:
            raise DataError(f"The table in {name} starts with an id. Put the header {axis.role} above it.")
        if other in rows.ids and len(rows.ids[other].numbered()[0]) > 1:
            raise DataError(f"{name} holds for every {other} alike. Give only the table's column of {axis.role}s.")
        return rows.ids[axis.role].values
    names, weights, _ = weighted_ids(given, axis, name)
    return names[weights != 0]


class GivenHistories(NamedTuple):
    """What each of the ids that were asked about has."""

    histories: Histories
    are_given: np.ndarray  # A table or a dictionary may leave some out.


class HistoryReader(NamedTuple):
    """Reads `user_items`, where users own items, or `item_users`, where items own users."""

    asked: np.ndarray
    is_one: bool
    owners: Axis
    owned: Axis
    name: str

    def read(self, given: Any) -> GivenHistories:
        if sparse.issparse(given):
            matrix = _fitting_matrix(given, self.owned, self.name)
            self._require_one_each(matrix.shape[0])
            return GivenHistories(Histories.of_matrix(matrix), np.ones(len(self.asked), bool))
        if is_collection(given) and not hasattr(given, "__len__") and not is_frame(given):
            given = list(given)
        if is_table(given, self.owned) or self._is_rows(given):
            return self._of_table(given)
        if self._is_by_owner(given):
            return self._by_owner(given)
        if self.is_one:
            return self._in_order([given])
        if not is_collection(given) or isinstance(given, set | frozenset):
            raise DataError(f"{self.name} must have a history for each id, and is a {type(given).__name__}.")
        return self._in_order(given.to_pylist() if hasattr(given, "to_pylist") else list(given))

    def _require_one_each(self, count: int) -> None:
        if count != len(self.asked):
            raise DataError(
                f"{self.name} must have one row for each of the {len(self.asked):,} ids, and has {count:,}."
            )

    def _joined(self, histories: list[Any], owners: np.ndarray, owner_count: int) -> Histories:
        """`owners` has a number for each of the histories."""
        lists = [weighted_ids(each, self.owned, self.name) for each in histories]
        nothing = np.empty(0, np.int64)
        return Histories.of_rows(
            np.repeat(owners, [len(each.names) for each in lists]),
            np.concatenate([nothing, *(self.owned.ids.find(each.names) for each in lists)]),
            np.concatenate([nothing, *(each.weights for each in lists)]),
            np.concatenate([nothing, *(each.moments for each in lists)]),
            user_count=owner_count,
        )

    def _in_order(self, histories: list[Any]) -> GivenHistories:
        self._require_one_each(len(histories))
        are_given = np.array([each is not None for each in histories], bool)
        return GivenHistories(self._joined(histories, np.arange(len(histories)), len(histories)), are_given)

    def _is_rows(self, given: Any) -> bool:
        """Whether it is rows of (user, item), as `fit` takes them, and not a list of items for each user."""
        if not (isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 2) or not len(given):
            return False
        if not all(isinstance(row, tuple | list | np.ndarray) and not self.owned.is_one(row) for row in given):
            return False
        if set(map(len, given)) not in ({2}, {3}, {4}):
            return False
        asked, place = Ids.distinct(self.asked), 0 if self.owners.role == "user" else 1
        owners = [row[place] for row in given]
        if not all(owner in asked for owner in owners):
            return False
        if len(given) == len(self.asked) and any(owner in self.owned.ids for owner in owners):
            if len(Ids.distinct(read_ids(owners, self.name))) < len(asked):
                return False  # Rows would say nothing of some ids.
            raise DataError(
                f"{self.name} could be rows of (user, item), or a history for each id. Give a table, or a dictionary "
                f"by {self.owners.role}."
            )
        return True

    def _is_by_owner(self, given: Any) -> bool:
        """Whether the keys of a dictionary, or the index of a Series, say whose each history is."""
        if isinstance(given, Mapping):
            if not self.is_one or any(map(is_collection, given.values())):
                return True
            return list(given) == self.asked.tolist() and self.asked[0] not in self.owned.ids
        if not is_pandas(given, 1):
            return False
        if self.owners.reading.find(self.owners.role, [given.index.name]) is not None:
            return True
        if self.is_one:
            return not all(map(self.owned.is_one, given))
        places = Ids.distinct(read_ids(given.index, self.name)).find(self.asked)
        if len(given) != len(self.asked):
            return True
        if (places < 0).all() or np.array_equal(places, np.arange(len(places))):
            return False
        if has_default_index(given) and (places < 0).any():
            return False
        if (places >= 0).all() and given.name is None and not has_default_index(given):
            return True
        raise DataError(
            f"The Series in {self.name} could be in the order of the ids, or have them as its index. "
            "Give its tolist(), or its to_dict()."
        )

    def _by_owner(self, given: Any) -> GivenHistories:
        names = read_ids(given.index if is_pandas(given, 1) else list(given), self.name)
        histories = given.tolist() if is_pandas(given, 1) else list(given.values())
        asked = Ids.distinct(self.asked)
        places = self._places_of(names, asked)
        wanted = np.flatnonzero(places >= 0)
        joined = self._joined([histories[row] for row in wanted], places[wanted], len(asked))
        return self._gathered(asked, places, joined)

    def _of_table(self, given: Any) -> GivenHistories:
        asked, owner, owned = Ids.distinct(self.asked), self.owners.role, self.owned.role
        with opened(given, self.owned.reading, asked) as source:
            lacks_owners = self.is_one and not source.has(owner)
            is_one_history = lacks_owners and (len(source.table.names) == 1 or source.has(owned))
            roles = [owned] if is_one_history else ["user", "item"]
            rows = source.events(source.choose(roles, with_times=self.owned.is_timed))
        places = np.zeros(len(rows.weights), np.int64)
        if not is_one_history:
            owners, numbers = rows.ids[owner].numbered()
            places = self._places_of(owners.names, asked)[numbers]
        items = self.owned.ids.find(rows.ids[owned].names)[rows.ids[owned].codes]
        histories = Histories.of_rows(places, items, rows.weights, rows.moments, user_count=len(asked))
        return self._gathered(asked, places, histories)

    def _places_of(self, names: np.ndarray, asked: Ids) -> np.ndarray:
        places = asked.find(names)
        if (places >= 0).any() or not len(names):
            return places
        # A table of all known users may well lack a new one. One with a history for each id was meant for these.
        has_new_id = (self.owners.ids.find(asked.names) < 0).any()
        if (self.owners.ids.find(names) < 0).all() or (has_new_id and len(Ids.distinct(names)) == len(asked)):
            raise DataError(
                f"{self.name} names {self.owners.role}s such as {names.tolist()[0]!r}, and none of them is asked "
                "about. Give it the same ids, or give lists in their order."
            )
        return places

    def _gathered(self, asked: Ids, named: np.ndarray, histories: Histories) -> GivenHistories:
        """`named` are numbers among the distinct ids that were asked about, and each of those has a history."""
        places = asked.find(self.asked)
        return GivenHistories(histories.take(places), np.isin(places, named))
