"""The data of a search, read once and split in two. Any number of models are trained and scored on it."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from embedgpu.backends.choice import has_gpu
from embedgpu.core.corpus import Corpus
from embedgpu.core.history import Epoch
from embedgpu.core.model_data import ModelData
from embedgpu.core.rarity import Rarity, count_texts
from embedgpu.evaluation.calibrating import is_multilabel, priors_of
from embedgpu.evaluation.calibration import fitted
from embedgpu.planning.defaults import Kind
from embedgpu.planning.job import Job, plan_job
from embedgpu.system.timing import working_time
from embedgpu.text.joining import only_lines
from embedgpu.training.observer import Observer
from embedgpu.training.run import Run
from embedgpu.tuning.metric import Metric
from embedgpu.tuning.scoring import Scorer
from embedgpu.tuning.split import Splitter
from embedgpu.tuning.task import Task


class Bench(contextlib.AbstractContextManager):
    """Call `prepare` before the first model is trained."""

    _scorer: Scorer

    def __init__(self, task: Task, run: Run) -> None:
        started = working_time()
        with run:
            run.read()
            self.model, self.corpus = run.model, run.examples.corpus.on_host()
            self.reading_seconds = working_time() - started
        self._task = task
        self._is_prepared = False
        self._trials = Run()  # Unlike the run that read the data, it has no files to save to.
        self._use(self.corpus)
        if task.validation:
            self._scorer = Scorer(task, self.model, self.corpus, task.validation.opened(run.settings))

    def __exit__(self, *exception: Any) -> None:
        self._trials.__exit__()

    def _use(self, corpus: Corpus) -> None:
        # A repeatable trial must choose its device as the plain command would.
        settings = self.model.settings
        self._trials.use(corpus, serves_many=not settings.deterministic and has_gpu(settings))

    def prepare(self, splitter: Splitter) -> None:
        """Hold out some lines, unless there is validation data."""
        if not (self._task.validation or self._is_prepared):
            is_held = splitter.held_out(self.model, self.corpus)
            training = only_lines(self.corpus, ~is_held)
            self._use(training)
            self._scorer = Scorer(self._task, self.model, training, only_lines(self.corpus, is_held))
        self._is_prepared = True

    @property
    def training(self) -> Corpus:
        return self._trials.examples.corpus

    @property
    def training_share(self) -> float:
        return self.training.lines / self.corpus.lines

    @functools.cached_property
    def _rarity(self) -> Rarity:
        regions = self.model.tables.regions
        return self.model.rarity or Rarity.of(count_texts([self.corpus], regions), regions)

    def trained(
        self, changes: Mapping[str, Any], observer: Observer, halfway: Callable[[ModelData], None] | None = None
    ) -> ModelData:
        """`changes` are to settings that play no part in reading. `halfway` sees the model then, and may raise.

        The table stays on a GPU, where it is scored too.
        """
        start, settings = self.model, replace(self.model.settings, **changes)
        if start.is_untrained or start.rarity:
            model = ModelData.untrained(settings, start.dictionary, self._rarity if settings.idf else None)
        else:
            model = start.with_settings(settings).for_training()

        def review(epoch: Epoch) -> bool:
            if halfway and epoch.index + 1 < settings.epoch:
                halfway(model)
            return False

        interval = max(1, (settings.epoch + 1) // 2)
        self._trials.fit(model, review if halfway else None, observer=observer, fetch=False, review_interval=interval)
        return model

    def jobs(self, variants: list[dict[str, Any]]) -> list[Job]:
        """Those of trials with these changes, which differ only in dim and epochs. No table is made for them."""
        settings = [replace(self.model.settings, **changes) for changes in variants]
        job = plan_job(self.model.with_settings(settings[0]), self.training)
        return [replace(job, settings=each) for each in settings]

    def finished(self, model: ModelData, observer: Observer) -> ModelData:
        return self._task.finished(model, self.training, observer)

    def calibrated(self, final: ModelData, trial: ModelData) -> ModelData:
        """`final`, with probabilities from a model that lacks the held-out lines. Its labels keep their order."""
        several, priors = is_multilabel(final, self.corpus), priors_of(self.model, self.corpus)
        held = self._scorer.held_out_scores(trial, final, is_multilabel=several)
        return replace(final, calibration=fitted(held, priors, is_multilabel=several, may_reorder=False))

    def score(self, model: ModelData, kind: Kind, metric: Metric) -> float:
        return self._scorer.score(model, kind, metric)
