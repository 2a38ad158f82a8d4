"""The epoch loop, for any backend: slices of tiles, validation, checkpoints and the time limit."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from embedgpu.core.history import Epoch, Position
from embedgpu.distributed.group import Group
from embedgpu.planning.sampling import Census
from embedgpu.system.signals import Postponed
from embedgpu.training.health import divergence
from embedgpu.training.merging import MergingTrainer
from embedgpu.training.observer import Ending, Observer, Progress
from embedgpu.training.trainer import Trainer

# Short enough for Ctrl-C, the progress bar and the watchdog of a GPU that drives a screen.
SLICE_SECONDS = 0.05
Paced = Trainer | MergingTrainer


class Hooks(NamedTuple):
    before_epoch: Callable[[int], None] | None = None  # Not called before the first epoch.
    after_epoch: Callable[[Epoch], bool] | None = None  # True stops the run.
    checkpoint: Callable[[Position, bool], None] | None = None  # Its second argument says whether the run is over.


class EpochLoop:
    def __init__(
        self, trainer: Paced, position: Position, history: list[Epoch], observer: Observer, hooks: Hooks, group: Group
    ) -> None:
        self._trainer, self._at, self._history = trainer, position, history
        self._observer, self._hooks, self._group = observer, hooks, group
        self._settings = settings = trainer.job.settings
        self._tiles, self._first_tile = trainer.tiles, position.tile
        self._rate_drop = (settings.lr - settings.term_lr) / max(1, settings.epoch)
        self._error, self._asked_to_stop = 0.0, False
        self._started = self._checkpointed = time.perf_counter()

    def run(self) -> None:
        try:
            with Postponed(wanted=bool(self._hooks.checkpoint) or self._group.is_distributed) as signals:
                ending = self._run_slices(signals)
        except BaseException:
            self._observer.stopped()
            raise
        self._observer.ended(ending, self._progress())

    def _run_slices(self, signals: Postponed) -> Ending:
        settings, trainer, at = self._settings, self._trainer, self._at
        size = trainer.first_slice  # In tiles. It then follows the measured speed.
        # Unless something must happen between epochs, a slice may span many: small epochs take microseconds.
        checkpoints_epochs = self._hooks.checkpoint and not settings.checkpoint_interval
        pauses = trainer.job.validation or self._hooks.before_epoch or self._hooks.after_epoch or checkpoints_epochs
        trainer.seek(at.tile)
        while at.tile < settings.epoch * self._tiles:
            epoch, place = divmod(at.tile, self._tiles)
            if place == 0:
                if epoch and self._hooks.before_epoch:
                    self._observer.advanced(self._progress())
                    self._hooks.before_epoch(epoch)
                self._announce(epoch)
            limit = (epoch + 1 if pauses else settings.epoch) * self._tiles
            first, stop = at.tile, min(limit, trainer.next_stop(at.tile, at.tile + size))
            self._observer.advanced(self._progress())
            before = time.perf_counter()
            self._account(trainer.train(first, stop), stop)
            if stop - first >= size:
                size = max(trainer.fewest_tiles, int(size * min(8, SLICE_SECONDS / (time.perf_counter() - before))))
            ending = self._pause(signals)
            if ending:
                return ending
        return Ending.FINISHED

    def _pause(self, signals: Postponed) -> Ending | None:
        """Between slices, the processes agree on whether to write a checkpoint, and whether to stop."""
        settings, at, now = self._settings, self._at, time.perf_counter()
        interval = settings.checkpoint_interval
        interrupted, asked, late, due = self._group.any(
            bool(signals.received),
            self._asked_to_stop,
            now - self._started > settings.max_train_time,
            now - self._checkpointed >= interval if interval else at.tile % self._tiles == 0,
        )
        endings = {
            Ending.ASKED_TO_STOP: asked,
            Ending.OUT_OF_PATIENCE: at.worse_epochs > settings.validation_patience,
            Ending.FINISHED: at.tile == settings.epoch * self._tiles,
            Ending.OUT_OF_TIME: late,
        }
        ending = next((each for each, holds in endings.items() if holds), None)
        if self._hooks.checkpoint and (due or ending or interrupted):
            self._hooks.checkpoint(at, ending not in (None, Ending.OUT_OF_TIME))
            self._checkpointed = time.perf_counter()
        if interrupted:
            self._group.any()  # Wait for the leader's checkpoint: once one rank exits, the launcher kills the rest.
            self._group.is_stopping = True
            signals.deliver()
        if ending is Ending.OUT_OF_TIME and at.tile % self._tiles:
            self._end_epoch()
        return ending

    def _announce(self, epoch: int) -> None:
        self._observer.epoch_started(epoch, self._settings.lr - epoch * self._rate_drop, self._rate_drop)

    def _account(self, losses: np.ndarray, stop: int) -> None:
        """Book a slice's losses to their epochs."""
        at = self._at
        for loss in losses.tolist():
            if not math.isfinite(loss):
                raise divergence(self._settings)
            epoch = at.tile // self._tiles
            at.tile = min(stop, (epoch + 1) * self._tiles)
            at.epoch_loss += loss
            self._error = at.epoch_loss * self._tiles / (self._trainer.census.batches * (at.tile - epoch * self._tiles))
            if at.tile % self._tiles == 0:
                self._end_epoch()
                if at.tile < stop:
                    self._announce(epoch + 1)

    def _end_epoch(self) -> None:
        at, validation, validation_error = self._at, self._trainer.job.validation, None
        if validation is not None:
            validation_error = self._trainer.validate() / Census.of([validation], self._settings).batches
            if validation_error > at.best_validation:
                at.worse_epochs += 1
            at.best_validation = min(at.best_validation, validation_error)
        at.epoch_loss = 0.0
        epoch = Epoch(len(self._history), self._error, validation_error)
        self._history.append(epoch)
        self._observer.epoch_ended(epoch)
        self._asked_to_stop = bool(self._hooks.after_epoch and self._hooks.after_epoch(epoch))

    def _progress(self) -> Progress:
        examples, tile = self._trainer.census.examples, self._at.tile
        epoch = max(0, tile - 1) // self._tiles
        return Progress(
            done=tile * examples // self._tiles,
            resumed=self._first_tile * examples // self._tiles,
            total=self._settings.epoch * examples,
            epoch=epoch,
            epoch_share=tile / self._tiles - epoch,
            rate=self._settings.lr - tile / self._tiles * self._rate_drop,
            error=self._error,
            seconds=time.perf_counter() - self._started,
        )
