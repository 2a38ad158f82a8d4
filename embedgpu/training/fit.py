"""Training a model on a corpus: plan the job, choose the device, run the loop."""

import logging
from collections.abc import Callable

import numpy as np

from embedgpu.backends.base import Backend
from embedgpu.backends.choice import on_best_device
from embedgpu.corpus import Corpus
from embedgpu.errors import DataError, SettingsError, TrainingInterrupted
from embedgpu.history import Epoch
from embedgpu.model_data import ModelData
from embedgpu.parallel import usable_threads
from embedgpu.sampling import Census, Sampler
from embedgpu.timing import phase
from embedgpu.training.loop import EpochLoop, Observer, divergence
from embedgpu.training.notices import explain_settings
from embedgpu.training.plan import Job
from embedgpu.training.profile import sample_profile
from embedgpu.training.shards import cut_into_shards
from embedgpu.training.trainer import Trainer, make_trainer

log = logging.getLogger("embedgpu")
_SAMPLE_BYTES = 1 << 25


def plan_job(model: ModelData, corpus: Corpus, validation: Corpus | None = None, serial: bool = False) -> Job:
    settings = model.settings
    for examples in filter(None, (corpus, validation)):
        if settings.has_word_examples and not Census.of([examples], settings).words:
            raise DataError("-trainWord needs words, and the usable lines hold only labels.")
    sample = corpus
    if settings.has_word_examples and corpus.nbytes > 2 * _SAMPLE_BYTES:  # Spare indexing all its words.
        (shard,) = cut_into_shards(corpus, corpus.nbytes // _SAMPLE_BYTES, settings.seed, keep=1)
        sample = shard.gather(np.empty(shard.nbytes, np.uint8), 1)
    profile = sample_profile(Sampler.of(sample, settings), settings, model.tables.rows)
    return Job(settings, corpus, validation, Census.of([corpus], settings), profile, model.tables.rows, serial)


def fit(
    model: ModelData,
    corpus: Corpus,
    validation: Corpus | None,
    observer: Observer,
    save: Callable[[str], None],
    review: Callable[[Epoch], bool] | None = None,
) -> None:
    """Train the model's tables in place.

    `save` writes a checkpoint, given the suffix of its name. `review` sees each epoch, and can stop the run.
    """
    settings = model.settings
    explain_settings(settings, corpus, validation is not None)
    if settings.keep_best and validation is None:
        raise SettingsError("-keepBest needs validation data, from -validationFile.")
    best: tuple[Epoch, np.ndarray] | None = None

    def start(backend: Backend) -> Trainer:
        return make_trainer(job, backend.engine(job, model.tables))

    def write_back() -> None:
        trainer.engine.write_back()
        if not model.tables.are_finite(usable_threads(settings.thread)):
            raise divergence(settings)

    def checkpoint(epoch: int) -> None:
        write_back()
        save(f"_epoch{epoch}" if settings.save_temp_model else "")

    def after_epoch(epoch: Epoch) -> bool:
        nonlocal best
        is_best = settings.keep_best and (
            best is None or (epoch.validation_error or 0) < (best[0].validation_error or 0)
        )
        if is_best or review:
            write_back()
        if is_best:
            best = epoch, model.tables.storage.copy()
        return bool(review and review(epoch))

    if settings.epoch == 0:
        on_best_device(settings, 0, lambda backend: None)
        return
    with phase("planning"):
        job = plan_job(model, corpus, validation)
    with phase("starting the device"):
        trainer = on_best_device(settings, job.cpu_seconds, start)
    log.debug(f"tiles of {trainer.engine.tile_size} examples, {trainer.engine.in_flight:,} examples in flight")
    loop = EpochLoop(
        trainer,
        observer,
        checkpoint if settings.save_every_epoch else None,
        after_epoch if review or settings.keep_best else None,
        model.history,
    )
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
    if best:
        epoch, storage = best
        log.info(f"keeping the weights of epoch {epoch.index}, which had the lowest validation error")
        model.tables.storage[:] = storage
