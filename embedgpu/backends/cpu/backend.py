"""The CPU backend."""

import numpy as np

from embedgpu.backends.base import DeviceTable, Engine, Ranking, Vectors
from embedgpu.backends.cpu import head_start, ranking
from embedgpu.backends.cpu.engine import CpuEngine
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Bags
from embedgpu.core.exclusions import Exclusions
from embedgpu.core.pooling import pool
from embedgpu.core.tables import Tables, aligned_zeros
from embedgpu.planning.job import Job
from embedgpu.system.threads import chunks, for_each, usable_threads

_QUERIES_PER_TASK = 512


class CpuBackend:
    name, device, hardware = "the CPU", "cpu", "CPU"

    def __init__(self, threads: int) -> None:
        self._threads = usable_threads(threads)

    def engine(self, job: Job, tables: Tables) -> Engine:
        head_start.wait()
        return CpuEngine(job, tables)

    def release_memory(self) -> None:
        pass

    def place(self, table: np.ndarray) -> DeviceTable:
        return DeviceTable(table)

    def project(self, table: DeviceTable, bags: Bags, settings: Settings, padded: bool = True) -> Vectors:
        return Vectors(pool(table.array, bags, settings.dim, settings.cosine, settings.p, self._threads), settings.dim)

    def to_host(self, vectors: Vectors) -> np.ndarray:
        return vectors.array

    def rank(self, queries: Vectors, answers: Vectors, candidates: Vectors, excluded: Exclusions, k: int) -> Ranking:
        count = len(queries.array)
        out = Ranking.blank(count, k)

        def rank_part(part: slice) -> None:
            panels = aligned_zeros(ranking.STRIP * queries.dim)
            scores = aligned_zeros(ranking.STRIP * ranking.QUERY_BLOCK)
            left_out = excluded.take(part)
            by_strip = np.empty(len(left_out.ids), np.int32)
            strip_ends = np.zeros(1 + -(-len(candidates.array) // ranking.STRIP), np.int64)
            ranking.sort_by_strip(left_out, strip_ends, by_strip)
            arrays = queries.array[part], answers.array[part], candidates.array
            ranking.rank(*arrays, by_strip, strip_ends, panels, scores, Ranking(*(array[part] for array in out)))

        parts = list(chunks(count, min(_QUERIES_PER_TASK, max(32, -(-count // self._threads)))))
        for_each(rank_part, parts, max(1, min(self._threads, len(parts))))
        return out.sorted()
