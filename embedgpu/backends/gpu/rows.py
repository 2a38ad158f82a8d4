"""A table that lives on a GPU: drawing it there, and handing the host the rows that it asks for."""

from typing import Any

import numpy as np

from embedgpu.backends.gpu.device import THREADS, WARP, Gpu, blocks_for
from embedgpu.core.corpus import Bags
from embedgpu.core.initial import Draw
from embedgpu.core.pooling import Pooling
from embedgpu.core.tables import Tables
from embedgpu.system.memory import require_memory

_CHECKED_FROM = 1 << 27  # Bytes. Asking how much memory is free takes longer than a small batch.


def _on_rows(gpu: Gpu, name: str, table: Any, *arguments: Any) -> None:
    gpu.kernel("rows.cu", name).launch(blocks_for(len(table) * WARP), THREADS, table, *table.shape, *arguments)


def on_gpu(gpu: Gpu, tables: Tables) -> Any:
    """A copy of `rows_of_both`. Weights that have not been drawn yet are drawn there."""
    if not isinstance(tables.pending, Draw):
        return gpu.upload(tables.rows_of_both)
    table = gpu.empty(tables.shape, np.float32)
    _on_rows(gpu, "draw_rows", table, gpu.upload_fields(tables.pending), len(tables.pending.scales))
    return table


def pool(gpu: Gpu, table: Any, bags: Bags, dim: int, pooling: Pooling, stride: int) -> Any:
    size = 4 * bags.size * stride
    if size > _CHECKED_FROM:
        require_memory(size, gpu.free_memory(), f"Embedding {bags.size:,} bags", f"GPU {gpu.index}", "Use -device cpu.")
    out = gpu.zeros((bags.size, stride), np.float32)
    gpu.kernel("rank.cu", "project").launch(
        blocks_for(bags.size * WARP), THREADS, table, table.shape[1], gpu.upload_fields(bags.trimmed()), dim,
        pooling, out, stride,
    )  # fmt: skip
    return out


class GpuRows:
    """See `DeviceRows`. Any thread may ask, once the kernels that write the table have finished."""

    def __init__(self, gpu: Gpu, table: Any, dim: int) -> None:
        self._gpu, self._table, self._dim = gpu, table, dim
        self.device = f"gpu:{gpu.index}"

    def in_place(self, rows: slice) -> Any:
        return self._table[rows]

    def _fetched(self, array: Any) -> np.ndarray:
        return array.get(out=self._gpu.buffers.take(array.nbytes).view(array.dtype).reshape(array.shape))

    def fill(self, first: int, out: np.ndarray) -> None:
        out.fill(0)  # Threads fault their pages in together, which the copy would do one at a time.
        with self._gpu.active():
            self._table[first : first + len(out)].get(out=out)

    def values(self, rows: slice) -> np.ndarray:
        gpu, table = self._gpu, self._table[rows]
        with gpu.active(), gpu.own_stream():
            _on_rows(gpu, "copy_columns", table, self._dim, out := gpu.empty((len(table), self._dim), np.float32))
            return self._fetched(out)

    def sums(self, bags: Bags, pooling: Pooling) -> np.ndarray:
        with self._gpu.active(), self._gpu.own_stream():
            return pool(self._gpu, self._table, bags, self._dim, pooling, self._dim).get()

    def are_finite(self) -> bool:
        with self._gpu.active():
            _on_rows(self._gpu, "find_overflow", self._table, found := self._gpu.zeros(1, np.bool_))
            return not found.get()[0]
