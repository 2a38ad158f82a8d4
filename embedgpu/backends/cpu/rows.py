"""Arithmetic on padded rows. Arrays are flat, and a row is named by the index of its first float."""

import numpy as np

from embedgpu.compiled.intrinsics import prefetch, prefetch_to_write
from embedgpu.compiled.jit import inlined
from embedgpu.compiled.simd import LANES, load, splat, store, store_totals, total
from embedgpu.core.pooling import SMALLEST_NORM

ZERO, ONE = np.float32(0), np.float32(1)


@inlined
def prefetch_row(data: np.ndarray, row: int, stride: int) -> None:
    for column in range(0, stride, LANES):
        prefetch(data, row + column)


@inlined
def prefetch_row_to_write(data: np.ndarray, row: int, stride: int) -> None:
    for column in range(0, stride, LANES):
        prefetch_to_write(data, row + column)


@inlined
def dot_across(first: np.ndarray, a: int, second: np.ndarray, b: int, stride: int) -> np.float32:
    sums = splat(ZERO)
    for column in range(0, stride, LANES):
        sums += load(first, a + column) * load(second, b + column)
    return total(sums)


@inlined
def dot(data: np.ndarray, a: int, b: int, stride: int) -> np.float32:
    return dot_across(data, a, data, b, stride)


@inlined
def dot_with_four(data: np.ndarray, a: int, first: int, stride: int, out: np.ndarray, index: int) -> None:
    """The products of row `a` with four neighbouring rows."""
    s0 = s1 = s2 = s3 = splat(ZERO)
    for column in range(0, stride, LANES):
        left = load(data, a + column)
        s0 += left * load(data, first + column)
        s1 += left * load(data, first + stride + column)
        s2 += left * load(data, first + 2 * stride + column)
        s3 += left * load(data, first + 3 * stride + column)
    store_totals(out, index, (s0, s1, s2, s3))


@inlined
def fill(data: np.ndarray, start: int, count: int, value: np.float32) -> None:
    for i in range(start, start + count, LANES):
        store(data, i, splat(value))


@inlined
def scale_row(data: np.ndarray, row: int, stride: int, factor: np.float32) -> None:
    for column in range(row, row + stride, LANES):
        store(data, column, load(data, column) * splat(factor))


@inlined
def weighted_sum(
    source: np.ndarray, rows: np.ndarray, weights: np.ndarray, start: int, stop: int, stride: int,
    out: np.ndarray, target: int,
) -> np.float32:  # fmt: skip
    """Sum rows[start:stop], each times its weight, into a row of `out`. Returns the sum's squared length."""
    squares, column = splat(ZERO), 0
    while column + 4 * LANES <= stride:
        s0 = s1 = s2 = s3 = splat(ZERO)
        for i in range(np.uint64(start), np.uint64(stop)):
            row, weight = rows[i] + column, splat(weights[i])
            s0, s1 = s0 + weight * load(source, row), s1 + weight * load(source, row + LANES)
            s2, s3 = s2 + weight * load(source, row + 2 * LANES), s3 + weight * load(source, row + 3 * LANES)
        store(out, target + column, s0)
        store(out, target + column + LANES, s1)
        store(out, target + column + 2 * LANES, s2)
        store(out, target + column + 3 * LANES, s3)
        squares += (s0 * s0 + s1 * s1) + (s2 * s2 + s3 * s3)
        column += 4 * LANES
    if column < stride:
        # One to three vectors are left. Doing the last one more than once is cheaper than a loop for each case.
        second, third = min(LANES, stride - LANES - column), stride - LANES - column
        s0 = s1 = s2 = splat(ZERO)
        for i in range(np.uint64(start), np.uint64(stop)):
            row, weight = rows[i] + column, splat(weights[i])
            s0, s1 = s0 + weight * load(source, row), s1 + weight * load(source, row + second)
            s2 += weight * load(source, row + third)
        store(out, target + column, s0)
        store(out, target + column + second, s1)
        store(out, target + column + third, s2)
        # A vector that was done twice counts once.
        squares += s0 * s0 + splat(np.float32(second > 0)) * s1 * s1 + splat(np.float32(third > second)) * s2 * s2
    return total(squares)


@inlined
def add_scaled(
    table: np.ndarray, row: int, source: np.ndarray, direction: int, factor: np.float32, stride: int
) -> np.float32:
    """Add a multiple of a direction to a row. Returns the row's new squared length."""
    squares = splat(ZERO)
    for column in range(0, stride, LANES):
        value = load(table, row + column) + splat(factor) * load(source, direction + column)
        store(table, row + column, value)
        squares += value * value
    return total(squares)


@inlined
def inverse_length(square: np.float32) -> np.float32:
    """NaN if the square has overflowed. The true 0 would wipe out the row and hide the divergence."""
    return ONE / np.sqrt(square) + ZERO * square


@inlined
def unit_factor(square: np.float32) -> np.float32:
    return inverse_length(max(square, np.float32(SMALLEST_NORM**2)))


@inlined
def keep_turning_part(data: np.ndarray, gradient: int, units: np.ndarray, unit: int, stride: int) -> None:
    """Under cosine, only the part of a gradient that turns a vector counts."""
    add_scaled(data, gradient, units, unit, -dot_across(data, gradient, units, unit, stride), stride)


@inlined
def cap_length(table: np.ndarray, row: int, stride: int, square: np.float32, max_norm: np.float32) -> None:
    if square > max_norm * max_norm:
        scale_row(table, row, stride, max_norm * inverse_length(square))
