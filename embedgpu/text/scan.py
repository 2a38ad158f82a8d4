"""First pass: split a block of text into tokens, and name each by its id in the thread's vocabulary."""

import os
import threading
from typing import NamedTuple

import numpy as np

from embedgpu.compiled.intrinsics import load_word, trailing_zeros
from embedgpu.compiled.jit import compiled, helper, inlined
from embedgpu.config.settings import Settings
from embedgpu.core.dictionary import Spelling
from embedgpu.core.symbols import (
    END_TOKEN,
    END_TOKEN_SIZE,
    PADDING,
    Ranges,
    Strings,
    SymbolTable,
    is_end_token,
    key_of,
    padded,
    token_hash,
)
from embedgpu.system.blocks import Block, copy_block
from embedgpu.text.numbers import is_digit, parse_number

# Entries of the token stream that are not ids.
LINE_END, FIELD_END, WEIGHT_TOKEN = -1, -2, -3
NOT_IN_NGRAMS = 1 << 32  # Stands in for the 32-bit hash of a label.
# What ends a scan early.
NOT_FINITE, NEGATIVE_LINE_WEIGHT = 1, 2

_SLAB_BYTES = 34 << 20
WEIGHT_MARKER = b"__weight__"
_PADDED_MARKER = padded(WEIGHT_MARKER)
_NOT_FINITE_WORDS = tuple(np.uint64(int.from_bytes(word, "little")) for word in (b"inf", b"nan", b"infinity"))
_NUL, _TAB, _LF, _VT, _FF, _CR, _SPACE, _PLUS, _MINUS, _UNDERSCORE, _ZERO = b"\0\t\n\v\f\r +-_0"
_TAIL = bytes(2 * PADDING) + END_TOKEN + bytes(PADDING)  # Follows a block's text.
LARGEST_QUERY_WEIGHT = 1e15  # Leaves room to sum a long line and to square the sum.
_EACH_BYTE = np.uint64(0x0101010101010101)


class Splitting(NamedTuple):
    """How to split and spell tokens."""

    label_prefix: np.ndarray
    weight_separator: int
    use_weight: bool
    normalize: bool
    hash_tokens: bool
    tab_separates: bool
    tab_ends_field: bool
    weighted_lines: bool
    empty_tokens: bool
    carriage_returns: bool
    literal: bool
    fasttext: bool  # Vertical tabs and form feeds separate, and `__weight__` is a word.
    end_token: bool  # fastText's word for the end of a line is added to each.
    obeys_end_token: bool  # Where the text spells that word out, an example ends. Free text loses the rest of its line.
    free_text: bool
    queries: bool  # No token is refused: one whose weight cannot be used is an ordinary word.
    optional_weights: bool = False  # So is one whose weight is not wholly a number.

    @classmethod
    def of(cls, settings: Settings, spelling: Spelling, free_text: bool = False, queries: bool = False) -> "Splitting":
        literal = spelling.literal and (free_text or settings.label_doc)
        end_token = settings.traits.ends_lines and not (free_text and settings.traits.learns_words)
        return cls(
            label_prefix=np.array(list(os.fsencode(settings.label)), np.uint8),
            weight_separator=os.fsencode(settings.weight_sep)[0],
            use_weight=settings.use_weight,
            normalize=settings.normalize_text,
            hash_tokens=settings.ngrams > 1,
            tab_separates=True,
            tab_ends_field=settings.label_doc and not free_text,
            weighted_lines=not settings.label_doc and not free_text,
            empty_tokens=spelling.empty_tokens,
            carriage_returns=spelling.carriage_returns,
            literal=literal,
            fasttext=settings.traits.ends_lines,
            end_token=end_token,
            obeys_end_token=end_token and not literal,
            free_text=free_text,
            queries=queries,
        )


class Stream(NamedTuple):
    """Tokens and line ends in text order. `weights` and `hashes` run parallel to `ids`, or are empty."""

    ids: np.ndarray
    weights: np.ndarray
    hashes: np.ndarray


class Findings(NamedTuple):
    """What the first pass found in a block. After a fault, `lines` counts the lines before it."""

    lines: int
    loose_weights: int  # Weights that were not wholly a number.
    fault: int
    faulty_token: bytes  # Without a fault, a token of a query whose weight cannot be used, if there is one.


@inlined
def _token_end(text: np.ndarray, position: int, splitting: Splitting) -> int:
    while True:
        word = load_word(text, position)
        up_to_space = (word - _EACH_BYTE * np.uint64(_SPACE + 1)) & ~word & _EACH_BYTE * np.uint64(0x80)
        if up_to_space == 0:
            position += 8
            continue
        position += trailing_zeros(up_to_space) >> 3
        byte = text[np.uint64(position)]
        if byte == _SPACE or byte == _LF or byte == _NUL:
            return position
        if (byte == _TAB and splitting.tab_separates) or (byte == _CR and not splitting.carriage_returns):
            return position
        if (byte == _VT or byte == _FF) and splitting.fasttext:
            return position
        position += 1


