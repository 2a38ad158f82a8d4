"""Training on one part of the data, and merging with the other processes several times an epoch."""

import itertools
import logging
import math
import time

import numpy as np

from embedgpu.backends.base import CHANGE_EXTRAS
from embedgpu.core.corpus import Corpus
from embedgpu.core.tables import row_stride
from embedgpu.distributed.group import Group
from embedgpu.planning.job import SCORE_BUDGET
from embedgpu.planning.sampling import Census
from embedgpu.system.memory import format_size
from embedgpu.system.threads import chunks
from embedgpu.training.loop import Paced

log = logging.getLogger("embedgpu.timing")
# How often a run merges, and the most times an epoch that this may come to. A classifier's high rate needs more.
_MERGES, _SUPERVISED_MERGES = (128, 16), (512, 128)
_FEWEST_MERGES_PER_EPOCH = 4
# Left alone with tiny random weights, each rank would lay out the space in its own way, and their changes would not
# add up. So the first round is halved this many times, and merges come after stretches that double in length.
_FIRST_ROUND_HALVINGS = 8
_USUAL_SCORE_CHANGE = 3.3  # How far one of fastText's updates moves scores, early in a run.
_CPU_BYTES_AT_ONCE, _GPU_BYTES_AT_ONCE = 1 << 19, 1 << 28  # Of a merge. The former stay in a core's cache.
_SMALL_CORPUS_BYTES = 1 << 24
_LONGEST_ROUND_SECONDS = 2  # By estimate. A run can stop, or write a checkpoint, only between rounds.


def with_other_parts(corpus: Corpus, group: Group) -> Corpus | None:
    """All parts of a small corpus, this one first. Its own would lack many of the items that serve as negatives."""
    if not group.is_distributed or sum(group.gather(corpus.nbytes)) > _SMALL_CORPUS_BYTES:
        return None
    parts, own = group.gather(corpus), group.share.number
    return Corpus.joined(parts[own:] + parts[:own])


class MergingTrainer:
    """To the epoch loop, each round of training and merging is one tile."""

    first_slice = fewest_tiles = 1

    def __init__(self, inner: Paced, group: Group, table_rows: int) -> None:
        self._inner, self._group, self.job, self.engine = inner, group, inner.job, inner.engine
        self.census = Census(*map(sum, zip(*group.gather(inner.census), strict=True)))
        by_time = max(group.gather(inner.engine.epoch_seconds(inner.job))) / _LONGEST_ROUND_SECONDS
        per_run, most = _SUPERVISED_MERGES if self.job.settings.objective == "supervised" else _MERGES
        by_count = min(most, max(_FEWEST_MERGES_PER_EPOCH, per_run / self.job.settings.epoch))
        self.tiles = math.ceil(max(by_count, by_time))
        rows, factors = group.from_leader(self._safe_factors)
        self._least = np.full(table_rows, factors.max(), np.float32)  # Unseen rows are as rare as the rarest.
        self._least[rows] = factors
        self._row_bytes = 4 * (row_stride(self.job.settings.dim) + CHANGE_EXTRAS)
        at_once = _GPU_BYTES_AT_ONCE if inner.engine.gpu else _CPU_BYTES_AT_ONCE
        self._rows_at_once = max(group.gather(at_once)) // self._row_bytes
        self._replica, self._add_up = inner.engine.replica(), group.adder(inner.engine.gpu)
        self._merges = self._merged_rows = 0
        self._seconds = 0.0

    def _safe_factors(self) -> tuple[np.ndarray, np.ndarray]:
        """How much of its summed change each of the profile's rows bears: to hogwild, the other ranks are in flight."""
        job, ranks = self.job, self._group.share.parts
        stale = self.census.examples * (ranks - 1) // (ranks * self.tiles)
        if job.settings.is_fasttext:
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
            self._replica.merge(rows[part], self._least[rows[part]], self._add_up)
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
        del self._replica, self._add_up
        self._inner.close()
