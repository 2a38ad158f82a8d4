"""Hogwild training on a GPU. Corpus, tables and losses stay there; each slice is one launch."""

from typing import Any, NamedTuple

import numpy as np

from embedgpu.backends.gpu.device import Gpu
from embedgpu.backends.gpu.shape import Shape, choose_shape
from embedgpu.corpus import Corpus
from embedgpu.memory import require_memory
from embedgpu.sampling import Sampler
from embedgpu.tables import Tables, require_room
from embedgpu.training.plan import Job, Rule

_FLOATS_PER_FIRST_SLICE = 4e7  # For each multiprocessor.
_FLOATS_PER_SECOND = 8e9  # Likewise.
_COPY_BYTES_PER_SECOND = 2.5e9  # Gathering a shard on the host, and sending it.
_USABLE_MEMORY_SHARE = 0.95
_HOT_FREQUENCY = 1e-3
MOST_WRITES_IN_FLIGHT = 256  # On one row.
_MAX_SPILL_BYTES = 1 << 30


class Weights(NamedTuple):
    """See `table.cuh`."""

    table: Any
    row_states: Any
    sweep_order: Any
    rows: int
    hot_rows: int
    rhs_offset: int
    sweep_quota: int


def _row_states(job: Job, stale: int, rows: int) -> np.ndarray:
    """See `RowState`. A row's factor times its chance is the job's damping."""
    factors = job.damping(stale)
    chances = np.clip(MOST_WRITES_IN_FLIGHT / (max(stale, 1e-9) * job.profile.frequency), factors, 1)
    states = np.zeros((rows, 4), np.float32)
    states[:, :2] = 1
    states[job.profile.rows, :2] = np.stack([factors / chances, chances], axis=1)
    return states


def _sweep_order(hot: np.ndarray, rows: int) -> np.ndarray:
    cold = np.ones(rows, bool)
    cold[hot] = False
    return np.concatenate([hot.astype(np.int32), np.arange(rows, dtype=np.int32)[cold]])


class GpuEngine:
    def __init__(self, gpu: Gpu, job: Job, tables: Tables, shape: Shape | None = None) -> None:
        self._gpu, self._tables = gpu, tables
        self.shape = shape = shape or choose_shape(job, gpu)
        self.tile_size, self._max_norm = shape.tile, job.settings.norm
        with gpu.active():
            require_room(tables.rows, job.settings, gpu.free_memory(), f"GPU {gpu.index}")
            self._train = gpu.kernel("train.cu", "train", shape._asdict())
            self._cap_rows = gpu.kernel("train.cu", "cap_rows", shape._asdict())
            self._train.reserve_shared_memory(0 if shape.spill else shape.tile_bytes)
            self._blocks = self._count_blocks(job)
            self.in_flight = self._blocks * shape.tile
            work = _FLOATS_PER_FIRST_SLICE * min(gpu.multiprocessors, self._blocks) / job.floats_per_example(shape.tile)
            self.first_slice = max(self._blocks, int(work / shape.tile))
            self._copies = gpu.cupy.cuda.Stream(non_blocking=True)
            self._weights = self._upload_weights(job)
            self._spill = self._allocate_spill()
            self._cap_all_rows()
            gpu.cupy.cuda.Device().synchronize()

    def _count_blocks(self, job: Job) -> int:
        resident = self._gpu.multiprocessors * self._train.blocks_per_multiprocessor(self.shape.threads)
        if self.shape.spill:
            resident = min(resident, _MAX_SPILL_BYTES // self.shape.tile_bytes)
        return 1 if job.serial else max(1, min(resident, job.safe_width // self.shape.tile))

    def _allocate_spill(self) -> Any:
        size = self._blocks * self.shape.tile_bytes if self.shape.spill else 0
        remedy = "Lower -negSearchLimit or -dim."
        require_memory(size, self._gpu.free_memory(), "Scratch space", f"GPU {self._gpu.index}", remedy)
        return self._gpu.empty(size // 4, np.float32)

    def _upload_weights(self, job: Job) -> Weights:
        gpu, tables, profile = self._gpu, self._tables, job.profile
        rows = len(tables.rows_of_both)
        hot = profile.rows[(profile.rows < tables.rows) & (profile.frequency > _HOT_FREQUENCY)][: self.in_flight]
        return Weights(
            table=gpu.upload(tables.storage),
            row_states=gpu.upload(_row_states(job, self.in_flight - self.shape.tile, rows)),
            sweep_order=gpu.upload(_sweep_order(hot, tables.rows)),
            rows=tables.rows,
            hot_rows=len(hot),
            rhs_offset=rows - tables.rows,
            sweep_quota=max(1, int(self.shape.tile * max(0.5, (profile.lhs_size + profile.rhs_size) / 24))),
        )

    def corpus_room(self, corpus: Corpus) -> int:
        with self._gpu.active():
            return int(_USABLE_MEMORY_SHARE * self._gpu.free_memory())

    def epochs_per_copy(self, job: Job) -> float:
        work = job.census.examples * job.floats_per_example(self.tile_size)
        return job.nbytes / _COPY_BYTES_PER_SECOND / (work / (_FLOATS_PER_SECOND * self._gpu.multiprocessors))

    def host_buffer(self, size: int) -> np.ndarray:
        with self._gpu.active():
            return self._gpu.pinned_bytes(size)

    def stage(self, sampler: Sampler) -> Sampler:
        with self._gpu.active(), self._copies:
            staged = self._gpu.upload_fields(sampler)
            self._copies.synchronize()
        return staged

    def write_back(self) -> None:
        with self._gpu.active():
            self._cap_all_rows()
            self._weights.table.get(out=self._tables.storage)

    def close(self) -> None:
        del self._weights, self._spill
        with self._gpu.active():
            self._gpu.release_memory()

    def _cap_all_rows(self) -> None:
        blocks = -(-self._weights.rows * self.shape.lanes // self.shape.threads)
        self._cap_rows.launch(blocks, self.shape.threads, self._weights, self._max_norm)

    def run(self, staged: Sampler, rule: Rule, first: int, stop: int) -> np.ndarray:
        epochs = staged.epochs_of(first, stop)
        with self._gpu.active():
            claimed, losses = self._gpu.zeros(1, np.uint64), self._gpu.zeros(len(epochs), np.float64)
            arguments = staged, self._weights, rule, first, stop, epochs.start, claimed, losses, self._spill
            self._train.launch(self._blocks, self.shape.threads, *arguments)
            return losses.get()
