"""What Python programs pass as texts and labels: lists, arrays, columns and matrices, with gaps in them."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from embedgpu.config.specs import FLOAT32_MAX
from embedgpu.core.lists import Lists, expand_ranges, offsets_of
from embedgpu.errors import DataError
from embedgpu.tabular.cells import as_id, cells_of, is_missing

_SPARSE_SHARE = 0.25  # Of zeros in a matrix. Few sets of labels have one label that is so common.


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
    return encoded(value if isinstance(value, Iterable) or is_missing(value) else str(as_id(value)))


class Items(NamedTuple):
    """Each row's labels, or in labelDoc its documents."""

    values: list[Any]  # Each is used, and they are in order of first use. Some may be equal.
    rows: Lists  # Of places in `values`.
    weights: np.ndarray  # float32, beside `rows.items`; empty if all are 1.
    gaps: np.ndarray  # bool, for each row: its labels are unknown.

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.rows.starts)

    @property
    def are_none(self) -> np.ndarray:
        """For each row, whether an empty list or a row of zeros says that it has no label."""
        return (self.sizes == 0) & ~self.gaps

    @classmethod
    def none(cls, rows: int) -> "Items":
        lists = Lists(np.zeros(rows + 1, np.int64), np.empty(0, np.int32))
        return cls([], lists, np.empty(0, np.float32), gaps=np.ones(rows, bool))

    @classmethod
    def of(cls, labels: Any, known_labels: int = 0) -> "Items":
        """`known_labels` counts the labels of the model that will read them. Its matrices have no fewer columns."""
        if hasattr(labels, "tocsr"):
            return cls._of_matrix(labels.tocsr(copy=True))
        cells: Any = cells_of(labels, "labels")
        is_dense = getattr(cells, "ndim", 1) == 2 and not np.ma.is_masked(cells)
        cells = np.asarray(cells) if is_dense else list(cells)
        if _is_indicator(cells, known_labels):
            return cls._of_rows([np.flatnonzero(row).tolist() for row in cells], ())
        if _may_be_weights(cells, known_labels):
            raise DataError(
                "labels could be a matrix of ratings, counts or probabilities with a column for each label, or rows of "
                "labels. For a matrix pass scipy.sparse.csr_array(labels); for rows of labels pass "
                "[set(row) for row in labels], or collections.Counter(row) where repeats count."
            )
        items = cls._of_cells(cells)
        for row in np.flatnonzero(items.sizes == 0):
            items.gaps[row] = not _holds_several(cells[row])
        return items

    @classmethod
    def _of_cells(cls, cells: Any) -> "Items":
        weighted = {row: _weighted_labels(cell, row) for row, cell in enumerate(cells) if isinstance(cell, Mapping)}
        rows = [_labels_in(weighted.get(row, cell)) for row, cell in enumerate(cells)]
        if all(weight == 1 for cell in weighted.values() for weight in cell.values()):
            return cls._of_rows(rows, ())
        weights = (weighted[i].values() if i in weighted else [1] * len(row) for i, row in enumerate(rows))
        return cls._of_rows(rows, chain.from_iterable(weights))

    @classmethod
    def _of_rows(cls, rows: list[list[Any]], weights: Iterable[float]) -> "Items":
        values, starts = list(chain.from_iterable(rows)), offsets_of(np.fromiter(map(len, rows), np.int64))
        lists = Lists(starts, np.arange(len(values), dtype=np.int32))
        return cls(values, lists, np.fromiter(weights, np.float32), gaps=np.zeros(len(rows), bool))

    @classmethod
    def _of_matrix(cls, matrix: Any) -> "Items":
        """It may have many millions of entries, so none becomes a Python object."""
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        are_sound = np.isrealobj(matrix.data) & (np.abs(matrix.data) <= np.float64(FLOAT32_MAX))
        if not are_sound.all():
            row = int(np.searchsorted(matrix.indptr, entry := are_sound.argmin(), "right")) - 1
            raise _unsound_weight(row, matrix.indices[entry].item(), matrix.data[entry].item())
        columns, places = _by_first_use(matrix.indices)
        weights = matrix.data if (matrix.data != 1).any() else matrix.data[:0]
        lists = Lists(matrix.indptr.astype(np.int64), places)
        return cls(columns.tolist(), lists, weights.astype(np.float32), gaps=np.zeros(matrix.shape[0], bool))

    def take(self, which: slice) -> "Items":
        firsts, stops = self.rows.starts[:-1][which], self.rows.starts[1:][which]
        entries = expand_ranges(firsts, stops - firsts)
        used, places = _by_first_use(self.rows.items[entries])
        weights = self.weights[entries] if len(self.weights) else self.weights
        lists = Lists(offsets_of(stops - firsts), places)
        return Items([self.values[place] for place in used], lists, weights, self.gaps[which])

    def as_lists(self) -> Iterator[list[Any]]:
        entries = map(self.values.__getitem__, self.rows.items.tolist())
        return (list(islice(entries, size)) for size in self.sizes.tolist())

    def characters(self) -> np.ndarray:
        """For each row."""
        lengths = np.fromiter(map(len, map(str, self.values)), np.int64)
        return np.diff(offsets_of(lengths[self.rows.items])[self.rows.starts])


