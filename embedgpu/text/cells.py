"""What Python programs pass as texts and labels: lists, arrays, columns and matrices, with gaps in them."""

import logging
import numbers
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from embedgpu.config.specs import FLOAT32_MAX
from embedgpu.errors import DataError

log = logging.getLogger("embedgpu.data")


def column(values: Any, name: str) -> Iterable[Any]:
    if hasattr(values, "columns"):
        raise DataError(f"{name} is a whole table. Pass one of its columns.")
    if isinstance(values, str | bytes | dict) or not isinstance(values, Iterable):
        raise DataError(f"{name} must be a list, an array or a column, not {type(values).__name__}.")
    return values.to_pylist() if hasattr(values, "to_pylist") else values  # Arrow's elements are wrapped.


def is_missing(value: Any) -> bool:
    """None, NaN, NaT, a masked element and pandas' NA."""
    if value is None or type(value).__name__ in ("NAType", "NaTType", "MaskedConstant"):
        return True
    return isinstance(value, numbers.Number | np.datetime64) and bool(value != value)


def encoded(text: Any) -> bytes:
    if isinstance(text, str):
        try:
            return text.encode(errors="surrogateescape")
        except UnicodeEncodeError:
            return text.encode(errors="surrogatepass")
    if isinstance(text, bytes):
        return text
    if is_missing(text):
        return b""
    raise DataError(
        f"A text must be str or bytes, not {type(text).__name__}: {text!r:.60}. Join its words with spaces."
    )


def spelled(value: Any) -> bytes:
    """A text's bytes. A number, a truth value or a date is spelled as the label that training makes of it."""
    return encoded(value if isinstance(value, Iterable) or is_missing(value) else str(_as_label(value)))


class Items(NamedTuple):
    """Each row's labels, or in labelDoc its documents."""

    rows: list[list[Any]]
    weights: list[list[float]]  # Shaped like `rows`; empty if all are 1.

    @classmethod
    def of(cls, labels: Any, known_labels: int = 0) -> "Items":
        """`known_labels` counts the labels of the model that will read them. Its matrices have no fewer columns."""
        if hasattr(labels, "tocsr"):
            matrix = labels.tocsr(copy=True)
            matrix.sum_duplicates()
            columns, values = matrix.indices.tolist(), matrix.data.tolist()
            spans = pairwise(matrix.indptr.tolist())
            return cls._of_cells([dict(zip(columns[a:b], values[a:b], strict=True)) for a, b in spans])
        cells: Any = column(labels, "labels")
        is_dense = getattr(cells, "ndim", 1) == 2 and not np.ma.is_masked(cells)
        cells = np.asarray(cells) if is_dense else list(cells)
        if _is_indicator(cells, known_labels):
            return cls([np.flatnonzero(row).tolist() for row in cells], [])
        if is_dense and cells.dtype.kind in "iuf" and ((cells == 0).sum(axis=1) > 1).any():
            log.warning(
                "labels is read as rows of labels, although a row repeats the label 0. "
                "If its columns are the labels and its values their weights, pass scipy.sparse.csr_array(labels)"
            )
        return cls._of_cells(cells)

    @classmethod
    def _of_cells(cls, cells: Any) -> "Items":
        weighted = {row: _weighted_labels(cell, row) for row, cell in enumerate(cells) if isinstance(cell, Mapping)}
        rows = [_labels_in(weighted.get(row, cell)) for row, cell in enumerate(cells)]
        if all(weight == 1 for cell in weighted.values() for weight in cell.values()):
            return cls(rows, [])
        return cls(
            rows, [list(weighted[i].values()) if i in weighted else [1] * len(row) for i, row in enumerate(rows)]
        )

    def take(self, which: slice) -> "Items":
        return Items(self.rows[which], self.weights[which])


def _is_indicator(cells: Any, known_labels: int) -> bool:
    """Whether the cells are a 0/1 matrix with a column for each label. Raises if they can be read both ways."""
    is_array = isinstance(cells, np.ndarray)
    if not (len(cells) and all(isinstance(row, list | tuple | np.ndarray) and _is_binary(row) for row in cells)):
        return False
    if (width := len(cells[0])) < 2 or any(len(row) != width for row in cells):
        return False
    if np.asarray(cells).dtype == bool:
        return True
    if width < known_labels:
        return False
    if is_array and width > 2:  # As labels, every row would repeat one.
        return True
    raise DataError(
        "labels could be a 0/1 matrix with a column for each class, or rows of the labels 0 and 1. "
        "For a matrix pass np.array(labels, bool); for rows of labels pass [set(row) for row in labels]."
    )


def _is_binary(row: Any) -> bool:
    if isinstance(row, np.ndarray) and row.dtype != object:
        return row.ndim == 1 and row.dtype.kind in "biuf" and bool(((row == 0) | (row == 1)).all())
    return all(isinstance(value, numbers.Real | np.bool) and value in (0, 1) for value in row)


def _is_label(value: Any) -> bool:
    return len(value) > 0 if isinstance(value, str | bytes) else not is_missing(value)


def _as_label(value: Any) -> Any:
    """A column of integers with a gap in it arrives as floats."""
    return int(value) if isinstance(value, float | np.floating) and value.is_integer() else value


def _weighted_labels(cell: Mapping[Any, Any], row: int) -> dict[Any, float]:
    """As in a sparse matrix, a weight of 0 means that the label is absent."""
    for label, weight in cell.items():
        if not (isinstance(weight, numbers.Real | np.bool) and abs(float(weight)) <= FLOAT32_MAX):
            raise DataError(f"In row {row}, the weight of {label!r:.60} is {weight!r:.60}; it must be a finite number.")
    return {label: float(weight) for label, weight in cell.items() if weight and _is_label(label)}


def _labels_in(cell: Any) -> list[Any]:
    several = not isinstance(cell, str | bytes) and isinstance(cell, Iterable) and cell is not np.ma.masked
    values = (sorted(cell, key=str) if isinstance(cell, set | frozenset) else cell) if several else [cell]
    return [_as_label(each) for each in values if _is_label(each)]
