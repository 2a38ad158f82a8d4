"""Testing link prediction: the filtered rank of each triple's tail, and of its head."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from embedgpu.graph.embeddings import Embeddings
from embedgpu.graph.facts import HEAD, RELATION, TAIL, Facts, known_only, mask_of
from embedgpu.graph.fitted import Fitted
from embedgpu.graph.reading import Triples

log = logging.getLogger("embedgpu.data")
_HITS = 1, 3, 10


def filtered_ranks(
    embeddings: Embeddings, triples: np.ndarray, known: Sequence[Facts], *, is_network: bool
) -> np.ndarray:
    """Shape (2, triples): of the heads, and of the tails. `known` must hold the triples themselves."""
    ranks = []
    # An edge has no direction, so either of its ends is the tail of the other.
    for questions, asked in (triples[:, ::-1], TAIL) if is_network else (triples, HEAD), (triples, TAIL):
        mask = mask_of(known, questions, asked, embeddings.entity_count, hides_self=is_network)
        ranking = embeddings.rank(questions, asked, 0, mask, has_answers=True)
        ranks.append(1 + ranking.better + ranking.tied / 2)
    return np.stack(ranks)


def metrics_of(ranks: np.ndarray, entities: int) -> dict[str, Any]:
    """An infinite rank is a miss. In the mean rank it counts as the last."""
    hits = {f"hit@{k}": float((ranks <= k).mean()) for k in _HITS}
    return {"mrr": float((1 / ranks).mean()), **hits, "mean_rank": float(ranks.clip(max=entities).mean())}


def evaluated(fitted: Fitted, embeddings: Embeddings, test: Triples, others: Sequence[Triples]) -> dict[str, Any]:
    """`others` are further triples that are true."""
    knowledge, entities = fitted.knowledge, len(fitted.entities)
    triples, *true = (each.numbered_as(fitted.entities, fitted.relations) for each in (test, *others))
    are_known = (triples >= 0).all(axis=1)
    if not are_known.any():
        log.warning("every triple has an id that the graph does not know; are the columns in the right order?")
    known = [knowledge.facts, knowledge.as_facts(known_only(np.concatenate([triples, *true])))]
    ranks = np.full((2, len(triples)), np.inf)
    ranks[:, are_known] = filtered_ranks(embeddings, triples[are_known], known, is_network=knowledge.is_network)
    results: dict[str, Any] = metrics_of(ranks, entities)
    results |= {"triples": len(triples), "unknown": int(np.count_nonzero(~are_known))}
    results |= {"heads": metrics_of(ranks[0], entities), "tails": metrics_of(ranks[1], entities), "relations": {}}
    if fitted.relations and test.relations:
        relations = test.numbers[:, RELATION]
        by_relation = np.split(
            ranks[:, np.argsort(relations, kind="stable")], np.cumsum(np.bincount(relations))[:-1], axis=1
        )
        every = fitted.relations.grown(test.relations.names)  # A file may spell the 7 of the fit as "7".
        for name, own in zip(every.names[every.find(test.relations.names)].tolist(), by_relation, strict=True):
            results["relations"][name] = metrics_of(own, entities) | {"triples": own.shape[1]}
    return results
