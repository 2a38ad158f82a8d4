"""The sweep's suites. A way of training holds if no setting falls short of its peer, and the mean does not either."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import mean
from typing import Any

import embedgpu
from benchmarks.harness import EMBEDGPU, Bench, Row, in_processes, timed
from benchmarks.quality import SEEDS
from benchmarks.sweep.derived import derive
from benchmarks.sweep.setting import Setting, recorded

TOLERANCE = 0.02
Run = tuple[Setting, int, Path]  # With its seed and its model.


def _runs(bench: Bench, settings: Sequence[Setting], seeds: Sequence[int], suffix: str) -> list[Run]:
    derive(bench.data)
    return [(each, seed, bench.scratch / f"{i}-{seed}{suffix}") for i, each in enumerate(settings) for seed in seeds]


def _train(setting: Setting, seed: int, model: Path, data: Path, keywords: dict[str, Any]) -> None:
    logging.getLogger("embedgpu").setLevel(logging.ERROR)
    with suppress(embedgpu.DivergenceError):
        train = getattr(embedgpu, setting.command)
        train(data / setting.data / "train.txt", **setting.keywords | keywords, seed=seed).save(model)


def _compare(bench: Bench, way: Row, runs: list[Run]) -> Iterator[Row]:
    """A row for each setting, and one for them all."""
    scores: dict[Setting, list[float]] = {}
    calls = [(setting, bench.data, model) for setting, _, model in runs]
    for (setting, _, model), score in zip(runs, in_processes(Setting.score, calls), strict=True):
        scores.setdefault(setting, []).append(round(score, 4))
        model.unlink(missing_ok=True)
    gaps = [mean(own) - setting.peer for setting, own in scores.items()]
    for (setting, own), gap in zip(scores.items(), gaps, strict=True):
        yield way | setting._asdict() | {"scores": own, "gap": round(gap, 4), "holds": gap >= -TOLERANCE}
    short = sum(gap < -TOLERANCE for gap in gaps)
    yield way | {
        "settings": len(gaps),
        "short": short,
        "worst": min(gaps),
        "mean": mean(gaps),
        "holds": mean(gaps) >= 0,
    }


def sweep_with(bench: Bench, settings: Sequence[Setting], seeds: Sequence[int], **keywords: Any) -> Iterator[Row]:
    """Each of a run's threads gets a core, since how many really overlap is part of what is tested."""
    runs = _runs(bench, settings, seeds, ".safetensors")
    in_processes(_train, [(*run, bench.data, keywords) for run in runs], max(1, bench.threads // keywords["thread"]))
    return _compare(bench, keywords, runs)


def hogwild(bench: Bench) -> Iterator[Row]:
    for device in bench.devices:
        for threads in sorted({2, bench.threads}) if device == "cpu" else [1]:
            yield from sweep_with(bench, recorded(), SEEDS, device=device, thread=threads)


def deterministic(bench: Bench) -> Iterator[Row]:
    """The thread count does not change the result, and single threads use the cores best."""
    for device in bench.devices:
        yield from sweep_with(bench, recorded(), SEEDS, device=device, thread=1, deterministic=True)


def ranks(bench: Bench) -> Iterator[Row]:
    """The settings that stale updates endanger most, on two ranks: a rare class, and hundreds of negatives."""
    settings = [each for each in recorded() if each.data == "ag_news_rare" or "-neg 500" in each.flags]
    for device in bench.devices:
        runs = _runs(bench, settings, SEEDS, ".bin")
        for setting, seed, model in runs:
            files = "-input", bench.data / setting.data / "train.txt", "-output", model.with_suffix("")
            own = "-distributed", "mpi", "-device", device, "-seed", seed
            timed("mpiexec", "-n", 2, *EMBEDGPU, setting.command, *files, *setting.flags.split(), *own)
        yield from _compare(bench, {"device": device, "ranks": 2}, runs)