def _by_first_use(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct numbers in that order, and each number's place among them."""
    distinct, firsts, places = np.unique(numbers, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    return distinct[order], np.argsort(order).astype(np.int32)[places]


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


def _may_be_weights(cells: Any, known_labels: int) -> bool:
    """Whether the cells are equally long rows of numbers that look more like weights than like labels."""
    if not (len(cells) and isinstance(cells[0], list | tuple | np.ndarray) and getattr(cells[0], "ndim", 1)):
        return False
    width = len(cells[0])
    if width < max(2, known_labels) or not all(isinstance(value, numbers.Real) for value in cells[0]):
        return False
    try:
        matrix = np.asarray(cells)
    except ValueError:  # The rows differ in length.
        return False
    if matrix.dtype.kind not in "iuf":
        return False
    zeros = matrix == 0
    is_sparse = (zeros.sum(axis=1) > 1).any() and zeros.mean() >= _SPARSE_SHARE
    values = np.unique(matrix[np.isfinite(matrix)])
    has_fractions = (values % 1 != 0).any()
    repeats_every_value = 0 < 2 * len(values) <= width
    return bool(is_sparse or has_fractions or repeats_every_value)


def _is_binary(row: Any) -> bool:
    if isinstance(row, np.ndarray) and row.dtype != object:
        return row.ndim == 1 and row.dtype.kind in "biuf" and bool(((row == 0) | (row == 1)).all())
    return all(isinstance(value, numbers.Real | np.bool) and value in (0, 1) for value in row)


def _is_label(value: Any) -> bool:
    return len(value) > 0 if isinstance(value, str | bytes) else not is_missing(value)


def _unsound_weight(row: int, label: Any, weight: Any) -> DataError:
    return DataError(f"In row {row}, the weight of {label!r:.60} is {weight!r:.60}; it must be a finite number.")


def _weighted_labels(cell: Mapping[Any, Any], row: int) -> dict[Any, float]:
    """As in a sparse matrix, a weight of 0 means that the label is absent."""
    for label, weight in cell.items():
        if not (isinstance(weight, numbers.Real | np.bool) and abs(float(weight)) <= FLOAT32_MAX):
            raise _unsound_weight(row, label, weight)
    return {label: float(weight) for label, weight in cell.items() if weight and _is_label(label)}


def _holds_several(cell: Any) -> bool:
    return not isinstance(cell, str | bytes) and isinstance(cell, Iterable) and cell is not np.ma.masked


def _labels_in(cell: Any) -> list[Any]:
    if isinstance(cell, set | frozenset):
        values = sorted(cell, key=str)
    else:
        values = cell if _holds_several(cell) else [cell]
    return [as_id(each) for each in values if _is_label(each)]
