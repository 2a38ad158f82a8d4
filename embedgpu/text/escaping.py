"""Writing a user's text as a cell of TSV or as a string of JSON, compiled. Each function returns where it ended."""

import numpy as np

from embedgpu.compiled.jit import helper, inlined
from embedgpu.text.numbers import format_number

CELL_GROWTH, STRING_GROWTH = 2, 6  # A text of n bytes takes at most growth * n + 3.
_TAB, _LF, _CR, _SPACE, _QUOTE, _APOSTROPHE, _BACKSLASH = b"\t\n\r \"'\\"
_EQUALS, _PLUS, _MINUS, _AT, _POINT, _ZERO, _LETTER_E, _LETTER_U = b"=+-@.0eu"
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)
_SHORT_ESCAPES = np.array(
    [dict(zip(b'\b\t\n\f\r"\\', b'btnfr"\\', strict=True)).get(byte, 0) for byte in range(256)], np.uint8
)
_LONE_SURROGATES = 0xDC00


def constant(text: bytes) -> np.ndarray:
    return np.frombuffer(bytearray(text), np.uint8)


@helper
def put(text: np.ndarray, out: np.ndarray, position: int) -> int:
    target = out[position:]
    for i in range(np.uint64(len(text))):
        target[i] = text[i]
    return position + len(text)


@inlined
def put_byte(byte: int, out: np.ndarray, position: int) -> int:
    out[position] = byte
    return position + 1


@helper
def put_count(count: int, out: np.ndarray, position: int) -> int:
    digits, rest = 1, count // 10
    while rest:
        digits, rest = digits + 1, rest // 10
    for place in range(digits - 1, -1, -1):
        out[position + place], count = _ZERO + count % 10, count // 10
    return position + digits


@helper
def put_score(score: np.float32, as_json: bool, out: np.ndarray, position: int) -> int:
    """In JSON a whole number gets a fraction, so that a reader takes the whole column for floats."""
    end, is_whole = format_number(score, out, position), as_json
    for i in range(position, end):
        is_whole &= out[i] != _POINT and out[i] != _LETTER_E
    return put_byte(_ZERO, out, put_byte(_POINT, out, end)) if is_whole else end


@inlined
def _is_like_a_formula(text: np.ndarray) -> bool:
    for byte in text:
        if byte != _APOSTROPHE:
            return bool(byte == _EQUALS or byte == _PLUS or byte == _MINUS or byte == _AT)
    return False


@helper
def put_cell(text: np.ndarray, out: np.ndarray, position: int) -> int:
    """Text that a CSV reader keeps in one cell, and that a spreadsheet does not take for a formula."""
    tabs, others = np.uint8(0), np.uint8(0)
    for i in range(np.uint64(len(text))):
        tabs |= np.uint8(text[i] == _TAB)
        others |= np.uint8(text[i] == _QUOTE) | np.uint8(text[i] == _CR) << 1 | np.uint8(text[i] == _LF) << 1
    is_quoted = tabs != 0 or others & 1 != 0
    if is_quoted:
        position = put_byte(_QUOTE, out, position)
    if _is_like_a_formula(text):
        position = put_byte(_APOSTROPHE, out, position)
    if not others:
        position = put(text, out, position)
    for byte in text[: len(text) if others else 0]:
        out[np.uint64(position)], out[np.uint64(position + 1)] = _SPACE if byte == _CR or byte == _LF else byte, _QUOTE
        position += 1 + int(byte == _QUOTE)
    return put_byte(_QUOTE, out, position) if is_quoted else position


@inlined
def _character_size(text: np.ndarray, start: int) -> int:
    """Of the character of several bytes that starts here, or 0 if the bytes are not UTF-8."""
    lead = text[start]
    size = 0 if lead < 0xC2 or lead > 0xF4 else 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    if not size or start + size > len(text):
        return 0
    # These bounds keep out long spellings, surrogates, and what lies beyond Unicode.
    low, high = (
        0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80,
        0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF,
    )
    is_valid = low <= text[start + 1] <= high
    for i in range(start + 2, start + size):
        is_valid &= text[i] >> 6 == 2
    return size if is_valid else 0


@helper
def put_string(text: np.ndarray, out: np.ndarray, position: int) -> int:
    """A byte that is not UTF-8 becomes \\udcXX."""
    position, i = put_byte(_QUOTE, out, position), 0
    while i < len(text):
        byte, size = text[np.uint64(i)], 1
        if _SPACE <= byte < 0x80 and byte != _QUOTE and byte != _BACKSLASH:
            out[np.uint64(position)] = byte
            position += 1
        elif _SHORT_ESCAPES[byte]:
            position = put_byte(_SHORT_ESCAPES[byte], out, put_byte(_BACKSLASH, out, position))
        elif _character_size(text, i):
            size = _character_size(text, i)
            position = put(text[i : i + size], out, position)
        else:
            position = put_byte(_LETTER_U, out, put_byte(_BACKSLASH, out, position))
            for shift in (12, 8, 4, 0):
                position = put_byte(_HEX[byte + _LONE_SURROGATES * (byte >> 7) >> shift & 15], out, position)
        i += size
    return put_byte(_QUOTE, out, position)
