"""On a first run, a second process compiles the training step into the cache while this one compiles the reader.

Threads would not do, since Numba compiles under one lock. If the helper fails, the step is compiled as usual.
"""

import atexit
import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from embedgpu.compiled.cache import numba_cache_folder
from embedgpu.compiled.jit import first_compile
from embedgpu.config.settings import Settings
from embedgpu.system.threads import usable_threads
from embedgpu.system.timing import compiling

_helpers: list[subprocess.Popen[bytes]] = []


@contextlib.contextmanager
def while_reading(settings: Settings) -> Iterator[None]:
    """Start the helper if this process begins to compile inside the block."""
    may_use_cpu = settings.epoch and not settings.device.startswith("gpu")
    is_python = Path(sys.executable or "").name.startswith("python")  # Not a program that embeds it.
    is_wanted = may_use_cpu and is_python and usable_threads(settings.thread) > 1 and not settings.distributed
    first_compile.reaction = _launch if is_wanted else None
    try:
        yield
    finally:
        first_compile.reaction = None


def _launch() -> None:
    same_code = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "NUMBA_CACHE_DIR": str(numba_cache_folder())}
    nowhere = subprocess.DEVNULL
    with contextlib.suppress(OSError):
        command = [sys.executable, "-P", "-m", "embedgpu.training.warm_up"]
        helper = subprocess.Popen(command, env=os.environ | same_code, stdin=nowhere, stdout=nowhere, stderr=nowhere)
        _helpers.append(helper)
        atexit.register(helper.wait)
        atexit.register(helper.kill)  # The later one runs first.


def wait() -> None:
    with compiling:
        for helper in _helpers:
            helper.wait()
