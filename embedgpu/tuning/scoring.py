"""Scoring the models of a search on the lines that they were not trained on."""

import functools

import numpy as np

from embedgpu.core.corpus import Bags, Corpus
from embedgpu.core.model_data import ModelData
from embedgpu.errors import DataError
from embedgpu.evaluation import unknowns
from embedgpu.evaluation.calibrating import scored_lines, scores_of_lines, some_lines
from embedgpu.evaluation.calibration import HeldOut, most_texts, rescaled
from embedgpu.evaluation.holdout import Holdout
from embedgpu.evaluation.setup import measure
from embedgpu.planning.defaults import Kind
from embedgpu.prediction.candidates import Candidates, fingerprints
from embedgpu.prediction.predictor import Predictor
from embedgpu.quantization.pruning import renumbered
from embedgpu.text.inputs import Input
from embedgpu.tuning.metric import Metric
from embedgpu.tuning.split import HELD_OUT_SHARE, MOST_SCORED
from embedgpu.tuning.task import Task

_MOST_DOCUMENTS = 10_000  # From each part of the data, as candidates.
_LINES_FOR_SCALE = 2000


def _distinct_documents(corpora: list[Corpus]) -> Candidates:
    parts = [some_lines(each, _MOST_DOCUMENTS, seed=0) for each in corpora]
    corpus = Corpus.joined(parts)
    items = Bags.of_corpus(corpus).take(np.flatnonzero(corpus.are_items))
    first = np.sort(np.unique(fingerprints(items), return_index=True)[1])[: len(parts) * _MOST_DOCUMENTS]
    return Candidates(items.take(first), are_labels=False, indices=np.arange(len(first)))


class Scorer:
    def __init__(self, task: Task, model: ModelData, training: Corpus, held_out: Corpus | Input) -> None:
        """`model` is the one that read `training`. `held_out` is more of its lines, or validation data."""
        self._task, self._model, self._training = task, model, training
        if isinstance(held_out, Corpus):
            self._tested = unknowns.TestLines(held_out)
            self._held_out = held_out
        else:
            self._validation = held_out
            # Validation data keeps the answers that the model does not know, to count as missed.
            self._tested = unknowns.read_whole(model.for_testing(), held_out)
            self._held_out = self._tested.as_peers_read(model.settings)

    @functools.cached_property
    def _candidates(self) -> Candidates:
        if self._model.settings.label_doc and self._task.basedoc is None:
            return _distinct_documents([self._held_out, self._training])
        return Candidates.of(self._model.for_testing(), self._task.basedoc)

    @functools.cached_property
    def _known(self) -> list[Corpus]:
        return [each.opened(self._model.settings).examples_for(self._model.for_testing()) for each in self._task.known]

    def _sample_for(self, model: ModelData) -> unknowns.TestLines:
        """The lines to score, as a model reads them that quantising may have pruned."""
        tested = self._tested
        if model.dictionary.pruning and self._task.validation:
            tested = unknowns.read_whole(model.for_testing(), self._validation)
        elif model.dictionary.pruning:
            tested = tested._replace(corpus=renumbered(tested.corpus, self._model.dictionary, model.dictionary))
        return tested._replace(corpus=some_lines(tested.corpus, MOST_SCORED, model.settings.seed))

    def score(self, model: ModelData, kind: Kind, metric: Metric) -> float:
        """The metric on the held-out lines. In a graph, no true answer competes with another."""
        scored = self._sample_for(model)
        if not scored.with_answers(model.settings).lines:
            raise DataError("None of the held-out texts has a label. Give validation data.")
        known = [*self._known, self._held_out, self._training] if kind is Kind.GRAPH else self._known
        (tally,) = measure(
            Predictor(model),
            Holdout.drawn(scored.corpus, HELD_OUT_SHARE, model.settings.seed) if kind is Kind.HISTORIES else scored,
            [metric.rule],
            metric.conditions,
            basedoc=None if model.dictionary.pruning else self._candidates,
            filter_by=[renumbered(corpus, self._model.dictionary, model.dictionary) for corpus in known],
        )
        return metric.of(tally, model)

    def held_out_scores(self, trial: ModelData, final: ModelData, *, is_multilabel: bool) -> HeldOut:
        """What a trial's model makes of the held-out lines, on the scale of the `final` one. They may be the same."""
        predictor = Predictor(trial)
        held = scored_lines(predictor, self._sample_for(trial).corpus, is_multilabel=is_multilabel)
        if final is trial:
            return held
        most = min(_LINES_FOR_SCALE, most_texts(trial.dictionary.label_count))
        shared = some_lines(self._training, most, trial.settings.seed)
        theirs, ours = (
            scores_of_lines(each, renumbered(shared, self._model.dictionary, each.model.dictionary))[0]
            for each in (predictor, Predictor(final))
        )
        return held._replace(scores=rescaled(held.scores, theirs, ours, is_multilabel=is_multilabel))
