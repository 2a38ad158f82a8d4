"""Tables, folders and labelled paths as one source of training lines."""

import bisect
import functools
import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from embedgpu.config.settings import TABLE_SETTINGS, Settings
from embedgpu.core.corpus import Share
from embedgpu.errors import DataError, SettingsError
from embedgpu.system.blocks import Block
from embedgpu.system.folders import describe, is_tree, list_files
from embedgpu.system.threads import usable_threads
from embedgpu.tabular.names import positions_of
from embedgpu.text.example_file import ExampleFile, Made
from embedgpu.text.input_files import is_pipe, labelling_advice, parse_input, spelled_input
from embedgpu.text.line_format import Totals
from embedgpu.text.read_ahead import ReadAhead
from embedgpu.text.source import Place, Source

R = TypeVar("R")
log = logging.getLogger("embedgpu.data")
_WAITING_PER_THREAD = 2  # Blocks.
_EVEN_ENOUGH = 1.1  # The most bytes of one process, against the mean.


class Member(NamedTuple):
    source: Any  # A file's path, or a data frame.
    size: int = 0
    label: str = ""  # Of all its texts.
    advice: str = ""  # For texts that lack labels.
    share: Share = Share()  # Of each block's lines.


def _own_members(members: list[Member], share: Share) -> list[Member]:
    """Of those with one label: whole files if that is even enough, and otherwise some lines of every file."""
    loads, own = [0] * share.parts, []
    for member in members:
        taker = loads.index(min(loads))
        loads[taker] += member.size
        if taker == share.number:
            own.append(member)
    if min(loads) and max(loads) * share.parts <= _EVEN_ENOUGH * sum(loads):
        return own
    return [member._replace(share=share) for member in members]


class _Places:
    """Where each line came from. Only the lines that do not follow the one before are noted."""

    def __init__(self) -> None:
        self._blocks: list[tuple[int, str, np.ndarray, np.ndarray]] = []
        self._lines = 0

    def add(self, table: str, places: np.ndarray) -> None:
        jumps = np.flatnonzero(np.diff(places, prepend=-2) != 1)
        self._blocks.append((self._lines, table, jumps, places[jumps]))
        self._lines += len(places)

    def find(self, line: int) -> tuple[str, int]:
        """`line` counts from 0."""
        first, table, jumps, places = self._blocks[bisect.bisect(self._blocks, line, key=lambda each: each[0]) - 1]
        jump = np.searchsorted(jumps, line - first, side="right") - 1
        return table, int(places[jump] + line - first - jumps[jump])


@dataclass(eq=False)
class _Reading:
    """What the latest reading of a collection has left."""

    places: _Places = field(default_factory=_Places)
    is_reported: bool = False


