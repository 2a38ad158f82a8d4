"""The matrix product, in blocks whose sums stay in registers."""

from typing import NamedTuple

import numpy as np

from embedgpu.compiled.jit import helper, inlined
from embedgpu.compiled.simd import FITS_A_REGISTER, LANES, load, multiply_add, splat, store

HEIGHT = 6  # Rows of a block. It is one vector wide, or two where twelve sums fit in the registers.


class Matrix(NamedTuple):
    """Element (i, j) is data[start + i * down + j * across]."""

    data: np.ndarray
    start: int
    down: int
    across: int


@inlined
def _add_block(out: Matrix, a: Matrix, b: Matrix, row: int, last: int, column: int, depth: int, vectors: int) -> None:
    """It is one or two `vectors` wide. Rows past the last one repeat it, which spares a loop for each height."""
    rows = row, min(row + 1, last), min(row + 2, last), min(row + 3, last), min(row + 4, last), min(row + 5, last)
    at, second = out.start + column, LANES * (vectors - 1)
    s0, t0 = load(out.data, at + rows[0] * out.down), load(out.data, at + rows[0] * out.down + second)
    s1, t1 = load(out.data, at + rows[1] * out.down), load(out.data, at + rows[1] * out.down + second)
    s2, t2 = load(out.data, at + rows[2] * out.down), load(out.data, at + rows[2] * out.down + second)
    s3, t3 = load(out.data, at + rows[3] * out.down), load(out.data, at + rows[3] * out.down + second)
    s4, t4 = load(out.data, at + rows[4] * out.down), load(out.data, at + rows[4] * out.down + second)
    s5, t5 = load(out.data, at + rows[5] * out.down), load(out.data, at + rows[5] * out.down + second)
    for step in range(depth):
        left, right = a.start + step * a.across, b.start + step * b.down + column
        low, high = load(b.data, right), load(b.data, right + second)
        x0, x1 = splat(a.data[np.uint64(left + rows[0] * a.down)]), splat(a.data[np.uint64(left + rows[1] * a.down)])
        x2, x3 = splat(a.data[np.uint64(left + rows[2] * a.down)]), splat(a.data[np.uint64(left + rows[3] * a.down)])
        x4, x5 = splat(a.data[np.uint64(left + rows[4] * a.down)]), splat(a.data[np.uint64(left + rows[5] * a.down)])
        s0, t0 = multiply_add(x0, low, s0), multiply_add(x0, high, t0)
        s1, t1 = multiply_add(x1, low, s1), multiply_add(x1, high, t1)
        s2, t2 = multiply_add(x2, low, s2), multiply_add(x2, high, t2)
        s3, t3 = multiply_add(x3, low, s3), multiply_add(x3, high, t3)
        s4, t4 = multiply_add(x4, low, s4), multiply_add(x4, high, t4)
        s5, t5 = multiply_add(x5, low, s5), multiply_add(x5, high, t5)
    lows, highs = (s0, s1, s2, s3, s4, s5), (t0, t1, t2, t3, t4, t5)
    for i in range(HEIGHT):
        store(out.data, at + rows[i] * out.down, lows[i])
        if vectors == 2:
            store(out.data, at + rows[i] * out.down + LANES, highs[i])


@helper
def add_product(out: Matrix, a: Matrix, b: Matrix, rows: int, depth: int, columns: int) -> None:
    """out += a @ b. The rows of `out` and `b` are contiguous, and padded to whole vectors."""
    column = 0
    while FITS_A_REGISTER and column + LANES < columns:
        for row in range(0, rows, HEIGHT):
            _add_block(out, a, b, row, rows - 1, column, depth, 2)
        column += 2 * LANES
    while column < columns:
        for row in range(0, rows, HEIGHT):
            _add_block(out, a, b, row, rows - 1, column, depth, 1)
        column += LANES
