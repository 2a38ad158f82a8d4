"""Training on threads."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from typing import TypeVar

import numpy as np

from embedgpu.backends.base import Replica
from embedgpu.backends.cpu.schedule import ABANDONED, COUNTERS, Crew, train_tiles
from embedgpu.backends.cpu.workspace import Update, Weights, Workspace
from embedgpu.backends.cpu.writing import cap_rows
from embedgpu.corpus import Corpus
from embedgpu.mapping import is_mapped
from embedgpu.memory import host_memory_limit, require_memory
from embedgpu.parallel import chunks, usable_threads
from embedgpu.sampling import Sampler
from embedgpu.tables import Tables
from embedgpu.training.plan import LARGEST_TILE, Job, Rule

R = TypeVar("R")
_EXAMPLES_PER_MERGE = 256
_HOT_UPDATES_PER_MERGE = 2  # A row that a thread updates less often is not worth copying.
_MOST_COPIED_BYTES = 1 << 18
_SMALLEST_TILE = 8
_MOST_TILES_PER_WAVE = 64
_FIRST_FEATURES = 4096
_FLOATS_PER_FIRST_SLICE = 5e7  # For each thread.
_PAGE_CACHE_SHARE = 0.6
_DISK_BYTES_PER_SECOND = 2e9
_CACHE_LINE = 16  # Elements that keep two threads' sums apart.


def _tile_size(job: Job) -> int:
    """fastText's runs are so narrow that a small one has work for all threads only in smaller tiles."""
    if job.settings.deterministic or not job.settings.is_fasttext:
        return job.tile_size()
    return job.tile_size(min(LARGEST_TILE, max(_SMALLEST_TILE, job.safe_width // usable_threads(job.settings.thread))))


def _hot_rows(job: Job, damping: np.ndarray, contended: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """The rows that get a slot, those that threads copy first; their damping; and how many are copied."""
    copied = job.profile.rows[contended]
    damped = np.flatnonzero(~contended & (damping < (job.undamped if job.settings.is_fasttext else 1)))
    damped = damped[np.argsort(damping[damped], kind="stable")][: np.iinfo(np.int16).max - len(copied)]
    return np.append(copied, job.profile.rows[damped]), np.append(damping[contended], damping[damped]), len(copied)


class CpuEngine:
    gpu = None

    def __init__(self, job: Job, tables: Tables) -> None:
        settings, size = job.settings, _tile_size(job)
        widest = 1 if job.serial else max(1, job.safe_width // size)
        self.tile_size, self.wave = size, min(widest, _MOST_TILES_PER_WAVE) if settings.deterministic else 0
        self._threads = threads = min(usable_threads(settings.thread), self.wave or widest)
        interval = 1 if self.wave or threads == 1 else max(1, min(_EXAMPLES_PER_MERGE // size, widest // threads))
        self.in_flight = size * (self.wave or threads * interval)
        self.first_slice = threads * max(1, int(_FLOATS_PER_FIRST_SLICE / job.floats_per_example(size) / size))
        self._capped_rows, self._max_norm = tables.rows * (not settings.is_fasttext), np.float32(settings.norm)
        rows, width = tables.rows_of_both.shape
        contended = job.profile.frequency * interval * size >= _HOT_UPDATES_PER_MERGE
        if settings.scores_every_output:  # Every tile writes them all.
            contended |= job.is_output(tables.rhs_offset) & (interval >= _HOT_UPDATES_PER_MERGE)
        contended &= np.cumsum(contended) <= (0 if self.wave or threads == 1 else _MOST_COPIED_BYTES // (4 * width))
        hot, damping, copied = _hot_rows(job, job.damping(self.in_flight - size * interval, size), contended)
        slots = np.full(rows, -1, np.int16)
        slots[hot] = np.arange(len(hot))
        self._weights = Weights(
            table=tables.storage.reshape(-1),
            squares=np.zeros((rows, 2), np.float32) if job.squares is None else job.squares,
            slots=slots,
            damping=damping,
            copied_rows=hot[:copied],
            touched=np.zeros(rows if settings.distributed else 0, np.uint8),
            width=width,
            rhs_offset=tables.rhs_offset,
            merge_interval=interval,
        )
        scratch = (self.wave or threads) * 4 * width * (3 * size + job.negatives) + threads * 12 * job.negatives * size
        remedy = "Use -loss ns." if settings.scores_every_output else "Lower -negSearchLimit, -batchSize or -thread."
        require_memory(scratch, host_memory_limit(), "The threads' scratch space", "this machine", remedy)
        self._workspaces: dict[tuple[int, int], Workspace] = {}
        self._updates: dict[tuple[int, int], Update] = {}
        self._pool = ThreadPoolExecutor(threads)
        if job.squares is None:
            self._cap_all_rows()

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

    def stage(self, sampler: Sampler) -> Sampler:
        return sampler

    def write_back(self) -> None:
        if not self.wave:  # Rows are capped as they are written. This catches those that lost a race.
            self._cap_all_rows()

    def squares(self) -> np.ndarray:
        return self._weights.squares

    def replica(self) -> Replica:
        from embedgpu.backends.cpu.replica import CpuReplica

        return CpuReplica(self._weights, self._capped_rows, self._max_norm)

    def close(self) -> None:
        self._pool.shutdown()

    def _cap_all_rows(self) -> None:
        parts = chunks(self._capped_rows, max(4096, -(-self._capped_rows // self._threads)))
        list(self._pool.map(lambda part: cap_rows(self._weights, part.start, part.stop, self._max_norm), parts))

    def _update(self, staged: Sampler, rule: Rule, thread: int, features: int = 0) -> Update:
        """A thread's own, or in waves the one that all share. With `features`, a new one that holds so many."""
        key = 0 if self.wave else thread, staged.negatives
        if features or key not in self._updates:
            room = 2 * features + _FIRST_FEATURES
            self._updates[key] = Update.stack(self.wave or 1, staged, self._weights.width, room, rule.serial)
        return self._updates[key]

    def _on_all_threads(self, work: Callable[[int], R], crew: Crew) -> R:
        workers = []
        try:
            for thread in range(self._threads):
                workers.append(self._pool.submit(work, thread))
            return [worker.result() for worker in as_completed(workers)][0]  # noqa: RUF015
        finally:
            crew.counters[ABANDONED] = 1
            wait(workers)

    def run(self, staged: Sampler, rule: Rule, first: int, stop: int) -> np.ndarray:
        epochs = staged.epochs_of(first, stop)
        losses = np.zeros((self._threads, len(epochs) + _CACHE_LINE))

        def work(thread: int) -> tuple[int, int]:
            if (key := (thread, staged.negatives)) not in self._workspaces:
                self._workspaces[key] = Workspace.empty(staged, self._weights)
            common, tile, features = (staged, self._weights, rule, self._workspaces[key]), first + thread, 0
            while True:
                update = self._update(staged, rule, thread, features)
                tile, features = train_tiles(*common, update, crew, thread, first, tile)
                if self.wave or not features:
                    return tile, features

        needed = 0
        while True:
            self._update(staged, rule, 0, needed)
            crew = Crew(self._threads, self.wave, stop, epochs.start, np.zeros(COUNTERS, np.int64), losses)
            first, needed = self._on_all_threads(work, crew)
            if not needed:
                return losses[:, : len(epochs)].sum(axis=0)
