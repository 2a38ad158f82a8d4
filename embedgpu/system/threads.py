"""Threads for compiled functions, which release the GIL."""

import contextlib
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from embedgpu.system import cgroups

A = TypeVar("A")
R = TypeVar("R")


def available_cores() -> int:
    """The cores this process may use, given its affinity and the quota of its container or job."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, max(1, round(cgroups.cpu_quota() or cores)))


def usable_threads(requested: int) -> int:
    return min(requested, available_cores())


def ordered_map(function: Callable[[A], R], items: Iterable[A], threads: int) -> Iterator[R]:
    """Map on threads, in order, taking only a few items ahead so that memory stays bounded."""
    if isinstance(items, Sized):
        threads = min(threads, len(items))
    if threads <= 1:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    workers: set[int] = set()
    pool = ThreadPoolExecutor(threads, initializer=lambda: workers.add(threading.get_ident()))
    is_abandoned = False
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads + max(2, threads // 2):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except GeneratorExit:
        is_abandoned = True
        raise
    finally:
        # The garbage collector may close this on any thread, even on one that holds a lock which a join needs.
        pool.shutdown(wait=not is_abandoned, cancel_futures=True)
        if threading.get_ident() not in workers:
            wait([future for future in pending if not future.cancelled()])


def in_background(work: Callable[[], R]) -> Future[R]:
    """Start it on a thread that, unlike a pool's, does not hold up the exit."""
    outcome: Future[R] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


class Cores:
    """Cores that the files of a job share. As some files end, the others get more."""

    def __init__(self, count: int) -> None:
        self.count, self._users, self._lock = count, 0, threading.Lock()

    @property
    def share(self) -> int:
        """How many cores one user has now."""
        return -(-self.count // max(1, self._users))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1


def eager_map(function: Callable[[A], R], items: Iterable[A], cores: Cores) -> Iterator[R]:
    """Like `ordered_map`, but the items are drawn on a thread of their own.

    So a result does not wait for later items, which may be slow to decompress, or not yet typed.
    """
    pending: queue.SimpleQueue[Future[R] | None] = queue.SimpleQueue()
    pool, taken = ThreadPoolExecutor(cores.count), threading.Condition()
    is_abandoned = False

    def feed() -> None:
        try:
            for item in items:
                pending.put(pool.submit(function, item))  # The pool refuses it once the caller has lost interest.
                with taken:
                    taken.wait_for(lambda: is_abandoned or pending.qsize() < 2 * cores.share)
        finally:
            pending.put(None)

    feeding = in_background(feed)
    try:
        while future := pending.get():
            with taken:
                taken.notify()
            yield future.result()
        feeding.result()
    finally:
        pool.shutdown(cancel_futures=True)
        with taken:
            is_abandoned = True
            taken.notify()


def for_each(function: Callable[[A], object], items: Iterable[A], threads: int) -> None:
    deque(ordered_map(function, items, threads), maxlen=0)


def interruptibly(work: Callable[[], R], report: Callable[[int], object]) -> R:
    """Wait for a long native call in a way that Ctrl-C ends. The call runs on, but does not hold up the exit.

    `report` hears how many seconds have passed, after each.
    """
    outcome = in_background(work)
    seconds = 0
    while not wait([outcome], timeout=1).done:
        seconds += 1
        report(seconds)
    return outcome.result()


def chunks(count: int, size: int) -> Iterator[slice]:
    """Cut range(count) into slices of at most `size`."""
    size = max(1, size)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
