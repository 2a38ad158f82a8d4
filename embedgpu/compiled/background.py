"""Compiling into the cache in a second process. Threads would not do, since Numba compiles under one lock."""

import atexit
import contextlib
import os
import subprocess
import sys
from pathlib import Path

from embedgpu.compiled.cache import numba_cache_folder
from embedgpu.system.timing import compiling


class Compiler:
    """It runs a module that calls the functions to compile. If that fails, they are compiled as usual."""

    def __init__(self, module: str, *arguments: str) -> None:
        self._arguments = module, *arguments
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if not Path(sys.executable or "").name.startswith("python"):  # It is a program that embeds Python.
            return
        same_code = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "NUMBA_CACHE_DIR": str(numba_cache_folder())}
        command, nowhere = [sys.executable, "-P", "-m", *self._arguments], subprocess.DEVNULL
        with contextlib.suppress(OSError):
            self._process = subprocess.Popen(
                command, env=os.environ | same_code, stdin=nowhere, stdout=nowhere, stderr=nowhere
            )
            atexit.register(self._process.wait)
            atexit.register(self._process.kill)  # The later one runs first.

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def wait(self) -> None:
        if self._process and self.is_running:
            with compiling:
                self._process.wait()
