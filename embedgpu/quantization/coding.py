"""Product quantisation of a matrix: k-means in each run of its columns. A device finds the nearest centroids."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from embedgpu.backends.base import Backend
from embedgpu.compiled.jit import compiled
from embedgpu.core.pooling import unit_rows
from embedgpu.core.quantized import CODES, Codebook, Coded
from embedgpu.system.threads import chunks, ordered_map

Matrix = Sequence[np.ndarray]  # Its rows, in stretches.
_ROUNDS = 25
_MOST_SAMPLED = 256 * CODES
_FLOATS_AT_ONCE, _PARTS_AHEAD = 1 << 23, 4
_ROWS_PER_TALLY, _ROWS_IN_CACHE = 8192, 512
_CPU_SPEED = 8e9  # Columns of centroids that one core compares in a second.


def cpu_seconds(rows: int, dim: int, threads: int) -> float:
    return (rows + _ROUNDS * min(rows, _MOST_SAMPLED)) * dim * CODES / _CPU_SPEED / threads


def _parts(matrix: Matrix) -> Iterator[np.ndarray]:
    return (rows[part] for rows in matrix for part in chunks(len(rows), _FLOATS_AT_ONCE // rows.shape[1]))


def lengths_of(matrix: Matrix, threads: int) -> np.ndarray:
    squares = ordered_map(lambda rows: np.einsum("ij,ij->i", rows, rows), _parts(matrix), threads)
    return np.sqrt(np.concatenate(list(squares)))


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


def _tally(points: np.ndarray, codes: np.ndarray, run: int, part: slice) -> tuple[np.ndarray, np.ndarray]:
    """For each centroid, the sum and the number of its points in a part."""
    sums, counts = np.zeros((points.shape[1], CODES)), np.zeros((codes.shape[1], CODES), np.int64)
    points, codes = points[part], codes[part]
    for rows in chunks(len(points), _ROWS_IN_CACHE):
        _add_up(points[rows], Codebook(codes[rows], sums, run), counts)
    return sums, counts


def _k_means(
    points: np.ndarray, run: int, backend: Backend, generator: np.random.Generator, threads: int
) -> np.ndarray:
    """A centroid that is nearest to no point starts again as one of them."""

    def some_points() -> np.ndarray:
        return np.ascontiguousarray(points[generator.choice(len(points), CODES, replace=False)].T)

    centroids, staged = some_points(), backend.from_host(points)
    for _ in range(_ROUNDS):
        tally = functools.partial(_tally, points, backend.nearest_codes(staged, centroids, run), run)
        tallies = ordered_map(tally, chunks(len(points), _ROWS_PER_TALLY), threads)
        sums, counts = (np.sum(each, axis=0) for each in zip(*tallies, strict=True))
        counts = counts[np.arange(len(sums)) // run]
        centroids = np.where(counts > 0, sums / counts.clip(1), some_points()).astype(np.float32)
    return centroids


def _codebook(matrix: Matrix, run: int, as_directions: bool, backend: Backend, seed: int, threads: int) -> Codebook:
    def points(rows: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(unit_rows(rows) if as_directions else rows)

    generator, size = np.random.default_rng(seed), sum(map(len, matrix))
    sample = rows_at(matrix, np.sort(generator.choice(size, min(size, _MOST_SAMPLED), replace=False)))
    centroids = _k_means(points(sample), run, backend, generator, threads)
    parts = ordered_map(points, _parts(matrix), min(threads, _PARTS_AHEAD))
    codes = [backend.nearest_codes(backend.from_host(part), centroids, run) for part in parts]
    return Codebook(np.concatenate(codes), centroids, run)


def coded(matrix: Matrix, run: int, has_lengths: bool, backend: Backend, seed: int, threads: int) -> Coded:
    """It needs `CODES` rows or more."""
    codebook = functools.partial(_codebook, backend=backend, seed=seed, threads=threads)
    lengths = codebook([lengths_of(matrix, threads)[:, None]], 1, as_directions=False) if has_lengths else None
    return Coded(codebook(matrix, min(run, matrix[0].shape[1]), as_directions=has_lengths), lengths)
