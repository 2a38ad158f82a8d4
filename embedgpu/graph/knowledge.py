"""What is known of a graph, as numbers: its facts, or for a plain network its edges and their weights."""

import math
from collections.abc import Sized
from typing import NamedTuple

import numpy as np

from embedgpu.core.counting import counts_of
from embedgpu.core.lists import offsets_of
from embedgpu.errors import DataError
from embedgpu.graph.facts import HEAD, RELATION, TAIL, Facts, pair_keys
from embedgpu.planning.lexicon import Network

_NODES_IN_REACH = 2000  # The longest walks could end at about so many.
_FEWEST_STEPS, _MOST_STEPS = 3, 10


def both_ways(edges: np.ndarray) -> np.ndarray:
    return np.concatenate([edges, edges[:, ::-1]])


def relation_count(relations: Sized | None) -> int:
    """A network has no relations with ids, and one without."""
    return 1 if relations is None else len(relations)


class Knowledge(NamedTuple):
    facts: Facts  # A network has each edge in both directions, with the relation 0.
    entities: int
    relations: int
    is_network: bool
    weights: np.ndarray | None = None  # Of each of a network's facts.

    @classmethod
    def of_network(cls, edges: np.ndarray, weights: np.ndarray | None, nodes: int) -> "Knowledge":
        """`edges` has both directions. The weights of an edge's repeats add up, and an edge of weight 0 is none."""
        if weights is None:
            return cls(Facts.of(edges), nodes, 1, is_network=True)
        edges, weights = edges[weights > 0], weights[weights > 0]
        if not len(edges):
            raise DataError("Every edge has the weight 0.")
        facts = Facts.of(edges)
        distinct, given = (pair_keys(each[:, HEAD], each[:, TAIL]) for each in (facts.triples, edges))
        places = np.searchsorted(distinct, given)
        summed = np.bincount(places, weights).clip(max=np.finfo(np.float32).max).astype(np.float32)
        return cls(facts, nodes, 1, is_network=True, weights=summed)

    def joined(self, triples: np.ndarray, weights: np.ndarray | None, entities: int, relations: int) -> "Knowledge":
        """With further triples, which may have further entities and relations."""
        if not self.is_network:
            every = np.concatenate([self.facts.triples, triples]) if len(self.facts) else triples
            return Knowledge(Facts.of(every), entities, relations, is_network=False)
        if len(self.facts) and (weights is None) != (self.weights is None):
            raise DataError(
                f"The network's edges have {'no ' * (self.weights is None)}weights, and the new ones differ."
            )
        if weights is not None:
            weights = np.concatenate([weights[:0] if self.weights is None else self.weights, weights, weights])
        return Knowledge.of_network(np.concatenate([self.facts.triples, both_ways(triples)]), weights, entities)

    @classmethod
    def none(cls, *, is_network: bool) -> "Knowledge":
        return cls(Facts(np.empty((0, 3), np.int32)), 0, 0, is_network)

    def as_facts(self, triples: np.ndarray) -> Facts:
        """Other triples of this graph."""
        return Facts.of(both_ways(triples) if self.is_network else triples)

    @property
    def distinct_facts(self) -> int:
        return (len(self.facts) + 1) // 2 if self.is_network else len(self.facts)

    @property
    def degrees(self) -> np.ndarray:
        """The facts of each entity."""
        as_head = counts_of(self.facts.triples[:, HEAD], self.entities)
        return as_head if self.is_network else as_head + counts_of(self.facts.triples[:, TAIL], self.entities)

    def split(self, most: int, seed: int) -> tuple["Knowledge", np.ndarray]:
        """The rest, and up to so many held-out triples. Every entity and relation keeps a fact in the rest."""
        triples = self.facts.triples
        drawn = min(len(triples), most * 2 if self.is_network else most)
        places = np.random.default_rng(seed).choice(len(triples), drawn, replace=False)
        if self.is_network:
            places = places[triples[places, HEAD] < triples[places, TAIL]]
        heads, relations, tails = triples[places].T
        is_spared = self.degrees <= counts_of(np.append(heads, tails), self.entities)
        is_rare = counts_of(triples[:, RELATION], self.relations) <= counts_of(relations, self.relations)
        places = places[~(is_spared[heads] | is_spared[tails] | is_rare[relations])]
        held = triples[places]
        if self.is_network:
            keys = pair_keys(triples[:, HEAD], triples[:, TAIL])
            places = np.append(places, np.searchsorted(keys, pair_keys(held[:, TAIL], held[:, HEAD])))
        weights = None if self.weights is None else np.delete(self.weights, places)
        return self._replace(facts=Facts(np.delete(triples, places, axis=0)), weights=weights), held

    def examples(self) -> np.ndarray:
        """The triples of an epoch. In a network they only say where walks start, about once for each edge.

        A node starts them by the root of its degree, so that those with few edges get good vectors too.
        """
        if not self.is_network:
            return self.facts.triples
        roots = np.sqrt(self.degrees)
        origins = np.repeat(
            np.arange(self.entities, dtype=np.int32), np.ceil(roots * (self.distinct_facts / roots.sum())).astype(int)
        )
        return np.stack([origins, np.zeros_like(origins), origins], axis=1)

    def network(self) -> Network | None:
        """Edges alone teach a node its neighbours. Longer walks teach it its community, which a classifier needs."""
        if not self.is_network:
            return None
        degrees, heads = self.degrees, self.facts.triples[:, HEAD]
        starts, shares = offsets_of(degrees), np.empty(0, np.float32)
        if self.weights is not None:
            before = np.append(0, np.cumsum(self.weights / np.bincount(heads, self.weights)[heads]))
            shares = (before[:-1] - before[starts[heads]]).astype(np.float32)
        steps = round(math.log(_NODES_IN_REACH, max(2, degrees[degrees > 0].mean())))
        neighbours = np.ascontiguousarray(self.facts.triples[:, TAIL])
        return Network(starts, neighbours, shares, min(_MOST_STEPS, max(_FEWEST_STEPS, steps)))
