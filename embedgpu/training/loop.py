"""The epoch loop, for any backend: slices of tiles, validation, checkpoints and the time limit."""

import enum
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from embedgpu.errors import DivergenceError
from embedgpu.history import Epoch
from embedgpu.sampling import Census
from embedgpu.settings import Settings
from embedgpu.training.trainer import Trainer

# Short enough for Ctrl-C, the progress bar and the watchdog of a GPU that drives a screen.
SLICE_SECONDS = 0.05


class Ending(enum.Enum):
    FINISHED = enum.auto()
    OUT_OF_PATIENCE = enum.auto()
    OUT_OF_TIME = enum.auto()
    ASKED_TO_STOP = enum.auto()


class Progress(NamedTuple):
    done: int  # Examples, over all epochs.
    total: int
    epoch: int
    epoch_share: float
    rate: float
    error: float  # So far in this epoch.
    seconds: float


class Observer:
    """Hears how training goes. This one says nothing."""

    def epoch_started(self, index: int, rate: float, rate_drop: float) -> None:
        pass

    def advanced(self, progress: Progress) -> None:
        pass

    def epoch_ended(self, epoch: Epoch) -> None:
        pass

    def ended(self, ending: Ending, progress: Progress) -> None:
        pass

    def stopped(self) -> None:
        """An exception is ending the loop."""


def divergence(settings: Settings) -> DivergenceError:
    return DivergenceError(
        f"Training diverged: the weights overflowed, and were not saved. Try a rate lower than -lr {settings.lr:g}"
        + (", or smaller feature weights." if settings.use_weight else ".")
    )


class EpochLoop:
    def __init__(
        self,
        trainer: Trainer,
        observer: Observer,
        checkpoint: Callable[[int], None] | None = None,
        review: Callable[[Epoch], bool] | None = None,
        history: list[Epoch] | None = None,
    ) -> None:
        """`checkpoint` runs before each epoch but the first. `review` runs after each, and can stop the run."""
        self._review, self._asked_to_stop = review, False
        self._job, self._trainer, self._observer, self._checkpoint = trainer.job, trainer, observer, checkpoint
        self._settings = settings = trainer.job.settings
        self._tiles = trainer.tiles
        self._batches = trainer.job.census.batches
        self._rate_drop = (settings.lr - settings.term_lr) / max(1, settings.epoch)
        self._tile = 0
        self._epoch_loss = self._error = 0.0
        self._best_validation, self._worse_epochs = math.inf, 0
        self._started = time.perf_counter()
        self.history = [] if history is None else history

    def run(self) -> None:
        try:
            ending = self._run_slices()
        except BaseException:
            self._observer.stopped()
            raise
        self._observer.ended(ending, self._progress())

    def _run_slices(self) -> Ending:
        settings, size = self._settings, self._trainer.engine.first_slice
        # Unless something must happen between epochs, a slice may span many: small epochs take microseconds.
        pauses = any(each is not None for each in (self._job.validation, self._checkpoint, self._review))
        while self._tile < settings.epoch * self._tiles:
            epoch, place = divmod(self._tile, self._tiles)
            if place == 0:
                if epoch and self._checkpoint:
                    self._observer.advanced(self._progress())
                    self._checkpoint(epoch)
                self._announce(epoch)
            tiles = min(size, (epoch + 1 if pauses else settings.epoch) * self._tiles - self._tile)
            self._observer.advanced(self._progress())
            before = time.perf_counter()
            self._account(self._trainer.train(self._tile, self._tile + tiles), self._tile + tiles)
            if tiles == size:
                size = max(
                    self._trainer.engine.in_flight // self._trainer.engine.tile_size,
                    int(size * min(8, SLICE_SECONDS / (time.perf_counter() - before))),
                )
            progress = self._progress()
            if self._asked_to_stop:
                return Ending.ASKED_TO_STOP
            if self._worse_epochs > settings.validation_patience:
                return Ending.OUT_OF_PATIENCE
            if progress.seconds > settings.max_train_time and progress.done < progress.total:
                if self._tile % self._tiles:
                    self._end_epoch()
                return Ending.OUT_OF_TIME
        return Ending.FINISHED

    def _announce(self, epoch: int) -> None:
        self._observer.epoch_started(epoch, self._settings.lr - epoch * self._rate_drop, self._rate_drop)

    def _account(self, losses: np.ndarray, stop: int) -> None:
        """Book a slice's losses to their epochs."""
        for loss in losses.tolist():
            if not math.isfinite(loss):
                raise divergence(self._settings)
            epoch = self._tile // self._tiles
            self._tile = min(stop, (epoch + 1) * self._tiles)
            self._epoch_loss += loss
            self._error = self._epoch_loss * self._tiles / (self._batches * (self._tile - epoch * self._tiles))
            if self._tile % self._tiles == 0:
                self._end_epoch()
                if self._tile < stop:
                    self._announce(epoch + 1)

    def _end_epoch(self) -> None:
        validation_error = None
        if self._job.validation is not None:
            validation_error = self._trainer.validate() / Census.of([self._job.validation], self._settings).batches
            self._worse_epochs += validation_error > self._best_validation
            self._best_validation = min(self._best_validation, validation_error)
        self._epoch_loss = 0.0
        self.history.append(Epoch(len(self.history), self._error, validation_error))
        self._observer.epoch_ended(self.history[-1])
        self._asked_to_stop = bool(self._review and self._review(self.history[-1]))

    def _progress(self) -> Progress:
        examples, epochs_done = self._job.census.examples, self._tile / self._tiles
        epoch = max(0, self._tile - 1) // self._tiles
        return Progress(
            done=self._tile * examples // self._tiles,
            total=self._settings.epoch * examples,
            epoch=epoch,
            epoch_share=epochs_done - epoch,
            rate=self._settings.lr - epochs_done * self._rate_drop,
            error=self._error,
            seconds=time.perf_counter() - self._started,
        )
