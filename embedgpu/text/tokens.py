"""The first pass over a whole input: a pipeline that scans blocks in parallel and joins their vocabularies.

They are joined in file order, so the result depends on neither the thread count nor the block size.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from embedgpu.errors import DataError
from embedgpu.parallel import in_background, ordered_map
from embedgpu.text import diagnose
from embedgpu.text.scan import Rules, Scanned, Scratch, Stream, scan, translate
from embedgpu.text.source import Block
from embedgpu.text.symbols import SymbolTable, pack_strings

_HEAD_SIZE = 1 << 20
Keeper = Callable[[Stream], Callable[[], Stream]]  # Puts a stream away, and returns how to get it back.


class Part(NamedTuple):
    """One block."""

    stream: Callable[[], Stream]
    lines: int


@dataclass
class Tokenized:
    """A whole input after the first pass. Its streams hold ids of `seen`."""

    name: str
    seen: SymbolTable = field(default_factory=SymbolTable)
    parts: dict[int, Part] = field(default_factory=dict)
    lines: int = 0
    empty_token: int | None = None
    loose_weights: int = 0
    head: bytes = b""  # The first lines, to quote in messages.


def keep_in_memory(stream: Stream) -> Callable[[], Stream]:
    return lambda: stream


def tokenize(
    name: str, blocks: Iterable[Block], rules: Rules, threads: int, first_line: int = 1, keep: Keeper = keep_in_memory
) -> Tokenized:
    text, scratch = Tokenized(name), Scratch()

    def scan_block(numbered: tuple[int, Block]) -> Scanned:
        number, block = numbered
        if number == 0:
            text.head = b"".join(block)[:_HEAD_SIZE]
        return scan(block, rules, scratch)

    def join(scanned: Scanned) -> tuple[Scanned, np.ndarray]:
        if scanned.fault:
            raise DataError(diagnose.describe_fault(name, first_line + text.lines + scanned.lines, scanned))
        text.lines += scanned.lines
        text.loose_weights += scanned.loose_weights
        return scanned, text.seen.add(scanned.symbols, scanned.counts)

    def put_away(joined: tuple[Scanned, np.ndarray]) -> Part:
        scanned, new_ids = joined
        translate(scanned.stream.ids, new_ids, scanned.stream.ids)
        return Part(keep(scanned.stream), scanned.lines)

    scanned = ordered_map(scan_block, enumerate(blocks), threads)
    joined = in_background(join, scanned) if threads > 2 else map(join, scanned)
    text.parts.update(enumerate(ordered_map(put_away, joined, max(1, threads // 4))))
    if rules.empty_tokens and (found := int(text.seen.find(pack_strings([b""]).keyed())[0])) >= 0:
        text.empty_token = found
    return text
