"""Stretches of CSV that hold nothing but full rows of bare cells. Arrow cuts those dozens of times as fast as `csv`."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

# Quotes, escapes, and what `TextTable` refuses or strips.
_SPECIAL_BYTES = b'"', b"\\", b"\0", b"\x1a"
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def whole_lines(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Blocks of about `size` bytes or more, which end where lines do."""
    waiting: list[bytes] = []
    waiting_size = 0
    for chunk in chunks:
        waiting_size += len(chunk)
        end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1  # An LF may yet follow a last CR.
        if waiting_size < size or not end:
            waiting.append(chunk)
            continue
        yield b"".join([*waiting, memoryview(chunk)[:end]])
        waiting, waiting_size = [chunk[end:]], len(chunk) - end
    if waiting_size:
        yield b"".join(waiting)


def without_lines(blocks: Iterable[bytes], count: int) -> Iterator[bytes]:
    """Blocks of whole lines, without the first so many."""
    for block in blocks:
        if count:
            lines = block.splitlines(keepends=True)
            block, count = b"".join(lines[count:]), max(0, count - len(lines))
        if block:
            yield block


def plain_columns(block: bytes, separator: str, width: int, first_name: str) -> list[Any] | None:
    """Every column of a block whose lines are all plain rows, and otherwise None.

    A row that starts with `first_name` may repeat the header, and one that starts with a gap may be blank.
    """
    if any(special in block for special in _SPECIAL_BYTES) or (not block.isascii() and _BYTE_ORDER_MARK in block):
        return None
    numbers = list(map(str, range(width)))
    try:
        table = csv.read_csv(
            pa.py_buffer(block),
            csv.ReadOptions(column_names=numbers, use_threads=False, block_size=len(block) + 1),
            csv.ParseOptions(delimiter=separator, quote_char=False, ignore_empty_lines=False),
            csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.large_string())),
        )
    except pa.ArrowInvalid:  # A row of another length, or bytes that are not UTF-8.
        return None
    columns = [column.combine_chunks() for column in table.columns]
    doubts = [pc.equal(pc.utf8_ltrim_whitespace(columns[0]), ""), pc.equal(columns[0], first_name)]
    # `csv` passes over the spaces before a cell.
    doubts += [pc.equal(column, "") if separator == " " else pc.starts_with(column, " ") for column in columns]
    return None if any(pc.any(doubt).as_py() for doubt in doubts) else columns
