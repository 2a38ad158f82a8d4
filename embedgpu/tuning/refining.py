"""Optuna's part of a search: which settings to try next, how many at once, and which trials to stop early."""

import contextlib
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from embedgpu.backends.base import Backend
from embedgpu.errors import SettingsError
from embedgpu.planning.defaults import Keywords
from embedgpu.tuning.pace import Abandoned, Clock, TooSlow
from embedgpu.tuning.starts import knobs_of, turned

try:
    import optuna
except ModuleNotFoundError as error:
    raise SettingsError("tune needs Optuna: install embedgpu with the extra `tune`.") from error

_MOST_MISSES = 100  # Settings that turn out too slow, and so make no trial.
_TRIALS_BEFORE_STOPPING = 5
IsPoor = Callable[[float], bool]  # Given a trial's score at half of its epochs.
Attempt = Callable[[Keywords, IsPoor], float | None]  # Gives the score. It may raise `TooSlow` or `Abandoned`.


class Refiner:
    """Tries settings around a start. `goes_on` is told how many trials are running."""

    def __init__(
        self, start: Keywords, score: float, seed: int, attempt: Attempt, goes_on: Callable[[int], bool]
    ) -> None:
        self._start, self._attempt, self._goes_on, self._misses = start, attempt, goes_on, 0
        self._knobs = dict.fromkeys(knobs_of(start), optuna.distributions.FloatDistribution(-1, 1))
        self._study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(n_startup_trials=1, seed=seed % 2**32),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_TRIALS_BEFORE_STOPPING),
        )
        unturned = dict.fromkeys(self._knobs, 0.0)
        self._study.add_trial(optuna.trial.create_trial(params=unturned, distributions=self._knobs, value=score))

    def _wants_another(self, running: int) -> bool:
        return bool(self._knobs) and self._misses < _MOST_MISSES and self._goes_on(running)

    def _try(self, asked: optuna.Trial) -> None:
        def is_poor(score: float) -> bool:
            asked.report(score, step=0)
            return asked.should_prune()

        try:
            self._study.tell(asked, self._attempt(turned(self._start, asked.params), is_poor) or 0)
        except TooSlow:
            self._misses += 1
            self._study.tell(asked, 0)
        except Abandoned:
            self._study.tell(asked, state=optuna.trial.TrialState.PRUNED)

    def one_by_one(self) -> None:
        while self._wants_another(running=0):
            self._try(self._study.ask(self._knobs))

    def side_by_side(self, workers: int, backend: Backend, clock: Clock) -> None:
        running: set[Future[None]] = set()
        with contextlib.ExitStack() as ending:
            ending.callback(setattr, clock, "is_over", False)
            pool = ending.enter_context(ThreadPoolExecutor(workers, initializer=backend.work_apart))
            ending.callback(setattr, clock, "is_over", True)  # After Ctrl-C or a failure, the others end at once.
            while True:
                while len(running) < workers and self._wants_another(len(running)):
                    running.add(pool.submit(self._try, self._study.ask(self._knobs)))
                if not running:
                    return
                done, running = wait(running, return_when=FIRST_COMPLETED)
                for trial in done:
                    trial.result()
