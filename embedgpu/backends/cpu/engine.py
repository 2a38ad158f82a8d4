"""Hogwild training on threads."""

import sys
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from embedgpu.backends.cpu.step import Weights, Workspace, cap_rows, train_tiles
from embedgpu.corpus import Corpus
from embedgpu.mapping import is_mapped
from embedgpu.memory import host_memory_limit, require_memory
from embedgpu.parallel import chunks, usable_threads
from embedgpu.sampling import Sampler
from embedgpu.tables import Tables
from embedgpu.training.plan import Job, Rule

_EXAMPLES_PER_MERGE = 256
_HOT_UPDATES_PER_MERGE = 2  # A row that a thread updates less often is not worth copying.
_MOST_HOT_BYTES = 1 << 18
_FLOATS_PER_FIRST_SLICE = 5e7  # For each thread.
_PAGE_CACHE_SHARE = 0.6
_DISK_BYTES_PER_SECOND = 2e9
_CACHE_LINE = 16  # Elements that keep two threads' counters apart.


class CpuEngine:
    def __init__(self, job: Job, tables: Tables) -> None:
        self.tile_size = size = job.tile_size()
        self._threads = 1 if job.serial else max(1, min(usable_threads(job.settings.thread), job.safe_width // size))
        merge_interval = max(1, min(_EXAMPLES_PER_MERGE, job.safe_width // self._threads) // size)
        self.in_flight = self._threads * size * (merge_interval if self._threads > 1 else 1)
        self.first_slice = self._threads * max(1, int(_FLOATS_PER_FIRST_SLICE / job.floats_per_example(size) / size))
        self._capped_rows, self._max_norm = tables.rows, np.float32(job.settings.norm)
        rows, width = tables.rows_of_both.shape
        damping = job.damping(self.in_flight - self.in_flight // self._threads)
        contended = job.profile.frequency * merge_interval * size >= _HOT_UPDATES_PER_MERGE
        contended[_MOST_HOT_BYTES // (4 * width) if self._threads > 1 else 0 :] = False
        hot = np.flatnonzero(contended | (damping < 1))[: np.iinfo(np.int16).max]
        slots = np.full(rows, -1, np.int16)
        slots[job.profile.rows[hot]] = np.arange(len(hot))
        self._weights = Weights(
            table=tables.storage.reshape(-1),
            squares=np.zeros((rows, 2), np.float32),
            slots=slots,
            hot_rows=job.profile.rows[hot],
            damping=damping[hot],
            width=width,
            rhs_offset=rows - tables.rows,
            merge_interval=merge_interval,
        )
        scratch = self._threads * (4 * width * (3 * size + job.negatives) + 12 * job.negatives * size)
        remedy = "Lower -negSearchLimit, -batchSize or -thread."
        require_memory(scratch, host_memory_limit(), "The threads' scratch space", "this machine", remedy)
        self._workspaces: dict[tuple[int, int], Workspace] = {}
        self._pool = ThreadPoolExecutor(self._threads)
        self.write_back()

    def corpus_room(self, corpus: Corpus) -> int:
        """Drawing at random from a mapped file that does not stay in the page cache would wait on the disk."""
        limit = host_memory_limit()
        return int(_PAGE_CACHE_SHARE * limit) if limit and is_mapped(corpus.tokens) else sys.maxsize

    def epochs_per_copy(self, job: Job) -> float:
        return job.nbytes / _DISK_BYTES_PER_SECOND / max(1e-9, job.cpu_seconds / job.settings.epoch)

    def host_buffer(self, size: int) -> np.ndarray:
        return np.empty(size, np.uint8)

    def stage(self, sampler: Sampler) -> Sampler:
        return sampler

    def write_back(self) -> None:
        # Rows are capped as they are written. This catches those that never were, or lost a race.
        parts = chunks(self._capped_rows, max(4096, -(-self._capped_rows // self._threads)))
        list(self._pool.map(lambda part: cap_rows(self._weights, part.start, part.stop, self._max_norm), parts))

    def close(self) -> None:
        self._pool.shutdown()

    def run(self, staged: Sampler, rule: Rule, first: int, stop: int) -> np.ndarray:
        epochs = staged.epochs_of(first, stop)
        losses = np.zeros((self._threads, len(epochs) + _CACHE_LINE))
        cursor = np.full(_CACHE_LINE, first + self._threads, np.int64)

        def work(thread: int) -> None:
            key, tile, features = (thread, staged.negatives), first + thread, 0
            while True:
                if features or key not in self._workspaces:
                    self._workspaces[key] = Workspace.empty(staged, self._weights, 2 * features + 4096)
                common = staged, self._weights, rule, self._workspaces[key]
                tile, features = train_tiles(*common, cursor, tile, stop, losses[thread], epochs.start)
                if tile == stop:
                    return

        workers = []
        try:
            for thread in range(self._threads):
                workers.append(self._pool.submit(work, thread))
            for worker in workers:
                worker.result()
        finally:
            cursor[0] = stop
            wait(workers)
        return losses[:, : len(epochs)].sum(axis=0)
