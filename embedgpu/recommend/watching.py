"""What a user sees of a fit: one bar for all its stretches of training, and a callback for the epochs of the last."""

import time
from collections.abc import Callable

from embedgpu.core.history import Epoch
from embedgpu.training.bar import BarObserver, can_show_bar
from embedgpu.training.observer import Ending, Progress

Callback = Callable[[int, float, float], object]


class Watcher(BarObserver):
    """The bar's total grows as the search adds stretches."""

    def __init__(self, show_progress: bool | None, callback: Callback | None = None) -> None:
        super().__init__()
        self._shows_bar, self._callback = can_show_bar() if show_progress is None else show_progress, callback
        self._examples_before = self._passes_per_epoch = 0
        self._epoch_began = 0.0

    def call_back_every(self, passes: int) -> None:
        self._passes_per_epoch, self._epoch_began = passes, time.perf_counter()

    def advanced(self, progress: Progress) -> None:
        if self._shows_bar:
            before = self._examples_before
            super().advanced(progress._replace(done=before + progress.done, total=before + progress.total))

    def epoch_ended(self, epoch: Epoch) -> None:
        if self._callback and self._passes_per_epoch and (epoch.index + 1) % self._passes_per_epoch == 0:
            seconds = time.perf_counter() - self._epoch_began
            self._callback(epoch.index // self._passes_per_epoch, seconds, epoch.train_error)
            self._epoch_began = time.perf_counter()

    def ended(self, ending: Ending, progress: Progress) -> None:
        self.advanced(progress)
        self._examples_before += progress.done

    def close(self) -> None:
        self.stopped()
