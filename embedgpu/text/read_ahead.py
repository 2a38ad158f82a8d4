"""Reading several files at once, while all cores work on their blocks. The results keep their order."""

import queue
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Generic, TypeVar

R = TypeVar("R")
Opener = Callable[[], AbstractContextManager[Iterable[Callable[[], R]]]]  # It gives a task for each block of a file.


class ReadAhead(AbstractContextManager, Generic[R]):
    """Drawing a file's tasks decompresses it, so each open file has a thread of its own."""

    def __init__(self, openers: Sequence[Opener[R]], threads: int, most_waiting: float) -> None:
        """Later files pause while `most_waiting` results have not been taken."""
        self._threads, self._most_waiting = threads, most_waiting
        self._unopened = enumerate(openers)
        self._results: list[queue.SimpleQueue[Future[R] | None]] = [queue.SimpleQueue() for _ in openers]
        self._pool, self._changed = ThreadPoolExecutor(threads), threading.Condition()
        self._running: Counter[int] = Counter()  # Tasks, by file.
        self._waiting = self._wanted = 0  # The latter is the file whose results are being taken.
        self._is_abandoned = False
        for _ in range(min(threads, len(openers))):  # One that waits for a pipe must not hold up the exit.
            threading.Thread(target=self._read_files, daemon=True).start()

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._is_abandoned = True
            self._changed.notify_all()
        self._pool.shutdown(cancel_futures=True)

    def _has_room(self, number: int) -> bool:
        is_needed = number == self._wanted and self._results[number].qsize() <= self._threads
        return self._running.total() <= self._threads and (is_needed or self._waiting < self._most_waiting)

    def _run(self, number: int, task: Callable[[], R]) -> R:
        try:
            return task()
        finally:
            with self._changed:
                self._running -= Counter([number])
                self._changed.notify_all()

    def _read(self, number: int, opener: Opener[R]) -> None:
        with opener() as tasks:
            for task in tasks:
                with self._changed:
                    self._changed.wait_for(lambda: self._is_abandoned or self._has_room(number))
                    if self._is_abandoned:
                        return
                    self._running[number] += 1
                    self._waiting += 1
                    self._results[number].put(self._pool.submit(self._run, number, task))
            with self._changed:  # The tasks may need the open file.
                self._changed.wait_for(lambda: self._is_abandoned or not self._running[number])

    def _read_files(self) -> None:
        while True:
            with self._changed:
                numbered = next(self._unopened, None)
                if not numbered or self._is_abandoned:
                    return
            number, opener = numbered
            try:
                self._read(number, opener)
            except BaseException as error:
                failure: Future[R] = Future()
                failure.set_exception(error)
                self._results[number].put(failure)
            self._results[number].put(None)

    def results(self, number: int) -> Iterator[R]:
        """Those of one file. Ask for each file in turn."""
        with self._changed:
            self._wanted = number
            self._changed.notify_all()
        while future := self._results[number].get():
            with self._changed:
                self._waiting -= 1
                self._changed.notify_all()
            yield future.result()
