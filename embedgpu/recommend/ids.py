"""Users' and items' ids, and the numbers of their rows."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from embedgpu.errors import DataError


def as_column(values: Any) -> np.ndarray:
    """Numbers stay an array of numbers. Anything else becomes objects, so that the ids 7 and "7" stay apart."""
    if hasattr(values, "__array__") and (array := np.asarray(values)).ndim == 1 and array.dtype.kind in "iuf":
        return array
    listed = values.to_pylist() if hasattr(values, "to_pylist") else list(values)
    if set(map(type, listed)) <= {int} and max(map(abs, listed), default=0) < 2**63:
        return np.array(listed, np.int64)
    return np.fromiter(listed, object, len(listed))


class Ids:
    """Those of a table, in the order of their first rows."""

    def __init__(self, names: np.ndarray) -> None:
        self.names = names

    def __len__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def _numbers(self) -> dict[Any, int]:
        return {name: number for number, name in enumerate(self.names.tolist())}

    def __contains__(self, name: Any) -> bool:
        return name in self._numbers

    def find(self, names: np.ndarray) -> np.ndarray:
        """-1 for those that are unknown."""
        numbers = self._numbers
        return np.fromiter((numbers.get(name, -1) for name in names.tolist()), np.int64, len(names))

    def numbers_of(self, names: Iterable[Any], what: str) -> np.ndarray:
        numbers = self.find(names := as_column(names))
        if (numbers < 0).any():
            raise IndexError(f"The model does not know the {what} {names.tolist()[numbers.argmin()]!r}.")
        return numbers

    def names_of(self, numbers: np.ndarray) -> np.ndarray:
        """The number -1 gives None, or among whole numbers -1."""
        has_gaps = (numbers < 0).any()
        kind = self.names.dtype if self.names.dtype.kind == "i" or not has_gaps else object
        found = self.names[numbers].astype(kind)
        if has_gaps:
            found[numbers < 0] = None if kind is object else -1
        return found

    def grown(self, names: np.ndarray) -> "Ids":
        return Ids(as_column(list(dict.fromkeys([*self.names.tolist(), *names.tolist()]))))

    def stored(self) -> list[Any] | int:
        return [name.item() if isinstance(name, np.generic) else name for name in self.names.tolist()]

    @staticmethod
    def restored(stored: list[Any] | int) -> "Ids":
        return Places(np.arange(stored)) if isinstance(stored, int) else Ids(as_column(stored))


class Places(Ids):
    """Those of a matrix, which are the numbers of its rows or columns."""

    def __contains__(self, name: Any) -> bool:
        return isinstance(name, int | np.integer) and 0 <= int(name) < len(self)

    def find(self, names: np.ndarray) -> np.ndarray:
        if names.dtype.kind not in "iu":
            return super().find(names)
        return np.where((names >= 0) & (names < len(self)), names.astype(np.int64), -1)

    def names_of(self, numbers: np.ndarray) -> np.ndarray:
        return numbers.astype(np.int32)

    def grown(self, names: np.ndarray) -> "Ids":
        if len(names) and (names.dtype.kind not in "iu" or names.min() < 0):
            raise DataError("This model was fitted on a matrix, so an item is the number of its column.")
        return Places(np.arange(max(len(self), names.max(initial=-1) + 1)))

    def stored(self) -> int:
        return len(self)
