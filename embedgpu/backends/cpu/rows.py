"""Arithmetic on padded rows. Arrays are flat, and a row is named by the index of its first float."""

import numpy as np

from embedgpu.compiled.intrinsics import prefetch
from embedgpu.compiled.jit import inlined
from embedgpu.compiled.simd import LANES, load, splat, store, store_totals, total

ZERO = np.float32(0)


@inlined
def prefetch_row(data: np.ndarray, row: int, width: int) -> None:
    for column in range(0, width, LANES):
        prefetch(data, row + column)


@inlined
def dot(data: np.ndarray, a: int, b: int, width: int) -> np.float32:
    sums = splat(ZERO)
    for column in range(0, width, LANES):
        sums += load(data, a + column) * load(data, b + column)
    return total(sums)


@inlined
def dot_with_four(data: np.ndarray, a: int, first: int, width: int, out: np.ndarray, index: int) -> None:
    """The products of row `a` with four neighbouring rows."""
    s0 = s1 = s2 = s3 = splat(ZERO)
    for column in range(0, width, LANES):
        left = load(data, a + column)
        s0 += left * load(data, first + column)
        s1 += left * load(data, first + width + column)
        s2 += left * load(data, first + 2 * width + column)
        s3 += left * load(data, first + 3 * width + column)
    store_totals(out, index, (s0, s1, s2, s3))


@inlined
def scale_row(data: np.ndarray, row: int, width: int, factor: np.float32) -> None:
    for column in range(row, row + width, LANES):
        store(data, column, load(data, column) * splat(factor))


@inlined
def weighted_sum(
    source: np.ndarray, rows: np.ndarray, weights: np.ndarray, start: int, stop: int, width: int,
    out: np.ndarray, target: int,
) -> np.float32:  # fmt: skip
    """Sum rows[start:stop], each times its weight, into a row of `out`. Returns the sum's squared length."""
    for column in range(target, target + width, LANES):
        store(out, column, splat(ZERO))
    i = start
    while i + 4 <= stop:
        r0, r1, r2, r3 = rows[i], rows[i + 1], rows[i + 2], rows[i + 3]
        w0, w1, w2, w3 = splat(weights[i]), splat(weights[i + 1]), splat(weights[i + 2]), splat(weights[i + 3])
        for column in range(0, width, LANES):
            sums = load(out, target + column) + w0 * load(source, r0 + column) + w1 * load(source, r1 + column)
            store(out, target + column, sums + w2 * load(source, r2 + column) + w3 * load(source, r3 + column))
        i += 4
    while i < stop:
        r0, w0 = rows[i], splat(weights[i])
        for column in range(0, width, LANES):
            store(out, target + column, load(out, target + column) + w0 * load(source, r0 + column))
        i += 1
    return dot(out, target, target, width)


@inlined
def add_scaled(
    table: np.ndarray, row: int, source: np.ndarray, direction: int, factor: np.float32, width: int
) -> np.float32:
    """Add a multiple of a direction to a row. Returns the row's new squared length."""
    squares = splat(ZERO)
    for column in range(0, width, LANES):
        value = load(table, row + column) + splat(factor) * load(source, direction + column)
        store(table, row + column, value)
        squares += value * value
    return total(squares)


@inlined
def cap_length(table: np.ndarray, row: int, width: int, square: np.float32, max_norm: np.float32) -> None:
    if square > max_norm * max_norm:
        scale_row(table, row, width, max_norm / np.sqrt(square))
