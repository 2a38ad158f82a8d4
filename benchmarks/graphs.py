"""Link prediction and node vectors with `Graph`, without settings, and a graph of 100M triples."""

import functools
import itertools
import re
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from benchmarks.harness import EMBEDGPU, WITH_PEAK_MEMORY, Bench, Row, seconds_of, timed
from embedgpu.graph import Graph
from embedgpu.system.threads import chunks, ordered_map

# The seconds on a GPU and on the CPU, and the MRR that a GPU must reach.
GRAPHS = {
    "fb15k237": (60, 180, 0.375),
    "wn18rr": (60, 180, 0.475),
    "fb15k": (60, 180, 0.83),
    "codex_s": (20, 180, 0.455),
    "umls": (20, 60, 0.95),
}
Triple = tuple[str, ...]
_NETWORK_SECONDS = {"gpu": 20, "cpu": 180}
_RELATIONS, _COMMUNITIES, _NEAR_COMMUNITIES = 1000, 1000, 4


def triples_of(data: Path, name: str, split: str) -> list[Triple]:
    """`fb15k` is kept as StarSpace's lines, which have each triple in both directions."""
    rows = [line.split("\t") for line in (data / name / f"{split}.txt").read_text().splitlines()]
    return [
        (head, relation, tail.removeprefix("__label__"))
        for head, relation, tail in rows
        if not relation.startswith("reverse")
    ]


def _timed_fit(graph: Graph, triples: object, validation: object = None) -> Row:
    start = time.perf_counter()
    graph.fit(triples, validation=validation)
    return {"seconds": round(time.perf_counter() - start, 1), "validation_mrr": graph.validation_mrr} | graph.settings


def link_prediction(bench: Bench, *, gives_validation: bool) -> Iterator[Row]:
    """No fit trains on the published validation triples. One that is not given them holds out its own."""
    for device, name in itertools.product(bench.devices, bench.chosen(GRAPHS)):
        train, valid, test = (triples_of(bench.data, name, split) for split in ("train", "valid", "test"))
        on_gpu, on_cpu, target = GRAPHS[name]
        graph = Graph(seconds=on_gpu if device == "gpu" else on_cpu, device=device, thread=bench.threads)
        fit, scores = _timed_fit(graph, train, valid if gives_validation else None), graph.evaluate(test, valid)
        shown = {key: round(scores[key], 4) for key in ("mrr", "hit@1", "hit@3", "hit@10", "mean_rank", "unknown")}
        yield {"data": name, "device": device, **shown, "target": target, **fit}


