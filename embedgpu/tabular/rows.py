"""Data in memory that is not yet a table of columns: rows, records, and pandas' indexes."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from embedgpu.tabular.cells import library_of


def is_collection(value: Any) -> bool:
    """Whether it holds several values. A text is one, and so is an array without dimensions."""
    return isinstance(value, Iterable) and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0


def is_pandas(value: Any, ndim: int) -> bool:
    """Whether it is a Series (1) or a DataFrame (2)."""
    return library_of(value) == "pandas" and hasattr(value, "iloc") and value.ndim == ndim


def with_index_as_columns(frame: Any) -> Any:
    """A DataFrame whose index has become columns, if it has names or holds times."""
    if frame.index.name is None and frame.index.dtype.kind == "M":
        frame = frame.rename_axis("index")
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(levels) if levels else frame


def fields_of(row: Any) -> Mapping[Any, Any] | None:
    """A row's values by their names, if it has any: as a dictionary, a named tuple or a database's row has."""
    if isinstance(row, Mapping):
        return row
    if isinstance(row, tuple | list) and hasattr(row, "__fields__"):  # Spark's.
        return dict(zip(row.__fields__, row, strict=True))
    if hasattr(row, "_fields"):
        return dict(zip(row._fields, row, strict=True))
    if hasattr(row, "keys"):
        return dict(row)
    return None


def columns_of_records(rows: Iterable[Any]) -> dict[Any, Any]:
    records = [fields_of(row) or {} for row in rows]
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}


def columns_of_rows(rows: Any) -> list[Any]:
    """Of an array or a list. There are none unless all rows are equally long."""
    if isinstance(rows, np.ndarray) and rows.ndim == 2:
        return list(np.asarray(rows).T if isinstance(rows, np.matrix) else rows.T)
    widths = {len(row) if isinstance(row, tuple | list | np.ndarray) else 0 for row in rows}
    return [list(column) for column in zip(*rows, strict=True)] if len(widths) == 1 and widths != {0} else []
