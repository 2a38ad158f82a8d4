"""Numba's compiler, without the work that it would throw away.

Numba optimises each function and makes machine code of it, and does both again in every caller up the chain. Here a
function that only compiled code calls is merely simplified. The function that Python calls is optimised once, with all
of those linked in.
"""

import gc
from typing import Any

import numba
from numba.core import codegen, compiler


class _Program(codegen.JITCodeLibrary):
    """The code of a function that Python calls."""

    def _optimize_functions(self, module: Any) -> None:
        """Some loops are slower without this. Numba would also set up the passes for each mere declaration."""
        for function in module.functions:
            if not function.is_declaration:
                manager, builder = self._codegen._function_pass_manager()
                manager.run(function, builder)

    def _optimize_final_module(self) -> None:
        """Numba would first run other passes, to prune reference counts. This code has none."""
        manager, builder = self._codegen._module_pass_manager()
        manager.run(self._final_module, builder)


class _Part(_Program):
    """The code of a function that is only linked into others."""

    def _optimize_final_module(self) -> None:
        """Each program that links it does that."""

    def _finalize_final_module(self) -> None:
        """Without making machine code."""
        self._finalized = True


def _entry_point(*_: Any) -> Any:
    """Numba identifies a function's code by a built-in function of its own. Nothing calls this one."""
    return [].copy


class _Pipeline(compiler.Compiler):
    def compile_extra(self, function: Any) -> Any:
        state = self.state
        if state.flags.no_cpython_wrapper:
            state.library = _Part(state.targetctx.codegen(), function.__qualname__)
            state.targetctx = state.targetctx.subtarget(get_executable=_entry_point)
        else:
            state.library = _Program(state.targetctx.codegen(), function.__qualname__)
            state.library.enable_object_caching()
        was_collecting = gc.isenabled()
        gc.disable()  # Nearly all of the compiler's many objects live until it is done.
        try:
            return super().compile_extra(function)
        finally:
            if was_collecting:
                gc.enable()


# In one round, the older optimiser of Numba 0.61 makes slower code, which also rounds differently.
PIPELINE = _Pipeline if numba.version_info.short >= (0, 62) else compiler.Compiler
