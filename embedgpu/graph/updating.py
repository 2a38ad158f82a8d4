"""Learning new facts without forgetting the old ones."""

from dataclasses import replace

import numpy as np

from embedgpu.backends.choice import has_gpu
from embedgpu.config.graphs import GraphSettings
from embedgpu.core.counting import counts_of
from embedgpu.errors import DataError
from embedgpu.graph.facts import HEAD, TAIL
from embedgpu.graph.fitted import Fitted
from embedgpu.graph.fitting import for_inner_runs
from embedgpu.graph.knowledge import Knowledge
from embedgpu.graph.learning import Learned, Learner
from embedgpu.graph.pace import Keywords
from embedgpu.graph.reading import Triples
from embedgpu.graph.watching import Watcher

_REPLAYED = 8  # Old examples for each new fact. Alone, the new ones would push down every answer that they lack.
_FEWEST_EPOCHS, _MOST_EPOCHS = 16, 32


def _examples(knowledge: Knowledge, new: np.ndarray, seed: int) -> np.ndarray:
    """The new facts and some old ones, half of them about the same entities."""
    every, generator = knowledge.examples(), np.random.default_rng(seed)
    if len(every) <= (1 + _REPLAYED) * len(new):
        return every
    count = _REPLAYED // 2 * len(new)
    is_touched = counts_of(np.append(new[:, HEAD], new[:, TAIL]), knowledge.entities) > 0
    related = np.flatnonzero(is_touched[every[:, HEAD]] | is_touched[every[:, TAIL]])
    related = generator.choice(related, min(count, len(related)), replace=False)
    if knowledge.is_network:  # Walks start at both ends of a new edge, but not at a node that has none.
        new = np.concatenate([new, new[:, ::-1]])
        new = new[knowledge.degrees[new[:, HEAD]] > 0]
    return np.concatenate([new, every[related], every[generator.choice(len(every), count, replace=False)]])


def _refuse_swapped_columns(fitted: Fitted, data: Triples) -> None:
    if fitted.relations and data.relations:
        names = data.relations.names
        are_entities = (fitted.relations.find(names) < 0) & (fitted.entities.find(names) >= 0)
        are_relations = fitted.relations.find(data.entities.names) >= 0
        if len(names) > 1 and 2 * are_entities.sum() > len(names) and are_relations.any():
            raise DataError(
                f"Most of the relations, such as {names[are_entities].tolist()[0]!r}, are entities of the graph. "
                "Say which column is which with head=, relation= and tail=."
            )


def with_triples(fitted: Fitted, data: Triples, fixed: Keywords, watcher: Watcher) -> Fitted:
    if data.is_by_place:
        _refuse_swapped_columns(fitted, data)
    entities, relations = fitted.entities.grown(data.entities.names), fitted.relations
    if relations is not None and data.relations is not None:
        relations = relations.grown(data.relations.names)
    new = data.numbered_as(entities, relations)
    knowledge = fitted.knowledge.joined(new, data.weights, len(entities), len(relations or [None]))
    if not knowledge.is_network:
        new = knowledge.as_facts(new).without(fitted.knowledge.facts)
    if not len(new):
        return fitted
    keywords = fitted.keywords | for_inner_runs(fixed)
    keywords["epoch"] = min(_MOST_EPOCHS, max(_FEWEST_EPOCHS, keywords["epoch"]))
    settings = GraphSettings(**keywords)
    watcher.begin_last_run()
    with Learner.on(knowledge, _examples(knowledge, new, settings.seed), on_gpu=has_gpu(settings)) as learner:
        learned = Learned.of(learner.train(keywords, watcher, start=fitted.learned))
    return replace(fitted, entities=entities, relations=relations, knowledge=knowledge, learned=learned)
