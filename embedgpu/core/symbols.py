"""A hash table of byte strings in flat arrays. Ids follow the order of insertion."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from embedgpu.compiled.intrinsics import load_word, prefetch, store_word
from embedgpu.compiled.jit import compiled, helper, inlined
from embedgpu.core.lists import offsets_of
from embedgpu.errors import DataError

END_TOKEN = b"</s>"  # fastText's word for the end of a line.
END_TOKEN_SIZE, _END_TOKEN_BITS = len(END_TOKEN), np.uint64(int.from_bytes(END_TOKEN, "little"))
PADDING = 8  # Text is read and written in 8-byte words, so every buffer ends with this much slack.
MAX_SYMBOLS = 2**31 - 2
_SIZE, _MASK = 0, 1
_FIRST_SLOTS = 1024
_ONE, _TWO, _U32, _LOOKAHEAD, _HASHED = map(np.uint64, (1, 2, 32, 16, 1 << 63))
_KEY_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Strings(NamedTuple):
    """Byte strings end to end: string i is data[starts[i]:starts[i + 1]]."""

    data: np.ndarray
    starts: np.ndarray

    @property
    def size(self) -> int:
        return len(self.starts) - 1

    def at(self, index: int) -> bytes:
        return self.data[self.starts[index] : self.starts[index + 1]].tobytes()

    def as_list(self) -> list[bytes]:
        data, starts = self.data[self.starts[0] : self.starts[-1]].tobytes(), (self.starts - self.starts[0]).tolist()
        return [data[start:stop] for start, stop in itertools.pairwise(starts)]

    def keyed(self, keys: np.ndarray | None = None) -> "Ranges":
        ranges = Ranges(
            self.data, self.starts[:-1], self.starts[1:], np.empty(self.size, np.uint64) if keys is None else keys
        )
        if keys is None:
            _keys_of(ranges)
        return ranges

    def take(self, indices: np.ndarray) -> "Strings":
        return gather_strings(self.data, self.starts[indices], self.starts[indices + 1])

    def followed_by(self, other: "Strings") -> "Strings":
        size = self.starts[-1]
        return Strings(np.append(self.data[:size], other.data), np.append(self.starts, size + other.starts[1:]))

    def start_with(self, prefix: bytes) -> np.ndarray:
        found = np.flatnonzero(np.diff(self.starts) >= len(prefix))
        for offset, byte in enumerate(prefix):
            found = found[self.data[self.starts[found] + offset] == byte]
        result = np.zeros(self.size, bool)
        result[found] = True
        return result

    def equal(self, text: bytes) -> np.ndarray:
        return self.start_with(text) & (np.diff(self.starts) == len(text))

    def end_with(self, byte: int) -> np.ndarray:
        return (np.diff(self.starts) > 0) & (self.data[self.starts[1:] - 1] == byte)


def padded(data: bytes) -> np.ndarray:
    return np.frombuffer(bytearray(data + bytes(PADDING)), np.uint8)


def pack_strings(strings: Iterable[bytes]) -> Strings:
    strings = list(strings)
    return Strings(padded(b"".join(strings)), offsets_of(np.fromiter(map(len, strings), np.int64, len(strings))))


def gather_strings(data: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Strings:
    """Copy ranges of a byte array end to end."""
    offsets = offsets_of(stops - starts)
    gathered = Strings(np.zeros(offsets[-1] + PADDING, np.uint8), offsets)
    _copy_ranges(data, np.ascontiguousarray(starts), gathered)
    return gathered


@compiled
def _copy_ranges(data: np.ndarray, starts: np.ndarray, target: Strings) -> None:
    for i in range(len(starts)):
        shift = starts[i] - target.starts[i]
        if target.starts[i + 1] + shift + PADDING <= len(data):  # The next string covers what is copied too much.
            for position in range(target.starts[i], target.starts[i + 1], 8):
                store_word(target.data, position, load_word(data, position + shift))
        else:
            for position in range(target.starts[i], target.starts[i + 1]):
                target.data[position] = data[position + shift]
    store_word(target.data, target.starts[len(starts)], np.uint64(0))


class Table(NamedTuple):
    """The arrays of a `SymbolTable`, as compiled code sees them."""

    data: np.ndarray
    starts: np.ndarray
    keys: np.ndarray
    counts: np.ndarray
    slots: np.ndarray  # Pairs of key and id; key 0 is a free slot. Only the first mask + 1 are in use.
    state: np.ndarray  # Size and mask.


class Lookup(NamedTuple):
    """As much of a `Table` as finding a string needs, on either device."""

    data: np.ndarray
    starts: np.ndarray
    slots: np.ndarray
    mask: np.uint64

    def find(self, ranges: "Ranges") -> np.ndarray:
        """The ids of strings, -1 for those that are absent."""
        ids, state = np.empty(len(ranges.keys), np.int32), np.array([0, self.mask], np.uint64)
        table = Table(self.data, self.starts, np.empty(0, np.uint64), np.empty(0, np.int64), self.slots, state)
        _look_up(table, ranges, False, ids)
        return ids


class Ranges(NamedTuple):
    """Strings anywhere in a byte array, with their keys."""

    data: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    keys: np.ndarray


@inlined
def _word_within(text: np.ndarray, position: int, stop: int) -> np.uint64:
    word = load_word(text, position)
    left = stop - position
    return word if left >= 8 else word & ((np.uint64(1) << np.uint64(8 * left)) - np.uint64(1))


@inlined
def key_of(text: np.ndarray, start: int, stop: int) -> np.uint64:
    """A string of up to 7 bytes is its own key, so finding it costs one cache miss. A longer one is hashed."""
    if stop - start < 8:
        return _word_within(text, start, stop) | np.uint64(stop - start + 1) << np.uint64(56)
    state = np.uint64(stop - start)
    for position in range(start, stop, 8):
        state = (state ^ _word_within(text, position, stop)) * _KEY_MULTIPLIER
        state ^= state >> _U32
    return state | _HASHED


@inlined
def token_hash(text: np.ndarray, start: int, stop: int) -> int:
    """StarSpace's hash on x86, and fastText's: FNV-1a over signed bytes, read as a signed 32-bit number."""
    state = np.int64(2166136261)
    for position in range(np.uint64(start), np.uint64(stop)):
        state = (state ^ np.int64(np.int8(text[position]))) * 16777619
    return int(np.int64(np.int32(state)))


@inlined
def is_end_token(text: np.ndarray, start: int, stop: int) -> bool:
    return stop - start == END_TOKEN_SIZE and load_word(text, start) & np.uint64(0xFFFFFFFF) == _END_TOKEN_BITS


@inlined
def _home(key: np.uint64, mask: np.uint64) -> np.uint64:
    return ((key ^ key >> _U32) * _KEY_MULTIPLIER >> _U32 & mask) * _TWO


@inlined
def _is_symbol(table: Table | Lookup, symbol: np.uint64, text: np.ndarray, start: int, stop: int) -> bool:
    first, last = table.starts[symbol], table.starts[symbol + _ONE]
    same, offset = last - first == stop - start, 0
    while same and offset < last - first:
        same = _word_within(table.data, first + offset, last) == _word_within(text, start + offset, stop)
        offset += 8
    return same


@inlined
def _slot_of(
    table: Table | Lookup, mask: np.uint64, key: np.uint64, text: np.ndarray, start: int, stop: int
) -> np.uint64:
    """The string's slot, or the free one where it belongs."""
    slots, slot = table.slots, _home(key, mask)
    while slots[slot] and (
        slots[slot] != key or (key >= _HASHED and not _is_symbol(table, slots[slot + _ONE], text, start, stop))
    ):
        slot = slot + _TWO & _TWO * mask
    return slot


