"""Training on one part of the data, and merging with the other processes several times an epoch."""

import itertools
import logging
import math
import time

import numpy as np

from embedgpu.backends.base import CHANGE_EXTRAS
from embedgpu.core.tables import row_stride
from embedgpu.distributed.group import Group
from embedgpu.planning.job import SCORE_BUDGET
from embedgpu.planning.sampling import Census
from embedgpu.system.memory import format_size
from embedgpu.system.threads import chunks
from embedgpu.training.trainer import Trainer

log = logging.getLogger("embedgpu.timing")
_FEWEST_MERGES_PER_EPOCH = 4
# Left alone with tiny random weights, each rank would lay out the space in its own way, and their changes would not
# add up. So the first round is halved this many times, and merges come after stretches that double in length.
_FIRST_ROUND_HALVINGS = 8
_USUAL_SCORE_CHANGE = 3.3  # How far one of fastText's updates moves scores, early in a run.
_LONGEST_ROUND_SECONDS = 2  # By estimate. A run can stop, or write a checkpoint, only between rounds.


class MergingTrainer:
    """To the epoch loop, each round of training and merging is one tile."""

    first_slice = fewest_tiles = 1

    def __init__(self, inner: Trainer, group: Group, table_rows: int) -> None:
        self._inner, self._group, self.job, self.engine = inner, group, inner.job, inner.engine
        self.census = Census(*map(sum, zip(*group.gather(inner.census), strict=True)))
        by_time = max(group.gather(inner.engine.epoch_seconds(inner.job))) / _LONGEST_ROUND_SECONDS
        per_run, most = self.job.settings.traits.merges
        by_count = min(most, max(_FEWEST_MERGES_PER_EPOCH, per_run / self.job.settings.epoch))
        self.tiles = math.ceil(max(by_count, by_time))
        rows, factors = group.from_leader(self._safe_factors)
        self._least = np.full(table_rows, factors.max(), np.float32)  # Unseen rows are as rare as the rarest.
        self._least[rows] = factors
        self._row_bytes = 4 * (row_stride(self.job.settings.dim) + CHANGE_EXTRAS)
        self._replica = inner.engine.replica(group)
        logging.getLogger("embedgpu").info(f"merging through {self._replica.route}")
        self._rows_at_once = max(group.gather(self._replica.bytes_at_once)) // self._row_bytes
        self._merges = self._merged_rows = 0
        self._seconds = 0.0

    def _safe_factors(self) -> tuple[np.ndarray, np.ndarray]:
        """The profile's rows, and the least factor on the sum of each one's changes.

        A rank does not see the others' examples of the same round, just as hogwild does not see those in flight. So
        the factor that damping would apply with that many in flight is safe, and no merge scales a row by less.
        """
        job, ranks = self.job, self._group.share.parts
        stale = self.census.examples * (ranks - 1) // (ranks * self.tiles)
        if job.settings.traits.measures_steps:
            crowding = stale * job.profile.heat * _USUAL_SCORE_CHANGE / SCORE_BUDGET
        else:
            crowding = job.crowding(stale, self.engine.tile_size)
        return job.profile.rows, 1 / np.maximum(1, crowding)

    def _first_tile(self, round_number: int) -> int:
        return round_number * self._inner.tiles // self.tiles

    def seek(self, tile: int) -> None:
        self._inner.seek(self._first_tile(tile))

    def next_stop(self, first: int, wanted: int) -> int:
        return first + 1

    def train(self, first: int, stop: int) -> np.ndarray:
        start, end = self._first_tile(first), self._first_tile(stop)
        early = [end >> halvings for halvings in range(_FIRST_ROUND_HALVINGS, 0, -1)] if first == 0 else []
        loss = sum(itertools.starmap(self._train_and_merge, itertools.pairwise([start, *early, end])))
        return np.array([sum(self._group.gather(loss))])

    def _train_and_merge(self, tile: int, end: int) -> float:
        loss = 0.0
        while tile < end:
            until = min(end, self._inner.next_stop(tile, tile + self._inner.first_slice))
            loss, tile = loss + float(self._inner.train(tile, until).sum()), until
        start = time.perf_counter()
        rows = self._group.unite(self._replica.changed_rows())
        for part in chunks(len(rows), self._rows_at_once):
            self._replica.merge(rows[part], self._least[rows[part]])
        self._merges, self._merged_rows = self._merges + 1, self._merged_rows + len(rows)
        self._seconds += time.perf_counter() - start
        return loss

    def validate(self) -> float:
        return self._group.from_leader(self._inner.validate)

    def close(self) -> None:
        if self._merges:
            rows = self._merged_rows // self._merges
            size = format_size(rows * self._row_bytes)
            log.debug(
                f"{self._merges:,} merges of {rows:,} rows ({size}) on average, with waiting: {self._seconds:.3f} s"
            )
        del self._replica
        self._inner.close()
