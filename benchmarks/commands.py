"""What a user waits for besides the tasks, and how the CPU scales."""

import os
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from benchmarks.harness import EMBEDGPU, Bench, Row, timed, train
from benchmarks.tasks import TASKS
from embedgpu.config.settings import Settings
from embedgpu.core.model_data import ModelData
from embedgpu.text.reader import read_training_data
from embedgpu.text.source import Source
from embedgpu.training.examples import Examples
from embedgpu.training.fit import fit
from embedgpu.training.observer import Ending, Observer, Progress

_REPEATS = 3


def whole_commands(bench: Bench) -> Iterator[Row]:
    tiny, model, fb15k = bench.scratch / "tiny.txt", bench.scratch / "model", TASKS["fb15k"]
    tiny.write_text("".join(f"word{i % 7} other{i % 11} __label__{i % 7}\n" for i in range(100)))
    tiny_job = *EMBEDGPU, "train", "-trainFile", tiny, "-model", model
    test = "test", "-testFile", bench.data / fb15k.folder / "test.txt", "-model", model, "-thread", bench.threads
    commands = {
        "--help": lambda: timed(*EMBEDGPU, "--help"),
        "usage error": lambda: timed(*EMBEDGPU, "train", "-dimm", 5, expect=1),
        "tiny job": lambda: timed(*tiny_job),
        "fb15k, 100 epochs": lambda: train(bench, fb15k, model, "-epoch", 100),
        "fb15k, test": lambda: timed(*EMBEDGPU, *test),
    }
    for name, command in commands.items():
        yield {"command": name, "seconds": median(command().seconds for _ in range(_REPEATS))}
    if bench.starspace:
        yield {"command": "fb15k, StarSpace's test", "seconds": timed(bench.starspace, *test).seconds}

    cold = {"EMBEDGPU_CACHE_DIR": str(bench.scratch / "cache")}
    two_cores = sorted(os.sched_getaffinity(0))[:2]
    first = timed(*tiny_job, env=cold, preexec_fn=lambda: os.sched_setaffinity(0, two_cores))
    yield {"command": "first run ever, on two cores", "seconds": first.seconds}
    again = timed(*tiny_job, "-dim", 37, "-loss", "softmax", "-ngrams", 2, "-bucket", 99, "-useWeight", 1, env=cold)
    yield {"command": "then with other flags", "seconds": again.seconds, "compiled": "compiling" in again.log}


class Stopwatch(Observer):
    def ended(self, ending: Ending, progress: Progress) -> None:
        self.examples_per_second = progress.done / progress.seconds
        self.seconds = progress.seconds


def thread_scaling(bench: Bench) -> Iterator[Row]:
    for name, epochs in (("fb15k", 2), ("wiki_search", 20), ("wiki_sentences", 25), ("cooking", 25)):
        task, stopwatch = TASKS[name], Stopwatch()
        source = Source.single(task.train_file(bench.data))
        dictionary, corpus = read_training_data(source, Settings(**task.settings, thread=bench.threads))
        row: Row = {"task": name}
        for threads in (count for count in (1, 2, 4, 8, 16) if count <= bench.threads):
            settings = replace(Settings(**task.settings), epoch=epochs, thread=threads, device="cpu")
            fit(ModelData.untrained(settings, dictionary), Examples(corpus), stopwatch, print)
            row[f"{threads} threads"] = round(stopwatch.examples_per_second)
        yield row
