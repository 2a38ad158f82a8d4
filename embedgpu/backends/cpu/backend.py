"""The CPU backend."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from embedgpu.backends.base import DeviceTable, Engine, Vectors
from embedgpu.backends.cpu.centroids import nearest_codes
from embedgpu.backends.cpu.dense_engine import engine_for
from embedgpu.backends.cpu.ranking import CpuScorer
from embedgpu.backends.cpu.reading import CpuReader
from embedgpu.backends.cpu.tree import CpuTreeScorer
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Bags
from embedgpu.core.encoder import Encoder
from embedgpu.core.pooling import Pooling, pool
from embedgpu.core.tables import Rows, Tables
from embedgpu.core.tree import Tree
from embedgpu.planning.job import Job
from embedgpu.system.buffers import Buffers
from embedgpu.system.threads import usable_threads


class CpuBackend:
    name, device, hardware, lane_speed = "the CPU", "cpu", "CPU", 1.0

    def __init__(self, threads: int) -> None:
        self.buffers, self._all_threads, self._lane = Buffers(), usable_threads(threads), threading.local()

    def engine(self, job: Job, tables: Tables) -> Engine:
        return engine_for(job, tables)

    def prepare(self, settings: Settings, job: Job | None = None) -> None:
        pass

    def work_apart(self) -> None:
        pass

    def release_memory(self) -> None:
        pass

    @contextlib.contextmanager
    def lane(self) -> Iterator[None]:
        self._lane.threads = 1
        try:
            yield
        finally:
            del self._lane.threads

    def _threads(self) -> int:
        return getattr(self._lane, "threads", self._all_threads)

    def place(self, rows: Rows, dim: int) -> DeviceTable:
        return DeviceTable(rows, dim)

    def project(self, table: DeviceTable, bags: Bags, pooling: Pooling, padded: bool = True) -> Vectors:
        return Vectors(pool(table.rows, bags, table.dim, pooling, self._threads()), table.dim)

    def reader(self, table: DeviceTable, encoder: Encoder, rules: Mapping[str, Any]) -> CpuReader:
        reading = encoder.reading._replace(**rules)
        return CpuReader(table.rows, reading, table.dim, encoder.cutter)

    def from_host(self, vectors: np.ndarray) -> Vectors:
        return Vectors(vectors, vectors.shape[1])

    def to_host(self, vectors: Vectors) -> np.ndarray:
        return vectors.array

    def nearest_codes(self, vectors: Vectors, centroids: np.ndarray, run: int) -> np.ndarray:
        return nearest_codes(vectors.array, centroids, run, self._threads())

    def scorer(self, candidates: Vectors) -> CpuScorer:
        return CpuScorer(candidates.array, self._threads)

    def tree_scorer(self, nodes: Vectors, tree: Tree) -> CpuTreeScorer:
        return CpuTreeScorer(nodes.array, tree)
