"""The users, items, weights and order in time of any table of interactions."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from embedgpu.errors import DataError
from embedgpu.recommend.forms import MAY_BE_MATRIX, as_table
from embedgpu.recommend.ids import Ids
from embedgpu.recommend.roles import ROLES, TableReading, are_unnamed
from embedgpu.tabular.layout import Format
from embedgpu.tabular.names import plain
from embedgpu.tabular.opening import open_table

if TYPE_CHECKING:
    from embedgpu.tabular.columns import Column
    from embedgpu.tabular.table import Table

log = logging.getLogger("embedgpu.data")
_MOST_RATINGS = 10  # Different ones on a scale.


def as_weights(values: Any) -> np.ndarray:
    """Finite float32."""
    try:
        if np.iscomplexobj(values):
            raise TypeError("they are complex")
        with np.errstate(over="ignore"):
            weights = np.asarray(values, np.float32)
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"The weights must be numbers: {error}") from error
    is_finite = np.isfinite(weights)
    if not is_finite.all():
        raise DataError(f"A weight is {weights[~is_finite][0]}, and all must be finite.")
    return weights


def order_in_time(times: Sequence["Column"], time_format: str = "") -> np.ndarray:
    """The rows' places, sorted by the first column, then by the next, and then as they stand."""
    order = np.arange(len(times[0]))
    for column in reversed(times):
        values = column.times(time_format if column is times[0] else "")
        order = order[np.argsort(values[order], kind="stable")]
    return order


def _refuse_matrix(users: "Column", items: "Column", width: int) -> None:
    """For unnamed columns. Those of a matrix hold fractions, or repeat zeros and ratings."""
    try:
        if any(isinstance(cell, str) for column in (users, items) for cell in column.take(slice(1)).ids()):
            return
        pairs = np.stack([users.numbers(), items.numbers()], axis=1)
    except DataError:
        return
    pairs = np.nan_to_num(pairs)
    has_fractions = (pairs != np.floor(pairs)).any(axis=0).all()
    are_weights = (pairs == 0).sum() >= pairs.size / 5 or (width > 2 and len(np.unique(pairs)) <= _MOST_RATINGS)
    is_repetitive = are_weights and len(np.unique(pairs, axis=0)) <= len(pairs) / 2
    if len(pairs) and (width > len(ROLES) or has_fractions or is_repetitive):
        raise DataError(MAY_BE_MATRIX)


class Chosen(NamedTuple):
    """The names of the columns that are read."""

    ids: dict[str, Any]  # By role.
    weight: Any
    times: list[Any]

    @property
    def names(self) -> list[Any]:
        return [*self.ids.values(), *([] if self.weight is None else [self.weight]), *self.times]


class Events(NamedTuple):
    """A table's rows, in order of time if they have one. Those that lack a user or an item are left out."""

    ids: dict[str, np.ndarray]  # By role.
    weights: np.ndarray
    places: np.ndarray  # In the table.


class EventTable(NamedTuple):
    """An open table of interactions, and how to read it."""

    table: "Table"
    reading: TableReading

    def has(self, role: str) -> bool:
        return self.reading.find(role, self.table.names) is not None

    def choose(self, roles: Sequence[str] = ROLES[:2], *, with_times: bool = False) -> Chosen:
        names, reading = list(self.table.names), self.reading
        times = reading.find_times(names) if with_times else []
        if with_times and reading.time_format and not times:
            raise DataError("time_format= is given, but no column of times was found. Name it with time=.")
        return Chosen(reading.find_ids(roles, names), reading.find("weight", names), times)

    def unused(self, chosen: Chosen) -> list[Any]:
        used = set(map(plain, chosen.names))
        return [name for name in self.table.names if plain(name) not in used]

    def events(self, chosen: Chosen, columns: Mapping[Any, "Column"] | None = None) -> Events:
        """Read the chosen columns, unless they are among `columns`."""
        table, reading = self
        columns = columns or table.read(chosen.names)
        ids = {role: columns[name] for role, name in chosen.ids.items()}
        is_by_place = are_unnamed(table.names) and not chosen.ids.keys() <= reading.columns.keys()
        if is_by_place and len(ids) == 2 and table.format is Format.FRAME:
            _refuse_matrix(ids["user"], ids["item"], len(table.names))
        places = np.arange(len(next(iter(ids.values()))))
        for role in chosen.ids:
            column, bounds = ids[role].items(keeps_tuples=True)  # A tuple is one id.
            if column is not ids[role]:
                rows = np.repeat(np.arange(len(places)), np.diff(bounds))
                ids = {name: each.take(rows) for name, each in ids.items()} | {role: column}
                places = places[rows]
        gaps = np.any([column.gaps() for column in ids.values()], axis=0)
        if gaps.any():
            log.warning(f"skipped {gaps.sum():,} of {len(gaps):,} rows that lack a user or an item")
        kept = np.flatnonzero(~gaps)
        if chosen.times:
            kept = kept[_order_of([columns[name].take(places[kept]) for name in chosen.times], reading)]
        places = places[kept]
        weights = np.ones(len(kept), np.float32)
        if chosen.weight is not None:
            weights = _weights(columns[chosen.weight].take(places))
        return Events({role: column.ids()[kept] for role, column in ids.items()}, weights, places)


@contextlib.contextmanager
def opened(data: Any, reading: TableReading, users: Ids | None = None) -> Iterator[EventTable]:
    """Open interactions of any form but a sparse matrix. `users` are those that the caller expects."""
    source, of_source = as_table(data, reading, users)
    with open_table(source, of_source.expected, reading.layout) as table:
        yield EventTable(table, of_source)


def _order_of(times: Sequence["Column"], reading: TableReading) -> np.ndarray:
    try:
        return order_in_time(times, reading.time_format)
    except DataError as error:
        if "time" in reading.columns:
            raise
        raise DataError(f"{error} To ignore the column, give time=False.") from error


def _weights(column: "Column") -> np.ndarray:
    try:
        numbers = column.numbers()
    except DataError as error:
        raise DataError(f"The weights must be numbers. {error}") from error
    is_sound = np.abs(numbers) <= np.finfo(np.float32).max
    if not is_sound.all():
        raise column.fault(int(is_sound.argmin()), "but the weights must be finite numbers.")
    return numbers.astype(np.float32)
