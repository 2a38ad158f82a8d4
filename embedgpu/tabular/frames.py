"""Tables in memory: those of pandas, Polars and Arrow, and dictionaries of columns."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from embedgpu.errors import DataError
from embedgpu.tabular import arrays
from embedgpu.tabular.cells import cells_of, is_arrow_column, library_of
from embedgpu.tabular.columns import Column
from embedgpu.tabular.fields import FieldPath, find_path, follow
from embedgpu.tabular.layout import Format
from embedgpu.tabular.origin import TableOrigin
from embedgpu.tabular.table import BATCH_SIZE, Batch, Loader, Table

_IN_MEMORY = TableOrigin("the table", "Row")
# pandas marks a gap among strings with the float NaN. Arrow refuses any other float there.
_PLAIN_TYPES = ({float}, pa.float64()), ({int, np.int64}, pa.int64()), ({str, float}, pa.large_string())


def _typed(cells: np.ndarray) -> Any:
    """Objects that are all strings, all integers or all floats, as Arrow's array, which is far quicker to read."""
    kinds = set(map(type, cells)) - {type(None)}
    for plain_kinds, kind in _PLAIN_TYPES:
        if kinds and kinds <= plain_kinds:
            with contextlib.suppress(pa.ArrowException, UnicodeError, OverflowError):
                return pa.array(cells, kind, from_pandas=True)
    return cells


def _stored(values: Any, name: Any) -> Any:
    """A column's array of Arrow's if it has one type, and otherwise its Python objects, which lose nothing."""
    dtype = getattr(values, "dtype", None)
    if is_arrow_column(values):
        return arrays.as_arrow(values)
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biufMm":
        native = np.ma.getdata(values).astype(values.dtype.newbyteorder("="), copy=False)
        try:
            return pa.array(native, mask=np.ma.getmaskarray(values) | (native != native))
        except pa.ArrowException:  # Arrow lacks some of NumPy's units of time.
            pass
    elif library_of(values) == "pandas" and dtype is not None and str(dtype) != "object":
        try:
            return arrays.as_arrow(values)
        except (pa.ArrowException, TypeError, ValueError, OverflowError):  # Sparse, or categories of several types.
            pass
    if isinstance(values, np.ndarray) and values.dtype.kind in "US":
        values = values.tolist()
    return _typed(np.fromiter(cells_of(values, f"The column {name!r}"), object))


def as_column(values: Any, name: Any) -> Column:
    """A list, an array, or a column of pandas', Polars' or Arrow's. `name` is for messages."""
    cells = follow(_stored(values, name), ())
    return Column(cells, name, _IN_MEMORY, np.arange(len(cells)))


class Frame(Table):
    """It is in memory already, so it is one batch, without records. Its rows count from 0."""

    format = Format.FRAME
    origin = _IN_MEMORY

    def __init__(self, frame: Any) -> None:
        library = library_of(frame)
        if isinstance(frame, Mapping):
            self.names, self._columns = list(frame), list(frame.values())
        elif library == "pandas":
            self.names, self._columns = list(frame.columns), [column for _, column in frame.items()]
        elif library == "polars":
            frame = frame.collect() if hasattr(frame, "collect") else frame
            self.names, self._columns = frame.columns, frame.get_columns()
        elif isinstance(frame, np.ndarray):
            self.names = list(frame.dtype.names or ())
            self._columns = [frame[name] for name in self.names]
        else:
            frame = pa.table(frame)
            self.names, self._columns = frame.column_names, frame.columns
        self._stored_at = functools.cache(lambda position: _stored(self._columns[position], self.names[position]))

    def _column(self, name: Any) -> Column:
        path = find_path(name, self.names, lambda position: getattr(self._stored_at(position), "type", None))
        path = path or FieldPath(self._position(name))
        cells = follow(self._stored_at(path.position), path.steps)
        column = Column(cells, name, self.origin, np.arange(len(cells)))
        if path.ends_in_key and column.nulls().all():
            raise self._absence(name)
        return column

    def loaders(self, names: Sequence[Any], size: int = BATCH_SIZE, keep_records: bool = False) -> Iterator[Loader]:
        columns = {name: self._column(name) for name in names}
        if len(set(map(len, columns.values()))) > 1:
            listing = ", ".join(f"{name!r} has {len(column):,}" for name, column in columns.items())
            raise DataError(f"A table's columns must be equally long, but {listing} rows.")
        yield lambda: Batch(columns, columns[names[0]].places, size=0)
