"""A PyTorch baseline, and the time that it and embedgpu each need to reach a task's floor.

The baseline keeps its corpus and its sampling on the GPU, sums bags with EmbeddingBag, shares negatives, and
applies StarSpace's update to the rows it touched. Both try a task's epochs, a half and a quarter of them.
"""

import importlib.util
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.commands import Stopwatch
from benchmarks.harness import Bench, Row, in_processes, timed
from benchmarks.referee import score_vectors
from benchmarks.tasks import TASKS
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Corpus
from embedgpu.core.model_data import ModelData
from embedgpu.formats import files
from embedgpu.text.reader import read_training_data
from embedgpu.text.source import Source
from embedgpu.training.examples import Examples
from embedgpu.training.fit import fit

BATCH_SIZES = {"fb15k": (8192, 32768, 131072), "cooking": (512, 2048, 8192), "wiki_sentences": (1024, 4096, 16384)}
_EXAMPLES_PER_NEGATIVE_SET = 32


class Baseline:
    """Hinge loss, in modes 0 and 3, with a shared table."""

    def __init__(self, model: ModelData, corpus: Corpus) -> None:
        import torch

        self.torch, self.settings = torch, model.settings
        arrays = corpus.tokens, corpus.bag_starts, corpus.line_starts
        self.tokens, self.bag_starts, self.line_starts = (torch.from_numpy(array).cuda().long() for array in arrays)
        self.bags = torch.nn.EmbeddingBag.from_pretrained(torch.from_numpy(model.tables.lhs.copy()).cuda(), mode="sum")
        self.squares = torch.zeros(2 * model.tables.rows, device="cuda")

    def _below(self, counts: Any) -> Any:
        return self.torch.randint(2**40, counts.shape, device="cuda") % counts

    def _draw(self, lines: Any, negatives: int) -> Any:
        """Bag numbers: inputs, answers, negatives."""
        torch = self.torch
        everyone = torch.cat([lines, torch.randint(len(self.line_starts) - 1, (negatives,), device="cuda")])
        first = self.line_starts[everyone] + 1
        items = self.line_starts[everyone + 1] - first
        picked = self._below(items)
        own = slice(len(lines))
        other = (picked[own] + 1 + self._below(items[own] - 1)) % items[own] if self.settings.train_mode == 3 else -1
        return torch.cat([first[own] + other, first + picked])

    def _step(self, lines: Any, rate: float) -> None:
        torch, settings, table = self.torch, self.settings, self.bags.weight
        size, groups = len(lines), len(lines) // _EXAMPLES_PER_NEGATIVE_SET
        bags = self._draw(lines, groups * settings.neg_search_limit)
        starts = self.bag_starts[bags]
        lengths = self.bag_starts[bags + 1] - starts
        offsets, owners = lengths.cumsum(0) - lengths, torch.repeat_interleave(lengths)
        rows = self.tokens[(starts - offsets)[owners] + torch.arange(len(owners), device="cuda")]
        sums = self.bags(rows, offsets)
        vectors = torch.nn.functional.normalize(sums) if settings.cosine else sums * lengths[:, None] ** -settings.p

        parts = (part.view(groups, -1, settings.dim) for part in vectors.split([size, size, len(bags) - 2 * size]))
        inputs, answers, negatives = parts
        margins = settings.margin - (inputs * answers).sum(2, keepdim=True) + inputs @ negatives.mT
        identities = self.tokens[starts] if settings.train_mode == 0 else bags
        violating = (margins > 0) & (
            identities[size : 2 * size].view(groups, -1, 1) != identities[2 * size :].view(groups, 1, -1)
        )
        picked = (violating & (violating.cumsum(2) <= settings.max_neg_samples)).float()
        counts = picked.sum(2, keepdim=True)
        pulls, active = picked / counts.clamp(min=1), counts > 0
        directions = pulls @ negatives - active * answers, -inputs * active, pulls.mT @ inputs
        direction = torch.cat([each.flatten(0, 1) for each in directions])

        steps = direction[owners]
        if settings.adagrad:
            slots = 2 * rows + (owners >= size)
            self.squares.index_add_(0, slots, direction.square().mean(1)[owners])
            steps *= (self.squares[slots] + 1e-6).rsqrt()[:, None]
        table.index_add_(0, rows, steps, alpha=-rate)
        table.renorm_(2, 0, settings.norm)

    def train(self, batch_size: int) -> float:
        torch, lines, epochs = self.torch, len(self.line_starts) - 1, self.settings.epoch
        torch.cuda.synchronize()
        start = time.perf_counter()
        order = torch.cat([torch.randperm(lines, device="cuda") for _ in range(epochs)])
        batches = order[len(order) % _EXAMPLES_PER_NEGATIVE_SET :].split(batch_size)
        for number, batch in enumerate(batches):
            self._step(batch, self.settings.lr * (1 - number / len(batches)))
        torch.cuda.synchronize()
        return time.perf_counter() - start


