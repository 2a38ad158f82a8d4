"""The GPU backend."""

from typing import Any, NamedTuple

import numpy as np

from embedgpu.backends.base import DeviceTable, Engine, Ranking, Vectors
from embedgpu.backends.gpu.device import WARP, open_gpu
from embedgpu.backends.gpu.engine import GpuEngine
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Bags
from embedgpu.core.exclusions import Exclusions
from embedgpu.core.tables import Tables, row_stride
from embedgpu.planning.job import Job
from embedgpu.system.memory import require_memory
from embedgpu.system.threads import chunks

_THREADS = 256
_SIDE = 128  # Of the square of scores that a block computes.
_WINDOW_QUERIES = 8192
_WINDOW_CANDIDATES = 8192


class Window(NamedTuple):
    """See `rank.cu`."""

    scores: Any
    first_query: int
    queries: int
    first_candidate: int
    candidates: int
    pitch: int


def _blocks(items: int, per_block: int) -> int:
    return -(-items // per_block)


class GpuBackend:
    def __init__(self, index: int) -> None:
        self.gpu = open_gpu(index)
        self.name = f"GPU {index} ({self.gpu.name})"
        self.device, self.hardware = f"gpu:{index}", self.gpu.name

    def engine(self, job: Job, tables: Tables) -> Engine:
        return GpuEngine(self.gpu, job, tables)

    def release_memory(self) -> None:
        with self.gpu.active():
            self.gpu.release_memory()

    def place(self, table: np.ndarray) -> DeviceTable:
        with self.gpu.active():
            self._require(table.nbytes, "The model's table")
            return DeviceTable(self.gpu.upload(table))

    def _require(self, size: int, what: str) -> None:
        require_memory(size, self.gpu.free_memory(), what, self.name, "Use -device cpu.")

    def project(self, table: DeviceTable, bags: Bags, settings: Settings, padded: bool = True) -> Vectors:
        gpu, width = self.gpu, row_stride(settings.dim) if padded else settings.dim
        with gpu.active():
            self._require(4 * bags.size * width, f"Embedding {bags.size:,} bags")
            out = gpu.zeros((bags.size, width), np.float32)
            gpu.kernel("rank.cu", "project").launch(
                _blocks(bags.size * WARP, _THREADS), _THREADS, table.array, table.array.shape[1],
                gpu.upload_fields(bags.trimmed()), settings.dim, settings.cosine, settings.p, out, width,
            )  # fmt: skip
        return Vectors(out, settings.dim)

    def to_host(self, vectors: Vectors) -> np.ndarray:
        with self.gpu.active():
            return np.ascontiguousarray(vectors.array.get()[:, : vectors.dim])

    def rank(self, queries: Vectors, answers: Vectors, candidates: Vectors, excluded: Exclusions, k: int) -> Ranking:
        gpu, (count, width) = self.gpu, queries.array.shape
        with gpu.active():
            score_answers, score, tally = (gpu.kernel("rank.cu", name) for name in ("score_answers", "score", "tally"))
            out, excluded = gpu.upload_fields(Ranking.blank(count, k)), gpu.upload_fields(excluded)
            arguments = queries.array, answers.array, count, width, out.answer_scores
            score_answers.launch(_blocks(count, _THREADS), _THREADS, *arguments)
            pitch = _SIDE * _blocks(min(len(candidates.array), _WINDOW_CANDIDATES), _SIDE)
            scores = gpu.empty((_SIDE * _blocks(min(count, _WINDOW_QUERIES), _SIDE), pitch), np.float32)
            for rows in chunks(count, _WINDOW_QUERIES):
                for columns in chunks(len(candidates.array), _WINDOW_CANDIDATES):
                    height, breadth = rows.stop - rows.start, columns.stop - columns.start
                    window = Window(scores, rows.start, height, columns.start, breadth, pitch)
                    grid = _blocks(breadth, _SIDE), _blocks(height, _SIDE)
                    score.launch(grid, _THREADS, queries.array, candidates.array, width, window)
                    tally.launch(_blocks(height * WARP, _THREADS), _THREADS, window, excluded, k, out)
            return Ranking(*(array.get() for array in out)).sorted()