@inlined
def prefetch_symbol(lookup: Lookup, key: np.uint64) -> None:
    prefetch(lookup.slots, _home(key, lookup.mask))


@inlined
def find_symbol(lookup: Lookup, key: np.uint64, text: np.ndarray, start: int, stop: int) -> int:
    """Its id, or -1."""
    slot = _slot_of(lookup, lookup.mask, key, text, start, stop)
    return int(np.int64(lookup.slots[slot + _ONE])) if lookup.slots[slot] else -1


@helper
def _double(slots: np.ndarray, keys: np.ndarray, state: np.ndarray) -> None:
    mask = state[_MASK] = _TWO * state[_MASK] + _ONE
    for i in range(_TWO * mask + _TWO):
        slots[i] = 0
    for symbol in range(state[_SIZE]):
        prefetch(slots, _home(keys[min(symbol + _LOOKAHEAD, state[_SIZE] - _ONE)], mask))
        slot = _home(keys[symbol], mask)
        while slots[slot]:
            slot = slot + _TWO & _TWO * mask
        slots[slot], slots[slot + _ONE] = keys[symbol], symbol


@compiled
def _keys_of(ranges: Ranges) -> None:
    for i in range(len(ranges.keys)):
        ranges.keys[i] = key_of(ranges.data, ranges.starts[i], ranges.stops[i])


