"""Learning new facts, in a few further epochs on all facts.

Epochs on the new ones alone, even with some old ones among them, would make their entities the answer to everything.
New rows have no sums of Adagrad's yet, so they take long steps while the old ones barely move.
"""

from dataclasses import replace

from embedgpu.backends.choice import has_gpu
from embedgpu.config.graphs import GraphSettings
from embedgpu.errors import DataError
from embedgpu.graph.fitted import Fitted
from embedgpu.graph.fitting import for_inner_runs
from embedgpu.graph.knowledge import relation_count
from embedgpu.graph.learning import Learned, Learner
from embedgpu.graph.pace import Keywords
from embedgpu.graph.reading import Triples
from embedgpu.graph.watching import Watcher

_SHORTENING, _FEWEST_EPOCHS = 6, 4  # An update has this many times fewer epochs than the fit had.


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
    knowledge = fitted.knowledge.joined(new, data.weights, len(entities), relation_count(relations))
    if data.weights is None and len(knowledge.facts) == len(fitted.knowledge.facts):
        return fitted
    keywords = fitted.keywords | for_inner_runs(fixed)
    keywords["epoch"] = max(min(_FEWEST_EPOCHS, 2 * keywords["epoch"]), keywords["epoch"] // _SHORTENING)
    watcher.begin_last_run()
    with Learner.on(knowledge, on_gpu=has_gpu(GraphSettings(**keywords), announce=True)) as learner:
        learned = Learned.of(learner.train(keywords, watcher, start=fitted.learned))
    return replace(fitted, entities=entities, relations=relations, knowledge=knowledge, learned=learned)
