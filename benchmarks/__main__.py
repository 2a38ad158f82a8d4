"""Measure embedgpu and its peers. Each result is printed as a line of JSON."""

import argparse
import functools
import json
import logging
import platform
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import embedgpu
from benchmarks import (
    cards,
    ceiling,
    classify,
    clients,
    commands,
    dense,
    deploying,
    fasttext,
    filtering,
    gigabytes,
    graph_peers,
    graphs,
    parallel,
    pytorch,
    quality,
    quantizing,
    recommender_peers,
    recommending,
    scale,
    sentences,
    static_speed,
    tuning,
    wide,
)
from benchmarks.derived import derive
from benchmarks.harness import EMBEDGPU, Bench, Row, timed
from benchmarks.sweep import suites as sweep
from benchmarks.tasks import TASKS
from embedgpu.backends.choice import open_backend
from embedgpu.system.threads import available_cores

SUITES: dict[str, Callable[[Bench], Iterable[Row]]] = {
    "tasks": quality.embedgpu_tasks,
    "starspace": quality.starspace_tasks,
    "fasttext": fasttext.quality,
    "fasttext_speed": fasttext.speed,
    "quantize": quantizing.beside_fasttext,
    "quantize_tuned": quantizing.of_tuned_models,
    "dense": dense.speed,
    "dense_fb15k": dense.fb15k,
    "dense_command": dense.two_thousand_labels,
    "dense_widths": wide.widths,
    "dense_labels": wide.labels,
    "in_batch": wide.in_batch,
    "gigabyte": gigabytes.one,
    "gigabyte_fasttext": gigabytes.of_fasttext,
    "ten_gigabytes": gigabytes.ten,
    "small_cards": cards.small_cards,
    "sweep": sweep.hogwild,
    "sweep_deterministic": sweep.deterministic,
    "sweep_ranks": sweep.ranks,
    "subwords": fasttext.subwords,
    "deterministic": parallel.deterministic,
    "deterministic_speed": parallel.deterministic_speed,
    "ranks": parallel.ranks,
    "scaling": parallel.rank_scaling,
    "commands": commands.whole_commands,
    "threads": commands.thread_scaling,
    "pytorch": pytorch.time_to_floor,
    "ceiling": ceiling.kernel_against_ceiling,
    "files": scale.reading_and_writing,
    "ranking": scale.ranking,
    "growth": scale.growth,
    "streaming": scale.streaming,
    "recommend": recommending.ours,
    "recommend_baselines": recommender_peers.baselines,
    "new_items": recommending.new_items,
    "new_items_baselines": recommender_peers.new_items,
    "nightly": recommending.nightly,
    "recommend_calls": recommending.calls,
    "recommend_calls_baseline": recommender_peers.calls,
    "recommend_scale": recommending.scale,
    "graphs": functools.partial(graphs.link_prediction, gives_validation=True),
    "graphs_alone": functools.partial(graphs.link_prediction, gives_validation=False),
    "graph_baselines": graph_peers.pykeen,
    "graph_evaluator": graph_peers.evaluator,
    "node_vectors": graphs.node_vectors,
    "graph_updates": graphs.updates,
    "graph_scale": graphs.scale,
    "distill": sentences.distilled,
    "adapt": sentences.adapted,
    "tune_pairs": sentences.from_nothing,
    "sentence_baselines": sentences.baselines,
    "static_bulk": static_speed.bulk,
    "static_calls": static_speed.calls,
    "tune": tuning.ours,
    "tune_cold": tuning.from_empty_caches,
    "tune_baselines": tuning.baselines,
    "autotune": tuning.autotune,
    "classify": classify.bulk,
    "classify_core": classify.one_core,
    "classify_command": classify.ten_gigabytes,
    **filtering.SUITES,
    "calls": classify.calls,
    "short_texts": deploying.short_texts,
    "deploy": deploying.tuned_models,
    "tokenizers": deploying.tokenizers,
    "datatrove": clients.datatrove,
    "loading": classify.loading,
    "huge": scale.huge,
}


def _gpu_name() -> str | None:
    try:
        return open_backend("gpu", 1).name
    except embedgpu.DeviceError:
        return None


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return names[0] if names else platform.processor()


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets; see docs/benchmarks.md")
    parser.add_argument("--starspace", type=Path, help="a StarSpace binary to run beside embedgpu")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=[name for name in SUITES if name != "huge"])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--devices", nargs="+", choices=("cpu", "gpu"), help="by default, those that work")
    parser.add_argument("--sets", nargs="+", default=[], help="the data sets for tune, deploy, recommend and graphs")
    parser.add_argument("--compiled", dest="is_compiled", action="store_true", help="the caches are full already")
    parser.add_argument("--corpus", type=Path, help="keep the shards and the distilled model here, for later runs")
    parser.add_argument("--gigabytes", type=float, default=10, help="how much text those shards have")
    parser.add_argument("--repeats", type=int, default=3, help="the corpus suites give the median of so many runs")
    parser.add_argument("--teacher", default="sentence-transformers/all-MiniLM-L6-v2", help="its name or its folder")
    parser.add_argument("--static-model", type=Path, help="the folder of a static model, to score beside ours")
    options = parser.parse_args()
    if options.repeats < 1 or options.gigabytes <= 0:
        parser.error("--repeats and --gigabytes must be positive")
    for name in options.tasks if {"tasks", "starspace"} & set(options.suites) else ():
        if not (path := TASKS[name].train_file(options.data)).is_file():
            parser.error(f"{path} is missing")
    derive(options.data)
    logging.getLogger("embedgpu").setLevel(logging.ERROR)
    gpu = _gpu_name()
    devices, failed = options.devices or (["cpu", "gpu"] if gpu else ["cpu"]), False
    print(
        json.dumps({"suite": "machine", "processor": _processor(), "cores": available_cores(), "gpu": gpu}), flush=True
    )
    if not options.is_compiled:
        timed(*EMBEDGPU, "doctor")
    tasks, binary = [TASKS[name] for name in options.tasks], options.starspace and options.starspace.resolve()
    with tempfile.TemporaryDirectory() as lasting:
        corpus = options.corpus or Path(lasting), options.gigabytes, options.repeats
        for suite in options.suites:
            with tempfile.TemporaryDirectory() as scratch:
                cores = available_cores()
                bench = Bench(
                    options.data, Path(scratch), tasks, devices, binary, cores, options.sets, *corpus,
                    teacher=options.teacher, static_model=options.static_model,
                )  # fmt: skip
                for row in SUITES[suite](bench):
                    print(json.dumps({"suite": suite, **row}), flush=True)
                    failed |= not row.get("holds", True)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
