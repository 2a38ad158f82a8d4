"""The initial weights. Each follows from the seed and its place, so any device draws the same ones, in any order.

A weight is the sum of two numbers from small tables. That needs no function whose rounding differs between devices.
`draw_rows` in `cuda_kernels/rows.cu` is the twin.
"""

import functools
import statistics
from typing import NamedTuple

import numpy as np

from embedgpu.compiled.jit import compiled
from embedgpu.compiled.random import draw
from embedgpu.config.settings import Settings

TERMS = 4096  # In each table.


@functools.cache
def _normal_quantiles() -> np.ndarray:
    return np.array(list(map(statistics.NormalDist().inv_cdf, ((np.arange(TERMS) + 0.5) / TERMS).tolist())))


class Draw(NamedTuple):
    seed: np.uint64
    terms: np.ndarray  # float32 (2, TERMS)
    dim: int
    random_rows: int  # The later ones start as 0,
    first_zero: int  # and so do those in this range.
    zero_stop: int
    scales: np.ndarray  # float32, or empty: a factor for each row of a table. Two tables then start as the same.

    @classmethod
    def of(cls, settings: Settings, random_rows: int, zeros: slice) -> "Draw":
        if settings.traits.starts_uniform:
            grid = (2 * np.arange(TERMS) + 1) / TERMS - 1
            terms = np.outer([1, 1 / TERMS], grid) / settings.dim
        else:  # The squares of these two add up to 1.
            terms = np.outer([0.8, 0.6], _normal_quantiles()) * settings.init_rand_sd
        with np.errstate(over="ignore"):
            terms = terms.astype(np.float32)
        unscaled = np.empty(0, np.float32)
        return cls(np.uint64(settings.seed), terms, settings.dim, random_rows, zeros.start, zeros.stop, unscaled)

    def fill(self, first: int, out: np.ndarray) -> None:
        _draw_rows(self, first, out)


@compiled
def _draw_rows(recipe: Draw, first: int, out: np.ndarray) -> None:
    coarse, fine, mask = recipe.terms[0], recipe.terms[1], np.uint64(TERMS - 1)
    for row in range(first, first + len(out)):
        source, scale = row, np.float32(1)
        if len(recipe.scales):
            source = row % len(recipe.scales)
            scale = recipe.scales[source]
        values, key = out[row - first], draw(draw(recipe.seed, -1), source)  # Epochs have the streams from 0 on.
        drawn = 0 if row >= recipe.random_rows or recipe.first_zero <= row < recipe.zero_stop else recipe.dim
        for column in range(np.uint64(drawn)):
            bits = draw(key, column)
            values[column] = scale * (coarse[bits & mask] + fine[bits >> np.uint64(32) & mask])
        for column in range(drawn, len(values)):
            values[column] = 0
