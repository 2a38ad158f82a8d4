"""The training step for one tile, and a thread's loop over tiles. `cuda_kernels/train.cu` is the twin."""

from typing import NamedTuple

import numpy as np

from embedgpu.backends.base import SMALLEST_NORM
from embedgpu.backends.cpu.losses import IGNORED, hinge, softmax
from embedgpu.backends.cpu.rows import (
    add_scaled,
    cap_length,
    dot,
    dot_with_four,
    inverse_length,
    prefetch_row,
    scale_row,
    weighted_sum,
)
from embedgpu.compiled.intrinsics import fetch_add, float_bits, prefetch, trailing_zeros
from embedgpu.compiled.jit import compiled, helper, inlined
from embedgpu.compiled.random import survivors
from embedgpu.compiled.simd import LANES, load, store
from embedgpu.corpus import Corpus
from embedgpu.sampling import Draws, Sampler, count_features, draw_tile
from embedgpu.tables import aligned_zeros
from embedgpu.training.plan import ADAGRAD_EPSILON, SMALLEST_PUSH, Rule

_ROWS_AHEAD = 12
_CACHED_FLOATS = 1 << 17  # A smaller table stays in cache without prefetching.
_LHS, _RHS = 0, 1


class Weights(NamedTuple):
    """What all threads update, without locks. Rows are numbered through both tables."""

    table: np.ndarray  # float32, flat.
    squares: np.ndarray  # float32 (rows, 2): Adagrad's sum for each side.
    slots: np.ndarray  # int16 (rows,): a hot row's place in `hot_rows`, otherwise -1.
    hot_rows: np.ndarray  # int64
    damping: np.ndarray  # float32, for each hot row.
    width: int
    rhs_offset: int  # The first row of the right-hand table.
    merge_interval: int  # Tiles.


class Copies(NamedTuple):
    """A thread's own copies of the hot rows, whose cache lines would otherwise bounce between all cores."""

    values: np.ndarray  # float32, flat: the rows, and then the rows as they were at the last merge.
    squares: np.ndarray  # float32 (2, hot rows, 2), likewise.
    offset: int  # From the start of the table to the start of `values`, in floats, so one index reaches both.

    @classmethod
    def empty(cls, weights: Weights) -> "Copies":
        values = aligned_zeros(2 * len(weights.hot_rows) * weights.width)
        offset = (values.ctypes.data - weights.table.ctypes.data) // values.itemsize
        return cls(values, np.zeros((2, len(weights.hot_rows), 2), np.float32), offset)


class Workspace(NamedTuple):
    """One thread's scratch space."""

    draws: Draws
    copies: Copies
    # The tile's features after dropout, bag after bag.
    rows: np.ndarray
    offsets: np.ndarray  # Of each row in the flat table.
    feature_weights: np.ndarray
    # Per bag.
    bag_starts: np.ndarray
    fingerprints: np.ndarray  # Equal for equal bags.
    vectors: np.ndarray  # Flat. After the bags come one gradient per example and one spare row.
    energies: np.ndarray  # Each vector's squared length divided by dim.
    # One example at a time.
    scores: np.ndarray
    picked: np.ndarray
    pulls: np.ndarray
    # What the examples leave for the update.
    answer_pulls: np.ndarray  # 0 where there is no update.
    push_counts: np.ndarray  # Per negative: how many examples push it,
    pushers: np.ndarray  # their vectors,
    pushes: np.ndarray  # how hard,
    push_energies: np.ndarray  # and the sum of their energies.

    @classmethod
    def empty(cls, sampler: Sampler, weights: Weights, features: int) -> "Workspace":
        size, negatives, vectors = sampler.tile_size, sampler.negatives, sampler.bags + sampler.tile_size + 4
        return cls(
            draws=Draws.empty(sampler),
            copies=Copies.empty(weights),
            rows=np.zeros(features + _ROWS_AHEAD, np.int64),
            offsets=np.zeros(features + _ROWS_AHEAD, np.int64),
            feature_weights=np.empty(features + _ROWS_AHEAD, np.float32),
            bag_starts=np.zeros(sampler.bags + 1, np.int64),
            fingerprints=np.zeros(sampler.bags, np.uint32),
            vectors=aligned_zeros(vectors * weights.width),
            energies=np.zeros(vectors, np.float32),
            scores=np.full(negatives + 2 * LANES, IGNORED),
            picked=np.zeros(negatives + 1, np.int64),
            pulls=np.zeros(negatives + 1, np.float32),
            answer_pulls=np.zeros(size, np.float32),
            push_counts=np.zeros(negatives, np.int64),
            pushers=np.zeros(negatives * size, np.int64),
            pushes=np.zeros(negatives * size, np.float32),
            push_energies=np.zeros(negatives, np.float32),
        )


