"""`embedgpu classify`: which files to do, where their results go, and what the user sees meanwhile."""

import contextlib
import logging
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple

import embedgpu
from embedgpu.backends.choice import require_device
from embedgpu.cli.commands import ClassifyFlags
from embedgpu.cli.flags import Arguments
from embedgpu.cli.training import process_group
from embedgpu.config.settings import Flags
from embedgpu.console.streams import remark
from embedgpu.errors import DataError, OutputError, SettingsError
from embedgpu.inference.embedder import Embedders
from embedgpu.records.base import Fields
from embedgpu.records.classifier import Classifier
from embedgpu.system import atomic
from embedgpu.system.threads import available_cores
from embedgpu.text.parquet import holds_parquet
from embedgpu.text.source import Source, is_plain
from embedgpu.training.bar import can_show_bar

log = logging.getLogger("embedgpu.data")
_THREADS_PER_FILE = 2


class _Job(NamedTuple):
    path: str
    output: str  # Empty for standard output.


def _plan(paths: list[str], output: str, model: str) -> tuple[list[_Job], int]:
    """The files to do, and how many are done already. Every name is checked before any work."""
    paths = [Source.single(path).name for path in paths]
    if len(paths) == 1 and not (output.endswith("/") or (output and Path(output).is_dir())):
        if output:
            atomic.check_output(output, [model, *paths])
        return [_Job(paths[0], output)], 0
    if not output or "-" in paths:
        raise SettingsError("Several inputs need a folder as -output, and a folder needs files as inputs.")
    name, count = Counter(Path(path).name for path in paths).most_common(1)[0]
    if count > 1:
        raise SettingsError(f"{count} inputs are named '{name}', and their results would replace one another.")
    atomic.make_folder(output)
    jobs = [_Job(path, str(Path(output, Path(path).name))) for path in paths]
    for job in jobs:
        atomic.check_output(job.output, [model, job.path])
    pending = [job for job in jobs if not Path(job.output).exists()]
    return pending, len(jobs) - len(pending)


@contextlib.contextmanager
def _progress(jobs: list[_Job], size: int, is_wanted: bool) -> Iterator[Callable[[int, int], None]]:
    """It gives a function that takes more bytes and more files. The text in a compressed file has no known size."""
    if not (is_wanted and can_show_bar()):
        yield lambda size, files: None
        return
    from tqdm import tqdm

    total = size if all(holds_parquet(job.path) or is_plain(job.path) for job in jobs) else None
    lock, done = threading.Lock(), 0

    def advance(size: int, files: int) -> None:
        nonlocal done
        with lock:
            done += files
            bar.set_postfix_str(f"{done} of {len(jobs)} files" if len(jobs) > 1 else "", refresh=False)
            bar.update(size)

    with tqdm(total=total, unit="B", unit_scale=True, dynamic_ncols=True, leave=False) as bar:
        yield advance


def _writing(output: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    return atomic.replacing(output) if output else contextlib.nullcontext(sys.stdout.buffer)


def _classify_all(
    classifier: Classifier, jobs: list[_Job], threads: int, shows_bar: bool, goes_on: bool
) -> Counter[str]:
    """A file is decompressed by one thread, so several run at once. With `goes_on`, one that fails is only counted."""
    size, stop = sum(Source.single(job.path).size for job in jobs), threading.Event()
    at_once = max(1, min(len(jobs), threads // _THREADS_PER_FILE))

    def advance(size: int) -> None:
        if stop.is_set():
            raise CancelledError
        show(size, 0)

    def do(job: _Job) -> Counter[str]:
        try:
            with _writing(job.output) as file:
                tally = classifier.classify(*job, file, advance, threads // at_once, size)
        except (DataError, OutputError) as error:
            if not goes_on:
                raise
            log.warning(str(error))
            return Counter(failed=1)
        show(0, 1)
        return Counter(files=1, records=tally.records, written=tally.written, bad=tally.bad)

    with _progress(jobs, size, shows_bar) as show, ThreadPoolExecutor(at_once) as pool:
        try:
            return sum(map(do, jobs) if at_once == 1 else pool.map(do, jobs), Counter())
        finally:
            stop.set()  # After an interrupt, the files under way remove what they have written.
            pool.shutdown(cancel_futures=True)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _summary(counts: Counter[str], skipped: int, filters: bool) -> str:
    text = f"Classified {_counted(counts['records'], 'record')}" + f" in {counts['files']:,} files" * (
        counts["files"] > 1
    )
    text += f", and kept {counts['written']:,}." if filters else "."
    if counts["bad"]:
        text += f" {_counted(counts['bad'], 'bad record')} {'did not pass' if filters else 'got no label'}."
    return text + f" Skipped {_counted(skipped, 'file')}, done before." * bool(skipped)


def run_classify(arguments: Arguments[ClassifyFlags]) -> None:
    own, flags, (path, *inputs) = arguments.own, Flags(**arguments.given), arguments.positional
    keep = own.keep.split(",") if own.keep else []
    with process_group(flags.distributed) as group:
        require_device(flags, group.local_rank)
        jobs, skipped = group.from_leader(lambda: _plan(inputs or ["-"], own.output, path))
        threads = max(1, available_cores() // group.neighbours)
        model = embedgpu.load(path, **{"thread": threads} | arguments.settings)
        embedders = Embedders(model._data, group.local_rank)
        fields = Fields(own.field, own.label_field, own.score_field)
        classifier = Classifier(embedders, model._label_index, fields, keep, flags.threshold)
        shows_bar = group.leads and bool(own.output or not sys.stdout.isatty())
        mine = jobs[group.share.number :: group.share.parts]
        counts = sum(
            group.gather(_classify_all(classifier, mine, embedders.threads, shows_bar, len(inputs) > 1)), Counter()
        )
    remark(_summary(counts, skipped, bool(keep)))
    if counts["failed"]:
        raise DataError(f"{counts['failed']:,} of {len(jobs):,} files failed. The same command tries those again.")
