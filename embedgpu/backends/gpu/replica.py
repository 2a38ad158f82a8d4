"""One process's copy of the table on its GPU, and what it has changed since the last merge."""

import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from embedgpu.backends.base import CHANGE_EXTRAS
from embedgpu.backends.gpu.device import THREADS, WARP, Gpu, blocks_for
from embedgpu.distributed.group import Group
from embedgpu.system.memory import require_memory

log = logging.getLogger("embedgpu")


def _way_of_adding(gpu: Gpu, group: Group) -> tuple[str, Callable[[Any], None]]:
    """Its name, and a function that sums one of the GPU's arrays over the processes, in place."""
    if group.has_gpu_each(gpu.bus_id):
        if all(group.gather(gpu.has_nccl())):
            add_up = gpu.nccl_adder(group.from_leader(gpu.nccl_token), *group.share)

            def add_if_all_are_there(array: Any) -> None:
                group.any()  # NCCL would wait for ever for a process that has failed.
                add_up(array)

            return "NCCL", add_if_all_are_there
        log.warning("NCCL is not installed, so the GPUs merge through host memory. See docs/distributed.md")
    return "host memory", gpu.through_host(group.add_up)


class GpuReplica:
    bytes_at_once = 1 << 28

    def __init__(
        self, gpu: Gpu, group: Group, table: Any, states: Any, capped_rows: int, max_norm: float, adagrad: bool
    ) -> None:
        self._gpu, self._cap, self._rows = gpu, (capped_rows, max_norm), len(states)
        with gpu.active():
            size, remedy = table.nbytes + states.nbytes, "Lower -dim or -bucket."
            require_memory(size, gpu.free_memory(), "Merging the tables", f"GPU {gpu.index}", remedy)
            # The `Replica` of `merge.cu`.
            self._arrays = SimpleNamespace(table=table, states=states, stride=table.shape[-1], adagrad=adagrad)
            self._arrays.old_table, self._arrays.old_states = table.copy(), states.copy()
            self._buffer = gpu.empty((0, table.shape[-1] + CHANGE_EXTRAS), np.float32)
            self._kernels = {name: gpu.kernel("merge.cu", name) for name in ("find_changed", "gather", "merge")}
        self.route, self._add_up = _way_of_adding(gpu, group)

    def _launch(self, name: str, rows: int, *arguments: Any) -> None:
        self._kernels[name].launch(blocks_for(rows * WARP), THREADS, self._arrays, *arguments)

    def changed_rows(self) -> np.ndarray:
        with self._gpu.active():
            changed = self._gpu.empty(self._rows, np.bool_)
            self._launch("find_changed", self._rows, self._rows, changed)
            return changed.get().view(np.uint8)

    def merge(self, rows: np.ndarray, least: np.ndarray) -> None:
        with self._gpu.active():
            if len(rows) > len(self._buffer):
                self._buffer = self._gpu.empty((len(rows) + len(rows) // 4, self._buffer.shape[1]), np.float32)
            listed, changes = self._gpu.upload(rows), self._buffer[: len(rows)]
            self._launch("gather", len(rows), listed, len(rows), changes)
            self._add_up(changes)
            self._launch("merge", len(rows), listed, len(rows), changes, self._gpu.upload(least), *self._cap)
