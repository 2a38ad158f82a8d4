"""Threads for compiled functions, which release the GIL."""

import itertools
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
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
    if threads == 1:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads + max(2, threads // 2):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def eager_map(function: Callable[[A], R], items: Iterable[A], threads: int) -> Iterator[R]:
    """Like `ordered_map`, but the items are drawn on a thread of their own.

    So a result does not wait for later items, which may be slow to decompress, or not yet typed.
    """
    pending: queue.Queue[Future[R] | None] = queue.Queue(threads + 1)
    pool = ThreadPoolExecutor(threads)

    def feed() -> None:
        try:
            for future in itertools.chain((pool.submit(function, item) for item in items), [None]):
                pending.put(future)
        except BaseException as error:  # Also the pool's refusal, once the caller has lost interest.
            failure: Future[R] = Future()
            failure.set_exception(error)
            pending.put(failure)

    threading.Thread(target=feed, daemon=True).start()
    try:
        while future := pending.get():
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)
        while not pending.empty():
            pending.get()


def for_each(function: Callable[[A], object], items: Iterable[A], threads: int) -> None:
    deque(ordered_map(function, items, threads), maxlen=0)


def interruptibly(work: Callable[[], R], report: Callable[[int], object]) -> R:
    """Wait for a long native call in a way that Ctrl-C ends. The call runs on, but does not hold up the exit.

    `report` hears how many seconds have passed, after each.
    """
    outcome: Future[R] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    seconds = 0
    while not wait([outcome], timeout=1).done:
        report(seconds := seconds + 1)
    return outcome.result()


def chunks(count: int, size: int) -> Iterator[slice]:
    """Cut range(count) into slices of at most `size`."""
    size = max(1, size)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
