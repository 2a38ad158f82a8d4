"""The sweep's suites. A way of training holds if no setting falls short of its peer, and the mean does not either."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import embedgpu
from benchmarks.harness import EMBEDGPU, Bench, Row, in_processes, timed
from benchmarks.quality import SEEDS
from benchmarks.sweep.setting import Setting, recorded

TOLERANCE = 0.02
# Given a setting, a seed, the training file, a folder and keywords, it returns the model's file.
Trainer = Callable[[Setting, int, Path, Path, Row], Path]


def train_here(setting: Setting, seed: int, text: Path, folder: Path, keywords: Row) -> Path:
    logging.getLogger("embedgpu").setLevel(logging.ERROR)
    model = folder / "model.safetensors"
    with suppress(embedgpu.DivergenceError):
        getattr(embedgpu, setting.command)(text, **setting.keywords | keywords, seed=seed).save(model)
    return model


def _train_on_ranks(setting: Setting, seed: int, text: Path, folder: Path, keywords: Row) -> Path:
    files = "-input", text, "-output", folder / "model"
    own = "-distributed", "mpi", "-device", keywords["device"], "-seed", seed
    timed("mpiexec", "-n", keywords["ranks"], *EMBEDGPU, setting.command, *files, *setting.flags.split(), *own)
    return folder / "model.bin"


def score_once(data: Path, train: Trainer, setting: Setting, seed: int, keywords: Row) -> float:
    with TemporaryDirectory() as folder:
        model = train(setting, seed, data / setting.data / "train.txt", Path(folder), keywords)
        return round(setting.score(data, model), 4)


def sweep_with(
    bench: Bench, settings: Sequence[Setting], train: Trainer = train_here, seeds: Sequence[int] = SEEDS, **way: Any
) -> Iterator[Row]:
    """A row for each setting, and one for them all.

    Each of a run's threads gets a core, since how many really overlap is part of what is tested.
    """
    calls = [(bench.data, train, setting, seed, way) for setting in settings for seed in seeds]
    scores, gaps = in_processes(score_once, calls, max(1, bench.threads // way.get("thread", bench.threads))), []
    for setting in settings:
        own = list(islice(scores, len(seeds)))
        gaps.append(gap := round(mean(own) - setting.peer, 4))
        yield way | setting._asdict() | {"scores": own, "gap": gap, "holds": gap >= -TOLERANCE}
    summary = {"settings": len(gaps), "short": sum(gap < -TOLERANCE for gap in gaps), "worst": min(gaps)}
    yield way | summary | {"mean": mean(gaps), "holds": mean(gaps) >= 0}


def hogwild(bench: Bench) -> Iterator[Row]:
    for device in bench.devices:
        for threads in sorted({2, bench.threads}) if device == "cpu" else [1]:
            yield from sweep_with(bench, recorded(), device=device, thread=threads)


def deterministic(bench: Bench) -> Iterator[Row]:
    """The thread count does not change the result, and single threads use the cores best."""
    for device in bench.devices:
        yield from sweep_with(bench, recorded(), device=device, thread=1, deterministic=True)


def ranks(bench: Bench) -> Iterator[Row]:
    """The settings that stale updates endanger most, on two ranks: a rare class, and hundreds of negatives."""
    settings = [each for each in recorded() if each.data == "ag_news_rare" or "-neg 500" in each.flags]
    for device in bench.devices:
        yield from islice(sweep_with(bench, settings, _train_on_ranks, device=device, ranks=2), len(settings))
