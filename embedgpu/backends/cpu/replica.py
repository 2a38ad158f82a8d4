"""One process's copy of the table, and what it has changed since the last merge. `merge.cu` is the twin."""

import numpy as np

from embedgpu.backends.base import CHANGE_EXTRAS
from embedgpu.backends.cpu.rows import ONE, ZERO, dot, prefetch_row
from embedgpu.backends.cpu.workspace import Weights
from embedgpu.backends.cpu.writing import update_row
from embedgpu.compiled.jit import compiled, inlined
from embedgpu.compiled.simd import LANES, load, splat, store, total
from embedgpu.distributed.group import Group
from embedgpu.planning.job import ADAGRAD_EPSILON
from embedgpu.system.memory import host_memory_limit, require_memory


@inlined
def _reach(squares: np.ndarray, row: int, added: np.float32, adagrad: bool) -> np.float32:
    """Adagrad's steps over a stretch that adds this much to a row's sums are inversely proportional to this."""
    before = squares[row, 0] + squares[row, 1] + np.float32(ADAGRAD_EPSILON)
    return np.sqrt(before) + np.sqrt(before + added) if adagrad else ONE


@compiled
def _gather(now: Weights, before: Weights, rows: np.ndarray, out: np.ndarray, adagrad: bool) -> None:
    stride = now.stride
    for i in range(len(rows)):
        row, change, squares = rows[i], out[i], splat(ZERO)
        for table in (now.table, before.table):
            prefetch_row(table, rows[min(i + 4, len(rows) - 1)] * stride, stride)
        for side in range(2):
            change[stride + side] = now.squares[row, side] - before.squares[row, side]
        reach = splat(_reach(before.squares, row, change[stride] + change[stride + 1], adagrad))
        for column in range(0, stride, LANES):
            place = row * stride + column
            difference = reach * (load(now.table, place) + splat(np.float32(-1)) * load(before.table, place))
            store(change, column, difference)
            squares += difference * difference
        change[stride + 2], change[stride + 3] = total(squares), 1


@compiled
def _merge(
    now: Weights, before: Weights, rows: np.ndarray, least: np.ndarray, sums: np.ndarray, capped: int,
    max_norm: np.float32, adagrad: bool,
) -> None:  # fmt: skip
    stride = now.stride
    for i in range(len(rows)):
        row, change = rows[i], sums[i]
        together, apart = dot(change, 0, 0, stride), change[stride + 2]
        factor = max(least[i], apart / together) if together > apart else ONE
        factor /= _reach(before.squares, row, change[stride] + change[stride + 1], adagrad)
        update_row(before, row * stride, change, 0, -factor, row < capped, max_norm)
        for column in range(row * stride, (row + 1) * stride, LANES):
            store(now.table, column, load(before.table, column))
        for side in range(2):
            added = change[stride + side] if adagrad else change[stride + side] / change[stride + 3]
            now.squares[row, side] = before.squares[row, side] = before.squares[row, side] + added


class CpuReplica:
    route = "host memory"
    bytes_at_once = 1 << 19  # They stay in a core's cache.

    def __init__(self, group: Group, weights: Weights, capped_rows: int, max_norm: np.float32, adagrad: bool) -> None:
        group.has_gpu_each(None)  # Processes with a GPU are asking.
        self._group = group
        remedy = "Lower -dim or -bucket, or start fewer processes on it."
        require_memory(weights.table.nbytes, host_memory_limit(), "Merging the tables", "this machine", remedy)
        self._now, self._cap, self._adagrad = weights, (capped_rows, max_norm), adagrad
        self._before = weights._replace(table=weights.table.copy(), squares=weights.squares.copy())
        self._buffer = np.empty((0, weights.stride + CHANGE_EXTRAS), np.float32)

    def changed_rows(self) -> np.ndarray:
        changed = self._now.touched.copy()
        self._now.touched[:] = 0
        return changed

    def merge(self, rows: np.ndarray, least: np.ndarray) -> None:
        if len(rows) > len(self._buffer):
            self._buffer = np.empty((len(rows), self._buffer.shape[1]), np.float32)
        changes = self._buffer[: len(rows)]
        _gather(self._now, self._before, rows, changes, self._adagrad)
        self._group.add_up(changes)
        _merge(self._now, self._before, rows, least, changes, *self._cap, self._adagrad)
