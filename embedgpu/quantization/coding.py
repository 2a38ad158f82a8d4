"""Product quantisation of a matrix: k-means in each run of its columns. A device finds the nearest centroids."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from embedgpu.backends.base import Backend
from embedgpu.compiled.jit import compiled
from embedgpu.core.pooling import unit_rows
from embedgpu.core.quantized import CODES, Codebook, Coded
from embedgpu.system.threads import chunks, ordered_map

Stretches = Sequence[np.ndarray]  # A matrix's rows, in parts.
_ROUNDS = 25
_MOST_SAMPLED = 256 * CODES
_FLOATS_AT_ONCE, _PARTS_AHEAD = 1 << 23, 4
_ROWS_PER_TALLY, _ROWS_IN_CACHE = 8192, 512
_LENGTH_RANGE = 1e4  # The longest row over the shortest that a code tells apart.
_LEAST_REACH = 0.25  # A direction that is coded worse than this is mostly noise, and is not stretched further.
_CPU_SPEED = 8e9  # Columns of centroids that one core compares in a second.


def cpu_seconds(rows: int, dim: int, threads: int) -> float:
    return (rows + _ROUNDS * min(rows, _MOST_SAMPLED)) * dim * CODES / _CPU_SPEED / threads


def _parts(matrix: Stretches) -> Iterator[np.ndarray]:
    return (rows[part] for rows in matrix for part in chunks(len(rows), _FLOATS_AT_ONCE // rows.shape[1]))


def lengths_of(matrix: Stretches, threads: int) -> np.ndarray:
    squares = ordered_map(lambda rows: np.einsum("ij,ij->i", rows, rows), _parts(matrix), threads)
    return np.sqrt(np.concatenate([np.empty(0, np.float32), *squares]))


def rows_at(matrix: Stretches, places: np.ndarray) -> np.ndarray:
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
        chosen = generator.choice(len(points), min(CODES, len(points)), replace=False)
        return np.ascontiguousarray(points[np.resize(chosen, CODES)].T)

    centroids, staged = some_points(), backend.from_host(points)
    for _ in range(_ROUNDS):
        tally = functools.partial(_tally, points, backend.nearest_codes(staged, centroids, run), run)
        tallies = ordered_map(tally, chunks(len(points), _ROWS_PER_TALLY), threads)
        sums, counts = (np.sum(each, axis=0) for each in zip(*tallies, strict=True))
        counts = counts[np.arange(len(sums)) // run]
        centroids = np.where(counts > 0, sums / counts.clip(1), some_points()).astype(np.float32)
    return centroids


def _coded_lengths(lengths: np.ndarray) -> Codebook:
    """The first code is 0, and the others rise by a constant factor, so short rows are as precise as long ones."""
    longest = float(lengths.max()) or 1.0
    shortest = max(float(lengths.min(where=lengths > 0, initial=longest)), longest / _LENGTH_RANGE)
    levels = np.append(0, np.geomspace(shortest, longest, CODES - 1))
    codes = np.searchsorted((levels[:-1] + levels[1:]) / 2, lengths).astype(np.uint8)
    return Codebook(codes[:, None], levels.astype(np.float32)[None], 1)


class Coder(NamedTuple):
    backend: Backend
    seed: int
    threads: int

    def _codebook(self, matrix: Stretches, run: int, *, as_directions: bool) -> Codebook:
        def points(rows: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray(unit_rows(rows) if as_directions else rows)

        backend, run = self.backend, min(run, matrix[0].shape[1])
        generator, size = np.random.default_rng(self.seed), sum(map(len, matrix))
        sample = rows_at(matrix, np.sort(generator.choice(size, min(size, _MOST_SAMPLED), replace=False)))
        centroids = _k_means(points(sample), run, backend, generator, self.threads)
        parts = ordered_map(points, _parts(matrix), min(self.threads, _PARTS_AHEAD))
        codes = [backend.nearest_codes(backend.from_host(part), centroids, run) for part in parts]
        return Codebook(np.concatenate(codes), centroids, run)

    def as_fasttext(self, matrix: Stretches, run: int, *, has_lengths: bool) -> Coded:
        """Each part of a row, and its length if that is kept apart, becomes the nearest centroid."""
        lengths = None
        if has_lengths:
            lengths = self._codebook([lengths_of(matrix, self.threads)[:, None]], 1, as_directions=False)
        return Coded(self._codebook(matrix, run, as_directions=has_lengths), lengths)

    def unbiased(self, matrix: Stretches, run: int) -> Coded:
        """Each decoded row reaches as far in the true row's direction as that does.

        A centroid is a mean, and so is shorter than its points. That would shrink the scores, and this only adds noise.
        The centroids have half precision, and rows of zeros stay so.
        """
        book = self._codebook(matrix, run, as_directions=True)
        directions = Coded(book._replace(centroids=book.centroids.astype(np.float16).astype(np.float32)), None)
        lengths, first = [], 0
        for rows in _parts(matrix):
            decoded = np.empty(rows.shape, np.float32)
            directions.take(slice(first, first + len(rows))).decode(decoded)
            reaches = np.einsum("ij,ij->i", decoded, unit_rows(rows))
            lengths.append(np.linalg.norm(rows, axis=1) / reaches.clip(_LEAST_REACH))
            first += len(rows)
        return directions._replace(lengths=_coded_lengths(np.concatenate(lengths)))
