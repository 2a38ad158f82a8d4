"""A thread's way through the tiles: hogwild, or in waves.

The tiles of a wave all read the table before any writes it. Then each thread writes the rows that it owns, tile
by tile in order, so the result is the same for any number of threads.
"""

from typing import NamedTuple

import numpy as np

from embedgpu.backends.cpu.features import list_features
from embedgpu.backends.cpu.step import differentiate, list_updates, project
from embedgpu.backends.cpu.workspace import Update, Weights, Workspace, update_at
from embedgpu.backends.cpu.writing import apply_update, merge_copies
from embedgpu.compiled.intrinsics import give_way, observe, synchronize
from embedgpu.compiled.jit import compiled, inlined
from embedgpu.planning.job import LOSS_GRID, Rule
from embedgpu.planning.sampling import Sampler, draw_tile

# Places in `Barrier.counters`, a cache line or two apart.
CLAIMED, ARRIVED, FEATURES_NEEDED, ABANDONED = 0, 16, 32, 48
COUNTERS = 64
_SPINS_BEFORE_GIVING_WAY = 2000


class Barrier(NamedTuple):
    """The threads that work on a range of tiles."""

    threads: int
    wave: int  # Tiles; 0 for hogwild.
    merge_interval: int  # Tiles between two merges of a thread's copies.
    stop: int
    first_epoch: int
    counters: np.ndarray  # int64, 0 at first.
    losses: np.ndarray  # float64 (threads, epochs and padding)


@inlined
def wait_for_all(barrier: Barrier) -> None:
    arrivals, spins = (synchronize(barrier.counters, ARRIVED, 1) // barrier.threads + 1) * barrier.threads, 0
    while observe(barrier.counters, ARRIVED) < arrivals and not observe(barrier.counters, ABANDONED):
        spins += 1
        give_way(spins > _SPINS_BEFORE_GIVING_WAY)


@inlined
def on_grid(loss: float) -> float:
    return np.floor(loss * LOSS_GRID + 0.5) / LOSS_GRID


@inlined
def end_of_wave(barrier: Barrier, first: int, per_epoch: int) -> int:
    place = first % per_epoch
    return min(barrier.stop, first - place + min(per_epoch, (place // barrier.wave + 1) * barrier.wave))


@compiled
def train_tiles(
    sampler: Sampler, weights: Weights, rule: Rule, work: Workspace, updates: Update, barrier: Barrier, thread: int,
    first: int, tile: int,
) -> tuple[int, int]:  # fmt: skip
    """Train on the tiles from `first` on, starting with `tile`. In waves, all threads share `updates`.

    If that is too small for a tile's features, returns the tile to go on with and their count. Otherwise 0 for it.
    """
    per_epoch, done, features = sampler.pair_tiles + sampler.word_tiles, 0, 0
    merge_copies(weights, rule.max_norm, work.copies, thread)
    while first < barrier.stop and not observe(barrier.counters, ABANDONED):
        end, loss = barrier.stop, 0.0
        if barrier.wave:
            end, tile = end_of_wave(barrier, first, per_epoch), first + thread
        while tile < end and not observe(barrier.counters, ABANDONED):
            out = update_at(updates, tile - first if barrier.wave else 0)
            draw_tile(sampler, tile, work.draws)
            features = list_features(sampler, weights, rule, work, out)
            if features:
                break
            rate = np.float32(rule.start_rate - tile * rule.rate_drop)
            project(weights, rule, work, out)
            tile_loss = on_grid(differentiate(sampler, weights, rule, rate, work, out))
            list_updates(sampler, weights.stride, rule, rate, work, out)
            if barrier.wave:
                loss += tile_loss
            else:
                barrier.losses[thread, tile // per_epoch - barrier.first_epoch] += tile_loss
                apply_update(weights, rule, work.copies, out, 0, 1)
                done += 1
                if done % barrier.merge_interval == 0:
                    merge_copies(weights, rule.max_norm, work.copies, thread)
            tile = first + barrier.threads + synchronize(barrier.counters, CLAIMED, 1)
        if not barrier.wave:
            merge_copies(weights, rule.max_norm, work.copies, thread)
            return tile, features
        if features:
            synchronize(barrier.counters, FEATURES_NEEDED, features)
        wait_for_all(barrier)
        features = observe(barrier.counters, FEATURES_NEEDED)
        if features:
            return first, features
        if observe(barrier.counters, ABANDONED):
            break
        barrier.losses[thread, first // per_epoch - barrier.first_epoch] += loss
        if thread == 0:
            barrier.counters[CLAIMED] = 0
        for slot in range(end - first):
            apply_update(weights, rule, work.copies, update_at(updates, slot), thread, barrier.threads)
        wait_for_all(barrier)
        first = end
    return barrier.stop, 0
