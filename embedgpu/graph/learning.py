"""One stretch of training: from triples to a run of the trainer, and from its tables to rows."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from embedgpu.config.graphs import GraphSettings
from embedgpu.core.counting import counts_of
from embedgpu.core.model_data import ModelData
from embedgpu.distributed.group import Group
from embedgpu.graph.embeddings import nameless_dictionary
from embedgpu.graph.facts import RELATION
from embedgpu.graph.knowledge import Knowledge
from embedgpu.planning.triples import corpus_of_triples
from embedgpu.training.fit import Review
from embedgpu.training.observer import Observer
from embedgpu.training.run import Run


class Learned(NamedTuple):
    """What is kept of a run. Each relation has a row, which that of its reciprocal follows. Then come the entities."""

    rows: np.ndarray  # float32 (rows, dim)
    squares: np.ndarray  # The mean of each row's sums of Adagrad's, which tells how settled it is.
    relations: int

    @classmethod
    def of(cls, model: ModelData) -> "Learned":
        rows, sums = model.tables.values
        return cls(rows.copy(), sums.mean(axis=1), model.dictionary.word_count // 2)

    def put_into(self, model: ModelData) -> None:
        """It may have further relations and entities, which keep their random rows."""
        rows, sums = model.tables.values
        for source, first in (
            (slice(0, 2 * self.relations), 0),
            (slice(2 * self.relations, None), model.dictionary.word_count),
        ):
            target = slice(first, first + len(self.rows[source]))
            rows[target], sums[target] = self.rows[source], self.squares[source, None]


class Learner:
    """Trains on one set of triples, any number of times."""

    def __init__(self, run: Run, knowledge: Knowledge, *, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        of_relations = counts_of(knowledge.facts.triples[:, RELATION], knowledge.relations)
        counts = np.append(np.repeat(of_relations, 2), knowledge.degrees).clip(min=1)  # Every entity is a rival.
        self._run, self._dictionary = run, nameless_dictionary(counts, knowledge.relations)

    @classmethod
    @contextlib.contextmanager
    def on(cls, knowledge: Knowledge, *, on_gpu: bool, group: Group | None = None) -> Iterator["Learner"]:
        """In a group every process knows all the facts, and trains on its share of them."""
        (rank, ranks), examples = (group or Group()).share, knowledge.examples()
        own = examples[rank::ranks] if len(examples) >= ranks else examples
        with Run(group=group) as run:
            run.use(corpus_of_triples(own), serves_many=on_gpu, network=knowledge.network())
            yield cls(run, knowledge, on_gpu=on_gpu)

    def train(
        self,
        keywords: Mapping[str, Any],
        observer: Observer,
        start: Learned | None = None,
        review: Review | None = None,
    ) -> ModelData:
        """Its tables may still be on a GPU."""
        settings = GraphSettings(**keywords)
        if not self._on_gpu:  # `auto` has chosen for the whole fit.
            settings = replace(settings, device="cpu")
        model = replace(ModelData.untrained(settings, self._dictionary), is_untrained=False)
        if start:
            start.put_into(model)
        self._run.fit(model, review, observer=observer, fetch=False)
        return model
