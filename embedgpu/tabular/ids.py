"""The ids of users, items or entities, and the numbers of their rows."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from embedgpu.core.counting import first_places
from embedgpu.errors import DataError


class UnknownIdError(DataError, IndexError):
    """The model lacks an id. `implicit` raises an `IndexError` for that."""


def as_array(values: Iterable[Any]) -> np.ndarray:
    """Whole numbers as int64 if they fit. Anything else becomes objects, so that the ids 7 and "7" stay apart."""
    listed = list(values)
    if set(map(type, listed)) <= {int} and max(map(abs, listed), default=0) < 2**63:
        return np.array(listed, np.int64)
    return np.fromiter(listed, object, len(listed))


def read_ids(values: Any, name: str) -> np.ndarray:
    """The ids of a list, an array or a column, as a table's would be read. A gap is None. `name` is for messages."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu" and not np.ma.is_masked(values):
        return values
    if isinstance(values, list) and set(map(type, values)) <= {int, str}:  # The usual call then needs no pyarrow.
        return as_array(values)
    from embedgpu.tabular.frames import as_column

    column = as_column(values, name)
    ids, gaps = column.ids(), column.gaps()
    if gaps.any():
        ids = ids.astype(object)
        ids[gaps] = None
    return ids


def _spelling(name: Any) -> str:
    return name.decode(errors="surrogateescape") if isinstance(name, bytes) else str(name)


class Ids:
    """Those of a table, in the order of their first rows.

    An id also finds the one that is spelled like it, since the 7 of a table is "7" in a URL or in the keys of JSON.
    """

    def __init__(self, names: np.ndarray) -> None:
        self.names = names

    @staticmethod
    def distinct(names: np.ndarray) -> "Ids":
        if names.dtype.kind == "i":
            return Ids(names[np.sort(np.unique(names, return_index=True)[1])].astype(np.int64))
        return Ids(as_array(dict.fromkeys(names.tolist())))

    @staticmethod
    def with_numbers(names: np.ndarray) -> tuple["Ids", np.ndarray]:
        """The distinct ones, and the number of each name among those."""
        if names.dtype.kind == "i":
            _, firsts, places = np.unique(names, return_index=True, return_inverse=True)
            order, numbers = np.argsort(firsts), np.empty_like(firsts)
            numbers[order] = np.arange(len(order))
            return Ids(names[firsts[order]].astype(np.int64)), numbers[places]
        seen: dict[Any, int] = {}
        numbers = np.array([seen.setdefault(name, len(seen)) for name in names.tolist()], np.int64)
        return Ids(as_array(seen)), numbers

    def __len__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def _numbers(self) -> dict[Any, int]:
        return {name: number for number, name in enumerate(self.names.tolist())}

    @functools.cached_property
    def _numbers_by_spelling(self) -> dict[str, int]:
        return {_spelling(name): number for number, name in enumerate(self.names.tolist())}

    @functools.cached_property
    def kinds(self) -> set[type]:
        return set(map(type, self.names)) if self.names.dtype == object else {int}

    @functools.cached_property
    def are_places(self) -> bool:
        """Whether each id is the number of its own row."""
        return self.names.dtype.kind == "i" and np.array_equal(self.names, np.arange(len(self)))

    def _number_of(self, name: Any) -> int:
        number = self._numbers.get(name)
        if number is not None:
            return number
        if name is None or self.kinds == {type(name)}:
            return -1
        return self._numbers_by_spelling.get(_spelling(name), -1)

    def __contains__(self, name: Any) -> bool:
        try:
            return self._number_of(name) >= 0
        except TypeError:  # A list is no id.
            return False

    def find(self, names: np.ndarray) -> np.ndarray:
        """The numbers of these ids, with -1 for those that are unknown."""
        numbers = np.fromiter(map(self._numbers.get, names.tolist(), itertools.repeat(-1)), np.int64, len(names))
        missed = np.flatnonzero(numbers < 0)
        numbers[missed] = list(map(self._number_of, names[missed].tolist()))
        return numbers

    def numbers_of(self, names: np.ndarray, role: str) -> np.ndarray:
        """Like `find`, but an unknown id is an error."""
        numbers = self.find(names)
        if (numbers < 0).any():
            raise UnknownIdError(f"The model does not know the {role} {names.tolist()[numbers.argmin()]!r}.")
        return numbers

    def names_of(self, numbers: np.ndarray) -> np.ndarray:
        """The number -1 gives None, or among whole numbers -1."""
        has_gaps = (numbers < 0).any()
        kind = self.names.dtype if self.names.dtype.kind == "i" or not has_gaps else object
        found = self.names[numbers].astype(kind)
        if has_gaps:
            found[numbers < 0] = None if kind is object else -1
        return found

    def require_within(self, size: int, role: str, places: str, needed: np.ndarray | None = None) -> None:
        """Raise unless every id, or every `needed` one, is the number of one of `size` rows or columns."""
        names = self.names if needed is None else self.names[needed]
        if names.dtype.kind != "i" or names.min(initial=0) < 0:
            raise DataError(
                f"The model's {role}s are not numbered, so it is unclear which of the {places} is whose. "
                f"Give a table or a dictionary with their ids."
            )
        if names.max(initial=-1) >= size:
            raise DataError(
                f"There are {size:,} {places}, numbered from 0, and the model has the {role} {names.max()}. "
                f"Give one for each number, or give a table or a dictionary with the {role}s' ids."
            )

    def grown(self, names: np.ndarray) -> "Ids":
        """With those of the names that are new."""
        new = dict.fromkeys(names[self.find(names) < 0].tolist())
        return Ids(as_array([*self.names.tolist(), *new])) if new else self

    def stored(self) -> list[Any] | int:
        if self.names.dtype != object:
            return self.names.tolist()
        return [name.item() if isinstance(name, np.generic) else name for name in self.names.tolist()]

    @staticmethod
    def restored(stored: list[Any] | int) -> "Ids":
        return Places(np.arange(stored)) if isinstance(stored, int) else Ids(as_array(stored))


