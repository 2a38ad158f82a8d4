"""Training a model on a corpus: plan the job, choose the device, run the loop."""

import logging
from collections.abc import Callable

from embedgpu.backends.base import Backend, Trainer
from embedgpu.backends.choice import on_best_device
from embedgpu.corpus import Corpus
from embedgpu.model_data import ModelData
from embedgpu.parallel import usable_threads
from embedgpu.sampling import Sampler
from embedgpu.timing import phase
from embedgpu.training.loop import Epoch, EpochLoop, Observer, divergence
from embedgpu.training.notices import explain_settings
from embedgpu.training.plan import Job
from embedgpu.training.profile import sample_profile

log = logging.getLogger("embedgpu")


class TrainingInterrupted(KeyboardInterrupt):
    """Ctrl-C came during training. The model's tables hold the work so far."""


def plan_job(model: ModelData, corpus: Corpus, validation: Corpus | None = None, serial: bool = False) -> Job:
    settings = model.settings
    sampler = Sampler.of(corpus, settings)
    validation_sampler = Sampler.of(validation, settings) if validation else None
    return Job(settings, sampler, validation_sampler, sample_profile(sampler, settings, model.tables.rows), serial)


def fit(
    model: ModelData, corpus: Corpus, validation: Corpus | None, observer: Observer, save: Callable[[str], None]
) -> list[Epoch]:
    """Train the model's tables in place. `save` writes a checkpoint, given the suffix of its name."""
    settings = model.settings
    explain_settings(settings, corpus)

    def start(backend: Backend) -> Trainer:
        return backend.trainer(job, model.tables)

    def write_back() -> None:
        trainer.write_back()
        if not model.tables.are_finite(usable_threads(settings.thread)):
            raise divergence(settings)

    def checkpoint(epoch: int) -> None:
        write_back()
        save(f"_epoch{epoch}" if settings.save_temp_model else "")

    if settings.epoch == 0:
        on_best_device(settings, 0, lambda backend: None)
        return []
    with phase("planning"):
        job = plan_job(model, corpus, validation)
    with phase("starting the device"):
        trainer = on_best_device(settings, job.cpu_seconds, start)
    log.debug(f"tiles of {trainer.sampler.tile_size} examples, {trainer.in_flight:,} examples in flight")
    loop = EpochLoop(job, trainer, observer, checkpoint if settings.save_every_epoch else None)
    try:
        with phase("training"):
            loop.run()
        with phase("fetching the tables"):
            write_back()
    except KeyboardInterrupt as interrupt:
        write_back()
        raise TrainingInterrupted from interrupt
    finally:
        trainer.close()
    return loop.history
