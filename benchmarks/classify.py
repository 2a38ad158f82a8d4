"""Classifying beside the real fastText: in bulk, a text at a time, and loading. Only speed is measured here."""

import dataclasses
import functools
import importlib.util
import sys
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

import embedgpu
import embedgpu.fasttext
from benchmarks.harness import EMBEDGPU, WITH_PEAK_MEMORY, Bench, Row, seconds_of, timed
from embedgpu.curation.classifier import Classifier
from embedgpu.curation.jobs import Job
from embedgpu.curation.judge import Judge, Rule
from embedgpu.curation.opening import RecordOptions
from embedgpu.curation.passes import Means
from embedgpu.prediction.pipeline import Team
from embedgpu.system.threads import chunks

HAS_PEER = bool(importlib.util.find_spec("fasttext"))
_CALLS, _ROUNDS = 4500, 9
_SAMPLE_BYTES = 12_000_000  # For one core, on which fastText takes a second a megabyte with the language model.


class Work(NamedTuple):
    name: str
    labels: int
    options: dict[str, Any]
    by_sentence: bool  # Otherwise a line is an article.
    repeats: int
    loss: str = "softmax"


FILTER = Work("filter", 2, {"word_ngrams": 2, "dim": 100}, False, 21)
LANGUAGE = Work("language", 200, {"minn": 2, "maxn": 5, "dim": 256, "bucket": 1_000_000, "min_count": 1000}, True, 4)
TREE = Work("hs", 176, {"minn": 2, "maxn": 4, "dim": 16, "min_count": 1000}, True, 4, "hs")


def _text(bench: Bench, work: Work) -> bytes:
    articles = (bench.data / "wiki_docs" / "train.txt").read_bytes()
    return articles.replace(b"\t", b"\n") if work.by_sentence else articles


def written(path: Path, content: bytes, repeats: int = 1) -> Path:
    with path.open("wb") as file:
        file.writelines([content] * repeats)
    return path


def model_file(bench: Bench, work: Work) -> Path:
    """It is kept in the data folder. An article's number gives its label. A tree takes a softmax's rows."""
    if not (path := bench.data / f"classify_{work.name}.bin").exists():
        articles = (bench.data / "wiki_docs" / "train.txt").read_bytes().splitlines()
        lines = [b"__label__%d %s" % (number % work.labels, article) for number, article in enumerate(articles)]
        data = embedgpu.supervised(lines, epoch=1, thread=bench.threads, **work.options).predictor.model
        embedgpu.Model(data.with_settings(dataclasses.replace(data.settings, loss=work.loss))).save(path)
    return path


def classifying(model: embedgpu.Model, path: Path, output: Path, threads: int) -> Callable[[], object]:
    """What the command does once the model is loaded."""
    classifier = Classifier([Judge(model.predictor, Rule())], RecordOptions())
    return functools.partial(
        classifier.over, Job(str(path), path.stat().st_size, (str(output),)), Means(Team.of(threads))
    )


def _ours(bench: Bench, work: Work, path: Path, device: str, threads: int) -> Row:
    """From the file to the written results, once the model is on the device. The median of three."""
    model = embedgpu.load(model_file(bench, work), mmap=True, device=device, thread=threads)
    classify = classifying(model, path, bench.scratch / "out", threads)
    first = seconds_of(classify, 1)
    return _row(work, path, device, threads, seconds_of(classify)) | {"first_s": first}


def _row(work: Work, path: Path, runner: str, threads: int, seconds: float) -> Row:
    speed = round(path.stat().st_size / seconds / 1e6, 2)
    return {
        "model": work.name,
        "input": path.name,
        "runner": runner,
        "threads": threads,
        "seconds": seconds,
        "mb_per_s": speed,
    }


def _peer(bench: Bench, work: Work, path: Path, processes: int) -> Iterator[Row]:
    if HAS_PEER:
        script = sys.executable, "-m", "benchmarks.fasttext_classify"
        run = timed(*script, model_file(bench, work), path, bench.scratch / "peer", processes)
        yield _row(work, path, "fasttext", processes, float(run.log.split()[-1])) | {"command_s": run.seconds}


