"""The data of a search, read once and split in two. Any number of models are trained and scored on it."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from embedgpu.core.model_data import ModelData
from embedgpu.core.rarity import Rarity, count_texts
from embedgpu.distributed.group import Group
from embedgpu.system.timing import working_time
from embedgpu.text.joining import only_lines
from embedgpu.training.examples import Examples
from embedgpu.training.fit import fit
from embedgpu.training.observer import Observer
from embedgpu.training.run import Run
from embedgpu.training.starting import with_rarity
from embedgpu.tuning.metric import Metric
from embedgpu.tuning.scoring import Scorer
from embedgpu.tuning.split import Splitter
from embedgpu.tuning.starts import Kind
from embedgpu.tuning.task import Task


class Bench(contextlib.AbstractContextManager):
    """Call `prepare` before the first model is trained."""

    _scorer: Scorer

    def __init__(self, task: Task, run: Run) -> None:
        started = working_time()
        run.read()
        self.model, self.corpus, self._task = run.model, run.examples.corpus.on_host(), task
        self.reading_seconds = working_time() - started
        run.__exit__()
        self._examples, self._is_prepared = Examples(self.corpus), False
        if task.validation:
            self._scorer = Scorer(task, self.model, self.corpus, task.validation.opened(run.settings))

    def __exit__(self, *exception: Any) -> None:
        self._examples.__exit__()

    def prepare(self, splitter: Splitter) -> None:
        """Hold out some lines, unless there is validation data."""
        if not (self._task.validation or self._is_prepared):
            is_held = splitter.held_out(self.model, self.corpus)
            self._examples = Examples(only_lines(self.corpus, ~is_held))
            self._scorer = Scorer(self._task, self.model, self._examples.corpus, only_lines(self.corpus, is_held))
        self._is_prepared = True

    @property
    def training_share(self) -> float:
        return self._examples.corpus.lines / self.corpus.lines

    @functools.cached_property
    def _rarity(self) -> Rarity:
        regions = self.model.tables.regions
        return self.model.rarity or Rarity.of(count_texts([self.corpus], regions), regions)

    def trained(self, changes: Mapping[str, Any], observer: Observer) -> ModelData:
        """`changes` are to settings that play no part in reading."""
        start, settings = self.model, replace(self.model.settings, **changes)
        if start.is_untrained or start.rarity:
            model = ModelData.untrained(settings, start.dictionary, self._rarity if settings.idf else None)
        else:
            model = with_rarity(start.with_settings(settings).for_training(), self._examples.corpus, Group())
        fit(model, self._examples, observer, save=lambda suffix: None)
        model.tables.settle()
        return model

    def finished(self, model: ModelData, observer: Observer) -> ModelData:
        return self._task.finished(model, self._examples.corpus, observer)

    def score(self, model: ModelData, kind: Kind, metric: Metric) -> float:
        return self._scorer.score(model, kind, metric)
