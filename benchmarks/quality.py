"""Every task as a whole command: time and quality, on each device and with StarSpace."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks import starspace
from benchmarks.harness import Bench, Row, in_processes, train
from benchmarks.referee import score_file, score_tsv

SEEDS = (0, 1, 2)


def with_scores(bench: Bench, rows: list[Row]) -> Iterator[Row]:
    by_name = {task.name: task for task in bench.tasks}
    calls = [(by_name[row["task"]], bench.data, Path(model)) for row in rows for model in row["models"]]
    scores = in_processes(score_file, calls)
    for row in rows:
        own = [round(next(scores), 4) for _ in row.pop("models")]
        floor = by_name[row["task"]].floor
        yield row | {"scores": own, "score": median(own), "floor": floor, "holds": median(own) >= floor}


def embedgpu_tasks(bench: Bench) -> Iterator[Row]:
    rows = []
    for task in bench.tasks:
        for device in bench.devices:
            models = [bench.scratch / f"{task.name}-{device}-{seed}" for seed in SEEDS]
            if device == "gpu":  # Each shape of the kernel is compiled once.
                train(bench, task, models[0], "-device", device)
            runs = [
                train(bench, task, model, "-device", device, "-seed", seed)
                for seed, model in zip(SEEDS, models, strict=True)
            ]
            loop = median(run.loop[1] for run in runs)
            times = {
                "loop_s": loop,
                "command_s": median(run.seconds for run in runs),
                "examples_per_s": runs[0].loop[0] / loop,
            }
            rows.append(
                {
                    "task": task.name,
                    "trainer": device,
                    **times,
                    "models": [model.with_suffix(".tsv") for model in models],
                }
            )
        if len(bench.devices) > 1:
            runs = [train(bench, task, bench.scratch / "auto", "-seed", seed) for seed in SEEDS]
            seconds, chosen = median(run.seconds for run in runs), "gpu" if "using GPU" in runs[0].log else "cpu"
            yield {"task": task.name, "trainer": "auto", "command_s": seconds, "chose": chosen}
    yield from with_scores(bench, rows)


def starspace_tasks(bench: Bench) -> Iterator[Row]:
    for task in bench.tasks if bench.starspace else ():
        model = bench.scratch / f"{task.name}-starspace"
        threads, loop, whole = starspace.train(bench, task, model)
        score = round(score_tsv(task, bench.data, model.with_suffix(".tsv")), 4)
        row = {"task": task.name, "trainer": "starspace", "threads": threads}
        yield row | {"loop_s": loop, "command_s": whole, "score": score}
