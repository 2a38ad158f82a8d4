"""Tables in memory: those of pandas, Polars and Arrow, and dictionaries of columns."""

import contextlib
import functools
import sys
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


def _sizes(values: Any) -> np.ndarray:
    if isinstance(values, np.ndarray):
        return np.fromiter(map(sys.getsizeof, values), np.int64, len(values))
    return arrays.row_sizes(values)


class Frame(Table):
    """Its rows count from 0. With `keep_records`, a batch's records are the slice of its rows."""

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

    def _find(self, name: Any) -> FieldPath | None:
        path = find_path(name, self.names, lambda position: getattr(self._stored_at(position), "type", None))
        if path is not None and path.steps and isinstance(path.steps[-1], str):
            cells = follow(self._stored_at(path.position), path.steps)
            if Column(cells, name, self.origin, np.arange(len(cells))).nulls().all():
                return None  # No row has that key.
        return path

    def has(self, name: Any) -> bool:
        return super().has(name) or self._find(name) is not None

    def _paths(self, names: Sequence[Any]) -> dict[Any, FieldPath]:
        paths = {name: self._find(name) or FieldPath(self._position(name)) for name in names}
        lengths = {name: len(self._stored_at(path.position)) for name, path in paths.items()}
        if len(set(lengths.values())) > 1:
            listing = ", ".join(f"{name!r} has {length:,}" for name, length in lengths.items())
            raise DataError(f"A table's columns must be equally long, but {listing} rows.")
        return paths

    def _columns_of(self, paths: Mapping[Any, FieldPath], rows: slice) -> dict[Any, Column]:
        columns = {}
        for name, path in paths.items():
            cells = follow(self._stored_at(path.position)[rows], path.steps)
            columns[name] = Column(cells, name, self.origin, rows.start + np.arange(len(cells)))
        return columns

    def loaders(self, names: Sequence[Any], size: int = BATCH_SIZE, keep_records: bool = False) -> Iterator[Loader]:
        paths = self._paths(names)
        sizes = np.sum([_sizes(self._stored_at(path.position)) for path in paths.values()], axis=0)

        def load(rows: slice) -> Batch:
            places = np.arange(rows.start, rows.stop)
            return Batch(self._columns_of(paths, rows), places, int(sizes[rows].sum()), rows if keep_records else None)

        return (functools.partial(load, rows) for rows in arrays.bounded_slices(sizes, size))

    def read(self, names: Sequence[Any]) -> dict[Any, Column]:
        return self._columns_of(self._paths(names), slice(0, None))