def updates(bench: Bench) -> Iterator[Row]:
    """The last facts are a random 2%, and all those of 1% of the entities. A refit has the same settings."""
    for device, name in itertools.product(bench.devices, bench.chosen(["codex_s", "fb15k237"])):
        train, valid = (triples_of(bench.data, name, split) for split in ("train", "valid"))
        generator, heads = np.random.default_rng(0), sorted({head for head, _, _ in train})
        newcomers = set(generator.choice(heads, len(heads) // 100, replace=False).tolist())
        are_late = (generator.random(len(train)) < 0.02) | [not newcomers.isdisjoint(triple) for triple in train]
        graph = Graph(seconds=10 if device == "gpu" else 60, device=device, thread=bench.threads)
        graph.fit(list(itertools.compress(train, ~are_late)))
        of_newcomers = [triple for triple in valid if not newcomers.isdisjoint(triple)]
        row = {
            "data": name,
            "device": device,
            "added": int(are_late.sum()),
            "before": graph.evaluate(valid, train)["mrr"],
        }
        refit = Graph(**graph.settings, device=device, thread=bench.threads)
        for way, model, facts in ("update", graph, list(itertools.compress(train, are_late))), ("refit", refit, train):
            seconds = seconds_of(functools.partial(model.partial_fit, facts), repeats=1)
            scores = [round(model.evaluate(each, valid)["mrr"], 4) for each in (valid, of_newcomers)]
            row[way] = {"seconds": round(seconds, 2), "mrr": scores[0], "of_new_entities": scores[1]}
        yield row


def micro_f1(features: np.ndarray, truth: np.ndarray) -> float:
    """As in DeepWalk's paper: half of the nodes are labelled, and each other gets as many labels as it truly has."""
    from sklearn.linear_model import LogisticRegression

    labelled, tested = np.array_split(np.random.default_rng(0).permutation(len(truth)), 2)
    models = (LogisticRegression(max_iter=1000).fit(features[labelled], column) for column in truth[labelled].T)
    scores = np.stack([model.decision_function(features[tested]) for model in models], axis=1)
    predicted = (-scores).argsort(axis=1).argsort(axis=1) < truth[tested].sum(axis=1, keepdims=True)
    return float((predicted & truth[tested]).sum() / predicted.sum())


def node_vectors(bench: Bench) -> Iterator[Row]:
    nodes, labels = np.loadtxt(bench.data / "blogcatalog" / "labels.tsv", int).T
    truth = np.zeros((nodes.max() + 1, labels.max() + 1), bool)
    truth[nodes, labels] = True
    for device in bench.devices:
        graph = Graph(seconds=_NETWORK_SECONDS[device], device=device, thread=bench.threads)
        fit = _timed_fit(graph, bench.data / "blogcatalog" / "edges.tsv")
        features = graph.entity_vectors[np.argsort(graph.entities)]
        scaled = features / np.linalg.norm(features, axis=1, keepdims=True)
        scores = {"micro_f1": round(micro_f1(features, truth), 4), "at_unit_length": round(micro_f1(scaled, truth), 4)}
        yield {"data": "blogcatalog", "device": device, **scores, **fit}


def _made_up_triples(count: int, entities: int, seed: int) -> pa.Table:
    """A relation stays in a community or leads to a near one, which one epoch can learn. Popularity has a long tail."""
    generator = np.random.default_rng(seed)
    heads, relations = generator.integers(entities, size=count), (_RELATIONS ** generator.random(count)).astype(int) - 1
    members = ((entities // _COMMUNITIES) ** generator.random(count)).astype(int) - 1
    tails = members * _COMMUNITIES + (heads + relations % _NEAR_COMMUNITIES) % _COMMUNITIES
    return pa.table({"head": heads, "relation": relations, "tail": tails})


def _with_names(table: pa.Table) -> pa.Table:
    spelled = (
        pc.binary_join_element_wise(prefix, column.cast(pa.string()), "")
        for prefix, column in zip("QPQ", table.columns, strict=True)
    )
    return pa.table(list(spelled), names=table.column_names)


def _of_kind(name: str, count: int, entities: int, seed: int) -> pa.Table:
    """Parquet has numbers, and TSV has names."""
    table = _made_up_triples(count, entities, seed)
    return table if name.endswith(".parquet") else _with_names(table)


def _write_graph(path: Path, triples: int, entities: int, threads: int) -> None:
    def make(part: slice) -> pa.Table:
        return _of_kind(path.name, part.stop - part.start, entities, seed=part.start)

    table = pa.concat_tables(ordered_map(make, chunks(triples, 1 << 20), threads))
    if path.suffix == ".parquet":
        parquet.write_table(table, path)
    else:
        csv.write_csv(table, path, csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none"))


def scale(bench: Bench) -> Iterator[Row]:
    """The whole command: reading, one epoch and saving. A graph a tenth as large shows how the memory grows."""
    fixed = (
        "-dim",
        128,
        "-epoch",
        1,
        "-negSearchLimit",
        4096,
        "-lr",
        0.15,
        "-regularization",
        0.01,
        "-relationWeight",
        0.25,
    )
    model = bench.scratch / "graph.safetensors"
    for triples, entities, name in (
        (10**7, 500_000, "small.parquet"),
        (10**8, 5 * 10**6, "large.parquet"),
        (10**8, 5 * 10**6, "large.tsv"),
    ):
        _write_graph(bench.scratch / name, triples, entities, bench.threads)
        for device in bench.devices:
            flags = "-model", model, "-device", device, "-thread", bench.threads, "-verbose", 1
            run = timed(*WITH_PEAK_MEMORY, *EMBEDGPU, "graph", bench.scratch / name, *flags, *fixed)
            row = {"file": name, "triples": triples, "entities": entities, "device": device}
            row |= {"seconds": round(run.seconds, 1), "peak_gigabytes": round(run.peak_bytes / 1e9, 1)}
            row |= {
                phase: float(seconds)
                for phase, seconds in re.findall(r"(\w[\w ]*): ([\d.]+) s$", run.log, re.MULTILINE)
            }
            yield row | {"mrr": Graph.load(model, device=device).evaluate(_of_kind(name, 500, entities, seed=1))["mrr"]}
        (bench.scratch / name).unlink()
