"""The arrays that the CPU's step works on."""

from typing import NamedTuple

import numpy as np

from embedgpu.backends.cpu.losses import IGNORED
from embedgpu.compiled.jit import inlined
from embedgpu.compiled.simd import LANES
from embedgpu.core.tables import Side, aligned_zeros
from embedgpu.planning.sampling import Draws, Sampler

ROWS_AHEAD = 12  # Features whose rows are prefetched.
LHS, RHS = map(int, Side)


class Weights(NamedTuple):
    """What all threads update. Rows are numbered through both tables."""

    table: np.ndarray  # float32, flat.
    squares: np.ndarray  # float32 (rows, 2): for each side, Adagrad's sum or fastText's running mean.
    slots: np.ndarray  # int16 (rows,): a hot row's place in `crowding`, otherwise -1.
    crowding: np.ndarray  # float32: see `Job.crowding`.
    copied_rows: np.ndarray  # int64: the rows of the first slots, of which each thread has a copy.
    locks: np.ndarray  # int64 (slots, 8): a cache line for each copied or locked row. It starts with 1 while held.
    touched: np.ndarray  # uint8 (rows,): 1 if written since the processes last merged. Empty in a process on its own.
    stride: int  # Floats from one row to the next.
    rhs_offset: int  # The first row of the right-hand table.


class Copies(NamedTuple):
    """A thread's own copies of the hottest rows, whose cache lines would otherwise bounce between all cores."""

    values: np.ndarray  # float32, flat: the rows, and then the rows as they were at the last merge.
    squares: np.ndarray  # float32 (2, rows, 2), likewise.
    offset: int  # From the start of the table to the start of `values`, in floats, so one index reaches both.

    @classmethod
    def empty(cls, weights: Weights) -> "Copies":
        values = aligned_zeros(2 * len(weights.copied_rows) * weights.stride)
        offset = (values.ctypes.data - weights.table.ctypes.data) // values.itemsize
        return cls(values, np.zeros((2, len(weights.copied_rows), 2), np.float32), offset)


class Update(NamedTuple):
    """What a tile does to the table. Each update steps the rows of one bag against one of the vectors."""

    # The tile's features after dropout, bag after bag.
    rows: np.ndarray
    offsets: np.ndarray  # Of each row in the flat table.
    feature_weights: np.ndarray
    vectors: np.ndarray  # Flat: one for each bag, and then one gradient for each example.
    bag_updates: np.ndarray  # int64 (updates + 1, 4): first feature, stop, side (-1 ends the list), vector's offset.
    scales: np.ndarray  # float32 (updates + 1, 2): the rate, and the gradient's mean square.

    @classmethod
    def stack(cls, tiles: int, sampler: Sampler, stride: int, features: int, serial: bool) -> "Update":
        """Room for several tiles: each array has one more dimension."""
        most = sampler.bags + (sampler.negatives * sampler.tile_size if serial else 0) + 1
        return cls(
            rows=np.zeros((tiles, features + ROWS_AHEAD), np.int64),
            offsets=np.zeros((tiles, features + ROWS_AHEAD), np.int64),
            feature_weights=np.empty((tiles, features + ROWS_AHEAD), np.float32),
            vectors=aligned_zeros(tiles, (sampler.bags + sampler.tile_size + 4) * stride),
            bag_updates=np.zeros((tiles, most, 4), np.int64),
            scales=np.zeros((tiles, most, 2), np.float32),
        )


@inlined
def update_at(stack: Update, i: int) -> Update:
    features = stack.rows[i], stack.offsets[i], stack.feature_weights[i]
    return Update(*features, stack.vectors[i], stack.bag_updates[i], stack.scales[i])


class Workspace(NamedTuple):
    """One thread's scratch space."""

    draws: Draws
    copies: Copies
    # Per bag.
    bag_starts: np.ndarray
    fingerprints: np.ndarray  # Equal for equal bags.
    mean_squares: np.ndarray  # Each vector's squared length divided by dim.
    corrections: np.ndarray  # For the answers and the negatives: see `Lexicon`.
    # One example at a time.
    scores: np.ndarray
    picked: np.ndarray
    score_grads: np.ndarray
    # What the examples leave for the updates.
    answer_grads: np.ndarray  # The score gradient of each answer. 0 where there is no update.
    term_counts: np.ndarray  # A negative's gradient has a term for each example that takes part: their number,
    term_vectors: np.ndarray  # their vectors,
    term_factors: np.ndarray  # their weighted score gradients,
    term_sums: np.ndarray  # for fastText the sum of those,
    term_squares: np.ndarray  # and the sum of their mean squares, for fastText each times its factor.

    @classmethod
    def empty(cls, sampler: Sampler, weights: Weights) -> "Workspace":
        size, negatives = sampler.tile_size, sampler.negatives
        return cls(
            draws=Draws.empty(sampler),
            copies=Copies.empty(weights),
            bag_starts=np.zeros(sampler.bags + 1, np.int64),
            fingerprints=np.zeros(sampler.bags, np.uint32),
            mean_squares=np.zeros(sampler.bags + size, np.float32),
            corrections=np.zeros(size + negatives, np.float32),
            scores=np.full(negatives + 2 * LANES, IGNORED),
            picked=np.zeros(negatives + 1, np.int64),
            score_grads=np.zeros(negatives + LANES, np.float32),
            answer_grads=np.zeros(size, np.float32),
            term_counts=np.zeros(negatives, np.int64),
            term_vectors=np.zeros(negatives * (size + 1), np.int64),
            term_factors=np.zeros(negatives * (size + 1), np.float32),
            term_sums=np.zeros(negatives, np.float32),
            term_squares=np.zeros(negatives, np.float32),
        )
