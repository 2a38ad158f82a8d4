"""Tables whose rows are kept as codes, by product quantisation."""

import functools
from typing import NamedTuple

import numpy as np

from embedgpu.core.tables import Regions, Tables, empty_storage
from embedgpu.system.threads import available_cores, chunks, for_each

CODES = 256
_DECODED_AT_ONCE = 1 << 18  # Floats.


class Codebook(NamedTuple):
    """A matrix's columns are cut into runs. In each run, a row is one of `CODES` centroids."""

    codes: np.ndarray  # uint8 (rows, runs)
    centroids: np.ndarray  # float32 (columns, CODES)
    run: int  # The columns in one. The last may have fewer.


class Coded(NamedTuple):
    """A matrix. If it has `lengths`, its `values` are the rows' directions."""

    values: Codebook
    lengths: Codebook | None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values.codes), len(self.values.centroids)

    def take(self, rows: slice | np.ndarray) -> "Coded":
        return Coded._make(book and book._replace(codes=book.codes[rows]) for book in self)

    def decoded(self) -> np.ndarray:
        out = np.empty(self.shape, np.float32)
        self.decode(out)
        return out

    def decode(self, out: np.ndarray) -> None:
        """Fill `out` with the rows. It is plain NumPy, so that a first query has nothing to compile for it."""
        codes, centroids, run = self.values
        runs, dim = codes.shape[1], len(centroids)
        padded = np.pad(centroids, ((0, runs * run - dim), (0, 0)))
        subvectors = np.ascontiguousarray(padded.reshape(runs, run, CODES).transpose(0, 2, 1)).reshape(-1, run)
        first_of_run = CODES * np.arange(runs)

        def decode_part(part: slice) -> None:
            rows = subvectors.take(codes[part] + first_of_run, axis=0).reshape(-1, runs * run)[:, :dim]
            scales = self.lengths.centroids[0, self.lengths.codes[part]] if self.lengths else np.float32(1)
            with np.errstate(all="ignore"):  # A damaged row is reported when a text uses it.
                np.multiply(rows, scales, out=out[part])

        for_each(decode_part, chunks(len(out), _DECODED_AT_ONCE // dim), available_cores())


Matrix = Coded | np.ndarray


class CodedSide(NamedTuple):
    """One table."""

    features: Matrix | None  # The words' rows, and then the buckets'. Without it they are all 0.
    labels: Matrix


def _fill(out: np.ndarray, matrix: Matrix | None, rows: slice) -> None:
    if isinstance(matrix, Coded):
        matrix.take(rows).decode(out)
    else:
        out[:] = 0 if matrix is None else matrix[rows]


class QuantizedTables(Tables):
    """The first query decodes them, so they answer as fast as any, and each row takes as much memory."""

    def __init__(self, coded_sides: list[CodedSide], dim: int, regions: Regions) -> None:
        super().__init__(np.empty((len(coded_sides), 0, dim), np.float32), dim, regions)
        self.coded_sides = coded_sides

    @functools.cached_property
    def _storage(self) -> np.ndarray:
        regions = self.regions
        storage = empty_storage(self.sides, sum(regions), self.dim)
        for table, side in zip(storage, self.coded_sides, strict=True):
            _fill(table[regions.span("words")], side.features, slice(regions.words))
            _fill(table[regions.span("labels")], side.labels, slice(None))
            _fill(table[regions.span("buckets")], side.features, slice(regions.words, None))
        return storage

    @property
    def shape(self) -> tuple[int, int]:
        return self.sides * sum(self.regions), self.dim

    def are_finite(self, threads: int) -> bool:
        matrices = [matrix for side in self.coded_sides for matrix in side]
        centroids = [book.centroids for matrix in matrices if isinstance(matrix, Coded) for book in matrix if book]
        plain = [matrix for matrix in matrices if isinstance(matrix, np.ndarray)]
        return all(np.isfinite(values).all() for values in (*centroids, *plain))
