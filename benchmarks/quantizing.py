"""What `quantize` costs in time and in accuracy."""

import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import embedgpu
from benchmarks.harness import EMBEDGPU, Bench, Row, seconds_of, timed
from benchmarks.tuning import labelled, tuned
from embedgpu.config.fasttext import FASTTEXT_QUANTIZING

_SETS = "clinc150", "cooking", "ag_news_subset", "bibtex", "wisesight_thai"
_SIZES = "", "2M", "1M"
_TOLERANCE = 0.01
_PEER = """
import json, sys, fasttext
model = fasttext.load_model(sys.argv[1] + ".bin")
model.quantize(**json.loads(sys.argv[2]), verbose=1)
model.save_model(sys.argv[1] + ".ftz")
"""
_COOKING = {"lr": 1, "epoch": 25, "word_ngrams": 2}
_RETRAINED = {"cutoff": 50_000, "retrain": True, "qnorm": True}
_JOBS: list[tuple[str, dict[str, Any], dict[str, Any]]] = [
    ("cooking", _COOKING, {}),
    ("cooking", _COOKING, _RETRAINED | {"qout": True}),
    ("langid75", {"dim": 16, "minn": 2, "maxn": 4, "loss": "hs", "lr": 0.5}, _RETRAINED),
    ("ag_news_subset", {"dim": 50, "word_ngrams": 2, "lr": 0.5}, {"cutoff": 20_000, "dsub": 5}),
]


def _call_seconds(model: embedgpu.Model, text: str, keywords: Row) -> float:
    return round(
        seconds_of(lambda: embedgpu.quantize(model, text, **FASTTEXT_QUANTIZING | keywords, progress=False)), 2
    )


def beside_fasttext(bench: Bench) -> Iterator[Row]:
    """Whole commands on the same `.bin`, and ours also as a call. fastText scores both files."""
    import fasttext

    model, result = bench.scratch / "model", bench.scratch / "model.ftz"
    for name, training, options in _JOBS:
        text, test = (str(bench.data / name / part) for part in ("train.txt", "test.txt"))
        trained = embedgpu.supervised(text, output=model, **training)
        flags = [word for flag, value in options.items() for word in (f"-{flag}", value) if word is not True]
        own = *EMBEDGPU, "quantize", "-input", text, "-output", model, *flags, "-thread", bench.threads, "-device"
        theirs = sys.executable, "-c", _PEER, model, json.dumps(options | {"input": text, "thread": bench.threads})
        floor = None
        for maker, command in {"fastText": theirs, **{device: (*own, device) for device in bench.devices}}.items():
            result.unlink(missing_ok=True)
            running = {"device": maker, "thread": bench.threads}
            as_call: Row = {"call_s": _call_seconds(trained, text, options | running)} if maker in bench.devices else {}
            seconds = round(timed(*command).seconds, 2)
            score = round(fasttext.load_model(str(result)).test(test)[1], 4)
            floor = floor or score - _TOLERANCE
            row = {"data": name, "flags": options, "maker": maker, "seconds": seconds, "bytes": result.stat().st_size}
            yield row | as_call | {"precision@1": score, "holds": score >= floor}


def of_tuned_models(bench: Bench) -> Iterator[Row]:
    """Without settings, and within some sizes. `same` is the share of the test texts that keep their best label."""
    path = bench.scratch / "model.safetensors"
    for name in bench.sets or _SETS:
        texts, labels = labelled(bench.data / name / "test.txt")
        whole = tuned(bench.data / name, device=bench.devices[-1], thread=bench.threads)[0]
        before = whole.predict(texts, k=1).labels[:, 0]
        for size in (None, *_SIZES):
            start = time.perf_counter()
            model = whole if size is None else embedgpu.quantize(whole, size=size)
            row: Row = {"data": name, "size": "whole" if size is None else size or "no settings"}
            row["seconds"] = round(time.perf_counter() - start, 1)
            model.save(path)
            best = model.predict(texts, k=1).labels[:, 0]
            accuracy = np.mean([label in true for label, true in zip(best, labels, strict=True)])
            row["mb"] = round(path.stat().st_size / 1e6, 2)
            yield row | {"precision@1": round(accuracy, 4), "same": round(np.mean(best == before), 4)}
