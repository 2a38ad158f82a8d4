"""Finding the members of JSON values, and unescaping their strings, compiled.

It takes what Python's `json.loads(strict=False)` takes. The parsers of Arrow and DuckDB refuse some of that,
respell numbers, and do not say where a value lies; Python's own holds the GIL.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from embedgpu.compiled.intrinsics import equal_bytes, load_word, store_word, trailing_zeros
from embedgpu.compiled.jit import compiled, helper, inlined
from embedgpu.core.texts import TEXT_PADDING, Allocate, Texts, new_bytes

VALID, BLANK, TOO_DEEP = -1, -2, -3  # In `Members.faults`.
DEEPEST = 1000  # Brackets that may be open at once. Python's own parser gives up at about as many.
QUOTE, OPEN_OBJECT, OPEN_LIST = b'"{['
_BACKSLASH, _COLON, _COMMA, _MINUS, _PLUS, _POINT, _ZERO, _NINE, _LETTER_E, _LETTER_U = b"\\:,-+.09eu"
_TO_CLOSING = ord("}") - ord("{")  # The same for square brackets.
_LOWER_CASE = 0x20
_STRIDE = 64
_GUESSED_PER_TEXT = 64  # Members.
_IS_SPACE = np.isin(np.arange(256), list(b" \t\r\n"))
_END_OF_FILE = 0x1A  # DOS writes it.
_UNESCAPED = np.zeros(256, np.uint8)
_UNESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX_VALUES = np.full(256, -1, np.int64)
_HEX_VALUES[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]
_WORDS = np.frombuffer(b"true false null NaN Infinity -Infinity ", np.uint8)
_REPLACEMENT = 0xFFFD


class Members(NamedTuple):
    """The direct members of the objects and lists among some JSON texts, in order. Positions are in the texts' data."""

    owners: np.ndarray  # For each member, the number of its text.
    key_starts: np.ndarray  # With its quotes. A list's members have empty keys.
    key_stops: np.ndarray
    starts: np.ndarray  # Of its value.
    stops: np.ndarray
    firsts: np.ndarray  # For each text, the first byte of its value.
    faults: np.ndarray  # For each text, VALID, BLANK, TOO_DEEP, or the position at which it stops being JSON.


# Each `_after` function returns the position after what it has read, or for a fault ~position, which is negative.


@inlined
def _after_spaces(data: np.ndarray, position: int, stop: int) -> int:
    while position < stop and _IS_SPACE[data[position]]:
        position += 1
    return position


@inlined
def _plain_length(data: np.ndarray, position: int) -> int:
    """The number of bytes before the next quote or backslash, up to `_STRIDE`."""
    marks = equal_bytes(data, position, QUOTE) | equal_bytes(data, position, _BACKSLASH)
    return trailing_zeros(marks) if marks else _STRIDE


@inlined
def _code_unit(data: np.ndarray, position: int) -> int:
    """The value of four hexadecimal digits, or a negative number."""
    unit = 0
    for digit in range(position, position + 4):
        unit = unit << 4 | _HEX_VALUES[data[digit]]
    return unit


@inlined
def _after_string(data: np.ndarray, position: int, stop: int) -> int:
    position += 1
    while position < stop:
        length = _plain_length(data, position)
        position += length
        if length == _STRIDE or position >= stop:
            continue
        if data[position] == QUOTE:
            return position + 1
        if _UNESCAPED[data[position + 1]]:
            position += 2
        elif data[position + 1] == _LETTER_U and _code_unit(data, position + 2) >= 0:
            position += 6
        else:
            return ~position
    return ~stop


@inlined
def _after_digits(data: np.ndarray, start: int, stop: int) -> int:
    position = start
    while position < stop and _ZERO <= data[position] <= _NINE:
        position += 1
    return position if position > start else ~start


@helper
def _after_number(data: np.ndarray, position: int, stop: int) -> int:
    if data[position] == _MINUS:
        position += 1
    if position < stop and data[position] == _ZERO:
        position += 1
    else:
        position = _after_digits(data, position, stop)
    if 0 <= position < stop and data[position] == _POINT:
        position = _after_digits(data, position + 1, stop)
    if 0 <= position < stop and data[position] | _LOWER_CASE == _LETTER_E:
        has_sign = data[position + 1] == _PLUS or data[position + 1] == _MINUS
        position = _after_digits(data, position + (2 if has_sign else 1), stop)
    return position


@helper
def _after_word(data: np.ndarray, start: int, stop: int) -> int:
    position, matches = start, True
    for letter in _WORDS:
        if not _IS_SPACE[letter]:
            matches = matches and position < stop and data[position] == letter
            position += 1
        elif matches:
            return position
        else:
            position, matches = start, True
    return ~start


@inlined
def _after_single_value(data: np.ndarray, position: int, stop: int) -> int:
    if data[position] == QUOTE:
        return _after_string(data, position, stop)
    end = _after_number(data, position, stop)
    return end if end >= 0 else _after_word(data, position, stop)