def bulk(bench: Bench) -> Iterator[Row]:
    for work in (FILTER, LANGUAGE, TREE):
        path = written(bench.scratch / "lines.txt", _text(bench, work), work.repeats)
        for device in bench.devices:
            yield _ours(bench, work, path, device, bench.threads)
        yield from _peer(bench, work, path, bench.threads)


def one_core(bench: Bench) -> Iterator[Row]:
    """On text that does not repeat."""
    for work in (FILTER, LANGUAGE, TREE):
        text = _text(bench, work)
        path = written(bench.scratch / "sample.txt", text[: text.index(b"\n", _SAMPLE_BYTES) + 1])
        yield _ours(bench, work, path, "cpu", 1)
        yield from _peer(bench, work, path, 1)


def ten_gigabytes(bench: Bench) -> Iterator[Row]:
    """Whole commands. Ours is the second of two runs, since the first may compile a kernel."""
    path = written(bench.scratch / "lines.txt", _text(bench, FILTER), 10 * FILTER.repeats)
    for device in bench.devices:
        command = (
            *EMBEDGPU,
            "classify",
            model_file(bench, FILTER),
            path,
            "-output",
            bench.scratch / "out",
            "-device",
            device,
        )
        _, run = (timed(*WITH_PEAK_MEMORY, *command) for _ in range(2))
        yield _row(FILTER, path, device, bench.threads, run.seconds) | {"peak_bytes": run.peak_bytes}
    yield from _peer(bench, FILTER, path, bench.threads)


def microseconds(predictors: dict[str, Callable[[Any], object]], texts: list[Any]) -> Row:
    """They take turns, so that a busy moment hits both. No text comes twice. The median of the rounds."""
    times: dict[str, list[float]] = {name: [] for name in predictors}
    for some in (texts[part] for part in chunks(len(texts), len(texts) // _ROUNDS)):
        for name, predict in predictors.items():
            times[name].append(seconds_of(functools.partial(deque, map(predict, some), 0), 1) / len(some))
    return {name: round(median(each) * 1e6, 2) for name, each in times.items()}


def their_predict(path: Path) -> Callable[[str], object]:
    """What the module's `predict` does. That itself fails under NumPy 2, in its last step."""
    model = importlib.import_module("fasttext").load_model(str(path))

    def predict(text: str) -> object:
        chances, labels = zip(*model.f.predict(text + "\n", 1, 0.0, "strict"), strict=True)
        return labels, np.asarray(chances)

    return predict


def calls(bench: Bench) -> Iterator[Row]:
    units = {"sentence": _text(bench, LANGUAGE).decode().splitlines()[-10 * _CALLS :]}
    units["document"] = _text(bench, FILTER).decode().splitlines()[:_CALLS]
    for work in (FILTER, LANGUAGE, TREE):
        ours = functools.partial(embedgpu.load(path := model_file(bench, work)).predict, k=1)
        predictors: dict[str, Any] = {"embedgpu_us": ours, "module_us": embedgpu.fasttext.load_model(path).predict}
        predictors |= {"fasttext_us": their_predict(path)} if HAS_PEER else {}
        for unit, texts in units.items():
            yield {"model": work.name, "text": unit} | microseconds(predictors, texts)


def loading(bench: Bench) -> Iterator[Row]:
    """The peak is that of the whole process. The time leaves out Python's start."""
    path = model_file(bench, LANGUAGE)
    for mmap in (False, True):
        script = f"import embedgpu; embedgpu.load({str(path)!r}, mmap={mmap})"
        peak = timed(*WITH_PEAK_MEMORY, sys.executable, "-c", script).peak_bytes / path.stat().st_size
        yield {
            "mmap": mmap,
            "seconds": seconds_of(functools.partial(embedgpu.load, path, mmap=mmap)),
            "peak_per_file": peak,
        }
