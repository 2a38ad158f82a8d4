"""A hash table of byte strings in flat arrays. Ids follow the order of insertion."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from embedgpu.compiled.intrinsics import load_word, prefetch, store_word
from embedgpu.compiled.jit import compiled, helper, inlined
from embedgpu.errors import DataError

PADDING = 8  # Text is read and written in 8-byte words, so every buffer ends with this much slack.
MAX_SYMBOLS = 2**31 - 2
_SIZE, _MASK = 0, 1
_FIRST_SLOTS = 1024
_LOOKAHEAD = 16
_U32 = np.uint64(32)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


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
        data, starts = self.data.tobytes(), self.starts.tolist()
        return [data[start:stop] for start, stop in zip(starts, starts[1:], strict=False)]  # noqa: RUF007

    def take(self, indices: np.ndarray) -> "Strings":
        return gather_strings(self.data, self.starts[indices], self.starts[indices + 1])

    def start_with(self, prefix: bytes) -> np.ndarray:
        found = np.flatnonzero(np.diff(self.starts) >= len(prefix))
        for offset, byte in enumerate(prefix):
            found = found[self.data[self.starts[found] + offset] == byte]
        result = np.zeros(self.size, bool)
        result[found] = True
        return result

    def end_with(self, byte: int) -> np.ndarray:
        return (np.diff(self.starts) > 0) & (self.data[self.starts[1:] - 1] == byte)


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts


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
        for position in range(target.starts[i], target.starts[i + 1]):
            target.data[position] = data[position + shift]


class Table(NamedTuple):
    """The arrays of a `SymbolTable`, as compiled code sees them."""

    data: np.ndarray
    starts: np.ndarray
    hashes: np.ndarray
    counts: np.ndarray
    slots: np.ndarray  # (hash << 32) | (id + 1), or 0. Only the first mask + 1 are in use, to stay in cache.
    state: np.ndarray  # Size and mask.


@inlined
def _word_within(text: np.ndarray, position: int, stop: int) -> np.uint64:
    word = load_word(text, position)
    left = stop - position
    return word if left >= 8 else word & ((np.uint64(1) << np.uint64(8 * left)) - np.uint64(1))


@inlined
def hash_bytes(text: np.ndarray, start: int, stop: int) -> np.uint64:
    state = np.uint64(stop - start)
    for position in range(start, stop, 8):
        state = (state ^ _word_within(text, position, stop)) * _MULTIPLIER
        state ^= state >> _U32
    return (state * _MULTIPLIER) >> _U32


@inlined
def _probe(table: Table, text: np.ndarray, start: int, stop: int, hashed: np.uint64) -> int:
    """The slot that holds a string, or the free one where it belongs."""
    mask = table.state[_MASK]
    slot = np.int64(hashed) & mask
    while table.slots[slot] != 0:
        if table.slots[slot] >> _U32 == hashed:
            symbol = _symbol_in(table, slot)
            first, last = table.starts[symbol], table.starts[symbol + 1]
            same = last - first == stop - start
            offset = 0
            while same and offset < last - first:
                same = _word_within(table.data, first + offset, last) == _word_within(text, start + offset, stop)
                offset += 8
            if same:
                break
        slot = (slot + 1) & mask
    return slot


@inlined
def _symbol_in(table: Table, slot: int) -> int:
    return int(np.int64(np.uint32(table.slots[slot]))) - 1


@helper
def _double(slots: np.ndarray, hashes: np.ndarray, state: np.ndarray) -> None:
    mask = state[_MASK] = 2 * state[_MASK] + 1
    for slot in range(mask + 1):
        slots[slot] = 0
    for symbol in range(state[_SIZE]):
        slot = np.int64(hashes[symbol]) & mask
        while slots[slot] != 0:
            slot = (slot + 1) & mask
        slots[slot] = (np.uint64(hashes[symbol]) << _U32) | np.uint64(symbol + 1)


@inlined
def intern(table: Table, text: np.ndarray, start: int, stop: int, hashed: np.uint64, count: int) -> int:
    """Count a string and return its id. The caller has reserved room for it."""
    slot = _probe(table, text, start, stop, hashed)
    symbol = _symbol_in(table, slot)
    if symbol >= 0:
        table.counts[symbol] += count
        return symbol
    symbol = table.state[_SIZE]
    first = table.starts[symbol]
    for offset in range(0, stop - start, 8):
        store_word(table.data, first + offset, load_word(text, start + offset))
    table.starts[symbol + 1] = first + stop - start
    table.hashes[symbol] = hashed
    table.counts[symbol] = count
    table.slots[slot] = (hashed << _U32) | np.uint64(symbol + 1)
    table.state[_SIZE] = symbol + 1
    if 2 * symbol >= table.state[_MASK]:
        _double(table.slots, table.hashes, table.state)
    return symbol


@compiled
def _hash_all(strings: Strings, hashes: np.ndarray) -> None:
    for i in range(len(hashes)):
        hashes[i] = hash_bytes(strings.data, strings.starts[i], strings.starts[i + 1])


@compiled
def _look_up_all(table: Table, strings: Strings, hashes: np.ndarray, counts: np.ndarray, ids: np.ndarray) -> None:
    """Find each string. Given counts, add those that are missing."""
    for i in range(len(ids)):
        # A large table misses the cache three times per string: slot, offset and bytes. Start each miss early.
        if i + 3 * _LOOKAHEAD < len(ids):
            mask = table.state[_MASK]
            prefetch(table.slots, hashes[i + 3 * _LOOKAHEAD] & mask)
            likely = _symbol_in(table, hashes[i + 2 * _LOOKAHEAD] & mask)
            prefetch(table.starts, likely)
            prefetch(table.counts, likely)
            prefetch(table.data, table.starts[max(0, _symbol_in(table, hashes[i + _LOOKAHEAD] & mask))])
        start, stop, hashed = strings.starts[i], strings.starts[i + 1], np.uint64(hashes[i])
        if len(counts):
            ids[i] = intern(table, strings.data, start, stop, hashed, counts[i])
        else:
            ids[i] = _symbol_in(table, _probe(table, strings.data, start, stop, hashed))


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
            hashes=np.empty(0, np.uint32),
            counts=np.empty(0, np.int64),
            slots=np.empty(_FIRST_SLOTS, np.uint64),
            state=np.empty(2, np.int64),
        )
        self.clear()

    def __len__(self) -> int:
        return int(self.arrays.state[_SIZE])

    @property
    def strings(self) -> Strings:
        starts = self.arrays.starts[: len(self) + 1]
        return Strings(self.arrays.data[: starts[-1] + PADDING], starts)

    @property
    def counts(self) -> np.ndarray:
        return self.arrays.counts[: len(self)]

    @property
    def hashes(self) -> np.ndarray:
        return self.arrays.hashes[: len(self)]

    def clear(self) -> None:
        self.arrays.state[:] = 0, _FIRST_SLOTS - 1
        self.arrays.slots[:_FIRST_SLOTS] = 0

    def reserve(self, symbols: int, byte_count: int) -> None:
        """Make room for that many new strings."""
        table, size = self.arrays, len(self)
        if size + symbols > MAX_SYMBOLS:
            raise DataError(f"The text has more than {MAX_SYMBOLS:,} distinct tokens.")
        used_bytes = int(table.starts[size])
        self.arrays = Table(
            data=_grown(table.data, used_bytes, used_bytes + byte_count + PADDING),
            starts=_grown(table.starts, size + 1, size + symbols + 1),
            hashes=_grown(table.hashes, size, size + symbols),
            counts=_grown(table.counts, size, size + symbols),
            slots=_grown(table.slots, table.state[_MASK] + 1, 1 << (2 * (size + symbols)).bit_length()),
            state=table.state,
        )

    def add(self, strings: Strings, counts: np.ndarray, hashes: np.ndarray | None = None) -> np.ndarray:
        """Count strings, and return their ids."""
        self.reserve(strings.size, len(strings.data))
        return self._look_up(strings, counts, hashes)

    def find(self, strings: Strings, hashes: np.ndarray | None = None) -> np.ndarray:
        """The ids of strings, -1 for those that are absent."""
        return self._look_up(strings, np.empty(0, np.int64), hashes)

    def _look_up(self, strings: Strings, counts: np.ndarray, hashes: np.ndarray | None) -> np.ndarray:
        if hashes is None:
            hashes = np.empty(strings.size, np.uint32)
            _hash_all(strings, hashes)
        ids = np.empty(strings.size, np.int32)
        _look_up_all(self.arrays, strings, hashes, counts, ids)
        return ids
