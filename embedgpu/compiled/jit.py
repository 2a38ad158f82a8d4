"""The decorator for compiled functions: no GIL, no allocation, cached on disk."""

import contextlib
import hashlib
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numba
from numba.core import caching, compiler, event
from numba.core.types.misc import unliteral

from embedgpu.caches import cache_folder

F = TypeVar("F", bound=Callable[..., Any])
log = logging.getLogger("embedgpu")

_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_stamps: dict[str, str] = {}


def source_stamp(module_name: str) -> str:
    """A hash of a module's source and of the compiled modules that it has imported.

    Numba's cache watches only the file that defines a function, not the files it calls into.
    """
    if module_name not in _stamps:
        module = sys.modules[module_name]
        used = {
            value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
            for value in vars(module).values()
        }
        digest = hashlib.sha256(Path(str(module.__file__)).read_bytes())
        for name in sorted(used & _stamps.keys() - {module_name}):
            digest.update(_stamps[name].encode())
        digest.update(_stamps.get(__name__, "").encode())
        _stamps[module_name] = digest.hexdigest()[:16]
    return _stamps[module_name]


def numba_cache_folder() -> Path:
    return Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder() / "numba")


class _Cache(caching.FunctionCache):
    """Numba's cache, made quicker to read and unable to stop a run."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        # The base class first imports all that compiling could need, which takes longer than a small job.
        try:
            return self._load_overload(signature, context)
        except Exception:  # A damaged entry is compiled again.
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, result)


def compiled(function: F) -> F:
    """Compile a function that Python calls. It cannot allocate: callers pass every buffer."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    # Numba reads the folder now, so the rest of the process keeps its own setting.
    previous = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(numba_cache_folder() / source_stamp(function.__module__))
    try:
        with contextlib.suppress(RuntimeError):  # No folder can be written: compile in each process.
            dispatcher._cache = _Cache(function)
    finally:
        numba.config.CACHE_DIR = previous
    return dispatcher


class _OptimisedByCaller(compiler.Compiler):
    """A caller optimises all the code that it links in, so doing that beforehand only lengthens the first run."""

    def define_pipelines(self) -> Any:
        library = self.state.targetctx.codegen().create_library(self.state.func_id.func_qualname)
        library.enable_object_caching()
        library._optimize_final_module = lambda: None
        self.state.library = library
        return super().define_pipelines()


def _internal(function: F, **options: bool) -> F:
    source_stamp(function.__module__)
    dispatcher = numba.njit(no_cpython_wrapper=True, pipeline_class=_OptimisedByCaller, **options, **_OPTIONS)(function)
    # Numba would compile it again for each constant that a caller passes, or that a variable starts as.
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda arguments, keywords: resolve(tuple(map(unliteral, arguments)), keywords)
    return dispatcher


def helper(function: F) -> F:
    """Compile a function that only compiled code calls."""
    return _internal(function)


def inlined(function: F) -> F:
    """Like `helper`, for a small function on a hot path: passing arrays to a real call costs more than its work."""
    return _internal(function, forceinline=True)


class _FirstCompile(event.Listener):
    """Explains the pause of a first run, and calls `reaction` as it begins."""

    announced = False
    reaction: Callable[[], None] | None = None

    def on_start(self, compilation: Any) -> None:
        if not self.announced and compilation.data["dispatcher"].py_func.__module__ in _stamps:
            self.announced = True
            log.info("compiling for this processor; this happens once and takes some seconds")
            if self.reaction:
                self.reaction()

    def on_end(self, compilation: Any) -> None:
        pass


source_stamp(__name__)
first_compile = _FirstCompile()
event.register("numba:compile", first_compile)