class Places(Ids):
    """Those of a matrix, which are the numbers of its rows or columns."""

    def find(self, names: np.ndarray) -> np.ndarray:
        if names.dtype.kind not in "iu":
            return super().find(names)
        return np.where((names >= 0) & (names < len(self)), names.astype(np.int64), -1)

    def names_of(self, numbers: np.ndarray) -> np.ndarray:
        return numbers.astype(np.int32)

    def grown(self, names: np.ndarray) -> "Ids":
        new = as_array(names[self.find(names) < 0].tolist())
        if len(new) and (new.dtype.kind != "i" or new.min() < 0):
            raise DataError("This model was fitted on a matrix, so an id is the number of a row or a column.")
        return Places(np.arange(max(len(self), new.max(initial=-1) + 1)))

    def stored(self) -> int:
        return len(self)


class IdColumn(NamedTuple):
    """The ids of many rows. Row i has names[codes[i]]."""

    names: np.ndarray
    codes: np.ndarray

    @classmethod
    def joined(cls, parts: list["IdColumn"]) -> "IdColumn":
        """Those of several files. One may have read the id 7 as a number, and another as a text."""
        names = [part.names.tolist() for part in parts]
        if any(isinstance(name, str) for own in names for name in own):
            names = [[str(name) if type(name) is int else name for name in own] for own in names]
        firsts = np.cumsum([0, *map(len, names)])
        codes = np.concatenate([part.codes + first for part, first in zip(parts, firsts.tolist(), strict=False)])
        return cls(as_array(name for own in names for name in own), codes)

    @property
    def values(self) -> np.ndarray:
        return self.names[self.codes]

    def take(self, rows: np.ndarray | slice) -> "IdColumn":
        return IdColumn(self.names, self.codes[rows])

    def used(self) -> np.ndarray:
        """The codes that stand, in the order of their first rows."""
        firsts = first_places(self.codes, len(self.names))
        return np.argsort(firsts, kind="stable")[: np.count_nonzero(firsts < len(self.codes))]

    def numbered(self) -> tuple[Ids, np.ndarray]:
        """The distinct ids, and each row's number among them."""
        used = self.used()
        ids, numbers = Ids.distinct(self.names[used]), np.zeros(len(self.names), np.int32)
        numbers[used] = np.arange(len(used)) if len(ids) == len(used) else ids.find(self.names[used])
        return ids, numbers[self.codes]