@inlined
def _starts_with(text: np.ndarray, start: int, stop: int, prefix: np.ndarray, length: int) -> bool:
    matched = 0
    while matched < length <= stop - start and text[start + matched] == prefix[matched]:
        matched += 1
    return matched == length


@inlined
def _has_weight_marker(text: np.ndarray, start: int, stop: int) -> bool:
    length = len(_PADDED_MARKER) - PADDING
    for position in range(start, stop - length + 1):
        if text[position] == _UNDERSCORE and _starts_with(text, position, stop, _PADDED_MARKER, length):
            return True
    return False


@compiled
def _hash_each(strings: Strings, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = token_hash(strings.data, strings.starts[i], strings.starts[i + 1])


def hash_strings(strings: Strings) -> np.ndarray:
    _hash_each(strings, hashes := np.empty(strings.size, np.int64))
    return hashes


@helper
def _parse_weight(text: np.ndarray, start: int, stop: int) -> tuple[np.float32, bool]:
    """The numeric prefix or 0, and whether that is the whole text. `inf` and `nan` are themselves; `info` is 0."""
    weight, end = parse_number(text, start, stop)
    if end == start:
        first = start + int(text[start] == _PLUS or text[start] == _MINUS)
        if 0 < stop - first <= 8:
            spare_bits = np.uint64(64 - 8 * (stop - first))
            lower_case = (load_word(text, first) | _EACH_BYTE * np.uint64(0x20)) << spare_bits >> spare_bits
            if lower_case in _NOT_FINITE_WORDS:
                weight = np.float32(np.nan)
    return weight, start < end == stop


@helper
def _normalize(text: np.ndarray, start: int, stop: int) -> None:
    is_number = True
    for position in range(start, stop):
        lower_case = text[position] | 0x20
        if 0x61 <= lower_case <= 0x7A:
            text[position] = lower_case
            is_number = False
        elif text[position] >= 0x80:
            is_number = False
    if is_number:
        for position in range(start, stop):
            if is_digit(text[position]):
                text[position] = _ZERO


@inlined
def _mark(tokens: Ranges, out: Stream, entry: np.uint64, marker: int) -> np.uint64:
    out.ids[entry], tokens.keys[entry] = marker, 0
    return entry + np.uint64(1)


@inlined
def _list_end_token(tokens: Ranges, start: int, out: Stream, entry: np.uint64) -> np.uint64:
    stop = start + END_TOKEN_SIZE
    tokens.starts[entry], tokens.stops[entry], tokens.keys[entry] = start, stop, key_of(tokens.data, start, stop)
    if len(out.hashes):
        out.hashes[entry] = token_hash(tokens.data, start, stop)
    return entry + np.uint64(1)


@inlined
def _end_line(tokens: Ranges, size: int, splitting: Splitting, out: Stream, entry: np.uint64) -> np.uint64:
    if splitting.end_token:
        entry = _list_end_token(tokens, size + 2 * PADDING, out, entry)
    return _mark(tokens, out, entry, LINE_END)


@compiled
def scan_text(
    tokens: Ranges, size: int, splitting: Splitting, find_markers: bool, out: Stream
) -> tuple[int, int, int, int, int, int]:
    """List the tokens of a text that ends with LF, and put the markers in the stream.

    Returns entries, lines, loose weights, the fault and its token's range.
    """
    text, entries = tokens.data, np.uint64(0)
    position = lines = loose_weights = odd_start = odd_stop = 0
    largest_weight = LARGEST_QUERY_WEIGHT if splitting.queries else np.inf
    # Joining files leaves byte order marks inside. fastText takes them for letters, so its queries keep them.
    line_start, drops_marks = True, not (splitting.fasttext and splitting.free_text)
    while position < size:
        if line_start and drops_marks and load_word(text, position) & np.uint64(0xFFFFFF) == 0xBFBBEF:
            position += 3
        start, stop = position, _token_end(text, position, splitting)
        if splitting.obeys_end_token and is_end_token(text, start, stop):
            if splitting.free_text:
                while text[stop] != _LF:
                    stop += 1
            else:
                entries, lines = _end_line(tokens, size, splitting, out, entries), lines + 1
        elif stop > start or splitting.empty_tokens:
            if splitting.hash_tokens:
                # What fastText takes for a label depends on the dictionary, so the second pass decides that.
                is_label = not (splitting.literal or splitting.fasttext) and _starts_with(
                    text, start, stop, splitting.label_prefix, len(splitting.label_prefix)
                )
                out.hashes[entries] = NOT_IN_NGRAMS if is_label else token_hash(text, start, stop)
            is_marker = find_markers and _has_weight_marker(text, start, stop)
            key_stop, weight = stop, np.float32(1)
            if splitting.use_weight or is_marker:
                key_stop = start
                while key_stop < stop and text[key_stop] != splitting.weight_separator:
                    key_stop += 1
                if key_stop < stop:
                    weight, exact = _parse_weight(text, key_stop + 1, stop)
                    if abs(weight) < largest_weight and (exact or not splitting.optional_weights):
                        loose_weights += int(not exact)
                    elif splitting.queries:
                        key_stop, weight, odd_start, odd_stop = stop, np.float32(1), start, stop
                    else:
                        return int(np.int64(entries)), lines, loose_weights, NOT_FINITE, start, stop
                    if is_marker and splitting.weighted_lines and weight < 0:
                        return int(np.int64(entries)), lines, loose_weights, NEGATIVE_LINE_WEIGHT, start, stop
            if len(out.weights):
                out.weights[entries] = weight
            if is_marker:
                entries = _mark(tokens, out, entries, WEIGHT_TOKEN)
            else:
                if splitting.normalize:
                    _normalize(text, start, key_stop)
                tokens.starts[entries], tokens.stops[entries] = start, key_stop
                tokens.keys[entries] = key_of(text, start, key_stop)
                entries += np.uint64(1)
        stop += int(text[np.uint64(stop)] == _CR and text[np.uint64(stop + 1)] == _LF)
        separator, position = text[np.uint64(stop)], stop + 1
        line_start = separator == _LF
        if line_start:
            entries, lines = _end_line(tokens, size, splitting, out, entries), lines + 1
        elif separator == _TAB and splitting.tab_ends_field:
            entries = _mark(tokens, out, entries, FIELD_END)
    return int(np.int64(entries)), lines, loose_weights, 0, odd_start, odd_stop


@compiled
def translate(ids: np.ndarray, new_ids: np.ndarray, out: np.ndarray) -> None:
    """Markers stay as they are. On its own, this loop has many cache misses under way at once."""
    for i in range(np.uint64(len(ids))):
        out[i] = new_ids[np.uint32(ids[i])] if ids[i] >= 0 else ids[i]


class Scratch(threading.local):
    """Buffers that each thread reuses from block to block, since fresh pages cost as much as filling them."""

    def __init__(self) -> None:
        self._buffers: dict[str, np.ndarray] = {}
        self._slab = np.empty(0, np.uint8)

    def lasting_copy(self, array: np.ndarray) -> np.ndarray:
        """Cut from slabs so large that they get huge pages, and return to the system when they are dropped."""
        if not _SLAB_BYTES // 1024 < array.nbytes <= _SLAB_BYTES:
            return array.copy()
        if array.nbytes > len(self._slab):
            self._slab = np.empty(_SLAB_BYTES, np.uint8)
        copy, self._slab = self._slab[: array.nbytes].view(array.dtype), self._slab[array.nbytes + -array.nbytes % 64 :]
        copy[:] = array
        return copy

    def array(self, name: str, size: int, dtype: type) -> np.ndarray:
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = np.empty(size + size // 8, dtype)
        return self._buffers[name][:size]


@compiled
def survey(text: np.ndarray, size: int) -> tuple[int, bool]:
    """How many bytes could separate tokens, and a quick test that misses no `__weight__`."""
    separators, found = 0, np.uint8(0)
    second, third, fourth = text[2:], text[7:], text[8:]
    for i in range(np.uint64(size)):
        separators += int(text[i] <= _SPACE)
    for i in range(np.uint64(size)):
        mismatch = (text[i] ^ _UNDERSCORE) | (second[i] ^ ord("w")) | (third[i] ^ ord("t")) | (fourth[i] ^ _UNDERSCORE)
        found = np.uint8(found | np.uint8(np.uint8(mismatch) == 0))
    return separators, bool(found)


def scan(block: Block, splitting: Splitting, scratch: Scratch, table: SymbolTable) -> tuple[Stream, Findings]:
    size = sum(map(len, block))
    text = scratch.array("text", size + len(_TAIL), np.uint8)
    copy_block([*block, _TAIL], text.data)
    separators, find_markers = survey(text, size)
    find_markers &= not (splitting.literal or splitting.fasttext)
    most_entries = (
        min(2 * separators, size * (2 if splitting.empty_tokens else 1)) + 2 * separators * splitting.end_token
    )
    out = Stream(
        ids=scratch.array("ids", most_entries, np.int32),
        weights=scratch.array("weights", most_entries if splitting.use_weight or find_markers else 0, np.float32),
        hashes=scratch.array("hashes", most_entries if splitting.hash_tokens else 0, np.int64),
    )
    columns = (("starts", np.int64), ("stops", np.int64), ("keys", np.uint64))
    tokens = Ranges(text, *(scratch.array(name, most_entries, dtype) for name, dtype in columns))
    entries, lines, loose_weights, fault, start, stop = scan_text(tokens, size, splitting, find_markers, out)
    table.add(Ranges(text, *(column[:entries] for column in tokens[1:])), ids=out.ids[:entries])
    stream = Stream(*(scratch.lasting_copy(array[:entries]) for array in out))
    return stream, Findings(lines, loose_weights, fault, text[start:stop].tobytes())
