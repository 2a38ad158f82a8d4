"""fastText's objectives beside the real fastText, if it is installed; and subwords on Thai."""

import importlib.util
import json
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import embedgpu
from benchmarks import zipf
from benchmarks.harness import EMBEDGPU, Bench, LoopTimer, Row, Run, timed
from benchmarks.quality import SEEDS
from benchmarks.referee import word_similarities
from embedgpu.config.fasttext import command_specs
from embedgpu.evaluation.evaluator import Conditions
from embedgpu.evaluation.setup import measure_as_fasttext

_TOLERANCE = 0.01
_WORD_FLOORS = (0.62, 0.26)  # WordSim-353 and SimLex-999.
_THAI_FLOOR = 0.69
_PEER = """
import json, sys, fasttext
objective, data, path, options = sys.argv[1:]
train = fasttext.train_supervised if objective == "supervised" else fasttext.train_unsupervised
train(data, **json.loads(options), **({} if objective == "supervised" else {"model": objective})).save_model(path)
"""


class Job(NamedTuple):
    name: str
    folder: str
    options: dict[str, Any]
    reference: float = 0  # fastText's P@1, with two threads.
    objective: str = "supervised"


_BIGRAMS = {"epoch": 25, "word_ngrams": 2, "bucket": 200_000, "dim": 50}
_THAI = {"lr": 0.5, "epoch": 10, "dim": 50}
JOBS = (
    Job("ag_news", "ag_news_subset", {"dim": 10, "lr": 0.25, "word_ngrams": 2, "epoch": 5}, 0.892),
    Job("cooking", "cooking", _BIGRAMS | {"lr": 1.0}, 0.604),
    Job("cooking_ova", "cooking", _BIGRAMS | {"lr": 0.5, "loss": "ova"}, 0.605),
    Job("clinc150", "clinc150", _BIGRAMS | {"lr": 1.0}, 0.901),
    Job("thai_words", "wisesight_thai", _THAI, 0.562),
    Job("thai_ngrams", "wisesight_thai", _THAI | {"minn": 2, "maxn": 5, "bucket": 500_000}, 0.709),
    Job("skipgram", "wiki_docs", {"epoch": 5}, objective="skipgram"),
)
# Chosen on the validation set and on 4,000 held-out training lines.
_THAI_TRAINING: dict[str, Any] = {
    "similarity": "dot",
    "dim": 16,
    "margin": 0.3,
    "max_neg_samples": 1,
    "neg_search_limit": 100,
}
THAI_SUBWORDS: dict[str, dict[str, Any]] = {
    "character n-grams": {"minn": 1, "maxn": 6, "bucket": 1_000_000, "dropout_lhs": 0.7, "epoch": 80, "lr": 0.005},
    "sentencepiece": {"tokenizer": "sentencepiece", "vocab_size": 4000, "ngrams": 2, "dropout_lhs": 0.3, "epoch": 20},
}


def _scores(job: Job, model: embedgpu.Model, data: Path) -> list[float]:
    """P@1 follows fastText's own rule, as the floors do: a text without a known word gets the usual label."""
    if job.objective != "supervised":
        return word_similarities(data, model)
    return [measure_as_fasttext(model.predictor, data / job.folder / "test.txt", Conditions(k=1)).precision()]


def ours(job: Job, data: Path, device: str, seeds: tuple[int, ...] = SEEDS, **more: Any) -> Row:
    timer, scores, seconds = LoopTimer(), [], []
    for seed in seeds:
        train = getattr(embedgpu, job.objective)
        model = train(data / job.folder / "train.txt", **job.options, device=device, seed=seed, **more)
        scores.append(_scores(job, model, data))
        seconds.append(timer.seconds)
    medians = [round(median(each), 4) for each in zip(*scores, strict=True)]
    floors = [job.reference - _TOLERANCE] if job.objective == "supervised" else _WORD_FLOORS
    holds = all(score >= floor for score, floor in zip(medians, floors, strict=True))
    return {"job": job.name, "trainer": device, "loop_s": median(seconds), "scores": medians, "holds": holds}


