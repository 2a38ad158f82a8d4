"""A tuned classifier as it is deployed: its speed, its size, its probabilities, and its first answer."""

import functools
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import embedgpu
import embedgpu.fasttext
from benchmarks.classify import HAS_PEER, classifying, microseconds, their_predict, written
from benchmarks.harness import EMBEDGPU, Bench, Row, seconds_of, timed
from benchmarks.tuning import labelled, tuned

_SETS = "clinc150", "cooking"
_LIST_SIZES = 2, 5, 20
_BINS = 15
_BULK_BYTES = {"cpu": 3_000_000, "gpu": 200_000_000}  # On the CPU, for each thread.
_SPELLED = {"ngrams": 2, "minn": 2, "maxn": 5, "bucket": 200_000, "dim": 128}  # As `tune` chooses for short texts.
_BULK: list[tuple[str, str, Any, dict[str, Any]]] = [
    ("clinc150", "tuned", embedgpu.train, _SPELLED),
    ("cooking", "tuned", embedgpu.train, _SPELLED),
    ("langid75", "tuned", embedgpu.train, _SPELLED),
    ("wisesight_thai", "tuned", embedgpu.train, _SPELLED),
    ("ag_news_subset", "words alone", embedgpu.train, {}),
    ("ag_news_subset", "filter", embedgpu.supervised, {"word_ngrams": 2, "bucket": 200_000}),
]


def _calibration_error(chances: np.ndarray, are_true: np.ndarray) -> float:
    """The mean gap between a probability and how often it comes true, in bins of equal width."""
    bins = np.minimum((chances * _BINS).astype(int), _BINS - 1)
    return round(float(np.abs(np.bincount(bins, chances - are_true)).sum() / len(chances)), 4)


def _quality(model: embedgpu.Model, path: Path, texts: list[str], labels: list[list[str]]) -> Row:
    model.save(path)
    model = embedgpu.load(path)
    chances, rows = model.predict_proba(texts), np.arange(len(texts))
    truth = np.array([np.isin(model.labels, true) for true in labels])
    best, likely = chances.argmax(axis=1), chances > 1 / _BINS
    return {
        "mb": round(path.stat().st_size / 1e6, 2),
        "accuracy": round(truth[rows, model.predict(texts, k=1).indices[:, 0]].mean(), 4),
        "ece_of_best": _calibration_error(chances[rows, best], truth[rows, best]),
        "ece_of_likely": _calibration_error(chances[likely], truth[likely]),
    }


def _first_prediction(path: Path, text: str) -> Row:
    """Whole processes on two cores, each with an empty cache, and then with the one that `compile` fills."""
    cores = functools.partial(os.sched_setaffinity, 0, sorted(os.sched_getaffinity(0))[:2])
    in_python = sys.executable, "-c", f"import embedgpu; embedgpu.load({str(path)!r}).predict({text!r})"

    def seconds(command: tuple[Any, ...], cache: str) -> float:
        return timed(*command, env={"NUMBA_CACHE_DIR": cache}, preexec_fn=cores, input=text.encode()).seconds

    def cold(*command: Any) -> float:
        with tempfile.TemporaryDirectory() as cache:
            return seconds(command, cache)

    row = {"cold_s": median(cold(*in_python) for _ in range(3)), "cold_command_s": cold(*EMBEDGPU, "predict", path)}
    with tempfile.TemporaryDirectory() as cache:
        row |= {"compile_s": seconds((*EMBEDGPU, "compile", path), cache), "warm_s": seconds(in_python, cache)}
    return {name: round(value, 2) for name, value in row.items()}


def _calls(model: embedgpu.Model, plain: embedgpu.Model, texts: list[str]) -> Row:
    """Microseconds for each text."""
    ask, ask_plain = (functools.partial(each.predict, k=1, device="cpu") for each in (model, plain))
    ask_proba = functools.partial(model.predict_proba, device="cpu")
    row = microseconds({"one_us": ask, "without_tokenizer_us": ask_plain, "proba_us": ask_proba}, texts)
    for size in _LIST_SIZES:
        lists = [texts[start : start + size] for start in range(0, len(texts) - size, size)]
        row[f"in_lists_of_{size}_us"] = round(microseconds({"list": ask}, lists)["list"] / size, 2)
    return row


def tuned_models(bench: Bench) -> Iterator[Row]:
    for name in bench.sets or _SETS:
        folder, running = bench.data / name, {"device": bench.devices[-1], "thread": bench.threads}
        texts, labels = labelled(folder / "test.txt")
        model, row = tuned(folder, **running)
        yield {"data": name} | row
        plain = embedgpu.train(folder / "train.txt", **row["settings"] | running | {"tokenizer": "space", "epoch": 0})
        yield {"data": name} | _calls(model, plain, texts)
        for kind, each in (("tuned", model), ("quantised", embedgpu.quantize(model))):
            path = bench.scratch / f"{kind}.safetensors"
            yield (
                {"data": name, "model": kind} | _quality(each, path, texts, labels) | _first_prediction(path, texts[0])
            )


def short_texts(bench: Bench) -> Iterator[Row]:
    """`supervised -wordNgrams 2` beside fastText's module, with few labels and with many."""
    texts, path = labelled(bench.data / "clinc150" / "train.txt")[0], bench.scratch / "model.bin"
    for name in ("ag_news_subset", "clinc150", "cooking"):
        model = embedgpu.supervised(bench.data / name / "train.txt", word_ngrams=2, device="cpu", progress=False)
        model.save(path)
        ways: dict[str, Any] = {"model_us": functools.partial(embedgpu.load(path).predict, k=1)}
        ways["module_us"] = embedgpu.fasttext.load_model(path).predict
        peer = {"fasttext_us": their_predict(path)} if HAS_PEER else {}
        yield {"data": name, "labels": len(model.labels)} | microseconds(ways | peer, texts)


def _megabytes_per_second(bench: Bench, model: embedgpu.Model, path: Path) -> int:
    classify = classifying(model, path, bench.scratch / "out", bench.threads)
    classify()
    return round(path.stat().st_size / seconds_of(classify) / 1e6)


def tokenizers(bench: Bench) -> Iterator[Row]:
    """`classify` on a data set's texts, repeated, by untrained models that differ only in their tokenizer."""
    for name, kind, train, settings in _BULK:
        if not bench.chosen([name]):
            continue
        data = bench.data / name / "train.txt"
        text = "".join(f"{each}\n" for each in labelled(data)[0]).encode()
        for device in bench.devices:
            size = _BULK_BYTES[device] * (bench.threads if device == "cpu" else 1)
            path, row = written(bench.scratch / "lines.txt", text, math.ceil(size / len(text))), {}
            for tokenizer in ("space", "words", "sentencepiece"):
                model = train(data, tokenizer=tokenizer, epoch=0, device=device, thread=bench.threads, **settings)
                row[tokenizer] = _megabytes_per_second(bench, model, path)
            yield {"data": name, "model": kind, "device": device} | row
