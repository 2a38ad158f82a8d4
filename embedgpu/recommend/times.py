"""The order of rows in time. A row's time is one or more columns, with the most significant first."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from embedgpu.tabular.columns import Column

Times = list[np.ndarray]


def read_times(columns: Sequence["Column"], time_format: str = "") -> Times:
    return [column.times(time_format if column is columns[0] else "") for column in columns]


def _stable_order(values: np.ndarray) -> np.ndarray:
    """Where a time and its place fit in 64 bits together, sorting those is ten times as fast as `argsort`."""
    if values.dtype.kind in "iMm" and values.itemsize == 8:
        ticks, place_bits = values.view(np.int64), len(values).bit_length()
        keys = (ticks - ticks.min()).view(np.uint64)
        if values.dtype.kind == "M":  # They are mostly whole seconds, counted in a far finer unit.
            keys //= max(np.uint64(1), np.gcd.reduce(keys))
        if int(keys.max()).bit_length() + place_bits <= 64:
            keys <<= np.uint64(place_bits)
            keys |= np.arange(len(keys), dtype=np.uint64)
            keys.sort()
            keys &= np.uint64((1 << place_bits) - 1)
            return keys.view(np.int64)
    return np.argsort(values, kind="stable")


def order_in_time(times: Times) -> np.ndarray | slice:
    """An index that sorts the rows by the first column, then by the next, and then as they stand."""
    order: np.ndarray | slice = slice(None)
    for column in reversed(times):
        values = column[order]
        if (values[1:] < values[:-1]).any():
            order = _stable_order(values) if isinstance(order, slice) else order[_stable_order(values)]
    return order


def moments_of(times: Times, rows: int) -> np.ndarray:
    """For sorted rows, a number from 1 that grows whenever the time does. Without times it is 0."""
    if not times:
        return np.zeros(rows, np.int32)
    is_later = np.arange(rows) == 0
    for values in times:
        is_later[1:] |= values[1:] != values[:-1]
    return np.cumsum(is_later, dtype=np.int32)


def as_numbers(values: np.ndarray) -> np.ndarray:
    """float64 that can be stored, and compared with another table's. Dates become seconds since 1970."""
    if values.dtype.kind == "M":
        values = values - np.datetime64(0, "s")
    return values / np.timedelta64(1, "s") if values.dtype.kind == "m" else values.astype(np.float64)


def usual_time(values: np.ndarray) -> float:
    """The middle one of sorted times, as a number."""
    return float(as_numbers(values[len(values) // 2 :][:1])[0])
