"""`supervised` with a softmax over many labels: beside PyTorch on the GPU, and beside fastText as whole commands."""

import importlib.util
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import embedgpu
from benchmarks.fasttext import whole_commands
from benchmarks.harness import Bench, Row, seconds_of
from embedgpu.config.fasttext import settings_for
from embedgpu.config.settings import make_settings
from embedgpu.core.corpus import Corpus
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.model_data import ModelData
from embedgpu.core.symbols import pack_strings
from embedgpu.training.examples import Examples
from embedgpu.training.fit import fit
from embedgpu.training.observer import Observer, Progress

LABEL_COUNTS = (200, 2000, 15_000, 300_000, 1_000_000)
_DIM, _WORDS, _LENGTH, _LINES = 100, 100_000, 10, 2_000_000
_BATCH_SIZES = (1024, 4096, 16_384)
_MOST_PYTORCH_SCORES = 1 << 32
_FEW_LABELS, _FEW_LINES = 2000, 200_000


def generated_lines(labels: int) -> np.ndarray:
    """Each row has a line's words, which follow Zipf's law, and then its label."""
    generator = np.random.default_rng(0)
    words = (_WORDS ** generator.random((_LINES, _LENGTH))).astype(np.int32) - 1
    return np.column_stack([words, _WORDS + generator.integers(labels, size=_LINES, dtype=np.int32)])


def generated_corpus(lines: np.ndarray, labels: int) -> tuple[Dictionary, Corpus]:
    counts, unweighted = np.bincount(lines.ravel(), minlength=_WORDS + labels), np.empty(0, np.float32)
    dictionary = Dictionary(pack_strings(b"%d" % row for row in range(len(counts))), counts, _WORDS, lines.size)
    bag_starts = np.append(0, np.cumsum(np.tile([_LENGTH, 1], _LINES)))
    return dictionary, Corpus(lines.ravel(), unweighted, bag_starts, 2 * np.arange(_LINES + 1), unweighted)


class Pace(Observer):
    """The speed in the second half of the run, by when it has reached its full width."""

    def __init__(self) -> None:
        self._marks: list[Progress] = []

    def advanced(self, progress: Progress) -> None:
        self._marks.append(progress)

    def examples_per_second(self) -> float:
        last = self._marks[-1]
        first = next(mark for mark in reversed(self._marks) if mark.seconds <= last.seconds / 2)
        return (last.done - first.done) / (last.seconds - first.seconds)


def _ours(lines: np.ndarray, labels: int, device: str, threads: int) -> float:
    options = {"dim": _DIM, "epoch": 100, "max_train_time": 1 + labels // 250_000, "device": device, "thread": threads}
    dictionary, corpus = generated_corpus(lines, labels)
    model = ModelData.untrained(make_settings(settings_for("supervised", options)), dictionary)
    with Examples(corpus) as examples:
        fit(model, examples, pace := Pace(), print)
    return pace.examples_per_second()


def _pytorch(lines: np.ndarray, labels: int, batch: int) -> float:
    """The same step: bfloat16 products of padded sizes, gradients by hand, sparse updates, and one CUDA graph."""
    import torch

    data, width, padded = torch.from_numpy(lines).cuda().long(), -(-_DIM // 16) * 16, -(-labels // 16) * 16
    words, outputs = torch.rand(_WORDS, width, device="cuda") / _DIM, torch.zeros(padded, width, device="cuda")
    minus_one, rate = torch.full((batch, 1), -1, dtype=torch.bfloat16, device="cuda"), 0.1 / batch

    def step() -> None:
        drawn = data[torch.randint(_LINES, (batch,), device="cuda")]
        hidden = torch.nn.functional.embedding_bag(drawn[:, :-1], words, mode="mean").bfloat16()
        rounded = outputs.bfloat16()
        pulls = (hidden @ rounded.T).softmax(1).scatter_add_(1, drawn[:, -1:] - _WORDS, minus_one)
        gradients = (pulls @ rounded).float().repeat_interleave(_LENGTH, 0)
        outputs.add_(pulls.T @ hidden, alpha=-rate)
        words.index_add_(0, drawn[:, :-1].flatten(), gradients, alpha=-rate / _LENGTH)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    steps = max(3, min(200, 10**10 // (batch * labels)))

    def replay() -> None:
        for _ in range(steps):
            graph.replay()
        torch.cuda.synchronize()

    return steps * batch / seconds_of(replay)


def speed(bench: Bench) -> Iterator[Row]:
    """PyTorch gets its fastest batch size, whatever that would do to its model."""
    for labels in LABEL_COUNTS:
        lines = generated_lines(labels)
        for device in bench.devices:
            yield {"labels": labels, "trainer": device, "examples_per_s": _ours(lines, labels, device, bench.threads)}
        if "gpu" in bench.devices and importlib.util.find_spec("torch"):
            batches = [batch for batch in _BATCH_SIZES if batch * labels <= _MOST_PYTORCH_SCORES]
            speeds = {batch: _pytorch(lines, labels, batch) for batch in batches}
            yield {"labels": labels, "trainer": "pytorch", "examples_per_s": max(speeds.values()), "batches": speeds}


def fb15k(bench: Bench) -> Iterator[Row]:
    """All its 14,951 labels, with fastText's defaults. fastText itself needs far too long, and is left out."""
    folder = bench.data / "fb15k"
    for device in bench.devices:
        for row, path in whole_commands(bench, "supervised", folder / "train.txt", {}, [device], peer=False):
            metrics = embedgpu.load(path).evaluate(folder / "test.txt", k=10)
            yield row | {"recall@10": metrics.recall_at_k}


def _with_frequent_labels(bench: Bench) -> tuple[Path, Path]:
    train, test = ((bench.data / "fb15k" / name).read_bytes().splitlines() for name in ("train.txt", "test.txt"))
    kept = dict(Counter(line.split()[-1] for line in train).most_common(_FEW_LABELS))
    paths = bench.scratch / "train.txt", bench.scratch / "test.txt"
    for path, lines in zip(paths, (train, test), strict=True):
        path.write_bytes(b"".join([line + b"\n" for line in lines if line.split()[-1] in kept][:_FEW_LINES]))
    return paths


def two_thousand_labels(bench: Bench) -> Iterator[Row]:
    """Lines of `fb15k` that have one of its most frequent labels."""
    train, test = _with_frequent_labels(bench)
    for row, path in whole_commands(bench, "supervised", train, {}, bench.devices):
        yield row | {"recall@10": embedgpu.load(path).evaluate(test, k=10).recall_at_k}
