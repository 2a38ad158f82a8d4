"""What the suites share: where things are, timing a command, and scoring in parallel."""

import logging
import math
import multiprocessing
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from benchmarks.tasks import Task
from embedgpu.system.threads import available_cores

EMBEDGPU = (sys.executable, "-m", "embedgpu")
# A child starts with its parent's peak memory, so a small parent measures it.
WITH_PEAK_MEMORY = (
    sys.executable,
    "-c",
    "import resource, subprocess, sys; subprocess.check_call(sys.argv[1:]); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)",
)
Row = dict[str, Any]
R = TypeVar("R")


@dataclass(frozen=True)
class Bench:
    data: Path
    scratch: Path
    tasks: list[Task]
    devices: list[str]
    starspace: Path | None
    threads: int
    sets: Sequence[str]
    corpus: Path  # Where shards are made and kept, for all suites.
    gigabytes: float
    repeats: int
    teacher: str  # A model of sentence-transformers.
    static_model: Path | None  # The folder of a published one.

    def chosen(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.sets or not self.sets]


class Run(NamedTuple):
    seconds: float
    log: str

    @property
    def peak_bytes(self) -> int:
        """For a command that was run behind `WITH_PEAK_MEMORY`."""
        return 1024 * int(self.log.split()[-1])

    @property
    def loop(self) -> tuple[int, float]:
        """The examples and seconds of embedgpu's training loop."""
        examples, seconds = re.findall(r"trained on ([\d,]+) examples in (\S+) s", self.log)[0]
        return int(examples.replace(",", "")), float(seconds)


def timed(*command: object, env: Mapping[str, str] | None = None, expect: int = 0, **options: Any) -> Run:
    start = time.perf_counter()
    process = subprocess.run(
        list(map(str, command)),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env={**os.environ, **(env or {})},
        **options,
    )
    run = Run(time.perf_counter() - start, process.stderr.decode(errors="replace"))
    if process.returncode != expect:
        raise RuntimeError(f"{command} ended with {process.returncode}:\n{run.log[-2000:]}")
    return run


def train(bench: Bench, task: Task, model: Path, *more: object) -> Run:
    files = "-trainFile", task.train_file(bench.data), "-model", model
    return timed(*EMBEDGPU, "train", *files, *task.flags.split(), "-thread", bench.threads, *more)


class LoopTimer(logging.Handler):
    """Hears how long the latest training loop in this process took."""

    seconds = math.nan

    def __init__(self) -> None:
        super().__init__()
        logging.getLogger("embedgpu.timing").setLevel(logging.DEBUG)
        logging.getLogger("embedgpu.timing").handlers[:] = [self]

    def emit(self, record: logging.LogRecord) -> None:
        if match := re.fullmatch(r"training: (\S+) s", record.getMessage()):
            self.seconds = float(match[1])


def seconds_of(work: Callable[[], object], repeats: int = 3) -> float:
    """The median."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return sorted(times)[repeats // 2]


def in_processes(function: Callable[..., R], calls: Sequence[tuple[Any, ...]], at_once: int = 0) -> Iterator[R]:
    """Only after the timing is done, since by default it takes every core."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(at_once or available_cores(), multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(function, *zip(*calls, strict=True))
