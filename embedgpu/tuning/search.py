"""The search: every start, then Optuna around the best of them, then the winner on all the data."""

import contextlib
import dataclasses
import logging
import math
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from embedgpu.backends.choice import has_gpu, open_backend
from embedgpu.config.fasttext import SupervisedOptions, setting_of
from embedgpu.config.settings import READING_SETTINGS, SPECS
from embedgpu.config.specs import OnLoad, warn_of_idle
from embedgpu.core.history import Trial, Tuning
from embedgpu.core.model_data import ModelData
from embedgpu.core.tables import training_bytes
from embedgpu.errors import DataError, DivergenceError, ResourceError, SettingsError, TrainingInterrupted
from embedgpu.evaluation.setup import require_testable
from embedgpu.planning.defaults import Keywords, Kind, good_settings, kind_of
from embedgpu.prediction.calibrated import labels_texts
from embedgpu.system.threads import usable_threads
from embedgpu.system.timing import working_time
from embedgpu.training.head_start import prepare_gpu
from embedgpu.training.observer import Observer
from embedgpu.tuning import lexical_weight
from embedgpu.tuning.bench import Bench
from embedgpu.tuning.metric import MICRO_F1, metric_named
from embedgpu.tuning.pace import Abandoned, Clock, Governor, TooSlow
from embedgpu.tuning.refining import IsPoor, Refiner
from embedgpu.tuning.split import Splitter
from embedgpu.tuning.starts import sizes_around
from embedgpu.tuning.task import Task

log = logging.getLogger("embedgpu")
SECONDS = 60  # Without a stated time or number of trials.
MOST_TRIALS = 100  # Without a stated number. More would only fit the noise of the validation data.
_LONGEST_TRIAL = 1 / 6  # Of the whole time.
# With fewer of the first start's epochs in a trial, one long run is worth more than a search.
_LEAST_EPOCH_SHARE = 1 / 3
_SPARE = 1.15  # Times a measured time is set aside.
_SIDE_BY_SIDE = 4  # Trials on a GPU, if each is short and small.
_SMALL_MODEL_BYTES = 1 << 29
_WORTH_STOPPING = 10  # A trial that takes so many times as long as its scoring is also scored halfway.
_READING = READING_SETTINGS | {"word_ngrams"}


class _Best(NamedTuple):
    trial: Trial
    chosen: Keywords
    model: ModelData
    refit_seconds: float
    scoring_seconds: float


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The first reading has said all there is to say about the data, and a trial's faults show in its score."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    with contextlib.ExitStack() as restore:
        for logger in map(logging.getLogger, ("embedgpu", "embedgpu.data", "optuna.storages._in_memory")):
            logger.addFilter(is_error)
            restore.callback(logger.removeFilter, is_error)
        yield


