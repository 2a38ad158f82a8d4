"""The decorator for compiled functions: no GIL, no allocation, cached on disk."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import numba
from numba.core import event

from embedgpu.compiled.cache import FunctionCache
from embedgpu.compiled.pipeline import PIPELINE
from embedgpu.errors import SettingsError
from embedgpu.system.signals import uninterrupted
from embedgpu.system.timing import compiling

F = TypeVar("F", bound=Callable[..., Any])
log = logging.getLogger("embedgpu")

_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True, "pipeline_class": PIPELINE}

if numba.config.DISABLE_JIT:
    raise SettingsError("NUMBA_DISABLE_JIT is set, and embedgpu's loops cannot run without Numba's compiler. Unset it.")


def compiled(function: F) -> F:
    """Compile a function that Python calls. It cannot allocate: callers pass every buffer."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    dispatcher._cache = FunctionCache(function)
    return dispatcher


def bound(function: Any, *arguments: Any) -> Callable[[], Any]:
    """A `compiled` function with fixed arguments. Their types are found once, which saves microseconds a call."""
    return functools.partial(function.compile(tuple(map(numba.typeof, arguments))), *arguments)


def has_run(function: Any) -> bool:
    """Whether this process has the code of a `compiled` function."""
    return bool(function.overloads)


def is_cached(function: Any) -> bool:
    """Whether the cache has code of a `compiled` function for this processor."""
    return FunctionCache(function.py_func).has_any(function.targetctx.codegen())


def _internal(function: F, **options: bool) -> F:
    dispatcher = numba.njit(no_cpython_wrapper=True, **options, **_OPTIONS)(function)
    # Numba would compile it again for each constant that a caller passes, or that a variable starts as.
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda kinds, keywords: resolve(tuple(map(numba.types.unliteral, kinds)), keywords)
    return dispatcher


def helper(function: F) -> F:
    """Compile a function that only compiled code calls."""
    return _internal(function)


def inlined(function: F) -> F:
    """Like `helper`, for a small function on a hot path: passing arrays to a real call costs more than its work."""
    return _internal(function, forceinline=True)


class _FirstCompile(event.Listener):
    """Explains the pause of a first run, calls `reaction` as it begins, and counts it as `compiling`."""

    announced = False
    reaction: Callable[[], None] | None = None

    def on_start(self, compilation: Any) -> None:
        compiling.__enter__()
        if not self.announced and str(compilation.data["dispatcher"].py_func.__module__).startswith("embedgpu."):
            self.announced = True
            log.info("compiling for this processor; this happens once and takes some seconds")
            if self.reaction:
                self.reaction()

    def on_end(self, compilation: Any) -> None:
        compiling.__exit__()


class _SignalsWaitForLLVM(event.Listener):
    """Puts off Ctrl-C while a function becomes machine code.

    LLVM calls back into Python as it finishes. An interrupt that is raised there is printed and then lost.
    """

    def __init__(self) -> None:
        self._holds: dict[int, contextlib.ExitStack] = {}  # By pass, since one can compile a further function.

    def on_start(self, compiler_pass: Any) -> None:
        if compiler_pass.data["name"].startswith("native_lowering"):
            hold = self._holds[id(compiler_pass.data)] = contextlib.ExitStack()
            hold.enter_context(uninterrupted())

    def on_end(self, compiler_pass: Any) -> None:
        if id(compiler_pass.data) in self._holds:
            self._holds.pop(id(compiler_pass.data)).close()


first_compile = _FirstCompile()
event.register("numba:compile", first_compile)
event.register("numba:run_pass", _SignalsWaitForLLVM())
