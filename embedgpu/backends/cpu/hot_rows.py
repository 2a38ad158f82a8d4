"""Which rows the threads copy, which they write under a lock, and which they damp."""

from typing import NamedTuple

import numpy as np

from embedgpu.planning.job import Job

_HOT_UPDATES_PER_MERGE = 2  # A row that a thread updates less often is not worth copying.
_MOST_COPIED_BYTES = 1 << 18
# The chance that another thread is at the same row. A store can wait long for its cache line, so the share of
# updates that are lost without a lock is several times this.
_CHANCE_THAT_NEEDS_A_LOCK = 0.002
_HARMLESS_MEAN_CHANCE = 0.0005  # Over all writes. Below it, locks cost time and change no score.
_MOST_SLOTS = np.iinfo(np.int16).max


class HotRows(NamedTuple):
    """The rows that get a slot: first the copied ones, then the locked ones, and last those that are only damped."""

    rows: np.ndarray
    crowding: np.ndarray  # float32: see `Job.crowding`. It is 0 for a row that is only locked.
    copied: int
    locked: int


def _needs_a_lock(writes: np.ndarray, is_copied: np.ndarray, racers: int) -> np.ndarray:
    shares = writes / writes.sum()
    chances = np.where(is_copied, 0, shares * (racers - 1))
    if np.sum(shares * chances) < _HARMLESS_MEAN_CHANCE:
        return np.zeros_like(is_copied)
    return chances > _CHANCE_THAT_NEEDS_A_LOCK


def find_hot_rows(job: Job, crowding: np.ndarray, tile_size: int, interval: int, racers: int, stride: int) -> HotRows:
    """`racers` threads write the table at once, and each merges its copies after `interval` tiles."""
    writes = job.writes(tile_size)
    is_copied = writes * (interval * tile_size) >= _HOT_UPDATES_PER_MERGE
    most_copied = _MOST_COPIED_BYTES // (4 * stride) if racers > 1 else 0
    is_copied &= np.cumsum(is_copied) <= most_copied
    is_locked = _needs_a_lock(writes, is_copied, racers)
    copied, locked = np.flatnonzero(is_copied), np.flatnonzero(is_locked)
    damped = np.flatnonzero(~is_copied & ~is_locked & (crowding > 1))
    damped = damped[np.argsort(-crowding[damped], kind="stable")]
    hot = np.concatenate([copied, locked, damped])[:_MOST_SLOTS]
    crowding = np.where(is_copied | (crowding > 1), crowding, 0)
    return HotRows(job.profile.rows[hot], crowding[hot].astype(np.float32), len(copied), len(locked))