@helper
def _list_features(corpus: Corpus, weights: Weights, rule: Rule, work: Workspace) -> None:
    spans, size, count = work.draws.spans, len(work.answer_pulls), np.uint64(0)
    for bag in range(len(spans)):
        drop_below, first_row = (rule.drop_lhs, 0) if bag < size else (rule.drop_rhs, weights.rhs_offset)
        key, place, fingerprint, first_feature = work.draws.dropout_keys[bag], 0, np.uint32(0), count
        for span in (0, 2):
            for first in range(spans[bag, span], spans[bag, span + 1], 64):
                length = min(64, spans[bag, span + 1] - first)
                kept = ~np.uint64(0) >> np.uint64(64 - length)
                if drop_below:
                    kept &= survivors(key, place, drop_below)
                place += length
                while kept:
                    position = np.uint64(first + trailing_zeros(kept))
                    kept &= kept - np.uint64(1)
                    row = first_row + corpus.tokens[position]
                    weight = corpus.weights[position] if len(corpus.weights) else np.float32(1)
                    slot = weights.slots[np.uint64(row)]
                    work.rows[count], work.feature_weights[count] = row, weight
                    work.offsets[count] = row * weights.width if slot < 0 else work.copies.offset + slot * weights.width
                    mixed = (row + 0x9E3779B9 * (float_bits(weight) + np.int64(count - first_feature))) * 0x2C1B3C6D
                    fingerprint = np.uint32(fingerprint + (mixed ^ mixed >> 29))
                    count += np.uint64(1)
        work.bag_starts[bag + 1], work.fingerprints[bag] = count, fingerprint


@helper
def _project(weights: Weights, rule: Rule, work: Workspace) -> None:
    width, fetched = weights.width, 0
    features = work.bag_starts[-1] if len(weights.table) > _CACHED_FLOATS else 0
    for bag in range(len(work.fingerprints)):
        start, stop = work.bag_starts[bag], work.bag_starts[bag + 1]
        while fetched < min(stop + _ROWS_AHEAD, features):
            prefetch_row(weights.table, work.offsets[fetched], width)
            fetched += 1
        square = weighted_sum(
            weights.table, work.offsets, work.feature_weights, start, stop, width, work.vectors, bag * width
        )
        if rule.cosine:
            factor = inverse_length(max(square, np.float32(SMALLEST_NORM**2)))
        elif stop - start <= 1:
            factor = np.float32(1)
        else:
            factor = np.float32(stop - start) ** -rule.length_power
        scale_row(work.vectors, bag * width, width, factor)
        work.energies[bag] = square * factor * factor / np.float32(rule.dim)


@inlined
def _is_empty(work: Workspace, bag: int) -> bool:
    return work.bag_starts[bag] == work.bag_starts[bag + 1]


@helper
def _differentiate(rule: Rule, rate: np.float32, width: int, work: Workspace) -> float:
    """Score each example, and leave its gradient and its pushes in the workspace. Returns the summed loss."""
    size, negatives, bags, total_loss = len(work.answer_pulls), len(work.push_counts), len(work.fingerprints), 0.0
    any_empty = False
    for negative in range(negatives):
        work.push_counts[negative] = work.push_energies[negative] = 0
        any_empty |= _is_empty(work, 2 * size + negative)
    for example in range(size):
        work.answer_pulls[example] = 0
        weight, left, right = work.draws.weights[example], example * width, (size + example) * width
        if weight == 0 or _is_empty(work, example) or _is_empty(work, size + example):
            continue
        answer = dot(work.vectors, left, right, width)
        for first in range(0, negatives, 4):
            dot_with_four(work.vectors, left, (2 * size + first) * width, width, work.scores, first)
        work.scores[negatives] = work.scores[negatives + 1] = work.scores[negatives + 2] = IGNORED
        fingerprint, rivals = work.fingerprints[size + example], work.fingerprints[2 * size :]
        for negative in range(negatives):
            work.scores[negative] = IGNORED if rivals[negative] == fingerprint else work.scores[negative]
        if any_empty:
            for negative in range(negatives):
                if _is_empty(work, 2 * size + negative):
                    work.scores[negative] = IGNORED

        if rule.softmax:
            loss, count, answer_pull = softmax(answer, work.scores, negatives, work.picked, work.pulls)
        else:
            loss, count, answer_pull = hinge(
                answer, work.scores, negatives, rule.margin, rule.max_violators, work.picked, work.pulls
            )
        total_loss += weight * loss + np.float32(0) * answer  # A NaN violates no margin, but must show.
        if count == 0 or not rule.learns:
            continue
        for i in range(count):
            negative = work.picked[i]
            work.picked[i] = (2 * size + negative) * width
            if rate * work.pulls[i] > np.float32(SMALLEST_PUSH):
                slot = negative * size + work.push_counts[negative]
                work.pushers[slot], work.pushes[slot] = left, weight * work.pulls[i]
                work.push_energies[negative] += work.energies[example]
                work.push_counts[negative] += 1
        work.picked[count], work.pulls[count] = right, answer_pull
        # A softmax that is sure of its answer pulls with exactly 0, and still feeds Adagrad.
        work.answer_pulls[example] = min(answer_pull, np.float32(-1e-30))
        gradient = bags + example
        square = weighted_sum(
            work.vectors, work.picked, work.pulls, 0, count + 1, width, work.vectors, gradient * width
        )
        work.energies[gradient] = square / np.float32(rule.dim)
    return total_loss


