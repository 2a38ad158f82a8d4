"""The users, items, weights and order in time of any table of interactions."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from embedgpu.core.time_units import refuse_mixed_units
from embedgpu.errors import DataError
from embedgpu.recommend.forms import MAY_BE_MATRIX, as_table
from embedgpu.recommend.roles import ROLES, TableReading
from embedgpu.recommend.times import Times, moments_of, order_in_time, read_times
from embedgpu.system.threads import ordered_map
from embedgpu.tabular.ids import IdColumn, Ids
from embedgpu.tabular.layout import Format
from embedgpu.tabular.names import are_unnamed, plain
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

    ids: dict[str, IdColumn]  # By role.
    weights: np.ndarray
    places: np.ndarray  # In the table.
    times: Times

    @classmethod
    def joined(cls, parts: Sequence["Events"]) -> "Events":
        """Those of several files, which have as many columns of times, and of the same kinds."""
        if len(parts) == 1:
            return parts[0]
        return cls(
            {role: IdColumn.joined([part.ids[role] for part in parts]) for role in parts[0].ids},
            np.concatenate([part.weights for part in parts]),
            np.concatenate([part.places for part in parts]),
            list(map(np.concatenate, zip(*(part.times for part in parts), strict=True))),
        ).in_order()

    @property
    def moments(self) -> np.ndarray:
        return moments_of(self.times, len(self.weights))

    def in_order(self) -> "Events":
        order = order_in_time(self.times)
        ids = {role: column.take(order) for role, column in self.ids.items()}
        return Events(ids, self.weights[order], self.places[order], [values[order] for values in self.times])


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
        places = np.arange(len(next(iter(ids.values()))), dtype=np.int32)
        are_all_rows = True  # Then no column need be copied.
        for role in chosen.ids:
            if ids[role].holds_lists(keeps_tuples=True):  # A tuple is one id.
                column, bounds = ids[role].items(keeps_tuples=True)
                rows = np.repeat(np.arange(len(places)), np.diff(bounds))
                ids = {name: each.take(rows) for name, each in ids.items()} | {role: column}
                places, are_all_rows = places[rows], False
        factorized = dict(
            zip(ids, ordered_map(lambda column: column.factorized(), ids.values(), len(ids)), strict=True)
        )
        gaps = np.zeros(len(places), bool)
        for cells, codes in factorized.values():
            if (are_gaps := cells.gaps()).any():
                gaps |= are_gaps[codes]
        coded = {role: IdColumn(cells.ids(), codes) for role, (cells, codes) in factorized.items()}
        if gaps.any():
            log.warning(f"skipped {gaps.sum():,} of {len(gaps):,} rows that lack a user or an item")
            coded = {role: column.take(~gaps) for role, column in coded.items()}
            places, are_all_rows = places[~gaps], False
        kept = slice(None) if are_all_rows else places
        times = _times_of([columns[name].take(kept) for name in chosen.times], reading)
        weights = np.ones(len(places), np.float32)
        if chosen.weight is not None:
            weights = _weights(columns[chosen.weight].take(kept))
        events = Events(coded, weights, places, times).in_order()
        if events.times:
            refuse_mixed_units(events.times[0])
        return events


@contextlib.contextmanager
def opened(data: Any, reading: TableReading, users: Ids | None = None) -> Iterator[EventTable]:
    """Open interactions of any form but a sparse matrix. `users` are those that the caller expects."""
    source, of_source = as_table(data, reading, users)
    with open_table(source, of_source.expected, reading.layout) as table:
        yield EventTable(table, of_source)


def _times_of(columns: Sequence["Column"], reading: TableReading) -> Times:
    try:
        return read_times(columns, reading.time_format or reading.remembered_format)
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
