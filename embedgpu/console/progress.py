"""Showing training: StarSpace's lines on stdout, and on stderr a bar for a terminal or plain lines for a log."""

import logging

from embedgpu.console.streams import remark, say
from embedgpu.core.history import Epoch
from embedgpu.training.bar import BarObserver, can_show_bar
from embedgpu.training.observer import Ending, Observer, Progress

log = logging.getLogger("embedgpu")
LOG_INTERVAL_SECONDS = 5
_ENDINGS = {
    Ending.OUT_OF_PATIENCE: "Ran out of Patience! Early stopping based on validation set.",
    Ending.OUT_OF_TIME: "MaxTrainTime exceeded.",
}


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    return f"{minutes // 60}h{minutes % 60}m{seconds}s"


def _speed(progress: Progress) -> str:
    return f"{(progress.done - progress.resumed) / max(progress.seconds, 1e-9):,.0f} examples/s"


def log_line(progress: Progress) -> str:
    """StarSpace's progress line, and the speed."""
    left = progress.seconds * (progress.total - progress.done) / max(1, progress.done - progress.resumed)
    eta = "<1min " if left < 60 else _clock(left).partition("m")[0] + "m"
    return (
        f"Epoch: {progress.epoch_share:.1%}  lr: {progress.rate:.6f}  loss: {progress.error:.6f}  eta: {eta}  "
        f"tot: {_clock(progress.seconds)}  ({progress.done / progress.total:.1%})  {_speed(progress)}"
    )


class ConsoleObserver(Observer):
    def __init__(self, epoch_lines: bool = True) -> None:
        self._epoch_lines = epoch_lines
        self._pending: list[str] = []  # A slice can hold many epochs; they are printed together.
        self._logged_at = 0.0
        self._bar = BarObserver() if can_show_bar() else None

    def epoch_started(self, index: int, rate: float, rate_drop: float) -> None:
        self._pending.append(f"Training epoch {index}: {rate:g} {rate_drop:g}")

    def epoch_ended(self, epoch: Epoch) -> None:
        self._pending.append(f"\n ---+++ {'Epoch':>20} {epoch.index:4} Train error : {epoch.train_error:.8f} +++--- ☃")
        if epoch.validation_error is not None:
            self._pending.append(f"\nValidation error: {epoch.validation_error:g}")

    def advanced(self, progress: Progress) -> None:
        self._flush()
        if self._bar:
            self._bar.advanced(progress)
        elif progress.seconds - self._logged_at >= LOG_INTERVAL_SECONDS and progress.done < progress.total:
            self._logged_at = progress.seconds
            remark(log_line(progress))

    def ended(self, ending: Ending, progress: Progress) -> None:
        if ending in _ENDINGS:
            self._pending.append(_ENDINGS[ending])
        self.advanced(progress)
        self.stopped()
        if not self._bar:
            remark(log_line(progress))
        log.info(f"trained on {progress.done - progress.resumed:,} examples in {progress.seconds:.6f} s")

    def stopped(self) -> None:
        self._flush()
        if self._bar is not None:
            self._bar.stopped()

    def _flush(self) -> None:
        if self._pending and self._epoch_lines:
            say(*self._pending)
        self._pending.clear()
