"""The data of a search, read once and split in two. Any number of models are trained and scored on it."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from embedgpu.core.corpus import Bags, Corpus
from embedgpu.core.model_data import ModelData
from embedgpu.core.rarity import Rarity, count_texts
from embedgpu.distributed.group import Group
from embedgpu.errors import DataError
from embedgpu.evaluation import evaluation, unknowns
from embedgpu.evaluation.holdout import Holdout
from embedgpu.prediction.candidates import Candidates, fingerprints
from embedgpu.quantization.quantizing import renumbered
from embedgpu.system.timing import working_time
from embedgpu.text.joining import only_lines
from embedgpu.training.examples import Examples
from embedgpu.training.fit import fit
from embedgpu.training.observer import Observer
from embedgpu.training.run import Run
from embedgpu.training.starting import with_rarity
from embedgpu.tuning.metric import FastTextMetric, Metric
from embedgpu.tuning.split import HELD_OUT_SHARE, MOST_SCORED, Splitter
from embedgpu.tuning.starts import Kind
from embedgpu.tuning.task import Task

_MOST_DOCUMENTS = 10_000  # From each part of the data, as candidates.


def _some_lines(corpus: Corpus, most: int, seed: int) -> Corpus:
    return only_lines(corpus, np.random.default_rng(seed).permutation(corpus.lines) < most)


def _distinct_documents(corpora: list[Corpus]) -> Candidates:
    parts = [_some_lines(each, _MOST_DOCUMENTS, seed=0) for each in corpora]
    corpus = Corpus.joined(parts)
    items = Bags.of_corpus(corpus).take(np.flatnonzero(corpus.are_items))
    first = np.sort(np.unique(fingerprints(items), return_index=True)[1])[: len(parts) * _MOST_DOCUMENTS]
    return Candidates(items.take(first), False, np.arange(len(first)))


class Bench(contextlib.AbstractContextManager):
    """Call `prepare` before the first model is trained."""

    _tested: unknowns.Examples  # Validation data keeps the answers that the model does not know, to count as missed.
    _held_out: Corpus  # The same lines without those.

    def __init__(self, task: Task, run: Run) -> None:
        started = working_time()
        run.read()
        self.model, self.corpus, self._task = run.model, run.examples.corpus.on_host(), task
        self.reading_seconds = working_time() - started
        run.__exit__()
        self._examples, self._is_prepared = Examples(self.corpus), False
        if task.validation:
            self._validation = task.validation.opened(run.settings)
            (self._tested,) = unknowns.read(self.model.for_testing(), self._validation, whole=True)
            self._held_out = self._tested.as_peers_read(self.model.settings)

    def __exit__(self, *exception: Any) -> None:
        self._examples.__exit__()

    def prepare(self, splitter: Splitter) -> None:
        """Hold out some lines, unless there is validation data."""
        if not (self._task.validation or self._is_prepared):
            is_held = splitter.held_out(self.model, self.corpus)
            self._held_out = only_lines(self.corpus, is_held)
            self._tested = unknowns.Examples(self._held_out)
            self._examples = Examples(only_lines(self.corpus, ~is_held))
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

    @functools.cached_property
    def _candidates(self) -> Candidates:
        if self.model.settings.label_doc and self._task.basedoc is None:
            return _distinct_documents([self._held_out, self._examples.corpus])
        return Candidates.of(self.model.for_testing(), self._task.basedoc)

    @functools.cached_property
    def _known(self) -> list[Corpus]:
        return [each.opened(self.model.settings).examples_for(self.model.for_testing()) for each in self._task.known]

    def _sample_for(self, model: ModelData) -> unknowns.Examples:
        """The lines to score, as a model reads them that quantising may have pruned."""
        tested = self._tested
        if model.dictionary.pruning and self._task.validation:
            (tested,) = unknowns.read(model.for_testing(), self._validation, whole=True)
        elif model.dictionary.pruning:
            tested = tested._replace(corpus=renumbered(tested.corpus, self.model.dictionary, model.dictionary))
        return tested._replace(corpus=_some_lines(tested.corpus, MOST_SCORED, model.settings.seed))

    def score(self, model: ModelData, kind: Kind, metric: Metric) -> float:
        """The metric on the held-out lines. In a graph, no true answer competes with another."""
        seed, scored = model.settings.seed, self._sample_for(model)
        if not scored.with_answers(model.settings).lines:
            raise DataError("None of the held-out texts has a label. Give validation data.")
        as_read = functools.partial(renumbered, old=self.model.dictionary, new=model.dictionary)
        if isinstance(metric, FastTextMetric):
            return metric.of(model, scored)
        known = list(map(as_read, self._known))
        if kind is Kind.GRAPH:
            known += [as_read(self._held_out), as_read(self._examples.corpus)]
        candidates = Candidates.labels(model) if model.dictionary.pruning else self._candidates
        request = evaluation.Request(metric.k, known=known, top_k_metrics=metric.k != 0, threshold=metric.threshold)
        parts = Holdout.drawn(scored.corpus, HELD_OUT_SHARE, seed) if kind is Kind.HISTORIES else [scored]
        return metric.of(evaluation.evaluate(model.for_testing(), parts, candidates, request))
