"""The training kernel against the card's limit, on a table of 10M x 128 whose rows are all equally cold."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, Row, seconds_of
from embedgpu.backends.gpu.device import open_gpu
from embedgpu.backends.gpu.tiled_engine import TiledGpuEngine
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Corpus
from embedgpu.core.tables import Regions, Tables
from embedgpu.planning.job import Job
from embedgpu.planning.profile import sample_profile
from embedgpu.planning.sampling import Census, Sampler
from embedgpu.training.trainer import Trainer

ROWS, DIM, WORDS, NEGATIVES, LINES = 10_000_000, 128, 10, 10, 4_000_000
_THREADS, _TURNS = 256, 500


def _rows_per_second() -> dict[str, float]:
    gpu = open_gpu(0)
    cupy, blocks = gpu.cupy, 8 * gpu.multiprocessors
    kernel = cupy.RawKernel(Path(__file__).with_suffix(".cu").read_text(), "touch_rows")
    table, sink = gpu.zeros((ROWS, DIM), np.float32), gpu.zeros(1, np.float32)

    def touch(read: bool, update: bool) -> None:
        kernel(
            (blocks,), (_THREADS,), (table, np.uint32(ROWS), np.int32(_TURNS), np.bool_(read), np.bool_(update), sink)
        )
        cupy.cuda.Device().synchronize()

    touch(True, True)
    kinds = {"update": (False, True), "read": (True, False), "read and update": (True, True)}
    rows = blocks * _THREADS // 32 * _TURNS * 4
    return {name: rows / seconds_of(lambda kind=kind: touch(*kind)) for name, kind in kinds.items()}  # type: ignore[misc]


def uniform_job(settings: Settings) -> Job:
    tokens = np.random.default_rng(0).integers(ROWS, size=LINES * (WORDS + 1), dtype=np.int32)
    none = np.empty(0, np.float32)
    corpus = Corpus(tokens, none, np.append(0, np.tile([WORDS, 1], LINES).cumsum()), 2 * np.arange(LINES + 1), none)
    profile = sample_profile(Sampler.of(corpus, settings), settings, 0)
    return Job(settings, corpus, None, Census.of([corpus], settings), profile, ROWS)


def settings_for(adagrad: bool, threads: int) -> Settings:
    """Every negative violates this margin, so every row that is read is also updated."""
    return Settings(dim=DIM, margin=3, neg_search_limit=NEGATIVES, adagrad=adagrad, epoch=4, thread=threads)


def kernel_against_ceiling(bench: Bench) -> Iterator[Row]:
    if "gpu" not in bench.devices:
        return
    ceilings = _rows_per_second()
    yield {"what": "ceiling, rows/s", **ceilings}
    tables = Tables.zeros(Regions(ROWS), settings_for(True, bench.threads))
    tables.draw(settings_for(True, bench.threads))
    for adagrad in (True, False):
        job = uniform_job(settings_for(adagrad, bench.threads))
        trainer = Trainer(job, TiledGpuEngine(open_gpu(0), job, tables))
        seconds = seconds_of(lambda trainer=trainer: trainer.train(0, trainer.tiles))  # type: ignore[misc]
        rate = LINES * (WORDS + 1 + NEGATIVES / trainer.engine.tile_size) / seconds
        trainer.close()
        yield {"what": "Adagrad" if adagrad else "SGD", "rows_per_s": rate, "share": rate / ceilings["read and update"]}
