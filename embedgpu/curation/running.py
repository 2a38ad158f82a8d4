"""Taking a pass over many files, so that every core has work whatever their sizes.

Large files run side by side on threads, and share the cores and the GPU. A small file's time is mostly Python's, and
one process runs only one thread of that, so many small files go to forked processes, which score on the CPU.
"""

import contextlib
import errno
import itertools
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool

import numpy as np

from embedgpu.core.corpus import Share
from embedgpu.curation.jobs import Job
from embedgpu.curation.passes import Means, Pass
from embedgpu.curation.receipts import Receipt
from embedgpu.curation.summary import FAILED, FILES, RECORDS, SKIPPED, SKIPPED_RECORDS, Counts
from embedgpu.errors import DataError, OutputError, ResourceError
from embedgpu.prediction.cold_start import cold_start
from embedgpu.prediction.pipeline import Team, cost_of
from embedgpu.system.buffers import shared_buffers
from embedgpu.system.threads import chunks
from embedgpu.text.input_files import compression_ratio

log = logging.getLogger("embedgpu.data")
THREADS_PER_FILE = 2  # A file is decompressed by one thread, which keeps at least one other busy.
FEWEST_FOR_PROCESSES = 256  # Small files.
_PYTHON_SECONDS_PER_FILE = 0.003
_FILES_PER_TASK = 32
_DISK_IS_FULL = errno.ENOSPC, errno.EDQUOT
Advance = Callable[[int, int], object]  # It hears of more bytes on the disk, and of more files.


def own_share(jobs: list[Job], share: Share) -> list[Job]:
    """What one of several processes does, the largest first, so that all end at about the same time."""
    by_size = sorted(jobs, key=lambda job: -job.size)
    turns = 2 * share.parts  # The processes take one each, and then one each in the opposite order.
    return [job for place, job in enumerate(by_size) if place % turns in (share.number, turns - 1 - share.number)]


class Runner:
    def __init__(self, work: Pass, task: object, *, goes_on: bool, advance: Advance = lambda size, files: None) -> None:
        """`task` is as for a `Receipt`. With `goes_on`, a file that fails is only reported and counted."""
        self._work, self._task, self._goes_on, self._advance = work, task, goes_on, advance
        self._devices = work.asks[0].devices
        self._buffers = shared_buffers()  # Held, so that they outlast each file.

    def _is_done(self, job: Job) -> bool:
        return bool(job.name) and Receipt(self._task, job.path, job.outputs).counts() is not None

    def do(self, job: Job, means: Means) -> Counts:
        receipt = Receipt(self._task, job.path, job.outputs) if job.name else None
        counts = receipt.counts() if receipt else None
        if counts is not None:
            means.advance(job.size)
            return counts + Counts({SKIPPED: 1, SKIPPED_RECORDS: counts[RECORDS]})
        try:
            counts = self._work.over(job, means)
            if receipt:
                receipt.issue(counts)
        except (DataError, OutputError) as error:
            if not self._goes_on or getattr(error.__cause__, "errno", None) in _DISK_IS_FULL:
                raise
            is_stale = os.path.lexists(job.outputs[0]) and not self._work.is_quiet
            log.warning(f"{error} '{job.outputs[0]}' is left from an earlier run." if is_stale else str(error))
            return Counts({FAILED: 1})
        return counts + Counts({FILES: 1})

    def _on_threads(self, jobs: list[Job], job_size: int) -> Counts:
        stop, lock, counts, waiting = threading.Event(), threading.Lock(), Counts(), iter(jobs)

        def advance(size: int) -> None:
            if stop.is_set():
                raise CancelledError
            self._advance(size, 0)

        def do_files() -> None:
            for job in waiting:
                advance(0)
                own = self.do(job, means)
                self._advance(0, 1)
                with lock:
                    counts.update(own)

        means = Means(Team.of(self._devices.threads, job_size), advance=advance)
        at_once = min(len(jobs), means.team.cores.count // THREADS_PER_FILE)
        if at_once <= 1:
            do_files()
            return counts
        if not self._is_done(jobs[-1]):  # Otherwise the models may never be needed.
            self._work.warm_up(means)
        with ThreadPoolExecutor(at_once) as pool:
            try:
                for worker in as_completed([pool.submit(do_files) for _ in range(at_once)]):
                    worker.result()
            finally:
                stop.set()  # After an interrupt, the files under way remove what they have written.
        return counts

    def _in_processes(self, jobs: list[Job], job_size: int) -> Counts:
        means = Means(Team.of(1, job_size), device="cpu")
        # One file is done here, so that the workers inherit the compiled code and the prepared model.
        counts, others = self.do(jobs[0], means), jobs[1:]
        self._advance(jobs[0].size, 1)
        cold_start.end()
        with _forked_pool(self._devices.threads, lambda job: self.do(job, means)) as pool:
            batches = [others[part] for part in chunks(len(others), _FILES_PER_TASK)]
            for batch, own in zip(batches, pool.map(_do_in_worker, batches), strict=True):
                counts.update(own)
                self._advance(sum(job.size for job in batch), len(batch))
        return counts

    def _largest_small_file(self, job_size: int) -> float:
        """In bytes of text. One core scores it in the time that Python needs for a file on each core."""
        threads = self._devices.threads
        if threads == 1 or sys.platform != "linux" or self._devices.resolve(None).startswith("gpu"):
            return 0
        cost = cost_of(self._work.asks, job_size)
        return threads * _PYTHON_SECONDS_PER_FILE / cost.seconds_per_byte

    def run(self, jobs: list[Job]) -> Counts:
        sizes = np.array([job.size * compression_ratio(job.path) for job in jobs], np.int64)  # Of their texts.
        are_small = (sizes > 0) & (sizes <= self._largest_small_file(int(sizes.sum())))
        if are_small.sum() < FEWEST_FOR_PROCESSES:
            return self._on_threads(jobs, int(sizes.sum()))
        counts = self._in_processes(list(itertools.compress(jobs, are_small)), int(sizes[are_small].sum()))
        return counts + self._on_threads(list(itertools.compress(jobs, ~are_small)), int(sizes[~are_small].sum()))


_do_job: Callable[[Job], Counts]  # Only in a worker process.


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _start_worker(do_job: Callable[[Job], Counts]) -> None:
    """A signal is the parent's business. It lets the worker finish its few files, and so leave none half written."""
    global _do_job
    _do_job = do_job
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _do_in_worker(jobs: list[Job]) -> Counts:
    counts = Counts()
    for job in jobs:
        counts.update(_do_job(job))
    return counts


@contextlib.contextmanager
def _forked_pool(workers: int, do_job: Callable[[Job], Counts]) -> Iterator[ProcessPoolExecutor]:
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (do_job,))
    try:
        yield pool
    except BrokenProcessPool as error:
        raise ResourceError("A worker process was killed, perhaps for lack of memory. See -thread.") from error
    finally:
        pool.shutdown(cancel_futures=True)