def _peer(bench: Bench, job: Job, data: Path) -> Iterator[Row]:
    """Its loop's time follows from the speed that it prints."""
    if not importlib.util.find_spec("fasttext"):
        return
    specs, path = command_specs(job.objective), bench.scratch / "peer.bin"
    options = {specs[name].flag: value for name, value in job.options.items()} | {"thread": bench.threads, "verbose": 2}
    run = timed(sys.executable, "-c", _PEER, job.objective, data / job.folder / "train.txt", path, json.dumps(options))
    model, speed = embedgpu.load(path), bench.threads * float(re.findall(r"words/sec/thread: *(\d+)", run.log)[-1])
    seconds = model.predictor.model.dictionary.token_count * model.settings["epoch"] / speed
    yield {"job": job.name, "trainer": "fasttext", "loop_s": seconds, "scores": _scores(job, model, data)}


def whole_commands(
    bench: Bench, objective: str, text: Path, options: Row, devices: Sequence[str], peer: bool = True, cores: int = 0,
    runs: int = 3,
) -> Iterator[tuple[Row, Path]]:  # fmt: skip
    """A row for each trainer, and its model. Ours is the median of its runs, of which the first may compile.

    With `cores`, the commands can use only so many.
    """
    specs, model, threads = command_specs(objective), bench.scratch / "model.bin", cores or bench.threads
    by_flag = {specs[name].flag: value for name, value in options.items()} | {"thread": threads}
    flags = [word for flag, value in by_flag.items() for word in (f"-{flag}", value)]
    on_cores = "taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:threads]))
    row = {"objective": objective, "bytes": text.stat().st_size, "cores": threads}

    def fresh(*command: object) -> Run:
        for old in bench.scratch.glob("model.*"):
            old.unlink()
        os.sync()  # So that no run waits for another's files.
        return timed(*on_cores, *command)

    for device in devices:
        command = *EMBEDGPU, objective, "-input", text, "-output", model.with_suffix(""), "-device", device
        run = sorted(fresh(*command, *flags, "-verbose", 3) for _ in range(runs))[runs // 2]
        phases = {name: float(seconds) for name, seconds in re.findall(r"([a-z][a-z ]+): ([\d.]+) s$", run.log, re.M)}
        yield row | {"trainer": device, "command_s": run.seconds, "loop": run.loop, "phases": phases}, model
    if peer and importlib.util.find_spec("fasttext"):
        run = fresh(sys.executable, "-c", _PEER, objective, text, model, json.dumps(by_flag))
        yield row | {"trainer": "fasttext", "command_s": run.seconds}, model


def quality(bench: Bench) -> Iterator[Row]:
    for job in JOBS:
        for device in bench.devices:
            yield ours(job, bench.data, device, thread=bench.threads)


def speed(bench: Bench) -> Iterator[Row]:
    """Single runs of every job, and of `supervised` with its defaults on 100M generated tokens with 100 labels."""
    (folder := bench.scratch / "zipf").mkdir()
    zipf.write(folder / "train.txt", 100_000_000, 40, 1_000_000, bench.threads)
    (folder / "test.txt").write_bytes(zipf.lines(2**40, 10_000, 40, 1_000_000).tobytes())
    for job, data in (*((job, bench.data) for job in JOBS), (Job("100M tokens", "zipf", {}), bench.scratch)):
        for device in bench.devices:
            row = ours(job, data, device, SEEDS[:1], thread=bench.threads)
            yield {name: value for name, value in row.items() if name != "holds"}
        yield from _peer(bench, job, data)


def subwords(bench: Bench) -> Iterator[Row]:
    folder = bench.data / "wisesight_thai"
    for name, keywords in THAI_SUBWORDS.items():
        for device in bench.devices:
            scores, seconds = [], []
            for seed in SEEDS:
                start = time.perf_counter()
                model = embedgpu.train(folder / "train.txt", **_THAI_TRAINING | keywords, device=device, seed=seed)
                seconds.append(time.perf_counter() - start)
                scores.append(round(model.evaluate(folder / "test.txt", device="cpu").hit_at_1, 4))
            row = {"subwords": name, "device": device, "train_s": median(seconds), "scores": scores}
            yield row | {"hit@1": median(scores), "holds": median(scores) >= _THAI_FLOOR}
