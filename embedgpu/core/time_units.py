"""Times that are plain numbers, which may count seconds since 1970 or some finer unit."""

import bisect
from fractions import Fraction

import numpy as np

from embedgpu.errors import DataError

_TICKS_IN_A_SECOND = 1, 10**3, 10**6, 10**9
_EARLIEST, _LATEST = 3e8, 5e9  # Seconds since 1970, for the years from 1979 to 2128.


def _ticks_in_a_second(time: float) -> int | None:
    return next((ticks for ticks in _TICKS_IN_A_SECOND if _EARLIEST <= time / ticks < _LATEST), None)


def ratio_of_units(time: float, other: float) -> Fraction | None:
    """What turns one table's times into another's, given a usual time of each. It is None if nothing does.

    A time since 1970 shows its unit by its size. Other numbers, such as 20260314 or a count of steps, are taken to
    have the same unit as each other, and as a time since 1970 only if they are about as large.
    """
    ticks, other_ticks = _ticks_in_a_second(time), _ticks_in_a_second(other)
    if ticks and other_ticks:
        return Fraction(other_ticks, ticks)
    if (ticks or other_ticks) and max(abs(time), abs(other)) > 10 * min(abs(time), abs(other)):
        return None
    return Fraction(1)


def refuse_mixed_units(values: np.ndarray) -> None:
    """Sorted times since 1970 leap from one unit to the next, where a mere count passes through the sizes between."""
    if values.dtype.kind in "Mm":
        return
    for ticks in _TICKS_IN_A_SECOND:
        leap = bisect.bisect_left(values, _LATEST * ticks)
        if 0 < leap < len(values):
            before, after = values[leap - 1], values[leap]
            if _ticks_in_a_second(float(before)) and _ticks_in_a_second(float(after)):
                raise DataError(
                    f"The times {before} and {after} seem to count from 1970 in different units, such as seconds and "
                    "milliseconds. Give all rows the same unit."
                )
