"""Timing the phases of a command, for `-verbose`, and telling compiling from work."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

log = logging.getLogger("embedgpu.timing")


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    log.debug(f"{name}: {time.perf_counter() - start:.4f} s")


class _Stopwatch:
    """Adds up the seconds in which any thread is inside one of its `with` blocks, which may be nested."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth, self._started, self._seconds = 0, 0.0, 0.0

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._started = time.perf_counter()
            self._depth += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._seconds += time.perf_counter() - self._started

    def time_outside(self) -> float:
        """A clock that stands inside the blocks."""
        with self._lock:
            return (self._started if self._depth else time.perf_counter()) - self._seconds


compiling = _Stopwatch()  # Runs while code is compiled for either device, or this process waits for that.
working_time = compiling.time_outside  # It tells how long the same work will take again.