def _read(name: str, data: Path, threads: int) -> tuple[Any, Corpus]:
    task = TASKS[name]
    return read_training_data(Source.single(task.train_file(data)), Settings(**task.settings, thread=threads))


def time_to_floor(bench: Bench) -> Iterator[Row]:
    if "gpu" not in bench.devices or not importlib.util.find_spec("torch"):
        return
    rows, calls, stopwatch = [], [], Stopwatch()
    for name, batch_sizes in BATCH_SIZES.items():
        task, (dictionary, corpus) = TASKS[name], _read(name, bench.data, bench.threads)
        symbols = dictionary.symbols.as_list()
        for epochs in (task.settings["epoch"] // divisor for divisor in (1, 2, 4)):
            settings = replace(Settings(**task.settings), epoch=epochs, device="gpu", thread=bench.threads)
            for batch_size in (*batch_sizes, None):
                model = ModelData.untrained(settings, dictionary)
                if batch_size:
                    Baseline(model.with_settings(replace(settings, epoch=1)), corpus).train(batch_size)
                    baseline = Baseline(model, corpus)
                    seconds, table = baseline.train(batch_size), baseline.bags.weight.cpu().numpy()
                else:
                    fit(model, Examples(corpus), stopwatch, print)
                    seconds, table = stopwatch.seconds, np.ascontiguousarray(model.tables.lhs)
                trainer = "pytorch" if batch_size else "gpu"
                rows.append(
                    {"task": name, "trainer": trainer, "epochs": epochs, "batch": batch_size, "loop_s": seconds}
                )
                calls.append((task, bench.data, symbols, table))
    for row, score in zip(rows, in_processes(score_vectors, calls), strict=True):
        # Not "holds", which would fail the run: most of these trials are meant to fall short.
        row |= {"score": round(score, 4), "reaches_floor": score >= TASKS[row["task"]].floor}
    for name in BATCH_SIZES:
        full = [
            row
            for row in rows
            if (row["task"], row["trainer"], row["epochs"]) == (name, "pytorch", TASKS[name].settings["epoch"])
        ]
        best = min(full, key=lambda row: (not row["reaches_floor"], row["loop_s"]))
        arguments = name, bench.data, best["batch"], bench.threads, bench.scratch / "pytorch"
        best["command_s"] = timed(sys.executable, "-m", __name__, *arguments).seconds
    yield from rows


def _whole_command(name: str, data: str, batch_size: str, threads: str, path: str) -> None:
    """The baseline from text to saved files, with embedgpu's own reader and writer."""
    dictionary, corpus = _read(name, Path(data), int(threads))
    model = ModelData.untrained(Settings(**TASKS[name].settings, thread=int(threads)), dictionary)
    baseline = Baseline(model, corpus)
    baseline.train(int(batch_size))
    model.tables.lhs[:] = baseline.bags.weight.cpu().numpy()
    files.save(model, files.with_tsv(path))


if __name__ == "__main__":
    _whole_command(*sys.argv[1:])
