"""Decoding runs of row groups side by side, in bounded memory."""

import queue
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from embedgpu.system.threads import Cores

AHEAD_BYTES = 1 << 26  # What may be decoded and not yet taken, for each core.
Read = tuple[Any, int]  # A record batch and its size in bytes.


class _ReadAhead:
    """Reads that a pool's thread draws until `allowance` bytes are waiting.

    It then leaves the thread and does not wait on it, so that a reader that was abandoned cannot hold up the exit.
    """

    def __init__(self, reads: Iterator[Read], allowance: int, pool: ThreadPoolExecutor) -> None:
        self.allowance, self.is_abandoned = allowance, False
        self._reads, self._pool, self._room, self._lock = reads, pool, allowance, threading.Lock()
        self._ready: queue.SimpleQueue[Read | BaseException | None] = queue.SimpleQueue()
        pool.submit(self._fill)

    def _fill(self) -> None:
        try:
            for read, size in self._reads:
                with self._lock:
                    self._ready.put((read, size))
                    self._room -= size
                    if self._room <= 0 or self.is_abandoned:
                        return
            self._ready.put(None)
        except BaseException as error:
            self._ready.put(error)

    def __iter__(self) -> Iterator[Read]:
        while item := self._ready.get():
            if isinstance(item, BaseException):
                raise item
            _, size = item
            with self._lock:
                if self._room <= 0 < self._room + size:
                    self._pool.submit(self._fill)
                self._room += size
            yield item


def side_by_side(runs: Iterable[tuple[Iterator[Read], int]], cores: Cores) -> Iterator[Read]:
    """The reads of each run in turn, while later runs are decoded. A run comes with its expected size.

    A run saves time only as far as it is decoded before its turn, so a large one gets the memory of several cores.
    """
    waiting = deque(runs)
    started: deque[_ReadAhead] = deque()
    pool = ThreadPoolExecutor(cores.count)  # It has no thread until it has a task.
    try:
        while waiting or started:
            share = cores.share
            if not started and (share == 1 or len(waiting) == 1):
                yield from waiting.popleft()[0]
                continue
            while waiting and share > 1:
                allowance = max(AHEAD_BYTES, min(waiting[0][1], share * AHEAD_BYTES // 2))
                if allowance + sum(run.allowance for run in started) > share * AHEAD_BYTES:
                    break
                started.append(_ReadAhead(waiting.popleft()[0], allowance, pool))
            yield from started[0]
            started.popleft()
    finally:
        for run in started:
            run.is_abandoned = True
        pool.shutdown(cancel_futures=True)
