"""Keeping a search within its time, and showing how far it is."""

import math
import time
from typing import Any

from embedgpu.system.timing import working_time
from embedgpu.training.observer import Observer, Progress

_MEASURED_SHARE = 0.05  # Of a trial's time passes before its speed is measured, and as much again until it is judged.
_LEEWAY = 1.2


class TooSlow(Exception):
    def __init__(self, seconds_per_epoch: float) -> None:
        self.seconds_per_epoch = seconds_per_epoch


class Abandoned(Exception):
    """A trial ends early, since it is poor or the search is over."""


class Clock:
    """A search has seconds or a number of trials, or both.

    Until a trial has finished, the clock stands while code is compiled: that happens once on a machine, and must not
    shorten the model's training. Later compiling costs only further trials.
    """

    def __init__(self, seconds: float, trials: int, shows_bar: bool) -> None:
        self.seconds, self._trials = seconds, trials
        self.finished_trials, self._bar = 0, None
        self.is_over = False
        self.longest_start = 0.0  # Of a run, until its loop began.
        self._excused: float | None = None  # Once a trial has finished: the process's seconds of compiling until then.
        self._started = self.now()
        if shows_bar:
            from tqdm.auto import tqdm

            self._bar = tqdm(
                total=100, desc="tuning", bar_format="{l_bar}{bar}| {elapsed}{postfix}", dynamic_ncols=True
            )

    def now(self) -> float:
        return working_time() if self._excused is None else time.perf_counter() - self._excused

    def count_trial(self) -> None:
        self.finished_trials += 1
        if self._excused is None:
            self._excused = time.perf_counter() - working_time()

    @property
    def left(self) -> float:
        return self.seconds - (self.now() - self._started)

    @property
    def trials_left(self) -> int:
        return self._trials - self.finished_trials

    def show(self, news: str = "") -> None:
        if self._bar is not None:
            shares = (self.now() - self._started) / self.seconds, self.finished_trials / self._trials
            self._bar.set_postfix_str(news or self._bar.postfix or "", refresh=False)
            self._bar.update(min(100, 100 * max(shares)) - self._bar.n)

    def close(self, *exception: Any) -> None:
        if self._bar is not None:
            self._bar.close()


class Governor(Observer):
    """Ends a run as soon as its speed shows that it would take more than its time.

    Measuring serves every device and loss alike, which no estimate would.
    """

    def __init__(self, clock: Clock, epochs: int = 1, seconds: float = math.inf) -> None:
        self._clock, self._epochs, self._seconds = clock, epochs, seconds
        self._mark: Progress | None = None
        self._started = clock.now()

    def advanced(self, progress: Progress) -> None:
        if self._clock.is_over:
            raise Abandoned
        self._clock.show()
        start_seconds = self._clock.now() - self._started - progress.seconds
        self._clock.longest_start = max(self._clock.longest_start, start_seconds)
        mark, window = self._mark, _MEASURED_SHARE * self._seconds
        if not mark:
            self._mark = progress if progress.seconds >= window else None
        elif progress.seconds - mark.seconds >= window and progress.done > mark.done:
            pace = (progress.seconds - mark.seconds) / (progress.done - mark.done)
            rest = pace * (progress.total - progress.done)
            if progress.seconds + rest > _LEEWAY * self._seconds and rest > self._seconds:
                raise TooSlow(pace * progress.total / self._epochs)