class Tuner:
    model: ModelData  # These two come from `find`, also after Ctrl-C.
    tuning: Tuning

    def __init__(
        self, task: Task, metric: str | None, seconds: float | None, trials: int | None, shows_bar: bool
    ) -> None:
        self._task = task
        self._asked_metric = None if metric is None else metric_named(metric)
        with _quietly():
            self.run = task.run({}, Observer())  # It checks and saves.
        self.run.check(task.paths, is_quantized=task.model_size is not None, others=task.inputs)
        self._clock = Clock(seconds or (math.inf if trials else SECONDS), trials or MOST_TRIALS, shows_bar)
        self._benches: dict[tuple[Any, ...], Bench] = {}
        self._training_share = 1.0  # Of the lines, in the latest trial.
        self._trials: list[Trial] = []
        self._best: _Best | None = None
        self._failure: BaseException | None = None  # The first.
        self._why_uncalibrated = ""
        self._noting = threading.Lock()
        self._compilers: ThreadPoolExecutor | None = None  # With a GPU.

    def find(self) -> None:
        with contextlib.ExitStack() as self._cleanup:
            self._cleanup.callback(self._clock.close)
            starts = self._starts()
            try:
                with _quietly():
                    chosen = self._search(starts)
                    self._conclude(*self._with_bm25_weight(chosen, self._calibrated(chosen, self._refitted(chosen))))
            except KeyboardInterrupt as interrupt:
                if not self._best:
                    raise KeyboardInterrupt from interrupt
                chosen, model = self._best.chosen, self._best.model
                with contextlib.suppress(KeyboardInterrupt), _quietly():  # A second one costs only the calibration.
                    model = self._calibrated(chosen, model)
                self._conclude(chosen, model)
                raise TrainingInterrupted from interrupt
        warn_of_idle(self._whole(chosen), inherited=self._task.specs.keys() - self._task.fixed.keys())
        if not self._trials:
            log.warning(
                f"{self._clock.seconds:g} seconds sufficed only for one run on this machine, so no settings were "
                "compared. Allow more with -seconds"
            )
        if self._why_uncalibrated:
            log.warning(f"the model's probabilities are not calibrated. {self._why_uncalibrated}")

    def _starts(self) -> list[Keywords]:
        """Read the data as it stands, and see what kind it is."""
        self._benches[()] = bench = self._cleanup.enter_context(Bench(self._task, self.run))
        settings = bench.model.settings
        require_testable(settings, is_filtered=bool(self._task.known))
        has_negatives = settings.learns_from_no_label and self._task.has_texts_without_label
        self._kind = Kind.TEXTS if has_negatives else kind_of(settings, bench.corpus)
        self._splitter = Splitter(self._kind)
        self._metric = self._asked_metric or (MICRO_F1 if has_negatives else metric_named(self._kind.value))
        if self._metric.needs_classifier and not settings.traits.is_classifier:
            raise SettingsError(f"{self._metric.name} is a metric for `supervised`. Use precision@K or recall@K.")
        fixed, size = self._task.fixed, self._task.model_size
        on_gpu = has_gpu(settings, announce=not settings.deterministic)  # Repeatable trials each choose.
        known = good_settings(
            self._kind, bench.model, bench.corpus, fixed, on_gpu=on_gpu, model_size=size, continues=self._task.continues
        )
        starts = list(map(self._allowed, known))
        if on_gpu:
            self._compilers = ThreadPoolExecutor(usable_threads(settings.thread))
            self._cleanup.callback(self._compilers.shutdown, cancel_futures=True)
        for start in starts:
            self._compile_ahead(start, bench)
        return [start for place, start in enumerate(starts) if start not in starts[:place]]

    def _compile_ahead(self, start: Keywords, bench: Bench) -> None:
        """Have threads compile the kernels of a start and of the trials around it, while other trials go on."""
        if not self._compilers or start.get("epoch") == 0:
            return
        variants = [{setting_of(name): value for name, value in each.items()} for each in sizes_around(start)]
        for job in bench.jobs(variants):
            self._compilers.submit(prepare_gpu, job.settings, job)

    def _allowed(self, start: Keywords) -> Keywords:
        """Without what the user, a prepared corpus or a starting model has decided, and what that leaves idle."""
        task, decided = self._task, set(self._task.fixed)
        if task.continues:
            decided |= _READING | {"idf", "init_rand_sd"}
            decided |= {name for name, spec in SPECS.items() if spec.on_load is OnLoad.FIXED}
            decided |= {"loss"} if self.run.settings.traits.is_fasttext else set()
        decided |= _READING if self.run.is_prepared else set()
        decided |= {"dim", "tokenizer"} if task.fixed.get("pretrained_vectors") else set()
        decided |= {"minn", "maxn", "tokenizer"} if decided & {"minn", "maxn", "spm_model"} else set()
        decided |= {"ngrams", "word_ngrams", "minn", "maxn"} if task.fixed.get("bucket") == 0 else set()
        start = {name: value for name, value in start.items() if name not in decided}
        whole = self._whole(start)
        return {name: value for name, value in start.items() if not task.specs[name].is_idle(whole)}

    def _whole(self, chosen: Keywords) -> Any:
        if self.run.settings.traits.is_fasttext:
            return SupervisedOptions(**chosen | self._task.fixed)
        return dataclasses.replace(self.run.model.settings, **chosen)

    def _search(self, starts: list[Keywords]) -> Keywords:
        try:
            self._try(starts[0], least_share=_LEAST_EPOCH_SHARE)
        except TooSlow as slow:
            return self._one_long_run(starts[0], slow.seconds_per_epoch)
        for start in starts[1:]:
            if self._goes_on():
                with contextlib.suppress(TooSlow):
                    self._try(start)
        if not self._best:
            raise self._failure or SettingsError("No trial could finish in this time. Allow more seconds.")
        self._refine(self._best)
        return self._best.chosen

    def _refine(self, start: _Best) -> None:
        settings = start.model.settings
        self._compile_ahead(start.chosen, self._bench(start.chosen)[0])  # The tiled step follows its reading too.
        # Which trials stop early, and which run together, depends on the clock. A repeatable search has neither.
        stops_early = not settings.deterministic and start.trial.seconds > _WORTH_STOPPING * start.scoring_seconds
        stops_early = stops_early and self._task.model_size is None  # Quantising changes the order of the scores.

        def attempt(chosen: Keywords, is_poor: IsPoor) -> float | None:
            return self._try(chosen, is_poor=is_poor if stops_early else None)

        refiner = Refiner(start.chosen, start.trial.score or 0, settings.seed, attempt, self._goes_on)
        on_device = start.model.tables.on_device
        is_small = training_bytes(start.model.tables.rows, settings) <= _SMALL_MODEL_BYTES
        is_short = _SIDE_BY_SIDE * start.trial.seconds <= self._trial_seconds
        if on_device and is_small and is_short and not settings.deterministic:
            refiner.side_by_side(_SIDE_BY_SIDE, open_backend(on_device.device, settings.thread), self._clock)
        else:
            refiner.one_by_one()

    def _goes_on(self, running: int = 0) -> bool:
        best = self._best
        has_time = self._trial_seconds > (best.trial.seconds / 2 if best else 0)
        return self._clock.trials_left > running and has_time and not (best and best.trial.score == 1)

    @property
    def _trial_seconds(self) -> float:
        """Whichever wins, this trial or the best so far, there must be time to refit it."""
        left, share = self._clock.left - self._clock.longest_start, self._training_share
        if not self._task.validation:
            left -= self._clock.longest_start
            left = min(left - (self._best.refit_seconds if self._best else 0), left / (1 + _SPARE / share))
        return min(_LONGEST_TRIAL * self._clock.seconds, left / _SPARE**2)

    def _bench(self, chosen: Keywords) -> tuple[Bench, Keywords]:
        """That for the settings which decide how text is read, and the other settings."""
        names = _READING | ({"idf"} if self._task.basedoc is not None else set())
        reading = {name: value for name, value in chosen.items() if name in names}
        key = tuple(sorted(reading.items()))
        if key not in self._benches:
            self._benches[key] = self._cleanup.enter_context(Bench(self._task, self._task.run(reading, Observer())))
        bench = self._benches[key]
        bench.prepare(self._splitter)
        self._training_share = bench.training_share
        return bench, {setting_of(name): value for name, value in chosen.items() if name not in names}

    def _try(self, chosen: Keywords, least_share: float = 0, is_poor: IsPoor | None = None) -> float | None:
        """Train and score a model, with fewer epochs if the time asks for that."""
        bench, changes = self._bench(chosen)
        started = working_time()
        epochs, seconds = changes.get("epoch", bench.model.settings.epoch), self._trial_seconds

        def halfway(model: ModelData) -> None:
            if is_poor and is_poor(bench.score(model, self._kind, self._metric)):
                self._note(Trial(chosen | self._task.fixed, None, working_time() - started))
                raise Abandoned

        try:
            try:
                model = bench.trained(changes, Governor(self._clock, epochs, seconds), halfway if is_poor else None)
            except TooSlow as slow:
                fewer = int(self._trial_seconds / slow.seconds_per_epoch)
                if "epoch" not in chosen or fewer < max(1, least_share * epochs):
                    raise
                chosen, started = chosen | {"epoch": min(fewer, epochs)}, working_time()
                model = bench.trained(changes | {"epoch": chosen["epoch"]}, Governor(self._clock))
            model = bench.finished(model, Governor(self._clock))
        except (DivergenceError, ResourceError) as failure:
            self._failure = self._failure or failure.with_traceback(None)
            self._note(Trial(chosen | self._task.fixed, None, working_time() - started))
            return None
        training_seconds = working_time() - started
        refit_seconds = _SPARE * (bench.reading_seconds + training_seconds / bench.training_share)
        score = bench.score(model, self._kind, self._metric)
        trial = Trial(chosen | self._task.fixed, score, working_time() - started)
        with self._noting:
            if not self._best or score > (self._best.trial.score or 0):
                self._best = _Best(trial, chosen, model, refit_seconds, trial.seconds - training_seconds)
        self._note(trial)
        return score

    def _note(self, trial: Trial) -> None:
        with self._noting:
            self._trials.append(trial)
            self._clock.count_trial()
        if self._best:
            self._clock.show(f"trial {len(self._trials)}, best {self._metric.name} {self._best.trial.score:.4f}")

    def _one_long_run(self, start: Keywords, seconds_per_epoch: float) -> Keywords:
        bench = self._bench(start)[0]
        seconds = self._clock.left / _SPARE - bench.reading_seconds
        fitting = int(seconds * bench.training_share / seconds_per_epoch)
        chosen = start | ({"epoch": max(1, min(start["epoch"], fitting))} if "epoch" in start else {})
        is_cut_short = fitting < (chosen | self._task.fixed).get("epoch", 1)
        return chosen | ({"max_train_time": max(1, int(seconds))} if is_cut_short else {})

    def _refitted(self, chosen: Keywords) -> ModelData:
        """Validation data that the user gave stays out of the model, so the best trial's needs no refit."""
        if self._best and self._task.validation:
            return self._best.model
        with self._task.run(chosen, Governor(self._clock)) as run:
            run.train()
            return self._task.finished(run.model, run.examples.corpus, Governor(self._clock))

    def _calibrated(self, chosen: Keywords, model: ModelData) -> ModelData:
        """A classifier with probabilities, from the lines that the best trial was scored on."""
        if not labels_texts(model):
            return model
        if self._task.validation:
            trial = model
        elif self._best:
            trial = self._best.model
        else:
            self._why_uncalibrated = "That needs a trial, or validation data."
            return model
        try:
            return self._bench(chosen)[0].calibrated(model, trial)
        except DataError as error:
            self._why_uncalibrated = str(error)
            return model

    def _with_bm25_weight(self, chosen: Keywords, model: ModelData) -> tuple[Keywords, ModelData]:
        """For a search. The best trial was scored by its vectors alone, which is how an index ranks by default."""
        if not self._best or self.run.is_prepared or not lexical_weight.can_choose(model.settings, self._task):
            return chosen, model
        weight = lexical_weight.best_weight(self._task, self._best.model, self._bench(chosen)[0].training)
        return chosen | {"bm25_weight": weight}, model.with_settings(
            dataclasses.replace(model.settings, bm25_weight=weight)
        )

    def _conclude(self, chosen: Keywords, model: ModelData) -> None:
        specs, fixed = self._task.specs, self._task.fixed
        is_plain = not self._task.continues  # Otherwise a default may differ from the starting model's value.
        keywords = {name: value for name, value in chosen.items() if not (is_plain and value == specs[name].default)}
        keywords |= {name: specs[name].check(value) for name, value in fixed.items() if value is not None}
        if self.run.model.settings.grow_dictionary:  # The command `train` would not add new labels by itself.
            keywords["grow_dictionary"] = True
        score = self._best.trial.score if self._best else None
        model.tables.settle()
        if self._best:  # The trial's own table may still be on a GPU, whose memory is about to be released.
            self._best = self._best._replace(model=model)
        self.model = model
        self.tuning = Tuning(
            self._metric.name, score, keywords, self._task.command(keywords, model), tuple(self._trials)
        )
