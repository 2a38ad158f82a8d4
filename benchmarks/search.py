"""Searching the flags on validation data, one flag at a time. The test set is scored once, at the end."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import embedgpu
from benchmarks.harness import Bench, Row
from benchmarks.tasks import Task

_SECONDS_PER_TASK = 45
_HELD_OUT = 7  # One training line in so many, where a data set has no validation file.
_MOST_VALIDATION_LINES = 20_000
_SOFTMAX = {"loss": "softmax", "similarity": "dot", "lr": 0.1, "norm": 10, "epoch": 20, "init_rand_sd": 0.01}
_STARTS: dict[str, dict[str, Any]] = {
    "cooking": {"lr": 0.05, "epoch": 50, "margin": 0.3, "neg_search_limit": 200},
    "clinc_softmax": _SOFTMAX | {"neg_search_limit": 200},
    "squad": {"file_format": "labelDoc", "lr": 0.05, "epoch": 20, "margin": 0.3, "init_rand_sd": 0.01, "dim": 200},
    "fb15k": _SOFTMAX | {"neg_search_limit": 200, "dim": 200, "norm": 5},
}
_CHOICES: dict[str, tuple[Any, ...]] = {
    "lr": (0.02, 0.05, 0.1, 0.2),
    "norm": (1, 2, 3, 5, 10),
    "epoch": (10, 20, 50, 100),
    "dropout_lhs": (0, 0.1, 0.3),
    "dim": (100, 200, 300),
    "margin": (0.1, 0.3, 0.6),
    "dropout_rhs": (0, 0.5, 0.8),
    "neg_search_limit": (50, 200, 500),
}


def _split(folder: Path) -> tuple[Path | list[bytes], list[bytes]]:
    if (folder / "valid.txt").exists():
        return folder / "train.txt", (folder / "valid.txt").read_bytes().splitlines()[:_MOST_VALIDATION_LINES]
    lines = (folder / "train.txt").read_bytes().splitlines()
    return [line for number, line in enumerate(lines) if number % _HELD_OUT], lines[::_HELD_OUT]


def _search(bench: Bench, task: Task) -> Row:
    folder, scores, deadline = bench.data / task.folder, {}, time.perf_counter() + _SECONDS_PER_TASK
    training, validation = _split(folder)
    basedoc = folder / task.basedoc if task.basedoc else None
    known = [folder / "train.txt", folder / "valid.txt"] if task.name == "fb15k" else []
    running: dict[str, Any] = {"device": bench.devices[-1], "thread": bench.threads, "progress": False}
    metric = task.metric.replace("@", "_at_")

    def score(settings: dict[str, Any]) -> float:
        if (key := str(sorted(settings.items()))) not in scores:
            model = embedgpu.train(training, **settings, **running)
            scores[key] = getattr(model.evaluate(validation, basedoc=basedoc, filter_by=known), metric)
        return scores[key]

    best = _STARTS[task.name]
    for name in [*_CHOICES] * 2:
        idle = (name == "margin" and "loss" in best) or (name == "dropout_rhs" and not basedoc)
        for value in () if idle else _CHOICES[name]:
            if time.perf_counter() < deadline and score(best | {name: value}) > score(best) + 0.002:
                best = best | {name: value}
    model = embedgpu.train(folder / "train.txt", **best, **running)
    row = {"task": task.name, "settings": best, "tried": len(scores), "validation": score(best)}
    row["test"] = getattr(model.evaluate(folder / "test.txt", basedoc=basedoc), metric)
    if known:
        row["test_filtered"] = getattr(model.evaluate(folder / "test.txt", filter_by=known), metric)
    return row


def better_settings(bench: Bench) -> Iterator[Row]:
    return (_search(bench, task) for task in bench.tasks if task.name in _STARTS)
