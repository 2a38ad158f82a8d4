"""`embedgpu quantize` beside fastText's, as whole commands on the same `.bin`. fastText scores both files.

Ours is also timed as a call in a process that has started already.
"""

import json
import sys
from collections.abc import Iterator
from typing import Any

import embedgpu
from benchmarks.harness import EMBEDGPU, Bench, Row, seconds_of, timed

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
    return round(seconds_of(lambda: embedgpu.quantize(model, text, **keywords, progress=False)), 2)


def beside_fasttext(bench: Bench) -> Iterator[Row]:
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
