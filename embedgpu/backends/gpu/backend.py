"""The GPU backend."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from embedgpu.backends.base import DeviceTable, Engine, Vectors
from embedgpu.backends.gpu.dense_engine import DenseGpuEngine, is_dense
from embedgpu.backends.gpu.dense_shape import DenseShape
from embedgpu.backends.gpu.device import THREADS, WARP, blocks_for, open_gpu
from embedgpu.backends.gpu.ranking import GpuScorer, GpuTreeScorer
from embedgpu.backends.gpu.reading import GpuReader, SummedRows
from embedgpu.backends.gpu.rows import pool
from embedgpu.backends.gpu.shape import choose_shape
from embedgpu.backends.gpu.tiled_engine import TiledGpuEngine
from embedgpu.backends.gpu.triple_engine import TripleGpuEngine
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Bags
from embedgpu.core.encoder import Encoder
from embedgpu.core.pooling import SUM, Pooling
from embedgpu.core.tables import Rows, Tables, row_stride
from embedgpu.core.tree import Tree
from embedgpu.planning.job import Job
from embedgpu.system.memory import require_memory

_SUMMED_WORDS = 1 << 15  # The most frequent, whose character n-grams are summed in advance.


class GpuBackend:
    lane_speed = 200.0

    def __init__(self, index: int) -> None:
        self.gpu = open_gpu(index)
        self.name, self.buffers = f"GPU {index} ({self.gpu.name})", self.gpu.buffers
        self.device, self.hardware = f"gpu:{index}", self.gpu.name

    def engine(self, job: Job, tables: Tables) -> Engine:
        if job.settings.training_loss.has_operator:
            return TripleGpuEngine(self.gpu, job, tables)
        return (DenseGpuEngine if is_dense(job) else TiledGpuEngine)(self.gpu, job, tables)

    def prepare(self, settings: Settings, job: Job | None = None) -> None:
        with self.gpu.active():
            if job and not is_dense(job):
                self.gpu.module("train.cu", choose_shape(job, self.gpu)._asdict())
            elif (
                job
                or settings.training_loss.has_targets
                or settings.training_loss.has_catalogue
                or (settings.ranks_among_keys and not settings.corrects_for_draws)
            ):
                shape = DenseShape.of(settings, self.gpu)
                self.gpu.module(shape.source, shape._asdict())
                if not (shape.fused or settings.training_loss.has_targets):
                    self.gpu.load_cublas()
            self.gpu.module("rows.cu")
            self.gpu.module("rank.cu")

    def work_apart(self) -> None:
        with self.gpu.active():
            self.gpu.cupy.cuda.Stream(non_blocking=True).use()

    def release_memory(self) -> None:
        with self.gpu.active():
            self.gpu.release_memory()

    def lane(self) -> contextlib.AbstractContextManager[object]:
        return self.gpu.own_stream()

    @contextlib.contextmanager
    def _for_every_lane(self) -> Iterator[None]:
        """What is made in this block is complete before another stream reads it."""
        with self.gpu.active():
            yield
            self.gpu.finish()

    def place(self, rows: Rows, dim: int) -> DeviceTable:
        with self._for_every_lane():
            size = rows.table.nbytes + rows.apart.nbytes
            require_memory(size, self.gpu.free_memory(), "The model's table", self.name, "Use -device cpu.")
            table, filled = self.gpu.empty((len(rows.table) + len(rows.apart), rows.table.shape[1]), np.float32), 0
            for part in filter(len, rows.in_order()):
                table[filled : filled + len(part)].set(part)
                filled += len(part)
            return DeviceTable(table, dim)

    def project(self, table: DeviceTable, bags: Bags, pooling: Pooling, padded: bool = True) -> Vectors:
        stride = row_stride(table.dim) if padded else table.dim
        with self.gpu.active():
            return Vectors(pool(self.gpu, table.rows, bags, table.dim, pooling, stride), table.dim)

    def reader(self, table: DeviceTable, encoder: Encoder, rules: Mapping[str, Any]) -> GpuReader:
        reading = encoder.reading._replace(**rules)
        words = encoder.model.symbol_bags(np.arange(min(_SUMMED_WORDS, reading.word_count) if reading.maxn else 0))
        with self._for_every_lane():
            summed = pool(self.gpu, table.rows, words, table.dim, SUM, stride=table.rows.shape[1])
            sizes = self.gpu.upload((words.spans[:, 1] - words.spans[:, 0]).astype(np.int32))
            rows = SummedRows(table.rows, summed, sizes, words.size)
            return GpuReader(self.gpu, rows, reading, table.dim, encoder.cutter)

    def from_host(self, vectors: np.ndarray) -> Vectors:
        dim = vectors.shape[1]
        if dim != row_stride(dim):
            vectors = np.pad(vectors, ((0, 0), (0, row_stride(dim) - dim)))
        with self.gpu.active():
            return Vectors(self.gpu.upload(vectors), dim)

    def to_host(self, vectors: Vectors) -> np.ndarray:
        with self.gpu.active():
            return np.ascontiguousarray(vectors.array.get()[:, : vectors.dim])

    def nearest_codes(self, vectors: Vectors, centroids: np.ndarray, run: int) -> np.ndarray:
        gpu, rows, runs = self.gpu, len(vectors.array), blocks_for(vectors.dim, run)
        with gpu.active():
            codes = gpu.empty((rows, runs), np.uint8)
            gpu.kernel("centroids.cu", "nearest_codes", {"dim": vectors.dim, "run": run}).launch(
                blocks_for(blocks_for(rows, WARP) * runs * WARP), THREADS, vectors.array, *vectors.array.shape,
                gpu.upload(centroids), codes,
            )  # fmt: skip
            return codes.get()

    def scorer(self, candidates: Vectors) -> GpuScorer:
        with self._for_every_lane():
            return GpuScorer(self.gpu, candidates.array)

    def tree_scorer(self, nodes: Vectors, tree: Tree) -> GpuTreeScorer:
        with self._for_every_lane():
            return GpuTreeScorer(self.gpu, nodes.array, tree)
