"""`embedgpu classify`: which files to do, where their results go, and what the user sees meanwhile."""

import contextlib
import dataclasses
import logging
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple

import embedgpu
from embedgpu.backends.choice import require_device
from embedgpu.cli.commands import ClassifyFlags
from embedgpu.cli.flags import Arguments
from embedgpu.cli.training import process_group
from embedgpu.config.settings import Flags
from embedgpu.console.streams import remark
from embedgpu.curation.base import Fields
from embedgpu.curation.classifier import Classifier
from embedgpu.curation.receipts import Receipt, fingerprint
from embedgpu.errors import DataError, OutputError, ResourceError, SettingsError
from embedgpu.model import Model
from embedgpu.prediction.predictor import Predictor
from embedgpu.system import atomic
from embedgpu.system.streams import is_plain_file
from embedgpu.system.threads import available_cores
from embedgpu.text.source import Source
from embedgpu.training.bar import can_show_bar

log = logging.getLogger("embedgpu.data")
_THREADS_PER_FILE = 2
_WITHOUT_EFFECT_ON_RESULTS = {"output", "thread", "device", "mmap", "distributed", "verbose", "debug"}


class _Job(NamedTuple):
    path: str
    output: str  # Empty for standard output.
    is_in_folder: bool = False


def _plan(paths: list[str], output: str, model: str) -> list[_Job]:
    """Each input with the place of its result. Every name is checked before any work."""
    paths = [Source.single(path).name for path in paths]
    if len(paths) == 1 and not (output.endswith("/") or (output and Path(output).is_dir())):
        atomic.check_outputs([output], [model, *paths])
        return [_Job(paths[0], output)]
    if not output or "-" in paths:
        raise SettingsError("Several inputs need a folder as -output, and a folder needs files as inputs.")
    name, count = Counter(Path(path).name for path in paths).most_common(1)[0]
    if count > 1:
        raise SettingsError(f"{count} inputs are named '{name}', and their results would replace one another.")
    atomic.make_folder(output)
    jobs = [_Job(path, str(Path(output, Path(path).name)), is_in_folder=True) for path in paths]
    atomic.check_outputs([job.output for job in jobs], [model, *paths])
    return jobs


def _task(arguments: Arguments[ClassifyFlags], model: Model, model_file: str | None) -> object:
    """All that decides a result beside its input, or None if the model is not known by its content or its file."""
    data = model.predictor.model
    model_identity = model_file if data.checksum is None else data.checksum
    if model_identity is None:
        return None
    flags = arguments.given | dataclasses.asdict(arguments.own)
    decisive = sorted((name, value) for name, value in flags.items() if name not in _WITHOUT_EFFECT_ON_RESULTS)
    tokenizer = data.dictionary.spelling.tokenizer
    return embedgpu.__version__, model_identity, tokenizer.definition if tokenizer else b"", decisive


@contextlib.contextmanager
def _progress(jobs: list[_Job], size: int, is_wanted: bool) -> Iterator[Callable[[int, int], None]]:
    """It gives a function that takes more bytes and more files. The text in a compressed file has no known size."""
    if not (is_wanted and can_show_bar()):
        yield lambda size, files: None
        return
    from tqdm import tqdm

    total = size if all(is_plain_file(job.path) for job in jobs) else None
    lock, done = threading.Lock(), 0

    def advance(size: int, files: int) -> None:
        nonlocal done
        with lock:
            done += files
            bar.set_postfix_str(f"{done} of {len(jobs)} files" if len(jobs) > 1 else "", refresh=False)
            bar.update(size)

    with tqdm(total=total, unit="B", unit_scale=True, dynamic_ncols=True, leave=False) as bar:
        yield advance


def _writing(job: _Job) -> contextlib.AbstractContextManager[IO[bytes]]:
    if not job.output:
        return contextlib.nullcontext(sys.stdout.buffer)
    return atomic.replacing(job.output, is_hidden=job.is_in_folder)


