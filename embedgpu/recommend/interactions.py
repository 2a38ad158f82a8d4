"""Who had which items, and when, from a matrix, a table, or the tables in a folder."""

import logging
import os
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from embedgpu.core.time_units import ratio_of_units
from embedgpu.errors import DataError
from embedgpu.recommend.events import Events, as_weights, opened
from embedgpu.recommend.histories import Histories
from embedgpu.recommend.roles import TableReading
from embedgpu.recommend.times import as_numbers, usual_time
from embedgpu.system import folders
from embedgpu.system.threads import available_cores, ordered_map
from embedgpu.tabular.ids import Ids, Places
from embedgpu.tabular.names import are_unnamed

log = logging.getLogger("embedgpu.data")


def as_matrix(matrix: Any) -> Any:
    """A copy of a sparse matrix, in which an item stands once in a row and no weight is 0."""
    if matrix.ndim > 2:
        raise DataError(f"A matrix has two dimensions, and this one has {matrix.ndim}.")
    if matrix.ndim == 1:
        matrix = matrix.reshape(1, -1)
    if matrix.format == "csr" and matrix.has_canonical_format and as_weights(matrix.data).all():
        return sparse.csr_array(matrix, dtype=np.float32, copy=True)
    entries = matrix.tocoo()
    weights = as_weights(entries.data)
    summed = sparse.csr_array((weights, (entries.row, entries.col)), entries.shape)
    summed.sum_duplicates()
    if (weights < 0).any():  # Where a dislike cancels a purchase, the user still has the item.
        dislikes = sparse.csr_array((weights.clip(max=0), (entries.row, entries.col)), entries.shape)
        dislikes.sum_duplicates()
        summed.data = np.where(summed.data == 0, dislikes.data, summed.data)
    summed.data = as_weights(summed.data)
    summed.eliminate_zeros()
    return summed


def matrix_of(rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, shape: tuple[int, int]) -> Any:
    """Pairs with a negative number are left out."""
    known = (rows >= 0) & (columns >= 0)
    return as_matrix(sparse.coo_array((weights[known], (rows[known], columns[known])), shape))


class Columns(NamedTuple):
    """How a table was read. A model remembers it for later tables."""

    names: dict[str, str]  # Of its users, items and weights, by role. An empty one says that no column has it.
    times: list[str]
    time_format: str

    def recalled_by(self, reading: TableReading) -> TableReading:
        return replace(reading, remembered=self.names, remembered_times=self.times, remembered_format=self.time_format)


NO_COLUMNS = Columns({}, [], "")


class _File(NamedTuple):
    events: Events
    columns: Columns
    unused: list[Any]

    @classmethod
    def read(cls, data: Any, reading: TableReading, expected_users: Ids | None, *, with_times: bool) -> "_File":
        with opened(data, reading, expected_users) as source:
            chosen = source.choose(with_times=with_times)
            events = source.events(chosen)
        columns = Columns({}, [], reading.time_format)
        if not are_unnamed(source.table.names):
            names = chosen.ids | {"weight": "" if reading.columns.get("weight") is False else chosen.weight}
            columns = columns._replace(names={role: name for role, name in names.items() if type(name) is str})
            columns = columns._replace(times=chosen.times if all(type(name) is str for name in chosen.times) else [])
        return cls(events, columns, source.unused(chosen))

    @property
    def kinds(self) -> tuple[bool, list[bool]]:
        """What the files of a folder must share: whether they have weights, and which of their times are dates."""
        return bool(self.columns.names.get("weight")), [values.dtype.kind in "Mm" for values in self.events.times]

    def counts_time_like(self, other: "_File") -> bool:
        """Dates carry their unit, but numbers do not."""
        if not (self.events.times and len(self.events.weights)) or self.events.times[0].dtype.kind in "Mm":
            return True
        return ratio_of_units(usual_time(self.events.times[0]), usual_time(other.events.times[0])) == 1


