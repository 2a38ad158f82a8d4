"""Deterministic runs and MPI ranks: the quality floors, and what each costs in speed."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from statistics import median
from typing import Any

from benchmarks.harness import EMBEDGPU, Bench, Row, timed
from benchmarks.quality import SEEDS, with_scores
from benchmarks.tasks import TASKS, Task
from embedgpu.parallel import ordered_map

_TIMED_TASKS = ("fb15k", "wiki_sentences")


def _work(bench: Bench, task: Task, device: str, ranks: int = 0, **keywords: Any) -> Row:
    prefix = bench.scratch / f"{task.name}-{device}-{ranks}-{len(keywords)}"
    keywords |= {"device": device, "thread": bench.threads} | ({"distributed": "mpi"} if ranks else {})
    launcher = ["mpiexec", "-n", ranks] if ranks else []
    command = [
        *launcher,
        sys.executable,
        "-m",
        "benchmarks.worker",
        task.name,
        bench.data,
        prefix,
        json.dumps(keywords),
    ]
    output = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout
    models = [prefix.with_name(f"{prefix.name}-{seed}.npz") for seed in SEEDS]
    return {"task": task.name, "device": device, "loop_s": median(map(float, output.split())), "models": models}


def _floors(bench: Bench, ranks: int = 0, **keywords: Any) -> Iterator[Row]:
    """On the GPU several tasks run at once, so their times are left out."""
    rows = []
    for device in bench.devices:
        at_once = max(1, bench.threads // max(1, ranks)) if device == "gpu" else 1
        rows += ordered_map(lambda task: _work(bench, task, device, ranks, **keywords), bench.tasks, at_once)  # noqa: B023
    for row in with_scores(bench, rows):
        yield {name: value for name, value in row.items() if name != "loop_s"} | ({"ranks": ranks} if ranks else {})


def deterministic(bench: Bench) -> Iterator[Row]:
    yield from _floors(bench, deterministic=True)
    for task in (task for task in bench.tasks if task.name in _TIMED_TASKS):
        for device in bench.devices:
            hogwild, waves = (_work(bench, task, device, deterministic=each)["loop_s"] for each in (False, True))
            yield {
                "task": task.name,
                "device": device,
                "hogwild_s": hogwild,
                "waves_s": waves,
                "share": hogwild / waves,
            }


def ranks(bench: Bench) -> Iterator[Row]:
    for count in (2, 4):
        yield from _floors(bench, count)


def rank_scaling(bench: Bench) -> Iterator[Row]:
    """Single-threaded CPU ranks, against one process without MPI."""
    task, alone = TASKS["wiki_words"], 0.0
    files = "-trainFile", task.train_file(bench.data), "-model", bench.scratch / "model.safetensors"
    command = *EMBEDGPU, "train", *files, *task.flags.split(), "-thread", 1, "-device", "cpu", "-verbose", 1
    for count in (count for count in (1, 2, 4, 8) if count <= bench.threads):
        run = timed("mpiexec", "-n", count, *command, "-distributed", "mpi") if count > 1 else timed(*command)
        alone = alone or run.loop[1]
        row = {
            "ranks": count,
            "loop_s": run.loop[1],
            "command_s": run.seconds,
            "efficiency": alone / run.loop[1] / count,
        }
        yield row | {"merges": re.findall(r"embedgpu: (.* merges of .*)", run.log)}
