"""Training at dim 300 with as little shared memory as the cards that most people own, on the card at hand."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.harness import Bench, Row, seconds_of
from embedgpu.backends.gpu.device import Gpu, open_gpu
from embedgpu.backends.gpu.shape import Shape, choose_shape
from embedgpu.backends.gpu.tiled_engine import TiledGpuEngine
from embedgpu.config.fasttext import settings_for
from embedgpu.config.settings import make_settings
from embedgpu.core.model_data import ModelData
from embedgpu.core.tables import Tables
from embedgpu.planning.job import Job, plan_job
from embedgpu.text.inputs import TextInput
from embedgpu.training.trainer import Trainer

_TIMED_FLOATS = 2e10  # Of `Job.floats_per_example`, which is some hundredths of a second.
JOBS = {
    "skipgram": ("wiki_docs", settings_for("skipgram", {"dim": 300})),
    "train": ("fb15k", {"dim": 300, "epoch": 100}),
}


class Limits(NamedTuple):
    """In KiB for each multiprocessor. What shared memory leaves of `on_chip` is its first cache."""

    shared: int
    on_chip: int


CARDS = {"T4": Limits(64, 96), "RTX 3060 and 4090": Limits(100, 128)}


def examples_per_second(engine: TiledGpuEngine, job: Job) -> float:
    """At full width, from the middle of the run on."""
    trainer, size = Trainer(job, engine), engine.tile_size
    first = job.settings.epoch * trainer.tiles // 2
    stop = min(2 * first, trainer.next_stop(first, first + int(_TIMED_FLOATS / job.floats_per_example(size) / size)))
    seconds = seconds_of(lambda: trainer.train(first, stop))
    trainer.close()
    return (stop - first) * size / seconds


def limited_engine(gpu: Gpu, job: Job, tables: Tables, limits: Limits, **tuning: Any) -> TiledGpuEngine:
    """Its blocks also reserve the memory that the smaller card lacks, so that it cannot serve as a cache."""
    card = copy.copy(gpu)
    card.shared_per_multiprocessor = limits.shared << 10
    card.shared_per_block = min(card.shared_per_multiprocessor, 99 << 10)
    shape = choose_shape(job, card, **tuning)
    blocks = max(1, min(shape.blocks_per_multiprocessor, card.shared_per_multiprocessor // (shape.shared_bytes + 1024)))
    ballast = (gpu.shared_per_multiprocessor + (28 << 10) - (limits.on_chip << 10)) // blocks - 2048

    class Ballasted(Shape):
        shared_bytes = shape.shared_bytes + ballast

    return TiledGpuEngine(gpu, job, tables, Ballasted(*shape))


def small_cards(bench: Bench) -> Iterator[Row]:
    """Each job with the whole card, and under each limit with the chosen shape and with its tiles in global memory."""
    for name, (folder, keywords) in JOBS.items() if "gpu" in bench.devices else ():
        settings, gpu = make_settings(keywords), open_gpu(0)
        dictionary, corpus = TextInput.at(bench.data / folder / "train.txt", settings).read(settings)
        job = plan_job(model := ModelData.untrained(settings, dictionary), corpus)
        whole = TiledGpuEngine(gpu, job, model.tables)
        spilled = {"tile": whole.shape.tile, "bf16": False, "spill": True}
        yield {"job": name, "card": gpu.name, "examples_per_s": examples_per_second(whole, job)}
        for card, limits in CARDS.items():
            for tuning in ({}, spilled):
                engine = limited_engine(gpu, job, model.tables, limits, **tuning)
                shape = {field: getattr(engine.shape, field) for field in spilled}
                yield {"job": name, "card": card, **shape, "examples_per_s": examples_per_second(engine, job)}