@inlined
def _step_bag(
    weights: Weights, rule: Rule, work: Workspace, bag: int, direction: int, energy: np.float32, rate: np.float32
) -> None:
    """Move each feature of a bag against one of the workspace's vectors."""
    side = _LHS if bag < len(work.answer_pulls) else _RHS
    capped = side == _LHS or weights.rhs_offset == 0
    for feature in range(np.uint64(work.bag_starts[bag]), np.uint64(work.bag_starts[bag + 1])):
        row, offset = work.rows[feature], work.offsets[feature]
        slot, step = weights.slots[np.uint64(row)], rate * work.feature_weights[feature]
        if slot >= 0:
            step *= weights.damping[slot]
        if rule.adagrad:
            prefetch(weights.squares, 2 * work.rows[feature + np.uint64(4)])
            if slot >= 0:
                seen = work.copies.squares[0, slot, side] = work.copies.squares[0, slot, side] + energy
            else:
                seen = weights.squares[row, side] = weights.squares[row, side] + energy
            step /= np.sqrt(seen + np.float32(ADAGRAD_EPSILON))
        if step != 0:
            square = add_scaled(weights.table, offset, work.vectors, direction, -step, weights.width)
            if capped:
                cap_length(weights.table, offset, weights.width, square, rule.max_norm)


@helper
def _update(weights: Weights, rule: Rule, rate: np.float32, work: Workspace) -> None:
    size, bags, width = len(work.answer_pulls), len(work.fingerprints), weights.width
    for example in range(size):
        if work.answer_pulls[example] != 0:
            step, gradient = rate * work.draws.weights[example], bags + example
            _step_bag(weights, rule, work, example, gradient * width, work.energies[gradient], step)
            step *= work.answer_pulls[example]
            _step_bag(weights, rule, work, size + example, example * width, work.energies[example], step)
    spare = (bags + size) * width
    for negative in range(len(work.push_counts)):
        start, stop = negative * size, negative * size + work.push_counts[negative]
        while start < stop:
            # All pushes on a negative are written as one, except when StarSpace's order is wanted.
            end = start + 1 if rule.serial else stop
            energy = work.energies[work.pushers[start] // width] if rule.serial else work.push_energies[negative]
            weighted_sum(work.vectors, work.pushers, work.pushes, start, end, width, work.vectors, spare)
            _step_bag(weights, rule, work, 2 * size + negative, spare, energy, rate)
            start = end


@helper
def _merge(weights: Weights, max_norm: np.float32, copies: Copies) -> None:
    """Add what this thread changed in its copies to the shared rows, and copy those anew."""
    width, count = weights.width, len(weights.hot_rows)
    for slot in range(count):
        row, mine, before = weights.hot_rows[slot], slot * width, (count + slot) * width
        prefetch_row(weights.table, weights.hot_rows[min(slot + 2, count - 1)] * width, width)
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
                weights.squares[row, side] += copies.squares[0, slot, side] - copies.squares[1, slot, side]
            copies.squares[0, slot, side] = copies.squares[1, slot, side] = weights.squares[row, side]


@compiled
def train_tiles(
    sampler: Sampler, weights: Weights, rule: Rule, work: Workspace, cursor: np.ndarray, tile: int, stop: int,
    losses: np.ndarray, first_epoch: int,
) -> tuple[int, int]:  # fmt: skip
    """Train on `tile`, then on tiles claimed from the shared `cursor`, until `stop`.

    Returns early, with a tile's number and its count of features, if the workspace is too small for it.
    """
    done = features = 0
    while True:
        if tile < stop:
            draw_tile(sampler, tile, work.draws)
            features = count_features(work.draws)
        leaving = tile >= stop or features + _ROWS_AHEAD > len(work.rows)
        if leaving or done % weights.merge_interval == 0:
            _merge(weights, rule.max_norm, work.copies)
        if leaving:
            return min(tile, stop), features
        rate = np.float32(rule.start_rate - tile * rule.rate_drop)
        _list_features(sampler.corpus, weights, rule, work)
        _project(weights, rule, work)
        epoch = tile // (sampler.pair_tiles + sampler.word_tiles)
        losses[epoch - first_epoch] += _differentiate(rule, rate, weights.width, work)
        _update(weights, rule, rate, work)
        tile = fetch_add(cursor, 1)
        done += 1


@compiled
def cap_rows(weights: Weights, start: int, stop: int, max_norm: np.float32) -> None:
    for offset in range(start * weights.width, stop * weights.width, weights.width):
        cap_length(weights.table, offset, weights.width, dot(weights.table, offset, offset, weights.width), max_norm)
