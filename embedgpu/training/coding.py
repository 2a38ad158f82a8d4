"""Product quantisation of a matrix: k-means in each run of its columns. A device finds the nearest centroids."""

from collections.abc import Iterator, Sequence

import numpy as np

from embedgpu.backends.base import Backend
from embedgpu.compiled.jit import compiled
from embedgpu.core.pooling import unit_rows
from embedgpu.core.quantized import CODES, Codebook, Coded
from embedgpu.system.threads import chunks

Matrix = Sequence[np.ndarray]  # Its rows, in stretches.
_ROUNDS = 25
_MOST_SAMPLED = 256 * CODES
_FLOATS_AT_ONCE = 1 << 23
_CPU_SPEED = 8e9  # Columns of centroids that one core compares in a second.


def cpu_seconds(rows: int, dim: int, threads: int) -> float:
    return (rows + _ROUNDS * min(rows, _MOST_SAMPLED)) * dim * CODES / _CPU_SPEED / threads


def _parts(matrix: Matrix) -> Iterator[np.ndarray]:
    return (rows[part] for rows in matrix for part in chunks(len(rows), _FLOATS_AT_ONCE // rows.shape[1]))


def lengths_of(matrix: Matrix) -> np.ndarray:
    return np.sqrt(np.concatenate([np.einsum("ij,ij->i", rows, rows) for rows in _parts(matrix)]))


def rows_at(matrix: Matrix, places: np.ndarray) -> np.ndarray:
    """`places` are in order."""
    firsts = np.cumsum([0, *map(len, matrix)])
    groups = np.split(places, np.searchsorted(places, firsts[1:-1]))
    return np.concatenate([rows[group - first] for rows, group, first in zip(matrix, groups, firsts, strict=False)])


@compiled
def _add_up(points: np.ndarray, sums: Codebook, counts: np.ndarray) -> None:
    for run in range(sums.codes.shape[1]):
        first, stop = run * sums.run, min(run * sums.run + sums.run, points.shape[1])
        for row in range(len(points)):
            counts[run, sums.codes[row, run]] += 1
            for column in range(first, stop):
                sums.centroids[column, sums.codes[row, run]] += points[row, column]


def _k_means(points: np.ndarray, run: int, backend: Backend, generator: np.random.Generator) -> np.ndarray:
    """A centroid that is nearest to no point starts again as one of them."""

    def some_points() -> np.ndarray:
        return np.ascontiguousarray(points[generator.choice(len(points), CODES, replace=False)].T)

    centroids, staged = some_points(), backend.from_host(points)
    for _ in range(_ROUNDS):
        codes, sums = backend.nearest_codes(staged, centroids, run), np.zeros(centroids.shape)
        counts = np.zeros((codes.shape[1], CODES), np.int64)
        for part in chunks(len(points), 512):  # Each stays in cache for all its runs.
            _add_up(points[part], Codebook(codes[part], sums, run), counts)
        counts = counts[np.arange(len(sums)) // run]
        centroids = np.where(counts > 0, sums / counts.clip(1), some_points()).astype(np.float32)
    return centroids


def _codebook(matrix: Matrix, run: int, as_directions: bool, backend: Backend, seed: int) -> Codebook:
    def points(rows: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(unit_rows(rows) if as_directions else rows)

    generator, size = np.random.default_rng(seed), sum(map(len, matrix))
    sample = rows_at(matrix, np.sort(generator.choice(size, min(size, _MOST_SAMPLED), replace=False)))
    centroids = _k_means(points(sample), run, backend, generator)
    codes = [backend.nearest_codes(backend.from_host(points(rows)), centroids, run) for rows in _parts(matrix)]
    return Codebook(np.concatenate(codes), centroids, run)


def coded(matrix: Matrix, run: int, has_lengths: bool, backend: Backend, seed: int) -> Coded:
    """It needs `CODES` rows or more."""
    lengths = _codebook([lengths_of(matrix)[:, None]], 1, False, backend, seed) if has_lengths else None
    return Coded(_codebook(matrix, min(run, matrix[0].shape[1]), has_lengths, backend, seed), lengths)
