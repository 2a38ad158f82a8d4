"""Training on a GPU. Corpus, tables and losses stay there; each slice is one launch."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from embedgpu.backends.base import Replica, Staged
from embedgpu.backends.gpu.corpus import TokensOnGpu
from embedgpu.backends.gpu.device import WARP, Gpu
from embedgpu.backends.gpu.replica import GpuReplica
from embedgpu.backends.gpu.rows import GpuRows, on_gpu
from embedgpu.backends.gpu.shape import Shape, choose_shape, fragment_columns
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
_MAX_SPILL_BYTES = 1 << 30
_FRAGMENT = 32  # See `products.cuh`.
_QUERIES_PER_WARP = 16
_COUNTERS = 128  # See `Counter` in `waves.cuh`.


def _row_states(job: Job, stale: int, tile_size: int, tables: Tables) -> np.ndarray:
    """See `RowState`. Rows that are not crowded get 0, which spares fastText's their running means."""
    crowding = job.crowding(stale, tile_size)
    stands_for = stale * job.profile.frequency / _MOST_WRITES_IN_FLIGHT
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


class GpuEngine:
    def __init__(self, gpu: Gpu, job: Job, tables: Tables, shape: Shape | None = None) -> None:
        self._gpu, self._job, self._tables = gpu, job, tables
        self.shape = shape = shape or choose_shape(job, gpu)
        self.tile_size, self._max_norm = shape.tile, job.settings.norm
        self.in_waves = shape.deterministic or shape.dense
        self._capped_rows = tables.rows if job.settings.traits.caps_rows else 0
        with gpu.active():
            require_room(sum(tables.regions), job.settings, gpu.free_memory(), f"GPU {gpu.index}")
            source = "dense.cu" if shape.dense else "train.cu"
            self._train, self._cap_rows = (gpu.kernel(source, name, shape._asdict()) for name in ("train", "cap_rows"))
            self._train.reserve_shared_memory(shape.shared_bytes)
            self.most_tiles = self._count_blocks(job)
            floats = _FLOATS_PER_FIRST_SLICE * min(gpu.multiprocessors, self.most_tiles)
            self.first_slice = max(self.most_tiles, int(floats / job.floats_per_example(shape.tile) / shape.tile))
            self._copies = gpu.cupy.cuda.Stream(non_blocking=True)
            self._weights = self._upload_weights(job)
            self._scratch = [self._allocate_spill()]
            if shape.dense:
                self._scratch.append(self._allocate_dense())
            if job.squares is None:
                self._cap_all_rows()
            gpu.cupy.cuda.Device().synchronize()

    def _count_blocks(self, job: Job) -> int:
        resident = self._gpu.multiprocessors * self._train.blocks_per_multiprocessor(self.shape.threads)
        if self.shape.dense:
            resident = self._gpu.multiprocessors
        elif self.shape.spill:
            resident = min(resident, _MAX_SPILL_BYTES // self.shape.tile_bytes)
        if not self.in_waves:
            return max(1, min(resident, job.safe_concurrency // self.shape.tile))
        # An epoch ends a wave, and a short last wave would take as long as a full one.
        tiles = job.census.tiles(self.shape.tile)
        waves = math.ceil(tiles / min(resident, math.ceil(job.safe_concurrency / self.shape.tile)))
        return math.ceil(tiles / waves)

    def _require_memory(self, size: int, what: str, remedy: str) -> None:
        require_memory(size, self._gpu.free_memory(), what, f"GPU {self._gpu.index}", remedy)

    def _allocate_spill(self) -> Any:
        size = self.most_tiles * self.shape.tile_bytes if self.shape.spill else 0  # A block without a tile uses none.
        self._require_memory(size, "Scratch space", self._job.cure_for_scratch)
        return self._gpu.empty(size // 4, np.float32)

    def _allocate_dense(self) -> SimpleNamespace:
        """The `DenseWorkspace` of `dense.cu`."""
        gpu, shape, outputs = self._gpu, self.shape, self._job.lexicon.outputs
        examples, columns = self.most_tiles * shape.tile, fragment_columns(self._job.settings)
        words = [-(-vectors // _FRAGMENT) * shape.fragment_bytes // 4 for vectors in (examples, outputs)]
        partials = max(examples, gpu.multiprocessors * shape.threads // WARP * _QUERIES_PER_WARP)
        size = 4 * sum(words) + (4 * partials + 8 * outputs) * columns
        self._require_memory(size, f"Scoring {outputs:,} outputs", self._job.cure_for_scratch)
        return SimpleNamespace(
            inputs=gpu.zeros(words[0], np.uint32),
            outputs=gpu.zeros(words[1], np.uint32),
            partials=gpu.empty((partials, columns), np.float32),
            output_grads=gpu.zeros((outputs, columns), np.uint64),
        )

    def _sweep_quota(self) -> int:
        """With few tiles in flight, subwarps idle while a tile is drawn, and each can cap a row at no cost."""
        shape, profile = self.shape, self._job.profile
        idle = shape.threads // shape.lanes if self.most_tiles <= self._gpu.multiprocessors else 1
        return max(idle, int(shape.tile * max(0.5, (profile.lhs_size + profile.rhs_size) / 24)))

    def _upload_weights(self, job: Job) -> SimpleNamespace:
        """The `Weights` of `table.cuh`."""
        gpu, tables, profile = self._gpu, self._tables, job.profile
        rows, stride = tables.shape
        hot = profile.rows[(profile.rows < tables.rows) & (profile.frequency > _HOT_FREQUENCY)]
        hot = hot[: max(_FEWEST_HOT_ROWS, self.most_tiles * self.tile_size)]
        is_swept = self._capped_rows > 0 and not self.shape.deterministic  # A wave caps rows as it commits them.
        summed = rows if self.shape.deterministic else 0  # The rows that need integer sums.
        sums_per_row = -(-tables.dim // 4) * 4 + 4  # As SUMS_PER_ROW in `table.cuh`.
        size = 8 * summed * (sums_per_row + 1) + 4 * rows * stride
        self._require_memory(size, "A deterministic run on this table", "Lower -dim, or use -device cpu.")
        return SimpleNamespace(
            table=on_gpu(gpu, tables),
            row_states=gpu.upload(_row_states(job, (self.most_tiles - 1) * self.tile_size, self.tile_size, tables)),
            sweep_order=gpu.upload(_sweep_order(hot, tables.rows) if is_swept else np.empty(0, np.int32)),
            sums=gpu.zeros((summed, sums_per_row), np.uint64),
            marks=gpu.zeros(summed, np.uint32),
            touched=gpu.empty(summed, np.int32),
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
            if not self.shape.deterministic:  # A wave caps every row that it writes.
                self._cap_all_rows()
            self._gpu.finish()
        self._tables.pending = GpuRows(self._gpu, self._weights.table, self._tables.dim)

    def squares(self) -> np.ndarray:
        with self._gpu.active():
            return np.ascontiguousarray(self._weights.row_states.get()[:, 2:])

    def replica(self, group: Group) -> Replica:
        arrays = self._weights.table, self._weights.row_states
        return GpuReplica(self._gpu, group, *arrays, self._capped_rows, self._max_norm, self.shape.adagrad)

    def close(self) -> None:
        del self._weights, self._scratch
        with self._gpu.active():
            self._gpu.release_memory()

    def _cap_all_rows(self) -> None:
        blocks = -(-self._weights.rows * self.shape.lanes // self.shape.threads)
        self._cap_rows.launch(blocks, self.shape.threads, self._weights, self._max_norm)

    def run(self, staged: Sampler, rule: Rule, first: int, stop: int) -> np.ndarray:
        epochs = staged.epochs_of(first, stop)
        with self._gpu.active():
            counters, losses = self._gpu.zeros(_COUNTERS, np.uint32), self._gpu.zeros(len(epochs), np.float64)
            arguments = staged, self._weights, rule, first, stop, epochs.start, counters, losses, *self._scratch
            blocks = self._gpu.multiprocessors if self.shape.dense else rule.tiles_at_once
            self._train.launch(blocks, self.shape.threads, *arguments, together=self.in_waves)
            return losses.get()
