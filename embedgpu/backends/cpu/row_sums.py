"""Rows that take one step a wave, by the sum of their gradients, which keeps the hottest of them sound."""

from typing import NamedTuple

import numpy as np

from embedgpu.backends.cpu.rows import ZERO, add_scaled, dot, fill
from embedgpu.backends.cpu.workspace import RHS, Weights
from embedgpu.compiled.jit import inlined
from embedgpu.compiled.simd import LANES, load, over_root, splat, store
from embedgpu.core.tables import aligned_zeros
from embedgpu.planning.job import ADAGRAD_EPSILON, ELEMENT_EPSILON, Rule


class RowSums(NamedTuple):
    """For each row of a table. Waves are numbered from 1, which spares clearing anything between them."""

    gradients: np.ndarray  # Flat float32 (rows, stride),
    summed_in: np.ndarray  # int64: the wave that they are of,
    stepped_in: np.ndarray  # and the last wave that stepped it.
    waves: np.ndarray  # int64: each thread's count of the waves.

    @classmethod
    def empty(cls, rows: int, stride: int, threads: int) -> "RowSums":
        summed_in, stepped_in = np.zeros((2, rows), np.int64)
        return cls(aligned_zeros(rows * stride), summed_in, stepped_in, np.zeros(threads, np.int64))


@inlined
def add_to_sum(
    sums: RowSums, wave: int, row: int, source: np.ndarray, vector: int, factor: np.float32, stride: int
) -> None:
    if sums.summed_in[row] != wave:
        sums.summed_in[row] = wave
        fill(sums.gradients, row * stride, stride, ZERO)
    add_scaled(sums.gradients, row * stride, source, vector, factor, stride)


@inlined
def step_row(weights: Weights, rule: Rule, rate: np.float32, row: int, source: np.ndarray, gradient: int) -> None:
    stride, row = weights.stride, weights.rhs_offset + row
    weights.squares[row, RHS] += dot(source, gradient, gradient, stride) / np.float32(rule.dim)
    step = rate / np.sqrt(weights.squares[row, RHS] + np.float32(ADAGRAD_EPSILON))
    add_scaled(weights.table, row * stride, source, gradient, -step, stride)


@inlined
def step_elements(weights: Weights, rate: np.float32, row: int, source: np.ndarray, gradient: int) -> None:
    """Step a left-hand row, whose right-hand one has Adagrad's sum for each element."""
    table, values, sums = weights.table, row * weights.stride, (weights.rhs_offset + row) * weights.stride
    for column in range(0, weights.stride, LANES):
        own = load(source, gradient + column)
        squares = load(table, sums + column) + own * own
        direction = over_root(own, squares + splat(np.float32(ELEMENT_EPSILON)))
        store(table, sums + column, squares)
        store(table, values + column, load(table, values + column) + splat(-rate) * direction)
    if len(weights.touched):
        weights.touched[row] = weights.touched[weights.rhs_offset + row] = 1
