"""A progress bar, for a terminal or a notebook."""

import sys
from typing import Any

from embedgpu.training.observer import Ending, Observer, Progress


def can_show_bar() -> bool:
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


class BarObserver(Observer):
    def __init__(self) -> None:
        from tqdm.auto import tqdm

        self._make_bar = tqdm
        self._bar: Any = None

    def advanced(self, progress: Progress) -> None:
        if self._bar is None:
            self._bar = self._make_bar(
                total=progress.total, initial=progress.resumed, unit=" examples", unit_scale=True, dynamic_ncols=True
            )
        self._bar.total = progress.total
        self._bar.set_description_str(f"epoch {progress.epoch}", refresh=False)
        self._bar.set_postfix_str(f"loss {progress.error:.5f}, lr {progress.rate:.5f}", refresh=False)
        self._bar.update(progress.done - self._bar.n)

    def ended(self, ending: Ending, progress: Progress) -> None:
        self.advanced(progress)
        self.stopped()

    def stopped(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None  # A run that starts again gets a new one.