def _read_folder(path: Any, reading: TableReading, *, with_times: bool) -> _File:
    listing = folders.list_files(path)
    paths = [file.path for file in listing.files]
    if listing.passed_over:
        log.info(f"passed over {folders.describe(listing.passed_over)}")

    def read(path: str) -> _File:
        try:
            return _File.read(path, reading, None, with_times=with_times)
        except DataError as error:
            raise error if path in str(error) else DataError(f"In '{path}': {error}") from None

    files = dict(zip(paths, ordered_map(read, paths, available_cores()), strict=True))
    filled = {path: file for path, file in files.items() if len(file.events.weights)} or files
    (first_path, first), *others = filled.items()
    for other_path, other in others:
        if other.kinds != first.kinds:
            raise DataError(f"'{first_path}' and '{other_path}' differ in their columns of times or of weights.")
        if not other.counts_time_like(first):
            raise DataError(f"'{first_path}' and '{other_path}' count time in different ways. Give both the same unit.")
    return first._replace(events=Events.joined([file.events for file in filled.values()]))


class Interactions(NamedTuple):
    """Rows, in order of time if they have one."""

    users: Ids
    items: Ids
    owners: np.ndarray  # Each row's number among the users,
    owned: np.ndarray  # and among the items.
    weights: np.ndarray
    moments: np.ndarray  # See `moments_of`.
    times: np.ndarray | None  # The values of the first column of times.
    columns: Columns

    @classmethod
    def of(
        cls, data: Any, reading: TableReading, expected_users: Ids | None = None, *, with_times: bool = True
    ) -> "Interactions":
        """`expected_users` help to tell a dictionary by user from one of columns."""
        if sparse.issparse(data):
            if NO_COLUMNS.recalled_by(reading) != NO_COLUMNS.recalled_by(TableReading()):
                raise DataError("A matrix has no columns to name: its rows are users, and its columns items.")
            matrix = as_matrix(data)
            rows, (of_rows, of_columns) = (
                Histories.of_matrix(matrix),
                (Places(np.arange(size)) for size in matrix.shape),
            )
            return cls(of_rows, of_columns, rows.owners, rows.items, rows.weights, rows.moments, None, NO_COLUMNS)
        if isinstance(data, str | os.PathLike) and folders.is_tree(data):
            events, columns, unused = _read_folder(data, reading, with_times=with_times)
        else:
            events, columns, unused = _File.read(data, reading, expected_users, with_times=with_times)
        if unused and expected_users is None:
            log.info(f"the columns {', '.join(map(repr, unused))} are not used; weight= and time= can name one")
        numbered = ordered_map(lambda role: events.ids[role].numbered(), ("user", "item"), threads=2)
        (users, owners), (items, owned) = numbered
        times = events.times[0] if events.times else None
        return cls(users, items, owners, owned, events.weights, events.moments, times, columns)

    def latest_times(self, user_count: int) -> np.ndarray | None:
        """Each user's, as a number. It is -inf for one without rows."""
        if self.times is None:
            return None
        last_rows, latest = np.full(user_count, -1, np.int32), np.full(user_count, -np.inf)
        np.maximum.at(last_rows, self.owners, np.arange(len(self.owners), dtype=np.int32))
        latest[last_rows >= 0] = as_numbers(self.times[last_rows[last_rows >= 0]])
        return latest

    def numbered_as(self, users: Ids, items: Ids) -> "Interactions":
        """With the numbers that a model gives these ids, or -1."""
        owners, owned = users.find(self.users.names)[self.owners], items.find(self.items.names)[self.owned]
        return self._replace(users=users, items=items, owners=owners, owned=owned)

    def only(self, are_kept: np.ndarray) -> "Interactions":
        rows = {name: getattr(self, name)[are_kept] for name in ("owners", "owned", "weights", "moments")}
        return self._replace(**rows, times=None if self.times is None else self.times[are_kept])

    def histories(self, threads: int = 1) -> Histories:
        rows = self.owners, self.owned, self.weights, self.moments
        return Histories.of_rows(*rows, user_count=len(self.users), threads=threads)
