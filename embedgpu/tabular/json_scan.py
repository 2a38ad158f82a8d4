"""Finding the members of JSON values, and unescaping their strings, compiled.

It takes what Python's `json.loads(strict=False)` takes. The parsers of Arrow and DuckDB refuse some of that,
respell numbers, and do not say where a value lies; Python's own holds the GIL.

Each function does a whole step for a batch. NumPy would hand the GIL over for each small operation, and among many
threads that takes longer than the work.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from embedgpu.compiled.intrinsics import equal_bytes, load_word, store_word, trailing_zeros
from embedgpu.compiled.jit import compiled, helper, inlined
from embedgpu.core.texts import TEXT_PADDING, Allocate, Texts, new_bytes

VALID, BLANK, TOO_DEEP = -1, -2, -3  # In `Members.faults`.
DEEPEST = 1000  # Brackets that may be open at once. Python's own parser gives up at about as many.
QUOTE, OPEN_OBJECT, OPEN_LIST = b'"{['
_BACKSLASH, _COLON, _COMMA, _MINUS, _PLUS, _POINT, _ZERO, _NINE, _LETTER_E, _LETTER_N, _LETTER_U = b"\\:,-+.09enu"
_TO_CLOSING = ord("}") - ord("{")  # The same for square brackets.
_LOWER_CASE = 0x20
_STRIDE = 64
_ALL_BUT_LAST = np.uint64(2**63 - 1)  # An escape in a stride's last byte goes on in the next.
_SAMPLE_SIZE = 1 << 16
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
    objects: int = 0  # How many texts are valid objects.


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
def _usual_length(data: np.ndarray, position: int) -> int:
    """Like `_plain_length`, but it passes the escapes of a newline and a quote, which prose has every few lines."""
    backslashes = equal_bytes(data, position, _BACKSLASH)
    are_usual = equal_bytes(data, position + 1, _LETTER_N) | equal_bytes(data, position + 1, QUOTE)
    ends = equal_bytes(data, position, QUOTE) & ~(backslashes << np.uint64(1))
    marks = ends | backslashes & ~(are_usual & _ALL_BUT_LAST)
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
        length = _usual_length(data, position)
        if length == _STRIDE:  # On a branch of its own, so that the next load need not wait for this one.
            position += _STRIDE
            continue
        position += length
        if position >= stop:
            break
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
def _scan(texts: Texts, out: Members, open_brackets: np.ndarray) -> tuple[int, int]:
    """Returns the number of members, even if `out` has no room for all, and the number of objects."""
    count = objects = 0
    for text in range(len(texts.starts)):
        new_count, fault = _scan_text(texts, text, out, count, open_brackets)
        out.faults[text] = fault
        if fault == VALID:
            count = new_count
        else:
            out.firsts[text] = 0
        objects += int(out.firsts[text] == OPEN_OBJECT)
    return count, objects


def _guess_members(texts: Texts) -> int:
    """Generously, from the keys in the first text. A good guess saves a pass to count them."""
    if not texts.size:
        return 0
    start, size = texts.span.start, texts.span.stop - texts.span.start
    keys = texts.data[start : min(texts.stops[0], start + _SAMPLE_SIZE)].tobytes().count(b'":')
    return min(size // 8, (2 * keys + 8) * texts.size)


def scan(texts: Texts) -> Members:
    """Check that each text is one JSON value, and find its members. A text that is not valid has none."""
    open_brackets, room = np.empty(DEEPEST, np.uint8), _guess_members(texts)
    firsts, faults = np.empty(texts.size, np.uint8), np.empty(texts.size, np.int64)
    while True:
        by_member = np.empty((5, room), np.int64)
        count, objects = _scan(texts, Members._make([*by_member, firsts, faults, 0]), open_brackets)
        if count <= room:
            return Members._make([*by_member[:, :count], firsts, faults, objects])
        room = count


class Description(NamedTuple):
    """Of some values."""

    kinds: frozenset[int]  # Their first bytes, with 0 for a value that is absent.
    size: int  # In bytes.


@compiled
def _describe(values: Texts, are_there: np.ndarray) -> int:
    size = 0
    for value in range(len(values.starts)):
        start, stop = values.starts[value], values.stops[value]
        are_there[values.data[start] if stop > start else np.uint8(0)] = True
        size += stop - start
    return size


def describe(values: Texts) -> Description:
    are_there = np.zeros(256, bool)
    size = _describe(values, are_there)
    return Description(frozenset(itertools.compress(range(256), are_there.tolist())), size)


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
    bounds[0] = 0
    for value in range(len(values.starts)):
        position, stop = values.starts[value], values.stops[value]
        if position < stop and data[position] == QUOTE:
            position, stop = position + 1, stop - 1
        while position < stop:
            length = _plain_length(data, position)
            for word in range(0, _STRIDE, 8):
                store_word(out, size + word, load_word(data, position + word))
            if length == _STRIDE and position + _STRIDE <= stop:  # As in `_after_string`.
                position += _STRIDE
                size += _STRIDE
                continue
            length = min(length, stop - position)
            position += length
            size += length
            if position < stop:
                character, position = _escaped_character(data, position)
                size = _put_character(character, out, size)
        bounds[value + 1] = size


def unescaped(
    values: Texts, are_present: np.ndarray | None = None, allocate: Allocate = new_bytes, size: int = 0
) -> Any:
    """Scanned strings, numbers and words as Arrow's large_binary. Half of a surrogate pair becomes U+FFFD.

    `size` is that of their description, if the caller has one.
    """
    out = allocate((size or describe(values).size) + TEXT_PADDING)
    bounds = np.empty(values.size + 1, np.int64)
    _unescape(values, out, bounds)
    validity = None if are_present is None else pa.py_buffer(np.packbits(are_present, bitorder="little"))
    return pa.Array.from_buffers(pa.large_binary(), values.size, [validity, pa.py_buffer(bounds), pa.py_buffer(out)])


@helper
def _spells(data: np.ndarray, position: int, stop: int, key: np.ndarray, character: np.ndarray) -> bool:
    """Whether the inside of a string is `key`, once it is unescaped. `character` is room for one."""
    matched = 0
    while position < stop:
        if data[position] == _BACKSLASH:
            code, position = _escaped_character(data, position)
            size = _put_character(code, character, 0)
        else:
            character[0], size = data[position], 1
            position += 1
        for byte in range(size):
            if matched == len(key) or key[matched] != character[byte]:
                return False
            matched += 1
    return matched == len(key)


@compiled
def _select(texts: Texts, members: Members, key: np.ndarray, character: np.ndarray, out: Texts) -> int:
    found = 0
    for text in range(len(texts.starts)):
        out.starts[text] = out.stops[text] = texts.starts[text]
    for member in range(len(members.owners)):
        owner, start, stop = members.owners[member], members.key_starts[member] + 1, members.key_stops[member] - 1
        if stop - start >= len(key) and _spells(texts.data, start, stop, key, character):
            found += int(out.starts[owner] == out.stops[owner])
            out.starts[owner], out.stops[owner] = members.starts[member], members.stops[member]
    return found


def select(texts: Texts, members: Members, key: bytes) -> tuple[Texts, int]:
    """Each text's value for a key, or an empty one, and how many have it.

    Of a repeated key the last counts, as in Python and JavaScript.
    """
    values = Texts(texts.data, *np.empty((2, texts.size), np.int64))
    return values, _select(texts, members, np.frombuffer(bytearray(key), np.uint8), np.empty(4, np.uint8), values)
