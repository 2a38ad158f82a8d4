"""Deterministic runs and MPI ranks: the quality floors, and what each costs in speed."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.fasttext import JOBS
from benchmarks.harness import EMBEDGPU, Bench, Row, timed
from benchmarks.quality import with_scores
from benchmarks.tasks import TASKS

_TIMED_TASKS = ("fb15k", "wiki_sentences")


def _work(bench: Bench, kind: str, name: str, device: str, ranks: int = 0, **keywords: Any) -> Row:
    keywords |= {"device": device, "thread": bench.threads} | ({"distributed": "mpi"} if ranks else {})
    launcher, prefix = ["mpiexec", "-n", ranks] if ranks else [], bench.scratch / f"{name}-{device}"
    command = [
        *launcher,
        sys.executable,
        "-m",
        "benchmarks.worker",
        kind,
        name,
        bench.data,
        prefix,
        json.dumps(keywords),
    ]
    return json.loads(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout)


def _floors(bench: Bench, ranks: int = 0, **keywords: Any) -> Iterator[Row]:
    """The tasks, and with all of them fastText's jobs. On the GPU several run at once, so times are left out."""
    runs = [("fasttext", job.name) for job in reversed(JOBS) if len(bench.tasks) == len(TASKS)]
    runs += [("task", task.name) for task in reversed(bench.tasks)]
    for device in bench.devices:
        with ThreadPoolExecutor(max(1, bench.threads // max(1, ranks)) if device == "gpu" else 1) as pool:
            started = [pool.submit(_work, bench, *run, device, ranks, **keywords) for run in runs]
        rows = [each.result() | ({"ranks": ranks} if ranks else {}) for each in reversed(started)]
        for row in (*with_scores(bench, rows[: len(bench.tasks)]), *rows[len(bench.tasks) :]):
            yield {name: value for name, value in row.items() if name != "loop_s"}


def deterministic(bench: Bench) -> Iterator[Row]:
    return _floors(bench, deterministic=True)


def deterministic_speed(bench: Bench) -> Iterator[Row]:
    for task in (task for task in bench.tasks if task.name in _TIMED_TASKS):
        for device in bench.devices:
            hogwild, waves = (
                _work(bench, "task", task.name, device, deterministic=each)["loop_s"] for each in (False, True)
            )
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
    """Single-threaded CPU ranks, against one process without MPI. Of three runs, the one with the median loop."""
    task, alone = TASKS["wiki_words"], 0.0
    files = "-trainFile", task.train_file(bench.data), "-model", bench.scratch / "model.safetensors"
    command = *EMBEDGPU, "train", *files, *task.flags.split(), "-thread", 1, "-device", "cpu", "-verbose", 1
    for count in (count for count in (1, 2, 4, 8) if count <= bench.threads):
        launched = ("mpiexec", "-n", count, *command, "-distributed", "mpi") if count > 1 else command
        runs = sorted((timed(*launched) for _ in range(3)), key=lambda run: run.loop[1])
        run = runs[1]
        alone = alone or run.loop[1]
        row = {
            "ranks": count,
            "loop_s": run.loop[1],
            "all_loops_s": [each.loop[1] for each in runs],
            "command_s": run.seconds,
            "efficiency": alone / run.loop[1] / count,
        }
        yield row | {"merges": re.findall(r"embedgpu: (.* merges of .*)", run.log)}