@compiled
def _look_up(table: Table, ranges: Ranges, add: bool, ids: np.ndarray) -> None:
    """Find each string whose key is not 0, or with `add` insert it. Indices are unsigned, which spares a test."""
    slots, mask, count = table.slots, table.state[_MASK], np.uint64(len(ids))
    for i in range(count):
        # Start the cache misses of later strings: the slot, and for a hashed key its offset and then its bytes.
        if i + _TWO * _LOOKAHEAD < count:
            prefetch(slots, _home(ranges.keys[i + _TWO * _LOOKAHEAD], mask))
            if ranges.keys[i + _LOOKAHEAD] & _HASHED:
                prefetch(table.starts, slots[_home(ranges.keys[i + _LOOKAHEAD], mask) + _ONE])
            if ranges.keys[i + (_LOOKAHEAD >> _ONE)] & _HASHED:
                prefetch(table.data, table.starts[slots[_home(ranges.keys[i + (_LOOKAHEAD >> _ONE)], mask) + _ONE]])
        key, start, stop = ranges.keys[i], ranges.starts[i], ranges.stops[i]
        if not key:
            continue
        slot = _slot_of(table, mask, key, ranges.data, start, stop)
        if slots[slot]:
            ids[i] = slots[slot + _ONE]
        elif not add:
            ids[i] = -1
        else:
            symbol = table.state[_SIZE]
            first = table.starts[symbol]
            for offset in range(0, stop - start, 8):
                store_word(table.data, first + offset, load_word(ranges.data, start + offset))
            table.starts[symbol + _ONE], table.keys[symbol], table.counts[symbol] = first + stop - start, key, 0
            ids[i], slots[slot], slots[slot + _ONE], table.state[_SIZE] = symbol, key, symbol, symbol + _ONE
            if _TWO * symbol >= mask:
                _double(slots, table.keys, table.state)
                mask = table.state[_MASK]


@compiled
def _count(totals: np.ndarray, ids: np.ndarray, counts: np.ndarray) -> None:
    for i in range(np.uint64(len(ids))):
        if ids[i] >= 0:
            totals[np.uint32(ids[i])] += counts[i] if len(counts) else 1


def _grown(array: np.ndarray, used: int, needed: int) -> np.ndarray:
    if len(array) >= needed:
        return array
    larger = np.empty(max(needed, 2 * len(array)), array.dtype)
    larger[:used] = array[:used]
    return larger


class SymbolTable:
    """Distinct byte strings with counts."""

    def __init__(self) -> None:
        self.arrays = Table(
            data=np.zeros(PADDING, np.uint8),
            starts=np.zeros(1, np.int64),
            keys=np.empty(0, np.uint64),
            counts=np.empty(0, np.int64),
            slots=np.zeros(2 * _FIRST_SLOTS, np.uint64),
            state=np.array([0, _FIRST_SLOTS - 1], np.uint64),
        )

    def __len__(self) -> int:
        return int(self.arrays.state[_SIZE])

    @property
    def ranges(self) -> Ranges:
        return self.strings.keyed(self.keys)

    @property
    def strings(self) -> Strings:
        starts = self.arrays.starts[: len(self) + 1]
        return Strings(self.arrays.data[: starts[-1] + PADDING], starts)

    @property
    def counts(self) -> np.ndarray:
        return self.arrays.counts[: len(self)]

    @property
    def keys(self) -> np.ndarray:
        return self.arrays.keys[: len(self)]

    @property
    def slots(self) -> np.ndarray:
        return self.arrays.slots[: 2 * int(self.arrays.state[_MASK]) + 2]

    def add(self, ranges: Ranges, counts: np.ndarray | None = None, ids: np.ndarray | None = None) -> np.ndarray:
        """Count strings, by default once each, and return their ids. Given `ids`, those without a key keep theirs."""
        ids = np.empty(len(ranges.keys), np.int32) if ids is None else ids
        self._reserve(len(ids), len(ranges.data))
        _look_up(self.arrays, ranges, True, ids)
        _count(self.arrays.counts, ids, np.empty(0, np.int64) if counts is None else counts)
        return ids

    def find(self, ranges: Ranges) -> np.ndarray:
        """The ids of strings, -1 for those that are absent."""
        table = self.arrays
        return Lookup(table.data, table.starts, table.slots, table.state[_MASK]).find(ranges)

    def _reserve(self, symbols: int, byte_count: int) -> None:
        table, size = self.arrays, len(self)
        if size + symbols > MAX_SYMBOLS:
            raise DataError(f"The text has more than {MAX_SYMBOLS:,} distinct tokens.")
        used_bytes = int(table.starts[size])
        self.arrays = Table(
            data=_grown(table.data, used_bytes, used_bytes + byte_count + PADDING),
            starts=_grown(table.starts, size + 1, size + symbols + 1),
            keys=_grown(table.keys, size, size + symbols),
            counts=_grown(table.counts, size, size + symbols),
            slots=_grown(table.slots, len(self.slots), 2 << (2 * (size + symbols)).bit_length()),
            state=table.state,
        )
