"""One pass over a file: read its records, ask the models about their texts, and write the results."""

import abc
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from embedgpu.curation.jobs import Job
from embedgpu.curation.opening import RecordOptions, open_records
from embedgpu.curation.records import BadRecords, Census, Part, Records
from embedgpu.curation.summary import BAD, RECORDS, Counts
from embedgpu.curation.writers import Output, Rows, Writer
from embedgpu.errors import OutputError, ResourceError
from embedgpu.prediction.feeds import Feed, Page
from embedgpu.prediction.pipeline import Ask, Pipeline, Team
from embedgpu.system import atomic
from embedgpu.tabular.opening import Content

Open = Callable[[str], Output]  # For one of a job's results.


class Means(NamedTuple):
    """What the files of a job share."""

    team: Team
    device: str | None = None  # By default, that of the models.
    advance: Callable[[int], object] = int  # It hears of each stretch of the input's bytes on the disk.


class _Piece(NamedTuple):
    census: Census
    contents: list[Any]  # For each writer.
    counts: Counts


@contextlib.contextmanager
def _named_lack_of_memory(path: str) -> Iterator[None]:
    try:
        yield
    except ResourceError:
        raise
    except MemoryError as error:
        raise ResourceError(f"Out of memory with '{path}'. Fewer threads need less: see -thread.") from error


@contextlib.contextmanager
def _standard_output(job: Job) -> Iterator[IO[bytes]]:
    try:
        yield sys.stdout.buffer
    except OutputError:
        raise
    except OSError as error:
        if isinstance(error, BrokenPipeError) and len(job.outputs) == 1:  # As after `| head`. No file is left undone.
            raise
        raise OutputError(f"Cannot write to standard output: {error.strerror or error}.") from error


def _named_failure(job: Job, output: str) -> contextlib.AbstractContextManager[object]:
    """Of several results that are open, it names the one that has failed."""
    return atomic.named_failure(output) if output else _standard_output(job)


def _writing(job: Job, output: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    if not output:
        return _standard_output(job)
    if job.name and os.path.lexists(output):  # The plan has tried only its folder.
        atomic.check_output(output)
    return atomic.replacing(output, is_hidden=bool(job.name), is_streamed=True)


class Pass(abc.ABC):
    """Any number of threads may each take it over a file."""

    is_quiet = False  # Bad records are not reported, since a later pass will do that.

    def __init__(self, asks: Sequence[Ask[Any]], options: RecordOptions, level: int = 0) -> None:
        """There is an ask for each of the options' fields. `level` is that of the results' compression."""
        options.check()
        self.asks, self._options, self._level = asks, options, level

    @abc.abstractmethod
    def _writers(self, records: Records, job: Job, open_output: Open) -> Iterator[Writer]: ...

    @abc.abstractmethod
    def _results(self, part: Part, answers: list[Any]) -> tuple[Iterable[Rows], Counts]:
        """The rows for each writer, and what is to be counted. Any thread may call it."""

    def warm_up(self, means: Means) -> None:
        Pipeline(self.asks, means.device, Feed(lambda size: [], 0), means.team).warm_up()

    def _options_for(self, job: Job, content: Content) -> RecordOptions:
        return self._options

    def _pieces(self, records: Records, writers: list[Writer], means: Means) -> Iterator[_Piece]:
        def finish(page: Page, answers: list[Any]) -> _Piece:
            part = records.part(page)
            rows, counts = self._results(part, answers)
            counts.update({RECORDS: part.census.good + part.census.bad, BAD: part.census.bad})
            contents = [writer.content(own) for writer, own in zip(writers, rows, strict=False)]
            return _Piece(part.census, contents, counts)

        asks = [
            ask._replace(inputs_of=functools.partial(records.texts, field=field))
            for ask, field in zip(self.asks, self._options.text_fields, strict=True)
        ]
        has_host_work = records.format is not None or not all(writer.is_light for writer in writers)
        pipeline = Pipeline(asks, means.device, records.feed(), means.team, has_host_work=has_host_work)
        return pipeline.results(finish)

    def _write(self, job: Job, content: Content, records: Records, writers: list[Writer], means: Means) -> Counts:
        counts, bad_records, done = Counts(), BadRecords(records.origin, is_quiet=self.is_quiet), 0
        is_packed = bool(job.size) and content.stream is not content.raw
        for piece in self._pieces(records, writers, means):
            bad_records.add(piece.census)
            for name, writer, result in zip(job.outputs, writers, piece.contents, strict=False):
                with _named_failure(job, name):
                    writer.write(result)
            counts.update(piece.counts)
            now = content.raw.tell() if is_packed else done + piece.census.size
            now = min(now, job.size or now)
            means.advance(now - done)
            done = now
        bad_records.require_a_good_one()
        records.require_what_was_named()
        means.advance(max(0, job.size - done))
        return counts

    def over(self, job: Job, means: Means) -> Counts:
        """The results take their places only if all goes well."""
        with _named_lack_of_memory(job.path), contextlib.ExitStack() as files, contextlib.ExitStack() as closing:
            # It is closed before the files are, so that others get the cores while this job waits for the disk.
            closing.enter_context(means.team.cores.in_use())
            content, model = Content.of(job.path, closing), self.asks[0].question.encoder.model
            records = open_records(job.path, content, self._options_for(job, content), model, means.team.cores, closing)

            def open_output(name: str) -> Output:
                return Output(name, files.enter_context(_writing(job, name)), means.team.cores, self._level)

            writers = []
            for name, writer in zip(job.outputs, self._writers(records, job, open_output), strict=False):
                closing.enter_context(_named_failure(job, name))
                writers.append(closing.enter_context(writer))
            return self._write(job, content, records, writers, means)
