"""A column's cells as Python values, and the rules for gaps and for floats that every reader shares."""

import numbers
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from embedgpu.errors import DataError

_WHITE_SPACE = " \t\n\f\r"  # As in Arrow's regular expressions.
_NOT_IN_ARROW = "Object", "Int128", "UInt128"  # Types of Polars'.


def is_missing(value: Any) -> bool:
    """Whether it is None, NaN, NaT, a masked element or pandas' NA."""
    if value is None or type(value).__name__ in ("NAType", "NaTType", "MaskedConstant"):
        return True
    return isinstance(value, numbers.Number | np.datetime64) and bool(value != value)


def is_gap(value: Any) -> bool:
    """Whether it is missing, or a text of nothing but white space."""
    if isinstance(value, str):
        return not value.strip(_WHITE_SPACE)
    return not value.strip(_WHITE_SPACE.encode()) if isinstance(value, bytes) else is_missing(value)


def exact_limit(dtype: Any) -> int:
    """From this whole number on, floats of that type round their neighbours to one value."""
    return 2 ** (np.finfo(dtype).nmant + 1)


def describe_rounding(value: Any) -> str:
    """Why such a float is refused as an id or a label, as the end of a sentence."""
    return (
        f"the float {value}, which is too large to be exact, so different ids may have merged. "
        "Load the column as integers or as text; in pandas, a column with gaps needs dtype='Int64'."
    )


def as_id(value: Any) -> Any:
    """An id or a label. A whole float becomes an integer, since a column of integers with a gap arrives as floats."""
    if not (isinstance(value, float | np.floating) and value.is_integer()):
        return value
    if abs(int(value)) >= exact_limit(type(value)):
        raise DataError(f"An id or a label is {describe_rounding(value)}")
    return int(value)


def library_of(value: Any) -> str:
    """Which of pandas, polars and pyarrow a table or a column is from, or nothing. It imports none of them."""
    packages = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((package for package in packages if package in ("pandas", "polars", "pyarrow")), "")


def is_arrow_column(values: Any) -> bool:
    """Whether it is an array of Arrow's, or a column of pandas' or Polars' that holds one."""
    library = library_of(values)
    if library == "pandas":
        return getattr(getattr(values, "dtype", None), "storage", None) == "pyarrow"
    if library == "polars":
        return isinstance(values, sys.modules["polars"].Series) and str(values.dtype) not in _NOT_IN_ARROW
    if library == "pyarrow":
        return isinstance(values, sys.modules["pyarrow"].Array | sys.modules["pyarrow"].ChunkedArray)
    return False


def cells_of(values: Any, name: str) -> Iterable[Any]:
    """The Python values of a list, an array or a column. `name` is for messages."""
    if hasattr(type(values), "columns"):
        raise DataError(f"{name} is a whole table. Pass one of its columns.")
    if isinstance(values, str | bytes | dict) or not isinstance(values, Iterable):
        raise DataError(f"{name} must be a list, an array or a column, not {type(values).__name__}.")
    if is_arrow_column(values):
        from embedgpu.tabular import arrays

        return arrays.python_values(arrays.decoded(arrays.as_arrow(values)))
    return values.to_pylist() if hasattr(values, "to_pylist") else values  # Arrow's elements are wrapped.
