"""What a fit is given, as numbers."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from embedgpu.errors import DataError
from embedgpu.graph import layouts
from embedgpu.graph.facts import known_only
from embedgpu.graph.knowledge import Knowledge, relation_count
from embedgpu.graph.reading import Triples
from embedgpu.graph.roles import TripleReading
from embedgpu.system.timing import phase
from embedgpu.tabular.ids import Ids


class GivenGraph(NamedTuple):
    entities: Ids
    relations: Ids | None
    columns: dict[str, str]
    knowledge: Knowledge
    validation: np.ndarray | None  # Those of its triples that can be answered, and are not known.

    @classmethod
    def of(cls, triples: Any, validation: Any, reading: TripleReading) -> "GivenGraph":
        with phase("reading"):
            data = Triples.of(triples, reading)
        entities, relations = data.entities, data.relations
        with phase("sorting the facts"):
            nothing = Knowledge.none(is_network=relations is None)
            knowledge = nothing.joined(data.numbers, data.weights, len(entities), relation_count(relations))
        if validation is not None:
            held = Triples.of(validation, replace(reading, remembered=data.columns, is_first=False), layouts.VALID)
            validation = knowledge.as_facts(known_only(held.numbered_as(entities, relations))).without(knowledge.facts)
            if not len(validation):
                raise DataError("Every validation triple is a training triple, or has an id that those lack.")
        return cls(entities, relations, data.columns, knowledge, validation)
