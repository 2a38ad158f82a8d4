"""Writing updates to the table."""

import numpy as np

from embedgpu.backends.cpu.rows import ONE, ZERO, add_scaled, cap_length, dot, prefetch_row_to_write
from embedgpu.backends.cpu.workspace import LHS, Copies, Update, Weights
from embedgpu.compiled.intrinsics import exchange, observe, prefetch, publish
from embedgpu.compiled.jit import compiled, helper, inlined
from embedgpu.compiled.random import below, spread
from embedgpu.compiled.simd import LANES, load, store
from embedgpu.config.objectives import STARSPACE
from embedgpu.planning.job import ADAGRAD_EPSILON, FEWEST_REMEMBERED, SCORE_BUDGET, Rule

_LONGEST_WAIT = 1 << 14  # Looks at a lock, which take some microseconds together.
_FEWEST_STRIPES = 32  # Of the copied rows. A stripe is merged under one lock.
_LARGEST_STRIPE = 16


@inlined
def _place_of(number: int, places: int) -> int:
    """One of so many places, with neighbouring numbers far apart."""
    return below(spread(np.uint64(0), number), places)


@inlined
def _lock(locks: np.ndarray, slot: int) -> None:
    """Wait for a turn to write, but not for a thread that the system has put aside: a race only loses updates."""
    place = slot * locks.shape[1]
    for _ in range(_LONGEST_WAIT):
        if not observe(locks, place) and not exchange(locks, place, 1):
            return


@inlined
def _unlock(locks: np.ndarray, slot: int) -> None:
    publish(locks, slot * locks.shape[1], 0)


@inlined
def update_row(
    weights: Weights, offset: int, vectors: np.ndarray, direction: int, step: np.float32, capped: bool,
    max_norm: np.float32,
) -> None:  # fmt: skip
    square = add_scaled(weights.table, offset, vectors, direction, -step, weights.stride)
    if capped:
        cap_length(weights.table, offset, weights.stride, square, max_norm)


@helper
def apply_update(weights: Weights, rule: Rule, copies: Copies, update: Update, owner: int, owners: int) -> None:
    """Update the rows that belong to one of `owners` threads."""
    for number in range(len(update.bag_updates)):
        side, direction = update.bag_updates[number, 2], update.bag_updates[number, 3]
        if side < 0:
            return
        rate, mean_square = update.scales[number, 0], update.scales[number, 1]
        capped = side == LHS or weights.rhs_offset == 0
        for feature in range(np.uint64(update.bag_updates[number, 0]), np.uint64(update.bag_updates[number, 1])):
            row, offset = update.rows[feature], update.offsets[feature]
            if owners > 1 and _place_of(row, owners) != owner:
                continue
            if len(weights.touched) and not weights.touched[row]:
                weights.touched[row] = 1
            slot, step = weights.slots[np.uint64(row)], rate * update.feature_weights[feature]
            is_copied = 0 <= slot < len(weights.copied_rows)
            squares, place = (copies.squares[0], np.int64(slot)) if is_copied else (weights.squares, row)
            if slot >= 0 and weights.crowding[slot] > 0:
                crowding = weights.crowding[slot] * rule.concurrency_share
                if rule.objective != STARSPACE:
                    moved = abs(step) * mean_square * np.float32(rule.dim)
                    memory = crowding + crowding + np.float32(FEWEST_REMEMBERED)
                    squares[place, side] += (moved - squares[place, side]) / memory
                    crowding *= squares[place, side] / np.float32(SCORE_BUDGET)
                step /= max(ONE, crowding)
            if rule.adagrad:
                prefetch(weights.squares, 2 * update.rows[feature + np.uint64(4)] if owners == 1 else 0)
                seen = squares[place, side] = squares[place, side] + mean_square
                step /= np.sqrt(seen + np.float32(ADAGRAD_EPSILON))
            if step == 0:
                continue
            if len(weights.copied_rows) <= slot < len(weights.locks):
                prefetch_row_to_write(weights.table, offset, weights.stride)
                _lock(weights.locks, slot)
                update_row(weights, offset, update.vectors, direction, step, capped, rule.max_norm)
                _unlock(weights.locks, slot)
            else:  # One shared call between two tests of the lock would slow down the usual case.
                update_row(weights, offset, update.vectors, direction, step, capped, rule.max_norm)


@inlined
def _merge_copy(weights: Weights, max_norm: np.float32, copies: Copies, slot: int) -> None:
    stride, row = weights.stride, weights.copied_rows[slot]
    mine, before = slot * stride, (len(weights.copied_rows) + slot) * stride
    if add_scaled(copies.values, before, copies.values, mine, np.float32(-1), stride) != 0:
        capped = weights.rhs_offset == 0 or row < weights.rhs_offset
        update_row(weights, row * stride, copies.values, before, ONE, capped, max_norm)
    for column in range(0, stride, LANES):
        value = load(weights.table, row * stride + column)
        store(copies.values, mine + column, value)
        store(copies.values, before + column, value)
    for side in range(2):
        if copies.squares[0, slot, side] != copies.squares[1, slot, side]:
            change = copies.squares[0, slot, side] - copies.squares[1, slot, side]
            weights.squares[row, side] = max(ZERO, weights.squares[row, side] + change)
        copies.squares[0, slot, side] = copies.squares[1, slot, side] = weights.squares[row, side]


@helper
def merge_copies(weights: Weights, max_norm: np.float32, copies: Copies, thread: int) -> None:
    """Add what this thread changed in its copies to the shared rows, and copy those anew."""
    stride, count = weights.stride, len(weights.copied_rows)
    size = max(1, min(_LARGEST_STRIPE, count // _FEWEST_STRIPES))
    stripes = (count + size - 1) // size
    first_stripe = _place_of(thread, stripes)  # Threads that all began at the first would queue behind one another.
    for turn in range(stripes):
        start = (first_stripe + turn) % stripes * size
        stop = min(count, start + size)
        _lock(weights.locks, start)
        for slot in range(start, stop):
            prefetch_row_to_write(weights.table, weights.copied_rows[min(slot + 2, stop - 1)] * stride, stride)
            _merge_copy(weights, max_norm, copies, slot)
        _unlock(weights.locks, start)


@compiled
def cap_rows(weights: Weights, start: int, stop: int, max_norm: np.float32) -> None:
    for offset in range(start * weights.stride, stop * weights.stride, weights.stride):
        cap_length(weights.table, offset, weights.stride, dot(weights.table, offset, offset, weights.stride), max_norm)
