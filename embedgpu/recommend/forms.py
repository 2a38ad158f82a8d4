"""Interactions that are not yet a table of columns: rows, records, pivot tables, and each user's own items."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from embedgpu.errors import DataError
from embedgpu.recommend.roles import ROLES, TableReading, role_of
from embedgpu.tabular.cells import is_missing
from embedgpu.tabular.ids import Ids
from embedgpu.tabular.names import are_unnamed
from embedgpu.tabular.opening import is_frame
from embedgpu.tabular.rows import (
    columns_of_records,
    columns_of_rows,
    fields_of,
    is_collection,
    is_pandas,
    with_index_as_columns,
)

Columns = dict[Any, Any]
MAY_BE_MATRIX = (
    "These numbers could be a matrix with a row for each user, or rows of ids. For a matrix, give "
    "scipy.sparse.csr_array(matrix). For rows, say which columns are which, as in user=0, item=1."
)


def has_default_index(table: Any) -> bool:
    """Whether the labels of pandas' rows are nameless and only count them."""
    index = table.index
    return index.name is None and index.dtype.kind == "i" and np.array_equal(index, np.arange(len(index)))


def _of_rows(rows: Any, reading: TableReading) -> tuple[Columns, TableReading]:
    """Columns that are numbered from 0, and a reading in which the third and fourth are weights and times."""
    columns = columns_of_rows(rows)
    is_told = {"user", "item"} <= reading.columns.keys()
    if len(columns) > len(ROLES) and not is_told:
        raise DataError(MAY_BE_MATRIX)
    if len(columns) < 2:
        raise DataError("Each row must be (user, item), with a weight and a time after them if all have those.")
    first_row = [column[0] for column in columns if len(column)]
    if {"user", "item"} <= {role_of(cell) for cell in first_row if isinstance(cell, str)}:
        raise DataError("The first row is a header. Give the file's path, or make dictionaries of the rows.")
    claimed = [name for name in reading.columns.values() if name is not False]
    roles = ROLES[: len(columns)] if len(columns) <= len(ROLES) else ()
    usual = {role: place for place, role in enumerate(roles) if place >= 2 and place not in claimed}
    are_tuples = isinstance(rows, list) and isinstance(rows[0], tuple)  # Other rows may be those of a matrix.
    if are_tuples and not (reading.columns.keys() & {"user", "item"} or 0 in claimed or 1 in claimed):
        usual |= {"user": 0, "item": 1}
    return dict(enumerate(columns)), replace(reading, columns=usual | dict(reading.columns), remembered={})


def _is_pivot(frame: Any, reading: TableReading) -> bool:
    """`pivot`, `crosstab` and `unstack` name the axis of the columns."""
    if frame.columns.name is None or frame.columns.nlevels > 1 or reading.columns:
        return False
    return not {"user", "item"} <= set(map(role_of, frame.columns))


def _of_pivot(frame: Any) -> Columns:
    if role_of(frame.index.name) == "item" or role_of(frame.columns.name) == "user":
        frame = frame.T
    if frame.index.name is None or frame.index.nlevels > 1:
        raise DataError("The index of a pivot table must hold its users, and have a name, as after set_index.")
    if len(frame) and frame.index[-1] == frame.columns[-1] == "All":
        raise DataError("The last row and column of this pivot table are totals. Make it without margins=True.")
    try:
        weights = frame.to_numpy(np.float64, na_value=0)
    except (TypeError, ValueError) as error:
        raise DataError(f"A pivot table must hold numbers: {error}") from error
    rows, columns = np.nonzero(weights)
    return {"user": frame.index[rows], "item": frame.columns[columns], "weight": weights[rows, columns]}


def _of_users(lists: Iterable[tuple[Any, Any]]) -> Columns:
    """Each user has a list of items, or a dictionary of items and weights."""
    rows = []
    for user, items in lists:
        if isinstance(items, Mapping):
            rows += [(user, item, weight) for item, weight in items.items()]
        elif is_pandas(items, 1) and items.dtype.kind in "biuf":
            raise DataError("A user's Series of numbers could be items or weights. Give its tolist() or to_dict().")
        elif is_collection(items):
            listed = items.to_pylist() if hasattr(items, "to_pylist") else items
            rows += [(user, item, 1) for item in (sorted(listed, key=str) if isinstance(listed, set) else listed)]
        elif not is_missing(items):
            rows.append((user, items, 1))
    return {role: [row[place] for row in rows] for place, role in enumerate(ROLES[:3])}


def is_of_columns(mapping: Mapping[Any, Any], reading: TableReading, users: Ids | None = None) -> bool:
    """Whether a dictionary's keys name columns, and not users."""
    names = list(mapping)
    if reading.columns or any(reading.find(role, names) not in (None, *_among(names, users)) for role in ROLES[:2]):
        return True
    if _among(names, users):
        return False
    lengths = {len(value) if is_collection(value) and hasattr(value, "__len__") else -1 for value in mapping.values()}
    if len(lengths) > 1 or lengths == {-1} or any(isinstance(value, Mapping | set) for value in mapping.values()):
        return False
    return all(isinstance(name, str) for name in names) or (len(names) <= len(ROLES) and are_unnamed(names))


def _among(names: list[Any], users: Ids | None) -> list[Any]:
    return [name for name in names if name in users] if users else []


def as_table(data: Any, reading: TableReading, users: Ids | None = None) -> tuple[Any, TableReading]:
    """What `open_table` takes, and how to read it. `users` are those that the caller expects, if it knows any."""
    if isinstance(data, str | os.PathLike):
        return data, reading
    if is_pandas(data, 2):
        return (_of_pivot(data), TableReading()) if _is_pivot(data, reading) else (with_index_as_columns(data), reading)
    if is_pandas(data, 1):
        if data.index.nlevels > 1:  # As from groupby(["user", "item"]).size().
            return data.rename("weight").reset_index(), reading
        if data.index.name is not None:
            return with_index_as_columns(data.to_frame("ids" if data.name is None else data.name)), reading
        if not (has_default_index(data) or all(isinstance(cell, tuple) for cell in data)):
            return _of_users(data.items()), TableReading()
    elif isinstance(data, Mapping) and not is_of_columns(data, reading, users):
        return _of_users(data.items()), TableReading()
    elif is_frame(data):
        return data, reading
    if not is_collection(data):
        raise DataError(f"Interactions must be a sparse matrix, a table or rows, not {type(data).__name__}.")
    rows = data if isinstance(data, np.ndarray) else list(data)
    if len(rows) and fields_of(rows[0]) is not None:
        return columns_of_records(rows), reading
    return _of_rows(rows, reading)
