"""Machine code on disk, so that only the first run compiles.

Numba's own cache watches just the file that defines a function, although constants and code from other files are
compiled into it, and it runs a damaged entry. Here each version of the package's source has a folder, a generation.
In it, each compiled function is one file with a checksum. There is no index for processes to race over.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import shutil
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize

from embedgpu.system import atomic
from embedgpu.system.caches import cache_folder, is_writable
from embedgpu.system.signals import uninterrupted

KEPT_GENERATIONS = 8  # Several installations may share the cache.
_PACKAGE = Path(__file__).parent.parent
_DIGITS = 16
_CHECKSUM_BYTES = 4


def numba_cache_folder() -> Path:
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    return Path(chosen) if chosen and is_writable(Path(chosen)) else cache_folder() / "numba"


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:_DIGITS]


def _generation_name() -> str:
    """It changes with the package's source, as that is on disk now, and with whatever compiles it."""
    source = hashlib.sha256()
    for folder, subfolders, names in os.walk(_PACKAGE):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith(".py") and not name.startswith("."):  # Editors keep hidden lock files.
                source.update(name.encode() + Path(folder, name).read_bytes())
    tools = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__
    return f"embedgpu-{_digest(source.digest(), tools, numba.config.OPT, numba.config.BOUNDSCHECK)}"


def _generation(name: str) -> Path:
    """One that was filled in advance serves even where it cannot be written, as in a container's image."""
    for variable, below in (("NUMBA_CACHE_DIR", ""), ("EMBEDGPU_CACHE_DIR", "numba")):
        if os.environ.get(variable):
            filled = Path(os.environ[variable], below, name)
            if os.access(filled, os.R_OK | os.X_OK):
                return filled
            break
    return numba_cache_folder() / name


_GENERATION = _generation(_generation_name())
with contextlib.suppress(OSError):
    os.utime(_GENERATION)  # A generation's time is that of its last use.


@functools.cache
def _remove_unused_generations() -> None:
    generations = _GENERATION.parent.glob("embedgpu-" + "[0-9a-f]" * _DIGITS)
    for unused in sorted(generations, key=lambda folder: -folder.stat().st_mtime)[KEPT_GENERATIONS:]:
        shutil.rmtree(unused, ignore_errors=True)


def _checksum(code: bytes) -> bytes:
    return zlib.crc32(code).to_bytes(_CHECKSUM_BYTES, "little")


class FunctionCache(caching.NullCache):
    """What Numba asks before it compiles a function, and tells afterwards. No failure here stops a run."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}"

    def _stem(self, codegen: Any) -> str:
        processor = codegen.magic_tuple()
        return f"{self._name}-{_digest(processor)}"

    def _path(self, signature: Any, codegen: Any) -> Path:
        return _GENERATION / f"{self._stem(codegen)}-{_digest(signature)}"

    def has_any(self, codegen: Any) -> bool:
        return any(_GENERATION.glob(f"{self._stem(codegen)}-{'?' * _DIGITS}"))

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's cache would first import all that compiling could need, which takes longer than a small job.
        with contextlib.suppress(Exception):
            entry = self._path(signature, context.codegen()).read_bytes()
            if entry[:_CHECKSUM_BYTES] == _checksum(code := entry[_CHECKSUM_BYTES:]):
                with uninterrupted():  # LLVM calls back into Python, where an interrupt would be lost.
                    return compiler.CompileResult._rebuild(context, *pickle.loads(code))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(OSError):
            # Addresses hold only in this process, and after an edit it may have imported a mix of two versions.
            if result.library.has_dynamic_globals or _generation_name() != _GENERATION.name:
                return
            _GENERATION.mkdir(parents=True, exist_ok=True)
            code = serialize.dumps(result._reduce())
            atomic.write_files({self._path(signature, result.codegen): [_checksum(code), code]}, expendable=True)
            _remove_unused_generations()
