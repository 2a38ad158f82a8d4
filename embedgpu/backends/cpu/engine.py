"""Training on threads."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from typing import Any

import numpy as np

from embedgpu.backends.base import Replica, Staged
from embedgpu.backends.cpu.hot_rows import find_hot_rows
from embedgpu.backends.cpu.schedule import ABANDONED, COUNTERS, Barrier, train_tiles
from embedgpu.backends.cpu.workspace import Update, Weights, Workspace
from embedgpu.backends.cpu.writing import cap_rows
from embedgpu.compiled.intrinsics import CACHE_LINE_BYTES
from embedgpu.core.corpus import Corpus
from embedgpu.core.tables import Tables
from embedgpu.distributed.group import Group
from embedgpu.planning.job import LARGEST_TILE, Job, Rule
from embedgpu.planning.sampling import Sampler
from embedgpu.system.mapping import is_mapped
from embedgpu.system.memory import host_memory_limit, require_memory
from embedgpu.system.signals import uninterrupted
from embedgpu.system.threads import chunks, usable_threads

_EXAMPLES_PER_MERGE = 256
THREADS_OF_A_WAVE = 16  # What its tiles are sized for, since the real number must not change the result.
_MOST_TILES_PER_WAVE = 64
_FIRST_FEATURES = 4096
_FLOATS_PER_FIRST_SLICE = 5e7  # For each thread.
_PAGE_CACHE_SHARE = 0.6
_DISK_BYTES_PER_SECOND = 2e9
_CACHE_LINE = 16  # Elements that keep two threads' sums apart.


class CpuEngine:
    def __init__(self, job: Job, tables: Tables) -> None:
        settings, self._adagrad = job.settings, job.settings.adagrad
        self._plan(job, usable_threads(settings.thread))
        size, threads, interval = self.tile_size, self._threads, self._merge_interval(self.most_tiles)
        self.first_slice = threads * max(1, int(_FLOATS_PER_FIRST_SLICE / job.floats_per_example(size) / size))
        self._capped_rows = tables.rows if settings.traits.caps_rows else 0
        self._max_norm = np.float32(settings.norm)
        rows, stride = tables.rows_of_both.shape
        crowding = job.crowding((self.most_tiles - interval) * size, size)
        hot = find_hot_rows(job, crowding, size, interval, racers=1 if self.in_waves else threads, stride=stride)
        slots = np.full(rows, -1, np.int16)
        slots[hot.rows] = np.arange(len(hot.rows))
        self._weights = Weights(
            table=tables.rows_of_both.reshape(-1),
            squares=job.first_squares(rows),
            slots=slots,
            crowding=hot.crowding,
            copied_rows=hot.rows[: hot.copied],
            locks=np.zeros((hot.copied + hot.locked, CACHE_LINE_BYTES // 8), np.int64),
            touched=np.zeros(rows if settings.distributed else 0, np.uint8),
            stride=stride,
            rhs_offset=tables.rhs_offset,
        )
        scratch = self._scratch_bytes(job, stride)
        require_memory(scratch, host_memory_limit(), "The threads' scratch space", "this machine", job.cure_for_scratch)
        self._workspaces: dict[tuple[int, int], Workspace] = {}
        self._updates: dict[tuple[int, int], Update] = {}
        self._pool = ThreadPoolExecutor(threads)
        if job.squares is None:
            self._cap_all_rows()

    def _plan(self, job: Job, threads: int) -> None:
        """Choose the size of a tile, and how many tiles and threads work at once."""
        self.in_waves = job.settings.deterministic
        share = job.safe_concurrency // (THREADS_OF_A_WAVE if self.in_waves else threads)
        self.tile_size = job.tile_size(min(LARGEST_TILE, share))
        safe_tiles = max(1, job.safe_concurrency // self.tile_size)
        self._threads = threads = min(threads, safe_tiles, _MOST_TILES_PER_WAVE if self.in_waves else threads)
        self.most_tiles = (
            min(safe_tiles, _MOST_TILES_PER_WAVE) if self.in_waves else threads * self._merge_interval(safe_tiles)
        )
        self._stacked = self.most_tiles if self.in_waves else 1  # The updates that are kept at once.

    def _drawn_at_once(self, staged: Sampler) -> Sampler:
        """A sampler with the tiles that a thread's scratch space must hold."""
        return staged

    def _scratch_bytes(self, job: Job, stride: int) -> int:
        vectors = max(self._stacked, self._threads) * (3 * self.tile_size + job.negatives)
        return 4 * stride * vectors + self._threads * 12 * job.negatives * self.tile_size

    def _threads_for(self, tiles_at_once: int) -> int:
        return min(self._threads, tiles_at_once)

    def _merge_interval(self, tiles_at_once: int) -> int:
        """How many tiles a thread trains on its own copies of the hottest rows."""
        if self.in_waves or self._threads == 1:
            return 1
        return max(1, min(_EXAMPLES_PER_MERGE // self.tile_size, tiles_at_once // self._threads))

    def corpus_room(self, corpus: Corpus) -> int:
        """Drawing at random from a mapped file that does not stay in the page cache would wait on the disk."""
        limit = host_memory_limit()
        return int(_PAGE_CACHE_SHARE * limit) if limit and is_mapped(corpus.tokens) else sys.maxsize

    def epoch_seconds(self, job: Job) -> float:
        return job.cpu_epoch_seconds

    def epochs_per_copy(self, job: Job) -> float:
        return job.nbytes / _DISK_BYTES_PER_SECOND / self.epoch_seconds(job)

    def host_buffer(self, size: int) -> np.ndarray:
        return np.empty(size, np.uint8)

    def stage(self, arrays: Staged) -> Staged:
        return arrays.on_host() if isinstance(arrays, Corpus) else arrays

    def write_back(self) -> None:
        if not self.in_waves:  # Rows are capped as they are written. This catches those that lost a race.
            self._cap_all_rows()

    def squares(self) -> np.ndarray:
        return self._weights.squares

    def replica(self, group: Group) -> Replica:
        from embedgpu.backends.cpu.replica import CpuReplica

        return CpuReplica(group, self._weights, self._capped_rows, self._max_norm, self._adagrad)

    def close(self) -> None:
        self._pool.shutdown()

    @uninterrupted()
    def _cap_all_rows(self) -> None:
        parts = chunks(self._capped_rows, max(4096, -(-self._capped_rows // self._threads)))
        list(self._pool.map(lambda part: cap_rows(self._weights, part.start, part.stop, self._max_norm), parts))

    def _update(self, staged: Sampler, rule: Rule, thread: int, features: int = 0) -> Update:
        """A thread's own, or in waves the one that all share. With `features`, a new one that holds so many."""
        key = 0 if self.in_waves else thread, staged.negatives
        if features or key not in self._updates:
            room = 2 * features + _FIRST_FEATURES
            self._updates[key] = Update.stack(
                self._stacked, self._drawn_at_once(staged), self._weights.stride, room, rule.serial
            )
        return self._updates[key]

    @uninterrupted()
    def _on_all_threads(self, work: Callable[[int], tuple[int, int]], barrier: Barrier) -> tuple[int, int]:
        workers = []
        try:
            for thread in range(barrier.threads):
                workers.append(self._pool.submit(work, thread))
            return [worker.result() for worker in as_completed(workers)][0]  # noqa: RUF015
        finally:
            barrier.counters[ABANDONED] = 1
            wait(workers)

    def _next_barrier(self, rule: Rule, first: int, stop: int) -> int:
        """Threads wait for one another whenever the rate has halved.

        On a busy machine a thread can be put aside in the middle of a tile. Its long steps must not land after the
        others have finished with short ones.
        """
        if self.in_waves or self._threads == 1 or rule.rate_drop <= 0:
            return stop
        return min(stop, first + max(rule.tiles_at_once, int(rule.start_rate / rule.rate_drop - first) // 2))

    def _train_tiles(self, *arguments: Any) -> tuple[int, int]:
        return train_tiles(*arguments)

    def run(self, staged: Sampler, rule: Rule, first: int, stop: int) -> np.ndarray:
        epochs = staged.epochs_of(first, stop)
        losses = np.zeros((self._threads, len(epochs) + _CACHE_LINE))
        tiles = rule.tiles_at_once
        threads, interval = self._threads_for(tiles), self._merge_interval(tiles)
        wave = tiles if self.in_waves else 0

        def work(thread: int) -> tuple[int, int]:
            key = thread, staged.negatives
            if key not in self._workspaces:
                self._workspaces[key] = Workspace.empty(self._drawn_at_once(staged), self._weights)
            workspace, tile, features = self._workspaces[key], first + thread, 0
            while True:
                update = self._update(staged, rule, thread, features)
                arguments = staged, self._weights, rule, workspace, update, barrier, thread, first, tile
                tile, features = self._train_tiles(*arguments)
                if self.in_waves or not features:
                    return tile, features

        needed = 0
        while first < stop:
            self._update(staged, rule, 0, needed)
            end = self._next_barrier(rule, first, stop)
            barrier = Barrier(threads, wave, interval, end, epochs.start, np.zeros(COUNTERS, np.int64), losses)
            reached, needed = self._on_all_threads(work, barrier)
            first = reached if needed else end
        return losses[:, : len(epochs)].sum(axis=0)
