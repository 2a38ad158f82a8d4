"""Tables whose rows are kept as codes, by product quantisation."""

import functools
from typing import NamedTuple

import numpy as np

from embedgpu.compiled.jit import compiled
from embedgpu.core.tables import Regions, Tables, TablesInPlace, empty_storage
from embedgpu.system.threads import available_cores, chunks, for_each

CODES = 256
_DECODED_AT_ONCE = 1 << 20  # Floats.


class Codebook(NamedTuple):
    """A matrix's columns are cut into runs. In each run, a row is one of `CODES` centroids."""

    codes: np.ndarray  # uint8 (rows, runs)
    centroids: np.ndarray  # float32 (columns, CODES)
    run: int  # The columns in one. The last may have fewer.


@compiled
def _decode(book: Codebook, scales: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        for run in range(book.codes.shape[1]):
            for column in range(run * book.run, min(run * book.run + book.run, out.shape[1])):
                out[row, column] = scales[row] * book.centroids[column, book.codes[row, run]]


class Coded(NamedTuple):
    """A matrix. If it has `lengths`, its `values` are the rows' directions."""

    values: Codebook
    lengths: Codebook | None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values.codes), len(self.values.centroids)

    def first_rows(self, count: int) -> "Coded":
        return Coded._make(book and book._replace(codes=book.codes[:count]) for book in self)

    def decoded(self) -> np.ndarray:
        book, lengths, out = self.values, self.lengths, empty_storage(1, *self.shape)[0]
        scales = lengths.centroids[0, lengths.codes[:, 0]] if lengths else np.ones(len(out), np.float32)
        parts = chunks(len(out), _DECODED_AT_ONCE // out.shape[1])
        for_each(lambda it: _decode(book._replace(codes=book.codes[it]), scales[it], out[it]), parts, available_cores())
        return out


class QuantizedTables(TablesInPlace):
    """A classifier's. The first query decodes them, so they answer as fast as any, and take as much memory."""

    def __init__(self, inputs: Coded, labels: Coded | np.ndarray, regions: Regions) -> None:
        self.inputs, self.labels = inputs, labels
        Tables.__init__(self, np.empty((1, 0, 0), np.float32), inputs.shape[1], regions)

    @functools.cached_property
    def _matrices(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:  # type: ignore[override]
        labels = self.labels.decoded() if isinstance(self.labels, Coded) else self.labels
        return self.inputs.decoded(), labels, labels[:0]

    def are_finite(self, threads: int) -> bool:
        books = [
            book.centroids for each in (self.inputs, self.labels) if isinstance(each, Coded) for book in each if book
        ]
        plain = [] if isinstance(self.labels, Coded) else [self.labels]
        return all(np.isfinite(values).all() for values in (*books, *plain))
