"""Tables as text, written and read in parallel. StarSpace's binary format holds its tables as text too."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from embedgpu.compiled.jit import compiled, inlined
from embedgpu.core.symbols import PADDING, Strings, pack_strings
from embedgpu.system.threads import chunks, ordered_map
from embedgpu.text.numbers import MAX_NUMBER_LENGTH, format_number, parse_number

_NUMBERS_PER_TASK = 1 << 17
_BYTES_PER_TASK = 1 << 20
_TAB, _LF, _CR, _SPACE, _COMMA, _OPEN, _CLOSE = b"\t\n\r ,()"
BAD_NUMBER, WRONG_LENGTH = 1, 2


@compiled
def _format(table: np.ndarray, dim: int, first: int, stop: int, names: Strings, separator: int, out: np.ndarray) -> int:
    position = 0
    for row in range(first, stop):
        if separator == _COMMA:
            out[position] = _COMMA
            position += 1
        else:
            for byte in range(names.starts[row], names.starts[row + 1]):
                out[position] = names.data[byte]
                position += 1
        opening = position
        for column in range(dim):
            out[position] = separator
            position = format_number(table[row, column], out, position + 1)
        if separator == _COMMA:
            out[opening] = _OPEN
        out[position] = _CLOSE if separator == _COMMA else _LF
        position += 1
    return position


def _formatted(table: np.ndarray, dim: int, rows: int, names: Strings, separator: int, threads: int) -> Iterator[Any]:
    def format_part(part: slice) -> np.ndarray:
        name_bytes = names.starts[part.stop] - names.starts[part.start] if names.size else 0
        row_bytes = dim * (MAX_NUMBER_LENGTH + 1) + 2
        out = np.empty((part.stop - part.start) * row_bytes + name_bytes + 2 * PADDING, np.uint8)
        size = _format(table, dim, part.start, part.stop, names, separator, out)
        return out[1:size] if separator == _COMMA and part.start == 0 else out[:size]  # No comma before the first row.

    return ordered_map(format_part, list(chunks(rows, _NUMBERS_PER_TASK // dim)), threads)


def format_named_rows(table: np.ndarray, dim: int, names: Strings, separator: bytes, threads: int) -> Iterator[Any]:
    """A line for each name: the name, then its row's numbers, each after a separator."""
    return _formatted(table, dim, names.size, names, separator[0], threads)


def format_bracketed_rows(table: np.ndarray, dim: int, threads: int) -> Iterator[Any]:
    """(a,b),(c,d)"""
    return _formatted(table, dim, len(table), pack_strings([]), _COMMA, threads)


def format_numbers(values: np.ndarray, separator: bytes) -> list[bytes]:
    """Each row of a small matrix, with a separator before each number."""
    names = Strings(np.zeros(PADDING, np.uint8), np.zeros(len(values) + 1, np.int64))
    parts = format_named_rows(np.ascontiguousarray(values), values.shape[1], names, separator, 1)
    return b"".join(parts).split(b"\n")[:-1]


class Fault(NamedTuple):
    kind: int
    row: int


def find_all(text: np.ndarray, start: int, byte: int, threads: int) -> np.ndarray:
    """The positions of a byte, from `start` on."""

    def search(part: slice) -> np.ndarray:
        return np.flatnonzero(text[start + part.start : start + part.stop] == byte) + start + part.start

    parts = list(chunks(len(text) - start, _BYTES_PER_TASK))
    return np.concatenate([np.empty(0, np.int64), *ordered_map(search, parts, threads)])


@inlined
def _is_blank(byte: int) -> bool:
    return byte == _TAB or byte == _SPACE or byte == _CR


@compiled
def _parse(text: np.ndarray, starts: np.ndarray, stops: np.ndarray, commas: bool, out: np.ndarray) -> tuple[int, int]:
    for row in range(len(starts)):
        position, stop = starts[row], stops[row]
        for column in range(out.shape[1]):
            before = position
            if commas:
                position += int(column > 0 and position < stop and text[position] == _COMMA)
            else:
                while position < stop and _is_blank(text[position]):
                    position += 1
            if position == stop:
                return WRONG_LENGTH, row
            value, end = parse_number(text, position, stop)
            if end == position or (column > 0 and position == before) or not math.isfinite(value):
                return BAD_NUMBER, row
            out[row, column] = value
            position = end
        if position < stop and not (text[position] == _COMMA if commas else _is_blank(text[position])):
            return BAD_NUMBER, row
        while position < stop and _is_blank(text[position]):
            position += 1
        if position < stop:
            return WRONG_LENGTH, row
    return 0, 0


def parse_rows(
    text: np.ndarray, starts: np.ndarray, stops: np.ndarray, out: np.ndarray, threads: int, *, commas: bool
) -> Fault | None:
    """Fill each row of `out` from text[start:stop]. Returns the first fault."""

    def parse_part(part: slice) -> Fault:
        kind, row = _parse(text, starts[part], stops[part], commas, out[part])
        return Fault(kind, part.start + row)

    faults = ordered_map(parse_part, list(chunks(len(out), _NUMBERS_PER_TASK // out.shape[1])), threads)
    return next((fault for fault in faults if fault.kind), None)
