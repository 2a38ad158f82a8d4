"""Timing the phases of a command, for `-verbose`."""

import contextlib
import logging
import time
from collections.abc import Iterator

log = logging.getLogger("embedgpu.timing")


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    log.debug(f"{name}: {time.perf_counter() - start:.4f} s")
