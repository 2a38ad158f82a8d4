"""The first pass over a whole input.

Each thread scans blocks into a vocabulary of its own, so nothing is shared while reading. The vocabularies are
then joined and put in order of first occurrence, which depends on neither the thread count nor the block size.
"""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from embedgpu.errors import DataError
from embedgpu.parallel import ordered_map
from embedgpu.text import diagnose
from embedgpu.text.scan import Rules, Scanned, Scratch, Stream, scan
from embedgpu.text.source import Block
from embedgpu.text.symbols import Ranges, Strings, SymbolTable

_HEAD_SIZE = 1 << 20
MOST_SYMBOLS_PER_THREAD = 1_500_000  # A thread then hands its vocabulary in and starts another, to bound memory.
Keeper = Callable[[Stream], Callable[[], Stream]]  # Puts a stream away, and returns how to get it back.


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


class Part(NamedTuple):
    """One block."""

    stream: Callable[[], Stream]
    lines: int
    numbering: int  # Which of `Tokenized.numberings` its ids follow.


@dataclass
class Tokenized:
    name: str
    seen: Vocabulary
    parts: dict[int, Part]
    numberings: list[np.ndarray]  # Each maps a thread's ids to places in `seen`.
    empty_tokens: bool
    loose_weights: int
    head: bytes  # The first lines, to quote in messages.


@dataclass
class _Local:
    """One thread's vocabulary."""

    number: int
    table: SymbolTable = field(default_factory=SymbolTable)
    first_places: list[np.ndarray] = field(default_factory=list)  # Block by block: (block << 32) + order within it.


class _Vocabularies:
    def __init__(self) -> None:
        self._open: dict[int, _Local] = {}
        self._lock = threading.Lock()
        self._joined, self._first_places = SymbolTable(), np.empty(0, np.int64)
        self._numberings: list[np.ndarray] = []

    def mine(self) -> _Local:
        thread = threading.get_ident()
        if thread not in self._open or len(self._open[thread].table) > MOST_SYMBOLS_PER_THREAD:
            with self._lock:
                if thread in self._open:
                    self._join(self._open[thread])
                self._open[thread] = _Local(len(self._numberings))
                self._numberings.append(np.empty(0, np.int32))
        return self._open[thread]

    def _join(self, local: _Local) -> None:
        if not len(self._joined):
            self._joined, ids = local.table, np.arange(len(local.table), dtype=np.int32)
        else:
            ids = self._joined.add(local.table.ranges, local.table.counts)
        if (missing := len(self._joined) - len(self._first_places)) > 0:
            unseen = np.full(max(missing, len(self._first_places)), np.iinfo(np.int64).max)
            self._first_places = np.append(self._first_places, unseen)
        np.minimum.at(self._first_places, ids, np.concatenate(local.first_places))
        self._numberings[local.number] = ids

    def finish(self) -> tuple[Vocabulary, list[np.ndarray]]:
        while self._open:
            self._join(self._open.popitem()[1])
        table, self._joined = self._joined, SymbolTable()
        seen = Vocabulary(table.strings, table.keys, table.counts)
        del table
        if len(self._numberings) < 2:
            return seen, self._numberings
        order = np.argsort(self._first_places[: seen.size])
        places = np.empty(seen.size, np.int32)
        places[order] = np.arange(seen.size, dtype=np.int32)
        for ids in self._numberings:
            np.take(places, ids, out=ids, mode="clip")
        return Vocabulary(seen.strings.take(order), seen.keys[order], seen.counts[order]), self._numberings


def keep_in_memory(stream: Stream) -> Callable[[], Stream]:
    return lambda: stream


def tokenize(
    name: str, blocks: Iterable[Block], rules: Rules, threads: int, first_line: int = 1, keep: Keeper = keep_in_memory
) -> Tokenized:
    scratch, vocabularies, head = Scratch(), _Vocabularies(), [b""]

    def scan_block(numbered: tuple[int, Block]) -> tuple[Scanned, Part]:
        (number, block), local = numbered, vocabularies.mine()
        if number == 0:
            head[0] = b"".join(block)[:_HEAD_SIZE]
        known = len(local.table)
        stream, scanned = scan(block, rules, scratch, local.table)
        local.first_places.append((number << 32) + np.arange(len(local.table) - known, dtype=np.int64))
        return scanned, Part(keep(stream), scanned.lines, local.number)

    parts: dict[int, Part] = {}
    line, loose_weights = first_line, 0
    for scanned, part in ordered_map(scan_block, enumerate(blocks), threads):
        line += scanned.lines
        if scanned.fault:
            raise DataError(diagnose.describe_fault(name, line, scanned))
        parts[len(parts)] = part
        loose_weights += scanned.loose_weights
    seen, numberings = vocabularies.finish()
    return Tokenized(name, seen, parts, numberings, rules.empty_tokens, loose_weights, head[0])