@contextlib.contextmanager
def _named_lack_of_memory(path: str) -> Iterator[None]:
    try:
        yield
    except ResourceError:
        raise
    except MemoryError as error:
        raise ResourceError(
            f"Out of memory while classifying '{path}'. Fewer threads need less: see -thread."
        ) from error


def _classify_all(
    classifier: Classifier, jobs: list[_Job], task: object, threads: int, *, shows_bar: bool, goes_on: bool
) -> Counter[str]:
    """A file is decompressed by one thread, so several run at once. With `goes_on`, one that fails is only counted."""
    size, stop = sum(Source.single(job.path).size for job in jobs), threading.Event()
    at_once = max(1, min(len(jobs), threads // _THREADS_PER_FILE))

    def advance(size: int) -> None:
        if stop.is_set():
            raise CancelledError
        show(size, 0)

    def do(job: _Job) -> Counter[str]:
        receipt = Receipt(task, job.path, job.output) if job.is_in_folder else None
        try:
            with _named_lack_of_memory(job.path), _writing(job) as file:
                tally = classifier.classify(job.path, job.output, file, advance, threads // at_once, size)
            if receipt:
                receipt.issue()
        except (DataError, OutputError) as error:
            if not goes_on:
                raise
            log.warning(str(error))
            return Counter(failed=1)
        show(0, 1)
        return Counter(files=1, good=tally.good, unknown=tally.unknown, written=tally.written, bad=tally.bad)

    with _progress(jobs, size, shows_bar) as show, ThreadPoolExecutor(at_once) as pool:
        try:
            return sum(map(do, jobs) if at_once == 1 else pool.map(do, jobs), Counter())
        finally:
            stop.set()  # After an interrupt, the files under way remove what they have written.
            pool.shutdown(cancel_futures=True)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _summary(counts: Counter[str], skipped: int, filters: bool) -> str:
    text = f"Classified {_counted(counts['good'] + counts['bad'], 'record')}"
    if counts["files"] > 1:
        text += f" in {counts['files']:,} files"
    text += f", and kept {counts['written']:,}." if filters else "."
    fate = "did not pass" if filters else "got no label"
    if counts["bad"]:
        text += f" {_counted(counts['bad'], 'bad record')} {fate}."
    if counts["unknown"]:
        text += f" {_counted(counts['unknown'], 'text')} without a known word {fate}."
    if skipped:
        text += f" Skipped {_counted(skipped, 'file')}, done before."
    return text


def _not_done(jobs: list[_Job], task: object) -> list[_Job]:
    return [job for job in jobs if not (job.is_in_folder and Receipt(task, job.path, job.output).exists())]


def run_classify(arguments: Arguments[ClassifyFlags]) -> None:
    own, flags, (path, *inputs) = arguments.own, Flags(**arguments.given), arguments.positional
    keep = own.keep.split(",") if own.keep else []
    with process_group(flags.distributed) as group:
        jobs = group.from_leader(lambda: _plan(inputs or ["-"], own.output, path))
        settings: dict[str, Any] = {"thread": max(1, available_cores() // group.neighbours), **arguments.settings}
        model_file = fingerprint(path)
        model = embedgpu.load(path, **settings)  # Meanwhile CUDA starts.
        require_device(flags, group.local_rank)
        predictor = Predictor(model.predictor.model, group.local_rank)
        fields = Fields(own.field, own.label_field, own.score_field)
        classifier = Classifier(predictor, fields, keep, flags.threshold, own.layout, flags.lines)
        task = _task(arguments, model, model_file)
        pending = group.from_leader(lambda: _not_done(jobs, task))
        mine = pending[group.share.number :: group.share.parts]
        shows_bar = group.leads and bool(own.output or not sys.stdout.isatty())
        done = _classify_all(
            classifier, mine, task, predictor.devices.threads, shows_bar=shows_bar, goes_on=len(inputs) > 1
        )
        counts = sum(group.gather(done), Counter())
    remark(_summary(counts, len(jobs) - len(pending), filters=bool(keep)))
    if counts["failed"]:
        raise DataError(f"{counts['failed']:,} of {len(pending):,} files failed. The same command tries those again.")
