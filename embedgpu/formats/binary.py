"""What StarSpace's and fastText's binary files share: packed headers, and the layout of the dictionary."""

import struct
from typing import Any

import numpy as np

from embedgpu.compiled.intrinsics import load_word, store_word
from embedgpu.compiled.jit import compiled
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.symbols import Strings, gather_strings
from embedgpu.formats.contents import Damaged

_ENTRY_TAIL = 10  # NUL, count, type.


@compiled
def _write_entries(symbols: Strings, counts: np.ndarray, word_count: int, out: np.ndarray) -> None:
    for i in range(len(counts)):
        for byte in range(symbols.starts[i], symbols.starts[i + 1]):
            out[byte + i * _ENTRY_TAIL] = symbols.data[byte]
        end = symbols.starts[i + 1] + i * _ENTRY_TAIL
        out[end] = 0
        store_word(out, end + 1, np.uint64(counts[i]))
        out[end + 9] = i >= word_count


def entry_sizes(dictionary: Dictionary) -> np.ndarray:
    return np.diff(dictionary.symbols.starts) + _ENTRY_TAIL


def packed_entries(dictionary: Dictionary) -> np.ndarray:
    entries = np.empty(dictionary.symbols.starts[-1] + _ENTRY_TAIL * len(dictionary), np.uint8)
    _write_entries(dictionary.symbols, dictionary.counts, dictionary.word_count, entries)
    return entries


@compiled
def _read_entries(data: np.ndarray, position: int, ends: np.ndarray, counts: np.ndarray) -> bool:
    """Find the NUL that ends each symbol. Returns whether all entries were there."""
    for i in range(len(ends)):
        while position + _ENTRY_TAIL <= len(data) and data[position] != 0:
            position += 1
        if position + _ENTRY_TAIL > len(data):
            return False
        ends[i], counts[i] = position, load_word(data, position + 1)
        position += _ENTRY_TAIL
    return True


class Cursor:
    """A cursor over the file. No size from it is believed until the file is known to be that long."""

    def __init__(self, data: np.ndarray, position: int) -> None:
        self.data, self.position = data, position

    @property
    def remaining(self) -> int:
        return len(self.data) - self.position

    def peek(self, size: int) -> bytes:
        return self.data[self.position : self.position + size].tobytes()

    def take(self, size: int, part: str) -> np.ndarray:
        """The next bytes, which belong to that `part` of the file."""
        if self.remaining < size:
            raise Damaged(f"it is cut short in {part}")
        self.position += size
        return self.data[self.position - size : self.position]

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size, "its header").data)

    def entries(self, size: int, words: int, labels: int) -> tuple[Strings, np.ndarray, np.ndarray]:
        """The symbols, counts and types of a dictionary whose header gives these sizes."""
        if min(words, labels) < 0 or not 0 < size == words + labels:
            raise Damaged("its header is damaged")
        if size * _ENTRY_TAIL <= self.remaining:
            ends, counts = np.empty(size, np.int64), np.empty(size, np.int64)
            if _read_entries(self.data, self.position, ends, counts):
                starts = np.concatenate([[self.position], ends + _ENTRY_TAIL])
                self.position = int(starts[-1])
                return gather_strings(self.data, starts[:-1], ends), counts, self.data[ends + _ENTRY_TAIL - 1]
        raise Damaged("it is cut short in its dictionary, or its header is damaged")
