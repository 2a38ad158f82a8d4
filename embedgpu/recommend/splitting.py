"""Holding out each user's last row of a table."""

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from embedgpu.errors import DataError
from embedgpu.recommend.events import Chosen, EventTable, opened, order_in_time
from embedgpu.recommend.forms import is_collection, is_of_columns, is_pandas
from embedgpu.recommend.ids import Ids, as_array
from embedgpu.recommend.roles import ROLES, TableReading, are_unnamed
from embedgpu.tabular.cells import library_of
from embedgpu.tabular.names import positions_of
from embedgpu.tabular.opening import is_frame

if TYPE_CHECKING:
    from embedgpu.tabular.columns import Column

_SOUNDS_LIKE_TIME = re.compile(
    r"(?i:time|date|stamp|created|updated)|(?<=[a-z])At$"
    r"|(?i:(^|[\W_])(at|on|t|ts|dt|when|day|week|month|year|hour|moment|epoch|step|seq|sequence|position)$)"
)
_DATE = re.compile(r"\s*\d{1,4}([-/.])\d\d?\1\d{2,4}\b")


def hold_out_last(table: Any, **names: Any) -> tuple[Any, Any]:
    """Split a table: each user's last row by time, or without times by place, goes into the second part.

    A user with only one row stays in the first. `names` are the keywords of `Recommender.fit` for columns and files.
    The parts have the table's own form, and those of a file are Arrow tables.
    """
    reading = TableReading.of(names, "hold_out_last")
    table = _rereadable(table, reading)
    with opened(table, reading) as source:
        chosen = source.choose(with_times=True)
        is_file = isinstance(table, str | os.PathLike)
        lacks_times = not chosen.times and "time" not in reading.columns
        others = [name for name in source.unused(chosen) if len(positions_of(name, source.table.names)) == 1]
        others = list(filter(source.table.can_read, others))
        columns = source.table.read(chosen.names + (others if is_file or lacks_times else []))
        rows = source.events(chosen, columns)
    if len(np.unique(rows.places)) < len(rows.places):
        raise DataError("hold_out_last needs a row for each user and item, and some rows hold lists.")
    users = Ids.distinct(rows.ids["user"]).find(rows.ids["user"])
    held = _last_of_each(users, rows.places)
    if lacks_times:
        for name in others:
            _refuse_hidden_times(source, columns[name].take(rows.places), users, rows.places, held)
    usable = np.sort(rows.places)
    is_held = np.isin(usable, held)
    if is_file:
        in_order = sorted(columns, key=lambda name: positions_of(name, source.table.names))
        table = _as_arrow({name: columns[name].take(usable) for name in in_order}, chosen, source.reading.time_format)
        return table.filter(~is_held), table.filter(is_held)
    return _take(table, usable[~is_held]), _take(table, held)


def _rereadable(table: Any, reading: TableReading) -> Any:
    """The table in a form whose rows can be taken after it was read."""
    is_by_user = isinstance(table, Mapping) and not is_of_columns(table, reading)
    is_pivot = is_pandas(table, 2) and table.columns.name is not None and not reading.columns
    if sparse.issparse(table) or (is_pivot and reading.find("item", list(table.columns)) is None):
        raise DataError("A matrix does not say which item came last. Give a table.")
    if is_by_user or (is_pandas(table, 1) and not all(isinstance(cell, tuple) for cell in table)):
        raise DataError("hold_out_last needs a table with columns named user and item, or user= and item=.")
    if isinstance(table, Mapping):
        return {name: list(cells) if hasattr(cells, "__next__") else cells for name, cells in table.items()}
    if library_of(table) == "polars" and hasattr(table, "collect"):
        return table.collect()
    if isinstance(table, np.ndarray) or hasattr(table, "take") or library_of(table) == "polars":
        return table
    if is_frame(table):
        import pyarrow

        return pyarrow.table(table)
    return list(table) if is_collection(table) else table


def _last_of_each(users: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The sorted places of the users' last rows, without those of users who have only one."""
    _, lasts, counts = np.unique(users[::-1], return_index=True, return_counts=True)
    return np.sort(places[::-1][lasts[counts > 1]])


def _starts_with_date(column: "Column") -> bool:
    first = column.take(np.flatnonzero(~column.gaps())[:1])
    try:
        return any(map(_DATE.match, first.strings())) or (len(first) > 0 and first.times().dtype.kind in "Mm")
    except DataError:
        return False


def _refuse_hidden_times(
    source: EventTable, column: "Column", users: np.ndarray, places: np.ndarray, held: np.ndarray
) -> None:
    """Going by place is wrong if an unused column holds times, and these would hold out other rows."""
    names = source.table.names
    is_fourth = are_unnamed(names) and names.index(column.name) == ROLES.index("time")
    if not (is_fourth or _SOUNDS_LIKE_TIME.search(str(column.name)) or _starts_with_date(column)):
        return
    try:
        order = order_in_time([column])
        agrees = np.array_equal(_last_of_each(users[order], places[order]), held)
    except DataError:
        agrees = False
    if not agrees:
        raise DataError(
            f"The column {column.name!r} may hold times. Give time={column.name!r} to go by it, or time=False to go "
            "by the order of the rows."
        )


def _as_arrow(columns: Mapping[Any, "Column"], chosen: Chosen, time_format: str) -> Any:
    """A file's columns. Ids and times are settled here, since a part alone might be read in another way."""
    import pyarrow

    arrays = {}
    for name, column in columns.items():
        values = column.values
        if name in chosen.ids.values():
            values = column.ids()
        elif name in chosen.times:
            times = column.times(time_format if name == chosen.times[0] else "")
            values = values if times.dtype == object else times
        elif column.origin.is_text and values.type == pyarrow.large_binary():
            values = pyarrow.array(column.strings(), pyarrow.large_string(), mask=column.nulls())
        arrays[str(name)] = values
    return pyarrow.table(arrays)


def _take(table: Any, places: np.ndarray) -> Any:
    if isinstance(table, Mapping):
        return {name: _take_cells(cells, places) for name, cells in table.items()}
    if isinstance(table, list):
        return [table[place] for place in places.tolist()]
    return table[places] if isinstance(table, np.ndarray) or library_of(table) == "polars" else table.take(places)


def _take_cells(cells: Any, places: np.ndarray) -> Any:
    return _take(cells if isinstance(cells, np.ndarray) or library_of(cells) else as_array(cells), places)
