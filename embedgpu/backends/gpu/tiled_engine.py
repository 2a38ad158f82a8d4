"""The tiled step on a GPU. Each slice is one launch of `train.cu`."""

import math

import numpy as np

from embedgpu.backends.gpu.device import Gpu
from embedgpu.backends.gpu.engine import GpuEngine
from embedgpu.backends.gpu.shape import Shape, choose_shape
from embedgpu.core.tables import Tables
from embedgpu.planning.job import Job, Rule
from embedgpu.planning.sampling import Sampler

_MAX_SPILL_BYTES = 1 << 30
_COUNTERS = 128  # See `Counter` in `schedule.cuh`.


class TiledGpuEngine(GpuEngine):
    def __init__(self, gpu: Gpu, job: Job, tables: Tables, shape: Shape | None = None) -> None:
        self.shape = shape or choose_shape(job, gpu)
        self.in_waves = self.shape.deterministic
        super().__init__(gpu, job, tables, "train.cu", self.shape)

    def _plan(self, job: Job) -> None:
        self._train = self._gpu.kernel("train.cu", "train", self.shape._asdict())
        self._train.reserve_shared_memory(self.shape.shared_bytes)
        self.tile_size, self.most_tiles = self.shape.tile, self._count_blocks(job)

    def _count_blocks(self, job: Job) -> int:
        resident = self._gpu.multiprocessors * self._train.blocks_per_multiprocessor(self.shape.threads)
        if self.shape.spill:
            resident = min(resident, _MAX_SPILL_BYTES // self.shape.tile_bytes)
        if not self.in_waves:
            return max(1, min(resident, job.safe_concurrency // self.shape.tile))
        # An epoch ends a wave, and a short last wave would take as long as a full one.
        tiles = job.census.tiles(self.shape.tile)
        waves = math.ceil(tiles / min(resident, math.ceil(job.safe_concurrency / self.shape.tile)))
        return math.ceil(tiles / waves)

    def _allocate_scratch(self) -> None:
        size = self.most_tiles * self.shape.tile_bytes if self.shape.spill else 0  # A block without a tile uses none.
        self._require_memory(size, "Scratch space", self._job.cure_for_scratch)
        self._scratch = self._gpu.empty(size // 4, np.float32)

    def _sweep_quota(self) -> int:
        """With few tiles in flight, subwarps idle while a tile is drawn, and each can cap a row at no cost."""
        shape, profile = self.shape, self._job.profile
        idle = shape.threads // shape.lanes if self.most_tiles <= self._gpu.multiprocessors else 1
        return max(idle, int(shape.tile * max(0.5, (profile.lhs_size + profile.rhs_size) / 24)))

    def run(self, staged: Sampler, rule: Rule, first: int, stop: int) -> np.ndarray:
        epochs = staged.epochs_of(first, stop)
        with self._gpu.active():
            counters, losses = self._gpu.zeros(_COUNTERS, np.uint32), self._gpu.zeros(len(epochs), np.float64)
            arguments = staged, self._weights, rule, first, stop, epochs.start, counters, losses, self._scratch
            self._train.launch(rule.tiles_at_once, self.shape.threads, *arguments, together=self.in_waves)
            return losses.get()
