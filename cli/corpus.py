"""What `classify` and `embed` share: loading their models, and a pass over a corpus with a bar and with ranks."""

import contextlib
import dataclasses
import functools
import importlib
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import embedgpu
from embedgpu.backends.choice import require_device
from embedgpu.cli.flags import Arguments
from embedgpu.config.settings import Flags
from embedgpu.curation.jobs import Job
from embedgpu.curation.passes import Pass
from embedgpu.curation.receipts import fingerprint
from embedgpu.curation.running import Advance, Runner, own_share
from embedgpu.curation.summary import FAILED, Counts
from embedgpu.distributed.group import Group
from embedgpu.errors import DataError
from embedgpu.formats import files
from embedgpu.prediction.predictor import Predictor
from embedgpu.system.threads import available_cores, in_background
from embedgpu.tabular.opening import format_named
from embedgpu.training.bar import can_show_bar

_WITHOUT_EFFECT_ON_RESULTS = {"output", "model", "json", "thread", "device", "mmap", "distributed", "verbose", "debug"}


class LoadedModel(NamedTuple):
    predictor: Predictor
    identity: object  # What tells it from any other, or None if it is known neither by its content nor by its file.


def _load(path: str, arguments: Arguments[Any], group: Group) -> LoadedModel:
    settings = {"thread": max(1, available_cores() // group.neighbours), "mmap": False, **arguments.settings}
    settings.pop("model", None)
    file = fingerprint(path)
    model = files.load(path, settings).model
    content, tokenizer = file if model.checksum is None else model.checksum, model.dictionary.spelling.tokenizer
    identity = None if content is None else (content, tokenizer.definition if tokenizer else b"")
    return LoadedModel(Predictor(model, group.local_rank), identity)


def load_models(
    paths: Sequence[str], by_model: Sequence[Arguments[Any]], jobs: list[Job], group: Group
) -> list[LoadedModel]:
    """Reading them needs no GIL, so meanwhile CUDA starts and Python imports what the tables will need."""
    loading = [in_background(functools.partial(_load, *pair, group)) for pair in zip(paths, by_model, strict=True)]
    if format_named(jobs[0].path):
        importlib.import_module("embedgpu.curation.tables")
    require_device(Flags(**by_model[0].given), group.local_rank)
    return [each.result() for each in loading]


def task_of(models: Sequence[LoadedModel], by_model: Sequence[Arguments[Any]], apart_from: Collection[str] = ()) -> Any:
    """All that decides a result beside its input, for a `Receipt`."""
    if any(model.identity is None for model in models):
        return None
    task: list[object] = [embedgpu.__version__]
    for model, arguments in zip(models, by_model, strict=True):
        flags = arguments.given | dataclasses.asdict(arguments.own)
        decisive = sorted(flags.keys() - _WITHOUT_EFFECT_ON_RESULTS - set(apart_from))
        task += [model.identity, [(name, flags[name]) for name in decisive]]
    return task


@contextlib.contextmanager
def _progress(jobs: list[Job], title: str, is_wanted: bool) -> Iterator[Advance]:
    """It counts the bytes on the disk. A pipe has no known size."""
    if not (is_wanted and can_show_bar()):
        yield lambda size, files: None
        return
    from tqdm import tqdm

    lock, done = threading.Lock(), 0

    def advance(size: int, files: int) -> None:
        nonlocal done
        with lock:
            done += files
            bar.set_postfix_str(f"{done:,} of {len(jobs):,} files" if len(jobs) > 1 else "", refresh=False)
            bar.update(size)

    total = sum(job.size for job in jobs) or None
    with tqdm(desc=title, total=total, unit="B", unit_scale=True, dynamic_ncols=True, leave=False) as bar:
        yield advance


def run_pass(work: Pass, jobs: list[Job], task: object, group: Group, title: str = "") -> Counts:
    """The ranks share out the jobs, and all get the counts of all. The bar shows the leader's share."""
    mine = own_share(jobs, group.share)
    shows_bar = group.leads and bool(jobs[0].outputs[0] or not sys.stdout.isatty())
    with _progress(mine, title, shows_bar) as advance:
        counts = Runner(work, task, goes_on=len(jobs) > 1, advance=advance).run(mine)
    return sum(group.gather(counts), Counts())


def require_no_failure(counts: Counts, jobs: list[Job], consequence: str = "") -> None:
    if counts[FAILED]:
        failed = f"{counts[FAILED]:,} of {len(jobs):,} files failed{consequence}"
        raise DataError(f"{failed}. Mend or remove them, and run the same command again.")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
