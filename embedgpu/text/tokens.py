"""The first pass over a whole input.

Each thread scans blocks into a vocabulary of its own, so nothing is shared while reading. The vocabularies are
then joined and put in order of first occurrence, which depends on neither the thread count nor the block size.
"""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from embedgpu.core.symbols import Ranges, Strings, SymbolTable
from embedgpu.errors import DataError
from embedgpu.system.blocks import Block, joined
from embedgpu.system.threads import ordered_map
from embedgpu.text import diagnose
from embedgpu.text.scan import Findings, Scratch, Splitting, Stream, scan, translate
from embedgpu.text.source import Place

HEAD_SIZE = 1 << 20
MOST_SYMBOLS_PER_THREAD = 1_500_000  # A thread then hands its vocabulary in and starts another, to bound memory.
_JOINED = -1  # The numbering of every block whose vocabulary was handed in.


class Kept(Protocol):
    """A block's stream, put away until the second pass."""

    def stream(self) -> Stream: ...


class Stored(Kept, Protocol):
    def renumber(self, new_ids: np.ndarray) -> None: ...


Keeper = Callable[[Stream], Stored]


class KeptInMemory:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def stream(self) -> Stream:
        return self._stream

    def renumber(self, new_ids: np.ndarray) -> None:
        translate(self._stream.ids, new_ids, self._stream.ids)


class Vocabulary(NamedTuple):
    strings: Strings
    keys: np.ndarray
    counts: np.ndarray

    @property
    def size(self) -> int:
        return len(self.counts)

    @property
    def ranges(self) -> Ranges:
        return self.strings.keyed(self.keys)


@dataclass
class ScannedBlock:
    kept: Kept
    lines: int
    numbering: int  # Which of `Tokenized.numberings` its ids follow.


@dataclass
class Tokenized:
    name: str
    seen: Vocabulary
    parts: dict[int, ScannedBlock]
    numberings: dict[int, np.ndarray]  # Each maps a thread's ids to places in `seen`.
    empty_tokens: bool
    loose_weights: int
    unusable_weight: bytes  # A token of a query whose weight could not be used, if there is one.
    head: bytes  # The first lines, to quote in messages.
    locate: Callable[[int], Place]  # From a line's number among those read to its number in the input, both from 1.


@dataclass
class _Local:
    """One thread's vocabulary."""

    number: int
    table: SymbolTable = field(default_factory=SymbolTable)
    parts: list[tuple[ScannedBlock, Stored]] = field(default_factory=list)
    first_places: list[np.ndarray] = field(default_factory=list)  # Block by block: (block << 32) + order within it.


class _Vocabularies:
    def __init__(self) -> None:
        self._open: dict[int, _Local] = {}
        self._lock = threading.Lock()
        self._joined, self._first_places = SymbolTable(), np.empty(0, np.int64)
        self._handed_in = False

    def mine(self) -> _Local:
        thread = threading.get_ident()
        if thread not in self._open:
            with self._lock:
                self._open[thread] = _Local(len(self._open))
        elif len((full := self._open[thread]).table) > MOST_SYMBOLS_PER_THREAD:
            with self._lock:
                ids, self._handed_in = self._join(full), True
            # Keeping `ids` for the second pass instead would take memory in step with the text.
            for part, stored in full.parts:
                stored.renumber(ids)
                part.numbering = _JOINED
            self._open[thread] = _Local(full.number)
        return self._open[thread]

    def _join(self, local: _Local, found: np.ndarray | None = None) -> np.ndarray:
        """`found` has the ids of the symbols that are known to be in the joined table already, and otherwise -1."""
        if not len(self._joined):
            self._joined, ids = local.table, np.arange(len(local.table), dtype=np.int32)
        elif found is not None:
            ranges = local.table.strings.keyed(np.where(found < 0, local.table.keys, np.uint64(0)))
            ids = self._joined.add(ranges, local.table.counts, found)
        else:
            ids = self._joined.add(local.table.ranges, local.table.counts)
        if (missing := len(self._joined) - len(self._first_places)) > 0:
            unseen = np.full(max(missing, len(self._first_places)), np.iinfo(np.int64).max)
            self._first_places = np.append(self._first_places, unseen)
        np.minimum.at(self._first_places, ids, np.concatenate(local.first_places))
        return ids

    def finish(self) -> tuple[Vocabulary, dict[int, np.ndarray]]:
        waiting = list(map(self._open.pop, list(self._open)))
        numberings: dict[int, np.ndarray] = {}
        while waiting:
            # Vocabularies overlap, so most of the work is finding what is there, which threads can share.
            batch = [waiting.pop() for _ in range(min(len(waiting), 1 + 3 * len(numberings)))]
            for found in list(ordered_map(lambda local: self._joined.find(local.table.ranges), batch, len(batch))):
                number = batch[0].number
                numberings[number] = self._join(batch.pop(0), found)
        table, self._joined = self._joined, SymbolTable()
        seen = Vocabulary(table.strings, table.keys, table.counts)
        del table
        if len(numberings) < 2 and not self._handed_in:
            return seen, numberings
        order = np.argsort(self._first_places[: seen.size])
        places = np.empty(seen.size, np.int32)
        places[order] = np.arange(seen.size, dtype=np.int32)
        numberings = {number: places[ids] for number, ids in numberings.items()}
        if self._handed_in:
            numberings[_JOINED] = places
        return Vocabulary(seen.strings.take(order), seen.keys[order], seen.counts[order]), numberings


def tokenize(
    name: str,
    blocks: Iterable[Block],
    splitting: Splitting,
    threads: int,
    locate: Callable[[int], Place],
    keep: Keeper = KeptInMemory,
) -> Tokenized:
    scratch, vocabularies, head = Scratch(), _Vocabularies(), b""

    def scan_block(numbered: tuple[int, Block]) -> tuple[Findings, ScannedBlock]:
        nonlocal head
        (number, block), local = numbered, vocabularies.mine()
        if number == 0:
            head = joined(block)[:HEAD_SIZE]
        known = len(local.table)
        stream, findings = scan(block, splitting, scratch, local.table)
        local.first_places.append((number << 32) + np.arange(len(local.table) - known, dtype=np.int64))
        part = ScannedBlock(stored := keep(stream), findings.lines, local.number)
        local.parts.append((part, stored))
        return findings, part

    parts: dict[int, ScannedBlock] = {}
    line, loose_weights, unusable_weight = 1, 0, b""
    for findings, part in ordered_map(scan_block, enumerate(blocks), threads):
        line += findings.lines
        if findings.fault:
            raise DataError(diagnose.describe_fault(name, locate(line), findings))
        parts[len(parts)] = part
        loose_weights += findings.loose_weights
        unusable_weight = unusable_weight or findings.faulty_token
    seen, numberings = vocabularies.finish()
    return Tokenized(
        name, seen, parts, numberings, splitting.empty_tokens, loose_weights, unusable_weight, head, locate
    )
