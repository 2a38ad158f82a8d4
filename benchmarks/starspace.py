"""Timing a StarSpace binary at its best thread count."""

import subprocess
import time
from pathlib import Path

from benchmarks.harness import Bench
from benchmarks.tasks import Task

_THREAD_FLAGS = (2, 3, 4, 6, 10, 16)  # StarSpace runs one worker fewer.
_TRIAL_BYTES = 4 << 20
_TIME_LIMIT = "900"


def _train(bench: Bench, task: Task, data: Path, model: Path, *more: object, whole: bool) -> tuple[float, float]:
    """Seconds of the training loop, between two lines of its output, and of the command."""
    command = [
        "timeout",
        _TIME_LIMIT,
        bench.starspace,
        "train",
        "-trainFile",
        data,
        "-model",
        model,
        *task.flags.split(),
        *more,
    ]
    start, marks = time.perf_counter(), {}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        for line in process.stdout or ():
            marks[line[:16]] = time.perf_counter()
            if line.startswith(b"Saving") and not whole:
                process.terminate()
                break
    return marks[b"Saving model to "] - marks[b"Training epoch 0"], time.perf_counter() - start


def train(bench: Bench, task: Task, model: Path) -> tuple[int, float, float]:
    """Find the best thread count on a short trial, then run the task. Returns it, and both times."""
    trial = bench.scratch / "trial.txt"
    with task.train_file(bench.data).open("rb") as file:
        trial.write_bytes(file.read(_TRIAL_BYTES) + file.readline())
    epochs = max(1, task.settings["epoch"] // 10)
    threads = min(
        (count for count in _THREAD_FLAGS if count <= bench.threads + 1),
        key=lambda count: _train(bench, task, trial, model, "-thread", count, "-epoch", epochs, whole=False)[0],
    )
    return threads, *_train(bench, task, task.train_file(bench.data), model, "-thread", threads, whole=True)
