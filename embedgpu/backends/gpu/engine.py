"""Training on a GPU, whichever the step. Corpus, tables and losses stay there."""

import abc
from types import SimpleNamespace
from typing import Any

import numpy as np

from embedgpu.backends.base import Replica, Staged
from embedgpu.backends.gpu.corpus import TokensOnGpu
from embedgpu.backends.gpu.dense_shape import DenseShape
from embedgpu.backends.gpu.device import Gpu
from embedgpu.backends.gpu.replica import GpuReplica
from embedgpu.backends.gpu.rows import GpuRows, on_gpu
from embedgpu.backends.gpu.shape import Shape
from embedgpu.core.corpus import Corpus
from embedgpu.core.tables import Tables, require_room
from embedgpu.distributed.group import Group
from embedgpu.planning.job import Job, Rule
from embedgpu.planning.sampling import Sampler
from embedgpu.system.memory import require_memory

_FLOATS_PER_FIRST_SLICE = 4e7  # For each multiprocessor.
_FLOATS_PER_SECOND = 8e9  # Likewise.
_COPY_BYTES_PER_SECOND = 4e9  # Gathering a shard on the host and sending it: well below what 16 cores reach.
_USABLE_MEMORY_SHARE = 0.95
_HOT_FREQUENCY = 1e-3
_FEWEST_HOT_ROWS = 1024
_MOST_WRITES_IN_FLIGHT = 256  # On one row.


def _row_states(job: Job, stale: int, tile_size: int, tables: Tables) -> np.ndarray:
    """See `RowState`. Rows that are not crowded get 0, which spares fastText's their running means."""
    crowding = job.crowding(stale, tile_size)
    racing = tile_size if job.settings.ranks_within_batch else stale  # There, one tile is the whole wave.
    stands_for = racing * job.profile.frequency / _MOST_WRITES_IN_FLIGHT
    if not job.settings.traits.measures_steps:  # A write that stands for several is still no longer than a whole step.
        stands_for = np.minimum(stands_for, crowding)
    states = np.zeros((tables.shape[0], 4), np.float32)
    if job.squares is not None or job.rarity:
        states[:, 2:] = job.first_squares(len(states))
    states[job.profile.rows, :2] = np.stack([np.where(crowding > 1, crowding, 0), np.maximum(1, stands_for)], axis=1)
    return states


def _sweep_order(hot: np.ndarray, rows: int) -> np.ndarray:
    cold = np.ones(rows, bool)
    cold[hot] = False
    return np.concatenate([hot.astype(np.int32), np.arange(rows, dtype=np.int32)[cold]])


