"""Who has which items, from a SciPy matrix or from a table."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from embedgpu.errors import DataError
from embedgpu.recommend.ids import Ids, Places, as_column
from embedgpu.text.cells import is_missing

log = logging.getLogger("embedgpu.data")
ROLES = "user", "item", "weight", "time"
_USUAL_NAMES = {"user": ("user", "userid"), "item": ("item", "itemid"), "weight": ("weight",)}
_USUAL_NAMES["time"] = ("time", "timestamp")


def _column_names(table: Any) -> list[Any] | None:
    return (
        list(table) if isinstance(table, Mapping) else getattr(table, "column_names", getattr(table, "columns", None))
    )


def _chosen_names(names: list[Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A role that is neither given nor has its usual name is left out, but users and items take the first columns."""
    chosen = {role: name for role, name in given.items() if name is not None}
    for name in (name for name in chosen.values() if name not in names):
        raise DataError(f"The table has no column {name!r}. It has {', '.join(map(repr, names))}.")
    for role in (role for role in ROLES if role not in chosen):
        free = [name for name in names if name not in chosen.values()]
        for name in (name for name in free if str(name).lower().replace("_", "") in _USUAL_NAMES[role]):
            chosen.setdefault(role, name)
    free = [name for name in names if name not in chosen.values()]
    chosen |= zip((role for role in ROLES[:2] if role not in chosen), free, strict=False)
    if unused := [name for name in names if name not in chosen.values()]:
        log.info(f"the columns {', '.join(map(repr, unused))} are not used; weight= and time= can name one")
    return chosen


def _columns(table: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    if (names := _column_names(table)) is not None:
        columns = {role: table[name] for role, name in _chosen_names(list(names), given).items()}
    elif isinstance(table, Iterable) and not isinstance(table, str | bytes):
        listed = table.tolist() if isinstance(table, np.ndarray) else table
        rows = [row if isinstance(row, tuple | list | np.ndarray) else () for row in listed]
        if len(widths := set(map(len, rows))) != 1 or not widths <= {2, 3, 4}:
            raise DataError("Each row must be (user, item), with a weight and a time after them if all have those.")
        columns = dict(zip(ROLES, zip(*rows, strict=True), strict=False))
    else:
        raise DataError(f"Interactions must be a sparse matrix, a table or rows, not {type(table).__name__}.")
    if not {"user", "item"} <= columns.keys() or len(set(map(len, columns.values()))) > 1:
        raise DataError("The table needs a column of users and one of items, and all must be equally long.")
    return columns


def _gaps(column: np.ndarray) -> np.ndarray:
    if column.dtype != object:
        return column != column
    return np.fromiter((not name if isinstance(name, str) else is_missing(name) for name in column), bool, len(column))


def _weights(values: Any) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            weights = np.asarray(values, np.float32)
    except (TypeError, ValueError) as error:
        raise DataError(f"The weights must be numbers: {error}") from error
    if (wrong := ~np.isfinite(weights)).any():
        raise DataError(f"A weight is {weights[wrong][0]}, and all must be finite.")
    return weights


def _order_in_time(times: Any) -> np.ndarray:
    column = np.asarray(times)
    if _gaps(column).any():
        raise DataError(f"Row {_gaps(column).argmax()} has no time.")
    try:
        return np.argsort(column, kind="stable")
    except TypeError as error:
        raise DataError(f"The times cannot be put in order: {error}") from error


class Rows(NamedTuple):
    """A table's rows, in order of time if they have one."""

    users: np.ndarray
    items: np.ndarray
    weights: np.ndarray
    places: np.ndarray  # In the table.
    are_timed: bool

    @classmethod
    def of(cls, table: Any, names: Mapping[str, Any]) -> "Rows":
        """`names` gives some of the `ROLES` a column."""
        columns = _columns(table, names)
        users, items = as_column(columns["user"]), as_column(columns["item"])
        places = _order_in_time(columns["time"]) if "time" in columns else np.arange(len(users))
        if (gaps := _gaps(users) | _gaps(items)).any():
            log.warning(f"skipped {gaps.sum():,} of {len(gaps):,} rows that lack a user or an item")
        places = places[~gaps[places]]
        weights = _weights(columns["weight"]) if "weight" in columns else np.ones(len(users), np.float32)
        return cls(users[places], items[places], weights[places], places, "time" in columns)


def as_matrix(matrix: Any) -> Any:
    """A copy, in which an item stands once in a row and no weight is 0."""
    if matrix.ndim == 1:
        matrix = matrix.reshape(1, -1)
    copy = sparse.csr_array(matrix, copy=True)
    copy.data = _weights(copy.data)
    copy.sum_duplicates()
    copy.eliminate_zeros()
    return copy


def matrix_of(users: np.ndarray, items: np.ndarray, weights: np.ndarray, shape: tuple[int, int]) -> Any:
    """Pairs with a negative number are left out."""
    known = (users >= 0) & (items >= 0)
    return as_matrix(sparse.coo_array((weights[known], (users[known], items[known])), shape))


class Interactions(NamedTuple):
    users: Ids
    items: Ids
    matrix: Any  # The summed weights.
    moments: np.ndarray | None  # For each of its entries, a number that grows with time.

    @classmethod
    def of(cls, data: Any, names: Mapping[str, Any]) -> "Interactions":
        if sparse.issparse(data):
            if any(name is not None for name in names.values()):
                raise DataError("A matrix has no columns to name: its rows are users, and its columns items.")
            matrix = as_matrix(data)
            return cls(Places(np.arange(matrix.shape[0])), Places(np.arange(matrix.shape[1])), matrix, None)
        rows, nothing = Rows.of(data, names), Ids(np.empty(0, object))
        users, items = nothing.grown(rows.users), nothing.grown(rows.items)
        owners, owned = users.find(rows.users), items.find(rows.items)
        matrix = matrix_of(owners, owned, rows.weights, (len(users), len(items)))
        if not rows.are_timed:
            return cls(users, items, matrix, None)
        pairs, moments = np.unique(owners * len(items) + owned, return_index=True)
        entries = matrix.tocoo()
        return cls(
            users, items, matrix, moments[np.searchsorted(pairs, entries.row * np.int64(len(items)) + entries.col)]
        )


def hold_out_last(table: Any, **names: Any) -> tuple[Any, Any]:
    """Split a table: each user's last row by time, or else by place, goes into the second part.

    A user with only one row stays in the first. `names` are as in `Recommender.fit`.
    """
    for role in names.keys() - set(ROLES):
        raise TypeError(f"hold_out_last() got an unexpected keyword argument {role!r}")
    if sparse.issparse(table):
        raise DataError("A matrix does not say which item came last. Give a table.")
    table = list(table) if _column_names(table) is None and isinstance(table, Iterable) else table
    rows = Rows.of(table, names)
    owners = Ids(np.empty(0, object)).grown(rows.users).find(rows.users)
    _, lasts, counts = np.unique(owners[::-1], return_index=True, return_counts=True)
    held = np.sort(rows.places[::-1][lasts[counts > 1]])
    return _take(table, np.setdiff1d(rows.places, held)), _take(table, held)


def _take(table: Any, places: np.ndarray) -> Any:
    if isinstance(table, Mapping):
        return {name: as_column(column)[places] for name, column in table.items()}
    if isinstance(table, list):
        return [table[place] for place in places.tolist()]
    return table.take(places) if hasattr(table, "take") else table[places]
