"""PyKEEN's ComplEx, for as long as `Graph` has, and its evaluator on our own scores."""

import contextlib
import functools
import importlib.util
import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.graphs import GRAPHS, triples_of
from benchmarks.harness import Bench, Row
from embedgpu.graph import Graph

# The weights of N3 that were published as best for ComplEx with reciprocal relations, or else those that we choose.
_REGULARIZATION = {"fb15k237": 0.05, "wn18rr": 0.1, "fb15k": 0.005, "codex_s": 0.01, "umls": 0.01}
_COMPLEX_NUMBERS, _BATCH = 1000, 1000  # As in those runs.
_FEW_ENTITIES = 5000  # With more, making the dense targets needs further processes.
_METRICS = {
    "mrr": "inverse_harmonic_mean_rank",
    "hit@1": "hits_at_1",
    "hit@10": "hits_at_10",
    "mean_rank": "arithmetic_mean_rank",
}


class _OutOfTime(Exception):
    pass


def _factories(bench: Bench, name: str, *, with_reciprocals: bool) -> list[Any]:
    """PyKEEN drops the triples with an entity that training lacks."""
    from pykeen.triples import TriplesFactory

    train, *others = (np.array(triples_of(bench.data, name, split)) for split in ("train", "valid", "test"))
    training = TriplesFactory.from_labeled_triples(train, create_inverse_triples=with_reciprocals)
    ids = {"entity_to_id": training.entity_to_id, "relation_to_id": training.relation_to_id}
    return [training, *(TriplesFactory.from_labeled_triples(each, **ids) for each in others)]


def _trained(training: Any, regularization: float, seconds: float, device: str, workers: int) -> tuple[Any, float]:
    """A softmax over all entities with N3 and Adagrad, as in the published runs. Also gives the epochs."""
    import torch
    from pykeen.models import ComplEx
    from pykeen.training import LCWATrainingLoop
    from pykeen.training.callbacks import TrainingCallback

    class Clock(TrainingCallback):
        started, epochs = 0.0, 0.0

        def post_batch(self, epoch: int, batch: Any, **others: Any) -> None:
            self.started, self.epochs = self.started or time.perf_counter(), epoch  # Its start is not counted.
            if time.perf_counter() - self.started > seconds:
                raise _OutOfTime

    torch.set_float32_matmul_precision("high")
    small = functools.partial(torch.nn.init.normal_, std=0.05)
    model = ComplEx(
        triples_factory=training, embedding_dim=_COMPLEX_NUMBERS, loss="crossentropy", random_seed=0,
        entity_initializer=small, relation_initializer=small,
        regularizer="powersum", regularizer_kwargs={"weight": regularization, "p": 3},
    ).to(device)  # fmt: skip
    loop = LCWATrainingLoop(
        model=model, triples_factory=training, optimizer="adagrad", optimizer_kwargs={"lr": 0.1},
        automatic_memory_optimization=False,
    )  # fmt: skip
    clock = Clock()
    with contextlib.suppress(_OutOfTime):
        loop.train(
            training, num_epochs=10**6, batch_size=_BATCH, callbacks=[clock], use_tqdm=False, num_workers=workers
        )
    return model, clock.epochs


def _evaluated(model: Any, training: Any, valid: Any, test: Any) -> Row:
    from pykeen.evaluation import RankBasedEvaluator

    known = [training.mapped_triples, valid.mapped_triples]
    results = RankBasedEvaluator().evaluate(
        model, test.mapped_triples, additional_filter_triples=known, batch_size=512, use_tqdm=False
    )
    return {ours: results.get_metric(f"both.realistic.{theirs}") for ours, theirs in _METRICS.items()}


def pykeen(bench: Bench) -> Iterator[Row]:
    """The test triples that it drops count as missed, as they do for us."""
    if not importlib.util.find_spec("pykeen"):
        return
    for device, name in itertools.product(bench.devices, bench.chosen(GRAPHS)):
        training, valid, test = _factories(bench, name, with_reciprocals=True)
        seconds = GRAPHS[name][0 if device == "gpu" else 1]
        workers = bench.threads // 2 if training.num_entities > _FEW_ENTITIES else 0
        model, epochs = _trained(training, _REGULARIZATION[name], seconds, device.replace("gpu", "cuda"), workers)
        scores, kept = (
            _evaluated(model, training, valid, test),
            test.num_triples / len(triples_of(bench.data, name, "test")),
        )
        shown = {key: round(scores[key] * kept, 4) for key in ("mrr", "hit@1", "hit@10")}
        yield {"data": name, "device": device, "model": "PyKEEN", **shown, "seconds": seconds, "epochs": epochs}


def _as_model(graph: Graph, training: Any) -> Any:
    """A model of PyKEEN's that gives the graph's scores."""
    import torch
    from pykeen.models import FixedModel

    entities, relations = (
        np.array(sorted(ids, key=ids.get)) for ids in (training.entity_to_id, training.relation_to_id)
    )
    candidates = graph.entity_vectors[np.argsort([training.entity_to_id[each] for each in graph.entities])]

    class Scores(FixedModel):
        def score_t(self, hr_batch: Any, **options: Any) -> Any:
            heads, links = hr_batch.numpy().T
            return torch.from_numpy(graph.query_vectors(head=entities[heads], relation=relations[links]) @ candidates.T)

        def score_h(self, rt_batch: Any, **options: Any) -> Any:
            links, tails = rt_batch.numpy().T
            return torch.from_numpy(graph.query_vectors(relation=relations[links], tail=entities[tails]) @ candidates.T)

    return Scores(triples_factory=training)


def evaluator(bench: Bench) -> Iterator[Row]:
    """Both evaluators rank the scores of one `Graph`."""
    if not importlib.util.find_spec("pykeen"):
        return
    for name in bench.chosen(["umls", "codex_s"]):
        training, valid, test = _factories(bench, name, with_reciprocals=False)
        graph = Graph(seconds=10).fit(training)
        theirs, ours = (
            _evaluated(_as_model(graph, training), training, valid, test),
            graph.evaluate(test, filter_by=valid),
        )
        holds = all(np.isclose(ours[key], theirs[key], rtol=1e-4) for key in _METRICS)
        yield {"data": name, "ours": {key: ours[key] for key in _METRICS}, "pykeen": theirs, "holds": holds}