class GpuEngine(abc.ABC):
    tile_size: int  # These two come from `_plan`.
    most_tiles: int
    in_waves: bool
    _scratch: Any

    def __init__(self, gpu: Gpu, job: Job, tables: Tables, source: str, shape: Shape | DenseShape) -> None:
        self._gpu, self._job, self._tables, self._shape = gpu, job, tables, shape
        self._max_norm = job.settings.norm
        self._capped_rows = tables.rows if job.settings.traits.caps_rows else 0
        with gpu.active():
            require_room(sum(tables.regions), job.settings, gpu.free_memory(), f"GPU {gpu.index}")
            self._cap_rows = gpu.kernel(source, "cap_rows", shape._asdict())
            self._plan(job)
            floats = _FLOATS_PER_FIRST_SLICE * min(gpu.multiprocessors, self.most_tiles)
            tiles = floats / job.floats_per_example(self.tile_size) / self.tile_size
            self.first_slice = max(self.most_tiles, int(tiles))
            self._copies = gpu.cupy.cuda.Stream(non_blocking=True)
            self._weights = self._upload_weights(job)
            self._allocate_scratch()
            if job.squares is None:
                self._cap_all_rows()
            gpu.finish()

    @abc.abstractmethod
    def _plan(self, job: Job) -> None:
        """Get the kernels, and choose the size of a tile and how many are in flight."""

    @abc.abstractmethod
    def _allocate_scratch(self) -> None: ...

    @abc.abstractmethod
    def run(self, staged: Sampler, rule: Rule, first: int, stop: int) -> np.ndarray: ...

    def _sweep_quota(self) -> int:
        """See `Weights`. Only a step that does not list the rows that it touches needs one."""
        return 0

    def _require_memory(self, size: int, what: str, remedy: str) -> None:
        require_memory(size, self._gpu.free_memory(), what, f"GPU {self._gpu.index}", remedy)

    def _upload_weights(self, job: Job) -> SimpleNamespace:
        """The `Weights` of `table.cuh`."""
        gpu, tables, profile = self._gpu, self._tables, job.profile
        rows, stride = tables.shape
        hot = profile.rows[(profile.rows < tables.rows) & (profile.frequency > _HOT_FREQUENCY)]
        hot = hot[: max(_FEWEST_HOT_ROWS, self.most_tiles * self.tile_size)]
        is_swept = self._capped_rows > 0 and not self._shape.lists_rows
        steps_bags = not job.settings.training_loss.has_operator
        summed = rows if self._shape.deterministic and steps_bags else 0  # The rows that need integer sums.
        listed = rows if self._shape.lists_rows else 0
        sums_per_row = -(-tables.dim // 4) * 4 + 4  # As SUMS_PER_ROW in `table.cuh`.
        size = 8 * summed * (sums_per_row + 1) + 4 * rows * stride
        self._require_memory(size, "A deterministic run on this table", "Lower -dim, or use -device cpu.")
        return SimpleNamespace(
            table=on_gpu(gpu, tables),
            row_states=gpu.upload(_row_states(job, (self.most_tiles - 1) * self.tile_size, self.tile_size, tables)),
            sweep_order=gpu.upload(_sweep_order(hot, tables.rows) if is_swept else np.empty(0, np.int32)),
            sums=gpu.zeros((summed, sums_per_row), np.uint64),
            marks=gpu.zeros(listed, np.uint32),
            touched=gpu.empty(listed, np.int32),
            rows=self._capped_rows,
            hot_rows=len(hot),
            rhs_offset=tables.rhs_offset,
            sweep_quota=self._sweep_quota(),
        )

    def corpus_room(self, corpus: Corpus) -> int:
        with self._gpu.active():
            already_there = corpus.tokens.nbytes if isinstance(corpus.tokens, TokensOnGpu) else 0
            return int(_USABLE_MEMORY_SHARE * self._gpu.free_memory()) + already_there

    def epoch_seconds(self, job: Job) -> float:
        work = job.census.examples * job.floats_per_example(self.tile_size)
        return work / (_FLOATS_PER_SECOND * self._gpu.multiprocessors)

    def epochs_per_copy(self, job: Job) -> float:
        return job.nbytes / _COPY_BYTES_PER_SECOND / self.epoch_seconds(job)

    def host_buffer(self, size: int) -> np.ndarray:
        with self._gpu.active():
            return self._gpu.pinned_bytes(size)

    def stage(self, arrays: Staged) -> Staged:
        if isinstance(arrays, Corpus) and isinstance(arrays.tokens, TokensOnGpu):
            arrays = arrays._replace(tokens=arrays.tokens.array)
        with self._gpu.active(), self._copies:
            staged = self._gpu.upload_fields(arrays)
            self._copies.synchronize()
        return staged

    def write_back(self) -> None:
        with self._gpu.active():
            if not self._shape.lists_rows:  # A wave caps every row that it writes.
                self._cap_all_rows()
            self._gpu.finish()
        self._tables.pending = GpuRows(self._gpu, self._weights.table, self._tables.dim)

    def squares(self) -> np.ndarray:
        with self._gpu.active():
            return np.ascontiguousarray(self._weights.row_states.get()[:, 2:])

    def replica(self, group: Group) -> Replica:
        arrays = self._weights.table, self._weights.row_states
        return GpuReplica(self._gpu, group, *arrays, self._capped_rows, self._max_norm, self._shape.adagrad)

    def close(self) -> None:
        del self._weights, self._scratch

    def _cap_all_rows(self) -> None:
        blocks = -(-self._weights.rows * self._shape.lanes // self._shape.threads)
        self._cap_rows.launch(blocks, self._shape.threads, self._weights, self._max_norm)
