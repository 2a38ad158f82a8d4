"""Splitting a table for a test: at each user's last row, or at a date."""

import datetime
import numbers
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import sparse

from embedgpu.errors import DataError
from embedgpu.recommend.events import Chosen, Events, EventTable, opened
from embedgpu.recommend.forms import is_of_columns
from embedgpu.recommend.roles import ROLES, TableReading
from embedgpu.recommend.times import order_in_time, read_times
from embedgpu.tabular.cells import library_of
from embedgpu.tabular.ids import as_array
from embedgpu.tabular.names import are_unnamed, positions_of
from embedgpu.tabular.opening import is_frame
from embedgpu.tabular.rows import is_collection, is_pandas

if TYPE_CHECKING:
    from embedgpu.tabular.columns import Column

_SOUNDS_LIKE_TIME = re.compile(
    r"(?i:time|date|stamp|created|updated)|(?<=[a-z])At$"
    r"|(?i:(^|[\W_])(at|on|t|ts|dt|when|day|week|month|year|hour|moment|epoch|step|seq|sequence|position)$)"
)
_DATE = re.compile(r"\s*\d{1,4}([-/.])\d\d?\1\d{2,4}\b")


class _ReadTable(NamedTuple):
    """A table whose rows can be split."""

    table: Any
    source: EventTable
    chosen: Chosen
    columns: Mapping[Any, "Column"]
    rows: Events
    others: list[Any]  # The unused columns that could be read.

    @classmethod
    def of(cls, table: Any, reading: TableReading) -> "_ReadTable":
        table = _rereadable(table, reading)
        with opened(table, reading) as source:
            chosen = source.choose(with_times=True)
            others = [name for name in source.unused(chosen) if len(positions_of(name, source.table.names)) == 1]
            others = list(filter(source.table.can_read, others))
            needs_others = isinstance(table, str | os.PathLike) or not chosen.times
            columns = source.table.read(chosen.names + (others if needs_others else []))
            return cls(table, source, chosen, columns, source.events(chosen, columns), others)

    def split(self, held: np.ndarray) -> tuple[Any, Any]:
        """The rows that are not at these places, and those that are."""
        usable = np.unique(self.rows.places)
        is_held = np.isin(usable, held)
        if not isinstance(self.table, str | os.PathLike):
            return _take(self.table, usable[~is_held]), _take(self.table, usable[is_held])
        in_order = sorted(self.columns, key=lambda name: positions_of(name, self.source.table.names))
        columns = {name: self.columns[name].take(usable) for name in in_order}
        table = _as_arrow(columns, self.chosen, self.source.reading.time_format)
        return table.filter(~is_held), table.filter(is_held)


def hold_out_last(table: Any, **names: Any) -> tuple[Any, Any]:
    """Split a table: each user's last row by time, or without times by place, goes into the second part.

    A user with only one row stays in the first. `names` are the keywords of `Recommender.fit` for columns and files.
    The parts have the table's own form, and those of a file are Arrow tables.
    """
    reading = TableReading.of(names, "hold_out_last")
    read = _ReadTable.of(table, reading)
    places = read.rows.places
    if len(np.unique(places)) < len(places):
        raise DataError("hold_out_last needs a row for each user and item, and some rows hold lists.")
    users = read.rows.ids["user"].numbered()[1]
    held = _last_of_each(users, places)
    if not read.chosen.times and "time" not in reading.columns:
        for name in read.others:
            _refuse_hidden_times(read.source, read.columns[name].take(places), users, places, held)
    return read.split(held)


def hold_out_from(table: Any, start: Any, **names: Any) -> tuple[Any, Any]:
    """Split a table at a time: the rows from `start` on go into the second part.

    `start` is a date, a datetime or a text such as "2024-12-31", in UTC unless it names a zone. A column of numbers
    takes a number. `names` and the parts are as in `hold_out_last`.
    """
    read = _ReadTable.of(table, TableReading.of(names, "hold_out_from"))
    if not read.rows.times:
        raise DataError("hold_out_from needs a column of times. Name it with time=.")
    times = read.rows.times[0]
    is_held = times >= _as_time_like(start, times)
    if is_held.all() or not is_held.any():
        span = f"its times go from {times[0]} to {times[-1]}" if len(times) else "it has no rows"
        raise DataError(f"Splitting the table at {start} would leave one part empty: {span}.")
    return read.split(read.rows.places[is_held])


def _as_time_like(start: Any, times: np.ndarray) -> Any:
    from embedgpu.tabular.frames import as_column

    if times.dtype.kind != "M" and isinstance(start, numbers.Real | np.timedelta64 | datetime.timedelta):
        return start
    (time,) = as_column([start], "start").times(setting="a datetime")
    if isinstance(time, np.datetime64) != (times.dtype.kind == "M"):
        kind = "a date" if times.dtype.kind == "M" else "a number"
        raise DataError(f"The table's times are like {times[:1].tolist()}, so start must be {kind}, not {start!r}.")
    return time


def _rereadable(table: Any, reading: TableReading) -> Any:
    """The table in a form whose rows can be taken after it was read."""
    is_by_user = isinstance(table, Mapping) and not is_of_columns(table, reading)
    is_pivot = is_pandas(table, 2) and table.columns.name is not None and not reading.columns
    if sparse.issparse(table) or (is_pivot and reading.find("item", list(table.columns)) is None):
        raise DataError("A matrix does not say which item came last. Give a table.")
    if is_by_user or (is_pandas(table, 1) and not all(isinstance(cell, tuple) for cell in table)):
        raise DataError("Splitting needs a table with columns named user and item, or user= and item=.")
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
        order = order_in_time(read_times([column]))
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
