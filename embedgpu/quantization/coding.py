"""Product quantisation of a matrix: k-means in each run of its columns. A device finds the nearest centroids."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from embedgpu.backends.base import Backend
from embedgpu.compiled.jit import compiled
from embedgpu.core.pooling import unit_rows
from embedgpu.core.quantized import CODES, Codebook, Coded
from embedgpu.system.threads import chunks, ordered_map

Stretches = Sequence[np.ndarray]  # A matrix's rows, in parts.
Amends = Callable[[np.ndarray], np.ndarray]
_ROUNDS = 25
_MOST_SAMPLED = 256 * CODES  # As in fastText.
_MOST_DIRECTIONS_SAMPLED = 64 * CODES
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


def _points(rows: np.ndarray, *, as_directions: bool) -> np.ndarray:
    return np.ascontiguousarray(unit_rows(rows) if as_directions else rows)


class Coder(NamedTuple):
    backend: Backend
    seed: int
    threads: int

    def _centroids(self, matrix: Stretches, run: int, most_sampled: int, *, as_directions: bool) -> np.ndarray:
        generator, size = np.random.default_rng(self.seed), sum(map(len, matrix))
        sample = rows_at(matrix, np.sort(generator.choice(size, min(size, most_sampled), replace=False)))
        return _k_means(_points(sample, as_directions=as_directions), run, self.backend, generator, self.threads)

    def _nearest(self, matrix: Stretches, centroids: np.ndarray, run: int, *, as_directions: bool) -> Codebook:
        points = functools.partial(_points, as_directions=as_directions)
        parts = ordered_map(points, _parts(matrix), min(self.threads, _PARTS_AHEAD))
        codes = [self.backend.nearest_codes(self.backend.from_host(part), centroids, run) for part in parts]
        no_codes = np.empty((0, -(-len(centroids) // run)), np.uint8)
        return Codebook(np.concatenate([no_codes, *codes]), centroids, run)

    def as_fasttext(self, matrix: Stretches, run: int, *, has_lengths: bool) -> Coded:
        """Each part of a row, and its length if that is kept apart, becomes the nearest centroid."""

        def codebook(rows: Stretches, run: int, *, as_directions: bool) -> Codebook:
            centroids = self._centroids(rows, run, _MOST_SAMPLED, as_directions=as_directions)
            return self._nearest(rows, centroids, run, as_directions=as_directions)

        lengths = codebook([lengths_of(matrix, self.threads)[:, None]], 1, as_directions=False) if has_lengths else None
        return Coded(codebook(matrix, min(run, matrix[0].shape[1]), as_directions=has_lengths), lengths)

    def _directions(self, rows: np.ndarray, centroids: np.ndarray, run: int) -> tuple[Coded, np.ndarray]:
        """Also the lengths with which each decoded row reaches as far in the true row's direction as that does.

        A centroid is a mean, and so is shorter than its points. That would shrink the scores, and this only adds noise.
        """
        directions = Coded(self._nearest([rows], centroids, run, as_directions=True), None)
        lengths = np.empty(len(rows), np.float32)
        for part in chunks(len(rows), _FLOATS_AT_ONCE // rows.shape[1]):
            reaches = np.einsum("ij,ij->i", directions.take(part).decoded(), unit_rows(rows[part]))
            lengths[part] = np.linalg.norm(rows[part], axis=1) / reaches.clip(_LEAST_REACH)
        return directions, lengths

    def unbiased(self, first: np.ndarray, rest: np.ndarray, run: int, amends: Amends | None = None) -> Coded:
        """A matrix of the `first` rows and the `rest`, whose scores are right on average. Rows of zeros stay so.

        `amends` gets what coding takes from the rest, and gives what to add to the first rows to make up for it.
        """
        run = min(run, first.shape[1])
        centroids = self._centroids([first, rest], run, _MOST_DIRECTIONS_SAMPLED, as_directions=True)
        centroids = centroids.astype(np.float16).astype(np.float32)  # A file then needs only half their bytes.
        of_rest, rest_lengths = self._directions(rest, centroids, run)
        if amends:
            first = first + amends(rest - of_rest.decoded() * rest_lengths[:, None])
        of_first, first_lengths = self._directions(first, centroids, run)
        codes = np.concatenate([of_first.values.codes, of_rest.values.codes])
        return Coded(Codebook(codes, centroids, run), _coded_lengths(np.append(first_lengths, rest_lengths)))
