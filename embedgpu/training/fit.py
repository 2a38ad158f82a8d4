"""Training a model on a corpus: plan the job, choose the device, run the loop."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from embedgpu.backends.base import Backend
from embedgpu.backends.choice import Backends
from embedgpu.compiled.random import seed_of_part
from embedgpu.core.history import Epoch, Position
from embedgpu.core.model_data import ModelData
from embedgpu.errors import DivergenceError, SettingsError, TrainingInterrupted
from embedgpu.planning.job import Job, plan_job
from embedgpu.system.threads import usable_threads
from embedgpu.system.timing import phase
from embedgpu.training.examples import Examples
from embedgpu.training.health import Beginning, divergence, warn_if_unlearned
from embedgpu.training.loop import EpochLoop, Hooks, Paced
from embedgpu.training.merging import MergingTrainer
from embedgpu.training.notices import explain_settings
from embedgpu.training.observer import Observer
from embedgpu.training.resuming import Best, Checkpoints
from embedgpu.training.trainer import Trainer

log = logging.getLogger("embedgpu")
_NARROWING = 16  # After a divergence.
Save = Callable[[str], object]
Review = Callable[[Epoch], bool]


class _Fitting:
    """A job on its device, and what happens between its epochs."""

    def __init__(
        self, model: ModelData, examples: Examples, save: Save, review: Review | None, review_interval: int
    ) -> None:
        corpus, validation, group = examples.corpus, examples.validation, examples.group
        self._model, self._examples, self._group = model, examples, group
        self._save, self._review, self._review_interval = save, review, review_interval
        self._checkpoints = Checkpoints(model, examples) if model.settings.checkpoint else None
        # A wave over a catalogue is one tile, so it cannot start again with fewer.
        can_narrow = not (group.is_distributed or model.settings.training_loss.has_catalogue)
        self._beginning = Beginning(model) if can_narrow else None
        squares, self._best = self._checkpoints.restore() if self._checkpoints else (None, None)
        self._is_untrained = model.is_untrained and squares is None
        with phase("planning"):
            settings = replace(model.settings, seed=seed_of_part(model.settings.seed, group.share.number))
            of_lexicon: dict[str, Any] = {
                name: getattr(examples, name) for name in ("targets", "item_features", "network")
            }
            job = replace(
                plan_job(model.with_settings(settings), corpus, validation, **of_lexicon),
                squares=model.squares if squares is None else squares,
                negatives_from=None if settings.traits.outputs else examples.with_other_parts,
                concurrency_limit=self._checkpoints.concurrency_limit if self._checkpoints else None,
            )
        self._backends = Backends(settings, announce=not examples.serves_many, turn=group.local_rank)
        self._start(job, self._checkpoints.device if self._checkpoints else None)

    @phase("starting the device")
    def _start(self, job: Job, device: str | None) -> None:
        def start(backend: Backend) -> Trainer:
            self._backend = backend
            return self._examples.trainer(job, backend, self._model.tables)

        cpu_seconds = math.inf if self._examples.serves_many else max(self._group.gather(job.cpu_seconds))
        self._local = self._backends.run(device, cpu_seconds, start)
        self.trainer: Paced = self._local
        self.is_open = True
        engine = self.trainer.engine
        log.debug(f"tiles of {engine.tile_size} examples, {engine.most_tiles * engine.tile_size:,} examples in flight")
        shape = engine.tile_size, engine.most_tiles, self.trainer.tiles
        self._layout = [self._backend.hardware, *shape, job.concurrency_limit]  # As a checkpoint records it.

    def train(self, observer: Observer) -> None:
        while True:
            started = time.perf_counter()
            try:
                return self._train_once(observer)
            except DivergenceError:
                if self._local.tiles_at_once == 1 or not (self._beginning and self._beginning.is_known):
                    raise
            self._start_narrower(self._beginning, time.perf_counter() - started)

    def _start_narrower(self, beginning: Beginning, seconds_used: float) -> None:
        job, engine = self._local.job, self._local.engine
        width = self._local.tiles_at_once * engine.tile_size
        limit = max(1, width // _NARROWING)
        log.warning(f"training diverged with {width:,} examples in flight, so it starts again with fewer")
        self.close()
        beginning.restore()
        self._best, self._is_untrained = None, self._model.is_untrained
        settings = replace(job.settings, max_train_time=max(0, job.settings.max_train_time - int(seconds_used)))
        job = replace(job, settings=settings, squares=None, concurrency_limit=limit)
        self._start(job, self._backend.device)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.trainer.close()

    def _train_once(self, observer: Observer) -> None:
        settings, checkpoints = self._model.settings, self._checkpoints
        if self._group.is_distributed:
            self.trainer = MergingTrainer(self._local, self._group, self._model.tables.shape[0])
        tiles = self.trainer.tiles
        position = checkpoints.position(self._layout, tiles) if checkpoints else Position(tiles=tiles)
        if position:
            hooks = Hooks(
                before_epoch=self._save_epoch if settings.save_every_epoch else None,
                after_epoch=self._after_epoch if self._review or settings.keep_best else None,
                checkpoint=self._checkpoint if checkpoints else None,
            )
            before = self._local.probe()
            with phase("training"):
                EpochLoop(self.trainer, position, self._model.history, observer, hooks, self._group).run()
            after = self._local.probe()
            warn_if_unlearned(settings, before, after, self._is_untrained)
        self.write_back()
        if self._best:
            log.info(f"keeping the weights of epoch {self._best.epoch.index}, which had the lowest validation error")
            self._model.tables.rows_of_both[:, : settings.dim] = self._best.rows

    def write_back(self) -> None:
        self.trainer.engine.write_back()
        if not self._model.tables.are_finite(usable_threads(self._model.settings.thread)):
            raise divergence(self._model.settings)
        if self._model.squares is not None:
            self._model.squares[:] = self.trainer.engine.squares()

    def _save_epoch(self, epoch: int) -> None:
        self.write_back()
        self._save(f"_epoch{epoch}" if self._model.settings.save_temp_model else "")

    def _checkpoint(self, position: Position, finished: bool) -> None:
        if self._checkpoints and self._group.leads:
            self.write_back()
            self._checkpoints.write(position, finished, self.trainer.engine.squares(), self._best)

    def _after_epoch(self, epoch: Epoch) -> bool:
        settings, best = self._model.settings, self._best
        improves = not best or (epoch.validation_error or 0) < (best.epoch.validation_error or 0)
        is_best = settings.keep_best and improves
        review = self._review if (epoch.index + 1) % self._review_interval == 0 else None
        if is_best or review:
            self.write_back()
        if is_best:
            self._best = Best(epoch, self._model.tables.rows_of_both[:, : settings.dim].copy())
        return bool(review and review(epoch))


def fit(
    model: ModelData,
    examples: Examples,
    observer: Observer,
    save: Save,
    review: Review | None = None,
    review_interval: int = 1,
) -> None:
    """Train the model's tables in place.

    `save` writes the model between epochs, given its name's suffix. `review` sees each `review_interval`-th epoch,
    and can stop the run.
    """
    settings, validation, group = model.settings, examples.validation, examples.group
    if settings.distributed and not group.is_distributed:
        raise SettingsError("-distributed works only in the training commands and in the Python functions for them.")
    explain_settings(settings, examples.corpus, validation is not None)
    if settings.keep_best and validation is None:
        raise SettingsError("-keepBest needs validation data, from -validationFile.")
    if settings.epoch == 0:
        Backends(settings, announce=True).run(None, 0, lambda backend: None)
        return
    fitting = _Fitting(model, examples, save, review, review_interval)
    try:
        fitting.train(observer)
    except KeyboardInterrupt as interrupt:
        if group.is_distributed and not group.is_stopping:  # The others know nothing of it.
            raise
        if not fitting.is_open:  # Between a divergence and the new start there is nothing to keep.
            raise
        fitting.write_back()
        raise TrainingInterrupted from interrupt
    finally:
        fitting.close()