@dataclass(frozen=True, eq=False)
class Collection(Source):
    """Its lines are those that `convert` makes of each file, in the order of the files."""

    members: list[Member]
    settings: Settings
    passed_over: list[str] = field(default_factory=list)
    _reading: _Reading = field(default_factory=_Reading, init=False)

    @property
    def size(self) -> int:
        return sum(member.size for member in self.members)

    @property
    def is_plain(self) -> bool:
        return False

    def _file(self, member: Member) -> ExampleFile:
        return ExampleFile(member.source, member.label, self.settings, member.advice)

    def table_settings_used(self) -> set[str]:
        used = {"encoding"} if self.paths else set()
        for is_labelled in (True, False):
            if any(self._file(each).is_table() for each in self.members if bool(each.label) == is_labelled):
                used |= TABLE_SETTINGS - {"label_field", "label_sep"} if is_labelled else TABLE_SETTINGS
        return used if self.settings.label_field or self.settings.needs.items else used - {"label_sep"}

    def part(self, share: Share) -> Source:
        if share.parts == 1:
            return self
        labels = dict.fromkeys(member.label for member in self.members)
        groups = ([member for member in self.members if member.label == label] for label in labels)
        own = [member for group in groups for member in _own_members(group, share)]
        return replace(super().part(share), members=own)  # type: ignore[call-arg]

    def blocks(self, cr_ends_line: bool = True, interactive: bool = False, threads: int = 1) -> Iterator[Block]:
        return self.blocks_of(self.block_size(threads), cr_ends_line)

    def blocks_of(self, size: int, cr_ends_line: bool = True, interactive: bool = False) -> Iterator[Block]:
        threads = usable_threads(self.settings.thread)
        return self._read(lambda block: block, size, cr_ends_line, threads, _WAITING_PER_THREAD * threads)

    def map_blocks(self, function: Callable[[Block], R], size: int, threads: int) -> Iterator[R]:
        """The results are small, so no file waits for the ones before it."""
        return self._read(function, size, cr_ends_line=True, threads=threads, most_waiting=math.inf)

    def line_number(self, number: int) -> Place:
        table, place = self._reading.places.find(number - 1)
        return place if table == f"'{self.name}'" else f"{place} of {table}"

    def _read(
        self, function: Callable[[Block], R], size: int, cr_ends_line: bool, threads: int, most_waiting: float
    ) -> Iterator[R]:
        def run(task: Callable[[], Made], share: Share, turn: int) -> tuple[Made, slice, list[R]]:
            made = task()
            lines, number = made.lines, (share.number + turn) % share.parts
            start, stop = (len(lines.rows) * each // share.parts for each in (number, number + 1))
            results = [function([lines.text[lines.bounds[start] : lines.bounds[stop]].data])] if start < stop else []
            lines.text = np.empty(0, np.uint8)  # Only the result may hold on to it.
            return made, slice(start, stop), results

        @contextmanager
        def opened(number: int) -> Iterator[Iterator[Callable[[], tuple[Made, slice, list[R]]]]]:
            share = self.members[number].share
            with files[number].opened(size, cr_ends_line) as tasks:
                yield (functools.partial(run, task, share, turn) for turn, task in enumerate(tasks, number))

        files, totals = list(map(self._file, self.members)), Totals()
        places = self._reading.places = _Places()
        openers = [functools.partial(opened, number) for number in range(len(files))]
        with ReadAhead(openers, threads, most_waiting) as ahead:
            for number, file in enumerate(files):
                for made, own, results in ahead.results(number):
                    of_rows = file.count(made)
                    totals.add(made.lines, file.form, file.origin, of_rows)
                    if results:
                        places.add(file.origin.table, of_rows[made.lines.rows[own]])
                    yield from results
                file.require_usable()
        _require_every_column(files)
        if not self._reading.is_reported:  # The host may read what a GPU gave up on.
            self._reading.is_reported = True
            self._report(files, totals)

    def _report(self, files: list[ExampleFile], totals: Totals) -> None:
        if self.passed_over:
            log.info(f"passed over {describe(self.passed_over)}")
        damaged = [file for file in files if file.bad_records]
        if damaged:
            count, problems = sum(file.bad_records for file in damaged), [file.first_problem for file in damaged[:3]]
            where = f" in {len(damaged):,} files" if len(damaged) > 1 else ""
            log.warning("\n".join([f"'{self.name}': bad records skipped{where}: {count:,}", *problems]))
        if totals.describe():
            log.warning(f"'{self.name}': lines read: {totals.lines:,}{totals.describe()}")
        overruled = next((file for file in files if file.form.common_label and "label" in file.names), None)
        if overruled:
            label = overruled.form.common_label
            log.warning(f"the column 'label' of {overruled.origin.table} is not read: all its rows are {label!r}")


def _require_every_column(files: list[ExampleFile]) -> None:
    """A key that some records lack is a gap. One that all lack is a mistake."""
    found = set().union(*(file.found for file in files))
    for file in files:
        for name in file.form.columns:
            if file.found and name not in found and not any(positions_of(name, each.names) for each in files):
                raise file.absence(name)


def _require_distinct(members: list[Member]) -> None:
    labels: dict[str, str] = {}
    for member in members:
        label = labels.setdefault(os.path.realpath(member.source), member.label)
        if label != member.label:
            raise DataError(f"'{member.source}' would be read twice, as {label!r} and as {member.label!r}.")


def frame_source(frame: Any, settings: Settings) -> Source:
    return Collection("the table", (), [Member(frame)], settings)


def examples_at(data: Any, settings: Settings) -> Source:
    """A training, validation or test input: a path, labelled paths, or a dictionary from labels to paths."""
    name, parts = spelled_input(data), parse_input(data)
    if not (parts[0].label or is_tree(name)):
        source = Source.examples(name, settings)
        sizes = (0 if is_pipe(path) else os.path.getsize(path) for path in source.paths)  # noqa: PTH202
        members = list(map(Member, source.paths, sizes))
        if settings.encoding or ExampleFile(source.paths[0], "", settings).is_table():
            return Collection(name, source.paths, members, settings)
        return source
    if settings.compress_file:
        raise SettingsError(f"-compressFile names numbered shards, and cannot go with '{name}'. Leave it out.")
    if parts[0].label and not settings.mode.has_pairs:
        raise SettingsError(f"'{name}' gives its texts labels, and word vectors have none. Give a folder or a pattern.")
    members, passed_over = [], []
    for path, label in parts:
        listing = list_files(path)
        advice = "" if label else labelling_advice(path, listing)
        members += [Member(file.path, file.size, label, advice) for file in listing.files]
        passed_over += listing.passed_over
    if len(parts) > 1:
        _require_distinct(members)
    return Collection(name, tuple(member.source for member in members), members, settings, passed_over)
