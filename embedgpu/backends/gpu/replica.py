"""One process's copy of the table on its GPU, and what it has changed since the last merge."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from embedgpu.backends.base import CHANGE_EXTRAS
from embedgpu.backends.gpu.device import WARP, Gpu
from embedgpu.system.memory import require_memory

_THREADS = 256


class _Arrays(NamedTuple):
    """See `Replica` in `merge.cu`."""

    table: Any
    states: Any
    old_table: Any
    old_states: Any
    width: int
    adagrad: bool


class GpuReplica:
    def __init__(self, gpu: Gpu, table: Any, states: Any, capped_rows: int, max_norm: float, adagrad: bool) -> None:
        self._gpu, self._cap, self._rows = gpu, (capped_rows, max_norm), len(states)
        with gpu.active():
            size, remedy = table.nbytes + states.nbytes, "Lower -dim or -bucket."
            require_memory(size, gpu.free_memory(), "Merging the tables", f"GPU {gpu.index}", remedy)
            self._arrays = _Arrays(table, states, table.copy(), states.copy(), table.shape[-1], adagrad)
            self._buffer = gpu.empty((0, table.shape[-1] + CHANGE_EXTRAS), np.float32)
            self._kernels = {name: gpu.kernel("merge.cu", name) for name in ("find_changed", "gather", "merge")}

    def _launch(self, name: str, rows: int, *arguments: Any) -> None:
        self._kernels[name].launch(-(-rows * WARP // _THREADS), _THREADS, self._arrays, *arguments)

    def changed_rows(self) -> np.ndarray:
        with self._gpu.active():
            self._launch("find_changed", self._rows, self._rows, changed := self._gpu.empty(self._rows, np.bool_))
            return changed.get().view(np.uint8)

    def merge(self, rows: np.ndarray, least: np.ndarray, add_up: Callable[[Any], None]) -> None:
        with self._gpu.active():
            if len(rows) > len(self._buffer):
                self._buffer = self._gpu.empty((len(rows) + len(rows) // 4, self._buffer.shape[1]), np.float32)
            common = self._gpu.upload(rows), len(rows), self._buffer[: len(rows)]
            self._launch("gather", len(rows), *common)
            add_up(common[-1])
            self._launch("merge", len(rows), *common, self._gpu.upload(least), *self._cap)
