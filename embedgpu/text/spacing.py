"""Giving texts single spaces between their words, and finding the few that may hold markup. It is compiled."""

import numpy as np

from embedgpu.compiled.intrinsics import equal_bytes, load_word, store_word, trailing_zeros
from embedgpu.compiled.jit import compiled, inlined
from embedgpu.core.symbols import END_TOKEN
from embedgpu.core.texts import Texts
from embedgpu.text.scan import WEIGHT_MARKER

_SPACE = ord(" ")
_BYTE_ORDER_MARK = 0xEFBBBF
# NUL, and the first bytes of a byte order mark and of all that Python takes for white space, but for the space.
_ODD_STARTS = tuple(b"\0\t\n\v\f\r\x1c\x1d\x1e\x1f\xc2\xe1\xe2\xe3\xef")
_WEIGHT_MARKER, _END_TOKEN = (np.frombuffer(word, np.uint8) for word in (WEIGHT_MARKER, END_TOKEN))


@inlined
def _odd_bytes(data: np.ndarray, block: int) -> np.uint64:
    """A bit for each of 64 bytes that may not be copied as it is."""
    found = equal_bytes(data, block, _SPACE) & equal_bytes(data, block + 1, _SPACE)
    for byte in _ODD_STARTS:
        found |= equal_bytes(data, block, byte)
    return found


@inlined
def _three_bytes(data: np.ndarray, start: int, stop: int) -> int:
    """Those from `stop` on count as 0."""
    second = np.int64(data[start + 1]) if start + 1 < stop else 0
    third = np.int64(data[start + 2]) if start + 2 < stop else 0
    return int(np.int64(data[start]) << 16 | second << 8 | third)


@inlined
def _space_size(code: int) -> int:
    """Of the white space that three bytes start with, if they start at one of the `_odd_bytes`. Otherwise 0."""
    if code >> 16 <= _SPACE:
        return 1
    if code >> 8 == 0xC285 or code >> 8 == 0xC2A0:
        return 2
    is_punctuation = 0xE28080 <= code <= 0xE2808A or code == 0xE280A8 or code == 0xE280A9 or code == 0xE280AF
    return 3 if is_punctuation or code == 0xE19A80 or code == 0xE2819F or code == 0xE38080 else 0


@inlined
def _put_run(data: np.ndarray, start: int, stop: int, out: np.ndarray, first: int, end: int) -> int:
    """Add bytes that have no two spaces in a row to the text out[first:end]. Returns its new end."""
    if start < stop and data[start] == _SPACE and (end == first or out[end - 1] == _SPACE):
        start += 1
    for offset in range(0, stop - start, 8):
        store_word(out, end + offset, load_word(data, start + offset))
    return end + stop - start


@inlined
def _put_words(data: np.ndarray, start: int, stop: int, out: np.ndarray, first: int) -> int:
    copied, end = start, first
    for block in range(start, stop, 64):
        odd = _odd_bytes(data, block)
        while odd and block + trailing_zeros(odd) < stop:
            place = block + trailing_zeros(odd)
            odd &= odd - np.uint64(1)
            code = _three_bytes(data, place, stop)
            size = _space_size(code)
            if size or code == _BYTE_ORDER_MARK:
                end = _put_run(data, copied, place, out, first, end)
                copied = place + (size if size else 3)
            if size and end > first and out[end - 1] != _SPACE:
                out[end] = _SPACE
                end += 1
    end = _put_run(data, copied, stop, out, first, end)
    return end - 1 if end > first and out[end - 1] == _SPACE else end


@inlined
def _holds(data: np.ndarray, start: int, stop: int, word: np.ndarray, starts_a_token: bool) -> bool:
    """Letters of either case match."""
    if not len(word):
        return start < stop
    last = stop - len(word)
    for block in range(start, last + 1, 64):
        found = equal_bytes(data, block, word[0])
        if 0x61 <= word[0] <= 0x7A:
            found |= equal_bytes(data, block, word[0] - 0x20)
        while found and block + trailing_zeros(found) <= last:
            place = block + trailing_zeros(found)
            found &= found - np.uint64(1)
            matched = 0
            while matched < len(word) and data[place + matched] | 0x20 == word[matched] | 0x20:
                matched += 1
            if matched == len(word) and not (starts_a_token and place > start and data[place - 1] != _SPACE):
                return True
    return False


@compiled
def space_words(texts: Texts, prefix: np.ndarray, out: np.ndarray, bounds: np.ndarray, are_suspect: np.ndarray) -> None:
    """Write the `spelling_of` each text, end to end. A suspect one may have a word that `LineFormat.as_text` changes.

    `out` is as large as the texts' data, with its padding.
    """
    bounds[0] = 0
    for text in range(len(texts.starts)):
        first = bounds[text]
        end = bounds[text + 1] = _put_words(texts.data, texts.starts[text], texts.stops[text], out, first)
        are_suspect[text] = (
            _holds(out, first, end, prefix, True)
            or _holds(out, first, end, _END_TOKEN, True)
            or _holds(out, first, end, _WEIGHT_MARKER, False)
        )