@inlined
def _scan_text(texts: Texts, text: int, out: Members, count: int, open_brackets: np.ndarray) -> tuple[int, int]:
    """Add one text's members after the first `count`. Returns the new count, and the text's entry of `faults`."""
    data, stop = texts.data, texts.stops[text]
    if stop > texts.starts[text] and data[stop - 1] == _END_OF_FILE:
        stop -= 1
    position = _after_spaces(data, texts.starts[text], stop)
    if position == stop:
        return count, BLANK
    out.firsts[text] = data[position]
    depth = 0
    while True:  # A value comes next, and in an object first its key.
        key_start = key_stop = position
        if depth and open_brackets[depth - 1] == OPEN_OBJECT:
            if position == stop or data[position] != QUOTE:
                return count, position
            key_stop = _after_string(data, position, stop)
            if key_stop < 0:
                return count, ~key_stop
            position = _after_spaces(data, key_stop, stop)
            if position == stop or data[position] != _COLON:
                return count, position
            position = _after_spaces(data, position + 1, stop)
        if position == stop:
            return count, position
        if depth == 1:
            if count < len(out.owners):
                out.owners[count], out.starts[count] = text, position
                out.key_starts[count], out.key_stops[count] = key_start, key_stop
            count += 1
        first = data[position]
        if first == OPEN_OBJECT or first == OPEN_LIST:
            if depth == DEEPEST:
                return count, TOO_DEEP
            position = _after_spaces(data, position + 1, stop)
            if position == stop or data[position] != first + _TO_CLOSING:
                open_brackets[depth] = first
                depth += 1
                continue
            position += 1
        else:
            position = _after_single_value(data, position, stop)
            if position < 0:
                return count, ~position
        while True:  # A value has ended, and may be the last of the brackets around it.
            if depth == 1 and count <= len(out.owners):
                out.stops[count - 1] = position
            position = _after_spaces(data, position, stop)
            if position == stop:
                return count, position if depth else VALID
            if not depth or data[position] != open_brackets[depth - 1] + _TO_CLOSING:
                break
            depth -= 1
            position += 1
        if not depth or data[position] != _COMMA:
            return count, position
        position = _after_spaces(data, position + 1, stop)


@compiled
def _scan(texts: Texts, out: Members, open_brackets: np.ndarray) -> int:
    """Returns the number of members, even if `out` has no room for all."""
    count = 0
    for text in range(len(texts.starts)):
        new_count, fault = _scan_text(texts, text, out, count, open_brackets)
        out.faults[text] = fault
        if fault == VALID:
            count = new_count
        else:
            out.firsts[text] = 0
    return count


def scan(texts: Texts) -> Members:
    """Check that each text is one JSON value, and find its members. A text that is not valid has none."""
    open_brackets = np.empty(DEEPEST, np.uint8)
    room = min(int(texts.lengths.sum()) // 8, _GUESSED_PER_TEXT * texts.size) + 1  # It saves a pass to count them.
    firsts, faults = np.empty(texts.size, np.uint8), np.empty(texts.size, np.int64)
    while True:
        by_member = np.empty((5, room), np.int64)
        count = _scan(texts, Members._make([*by_member, firsts, faults]), open_brackets)
        if count <= room:
            return Members._make([*by_member[:, :count], firsts, faults])
        room = count


@inlined
def _put_character(code: int, out: np.ndarray, size: int) -> int:
    """Append a character as UTF-8, and return the new size."""
    if code < 0x80:
        out[size] = code
        return size + 1
    following = 1 if code < 0x800 else 2 if code < 0x10000 else 3
    out[size] = (0xFF80 >> following) & 0xFF | code >> 6 * following
    for byte in range(1, following + 1):
        out[size + byte] = 0x80 | (code >> 6 * (following - byte)) & 0x3F
    return size + following + 1


@inlined
def _escaped_character(data: np.ndarray, position: int) -> tuple[int, int]:
    """The character of the escape at this position, and the position after it."""
    if data[position + 1] != _LETTER_U:
        return int(_UNESCAPED[data[position + 1]]), position + 2
    unit = _code_unit(data, position + 2)
    if not 0xD800 <= unit < 0xE000:
        return unit, position + 6
    if unit < 0xDC00 and data[position + 6] == _BACKSLASH and data[position + 7] == _LETTER_U:
        low = _code_unit(data, position + 8)
        if 0xDC00 <= low < 0xE000:
            return 0x10000 + ((unit - 0xD800) << 10) + low - 0xDC00, position + 12
    return _REPLACEMENT, position + 6


@compiled
def _unescape(values: Texts, out: np.ndarray, bounds: np.ndarray) -> None:
    data, size = values.data, 0
    for value in range(len(values.starts)):
        position, stop = values.starts[value], values.stops[value]
        if position < stop and data[position] == QUOTE:
            position, stop = position + 1, stop - 1
        while position < stop:
            length = min(_plain_length(data, position), stop - position)
            for word in range(0, _STRIDE, 8):
                store_word(out, size + word, load_word(data, position + word))
            position += length
            size += length
            if length < _STRIDE and position < stop:
                character, position = _escaped_character(data, position)
                size = _put_character(character, out, size)
        bounds[value + 1] = size


def unescaped(values: Texts, are_present: np.ndarray | None = None, allocate: Allocate = new_bytes) -> Any:
    """Scanned strings, numbers and words as Arrow's large_binary. Half of a surrogate pair becomes U+FFFD."""
    out = allocate(int(values.lengths.sum()) + TEXT_PADDING)
    bounds = np.zeros(values.size + 1, np.int64)
    _unescape(values, out, bounds)
    validity = None if are_present is None else pa.py_buffer(np.packbits(are_present, bitorder="little"))
    return pa.Array.from_buffers(pa.large_binary(), values.size, [validity, pa.py_buffer(bounds), pa.py_buffer(out)])
