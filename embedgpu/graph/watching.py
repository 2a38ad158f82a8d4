"""What a user sees of a fit: one bar for all its runs, with the best validation MRR so far."""

from typing import Any

from embedgpu.system.timing import working_time
from embedgpu.training.bar import can_show_bar
from embedgpu.training.observer import Ending, Observer, Progress

_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"


class Watcher(Observer):
    """While settings are chosen the bar shows the time that is used, and then the last run's progress."""

    def __init__(self, show_progress: bool | None, seconds: float) -> None:
        self.last_run: Progress | None = None
        self._seconds, self._started, self._share_before = seconds, working_time(), -1.0
        self._best_mrr = 0.0
        self._bar: Any = None
        if can_show_bar() if show_progress is None else show_progress:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=1, desc="choosing settings", bar_format=_FORMAT, dynamic_ncols=True)

    def found(self, mrr: float) -> None:
        self._best_mrr = max(self._best_mrr, mrr)
        if self._bar is not None:
            self._bar.set_postfix_str(f"validation MRR {self._best_mrr:.4f}")

    def begin_last_run(self) -> None:
        if self._bar is not None:
            self._share_before = self._bar.n
            self._bar.set_description_str("training")

    def advanced(self, progress: Progress) -> None:
        if self._bar is None:
            return
        if self._share_before < 0:
            share = min(0.9, (working_time() - self._started) / self._seconds)
        else:
            share = self._share_before + (1 - self._share_before) * progress.done / progress.total
        self._bar.update(min(1, share) - self._bar.n)

    def ended(self, ending: Ending, progress: Progress) -> None:
        self.last_run = progress
        self.advanced(progress._replace(done=progress.total))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
