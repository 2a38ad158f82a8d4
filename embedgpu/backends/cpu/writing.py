"""Writing updates to the table."""

import numpy as np

from embedgpu.backends.cpu.rows import add_scaled, cap_length, dot, prefetch_row
from embedgpu.backends.cpu.workspace import LHS, Copies, Update, Weights
from embedgpu.compiled.intrinsics import prefetch
from embedgpu.compiled.jit import compiled, helper, inlined
from embedgpu.compiled.random import below
from embedgpu.compiled.simd import LANES, load, store
from embedgpu.config.objectives import STARSPACE
from embedgpu.planning.job import ADAGRAD_EPSILON, FEWEST_REMEMBERED, SCORE_BUDGET, Rule

_SCATTER = np.uint64(0x9E3779B97F4A7C15)


@inlined
def _owner(row: int, owners: int) -> int:
    return below(np.uint64(row) * _SCATTER, owners)


@helper
def apply_update(weights: Weights, rule: Rule, copies: Copies, update: Update, owner: int, owners: int) -> None:
    """Move the rows that belong to one of `owners` threads."""
    for move in range(len(update.moves)):
        side, direction = update.moves[move, 2], update.moves[move, 3]
        if side < 0:
            return
        rate, energy, capped = update.forces[move, 0], update.forces[move, 1], side == LHS or weights.rhs_offset == 0
        for feature in range(np.uint64(update.moves[move, 0]), np.uint64(update.moves[move, 1])):
            row, offset = update.rows[feature], update.offsets[feature]
            if owners > 1 and _owner(row, owners) != owner:
                continue
            if len(weights.touched) and not weights.touched[row]:
                weights.touched[row] = 1
            slot, step = weights.slots[np.uint64(row)], rate * update.feature_weights[feature]
            is_copied = 0 <= slot < len(weights.copied_rows)
            squares, place = (copies.squares[0], np.int64(slot)) if is_copied else (weights.squares, row)
            if slot >= 0:
                crowd = weights.crowding[slot] * rule.width_share
                if rule.objective != STARSPACE:
                    moved = abs(step) * energy * np.float32(rule.dim)
                    memory = crowd + crowd + np.float32(FEWEST_REMEMBERED)
                    squares[place, side] += (moved - squares[place, side]) / memory
                    crowd *= squares[place, side] / np.float32(SCORE_BUDGET)
                step /= max(np.float32(1), crowd)
            if rule.adagrad:
                prefetch(weights.squares, 2 * update.rows[feature + np.uint64(4)] if owners == 1 else 0)
                seen = squares[place, side] = squares[place, side] + energy
                step /= np.sqrt(seen + np.float32(ADAGRAD_EPSILON))
            if step != 0:
                square = add_scaled(weights.table, offset, update.vectors, direction, -step, weights.width)
                if capped:
                    cap_length(weights.table, offset, weights.width, square, rule.max_norm)


@helper
def merge_copies(weights: Weights, max_norm: np.float32, copies: Copies) -> None:
    """Add what this thread changed in its copies to the shared rows, and copy those anew."""
    width, count = weights.width, len(weights.copied_rows)
    for slot in range(count):
        row, mine, before = weights.copied_rows[slot], slot * width, (count + slot) * width
        prefetch_row(weights.table, weights.copied_rows[min(slot + 2, count - 1)] * width, width)
        if add_scaled(copies.values, before, copies.values, mine, np.float32(-1), width) != 0:
            square = add_scaled(weights.table, row * width, copies.values, before, np.float32(-1), width)
            if weights.rhs_offset == 0 or row < weights.rhs_offset:
                cap_length(weights.table, row * width, width, square, max_norm)
        for column in range(0, width, LANES):
            value = load(weights.table, row * width + column)
            store(copies.values, mine + column, value)
            store(copies.values, before + column, value)
        for side in range(2):
            if copies.squares[0, slot, side] != copies.squares[1, slot, side]:
                change = copies.squares[0, slot, side] - copies.squares[1, slot, side]
                weights.squares[row, side] = max(np.float32(0), weights.squares[row, side] + change)
            copies.squares[0, slot, side] = copies.squares[1, slot, side] = weights.squares[row, side]


@compiled
def cap_rows(weights: Weights, start: int, stop: int, max_norm: np.float32) -> None:
    for offset in range(start * weights.width, stop * weights.width, weights.width):
        cap_length(weights.table, offset, weights.width, dot(weights.table, offset, offset, weights.width), max_norm)
