"""The ids that users give to documents and queries."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from embedgpu.errors import DataError
from embedgpu.tabular.cells import as_id, cells_of, is_gap


def key_of(given: Any) -> str:
    """What an id is compared by. A file cannot always tell 12 from "12", so those are the same id."""
    return given if type(given) is str else str(as_id(given))


def checked_ids(ids: Any, noun: str) -> list[Any]:
    """Distinct ids as Python values. `noun` says what has them."""
    checked: dict[str, Any] = {}
    for place, given in enumerate(cells_of(ids, "ids")):
        if is_gap(given):
            raise DataError(f"Every {noun} needs an id, but number {place + 1:,} has none.")
        if isinstance(given, Iterable) and not isinstance(given, str):
            raise DataError(f"An id must be a string or a number, not {type(given).__name__}: {given!r:.60}.")
        value = as_id(given)
        value = value.item() if isinstance(value, np.generic) else value
        if key_of(value) in checked:
            raise DataError(f"More than one {noun} has the id {value!r}.")
        checked[key_of(value)] = value
    return list(checked.values())
