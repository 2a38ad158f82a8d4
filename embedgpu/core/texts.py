"""Raw texts, end to end in one array."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from embedgpu.compiled.intrinsics import equal_bytes, load_word, trailing_zeros
from embedgpu.compiled.jit import compiled, inlined
from embedgpu.core.lists import offsets_of
from embedgpu.core.symbols import gather_strings

TEXT_PADDING = 64  # Line ends are searched so many bytes at a time.
ESCAPED_BYTES = 0xDC00  # Plus a byte that is not UTF-8, it is the code that stands for that.
_EACH_BYTE = np.uint64(0x0101010101010101)
_LF, _CR, _SPACE = b"\n\r "
Allocate = Callable[[int], np.ndarray]


def new_bytes(size: int) -> np.ndarray:
    return np.empty(size, np.uint8)


def bits_of(separators: bytes) -> int:
    return sum(1 << byte for byte in set(separators))


class Texts(NamedTuple):
    """Text i is data[starts[i]:stops[i]], and they stand in order. `TEXT_PADDING` spare bytes follow the last."""

    data: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def between(cls, content: bytes | np.ndarray, offsets: np.ndarray, allocate: Allocate) -> "Texts":
        """A copy of texts that stand end to end."""
        first, size = int(offsets[0]), int(offsets[-1] - offsets[0])
        data, offsets = allocate(size + TEXT_PADDING), offsets.astype(np.int64) - first
        data[:size] = np.frombuffer(content, np.uint8, size, first)
        return cls(data, offsets[:-1], offsets[1:])

    @classmethod
    def of(cls, texts: Sequence[bytes], allocate: Allocate = new_bytes) -> "Texts":
        return cls.between(b"".join(texts), offsets_of(np.fromiter(map(len, texts), np.int64, len(texts))), allocate)

    @classmethod
    def of_lines(cls, data: np.ndarray, drops_cr: bool = False, drops_mark: bool = False) -> "Texts":
        """Lines that each end in LF, and then padding. They can lose a CR before it, and a byte order mark."""
        size = len(data) - TEXT_PADDING
        count = size // 64 + 1  # A guess, which saves a pass to count them.
        while True:
            lines = cls(data, np.empty(count, np.int64), np.empty(count, np.int64))
            if (count := _split(lines, size, drops_cr, drops_mark)) <= lines.size:
                return lines.take(slice(count))

    @property
    def size(self) -> int:
        return len(self.starts)

    @property
    def lengths(self) -> np.ndarray:
        return self.stops - self.starts

    @property
    def span(self) -> slice:
        """The part of `data` that holds them."""
        return slice(int(self.starts[0]), int(self.stops[-1])) if self.size else slice(0, 0)

    def take(self, which: slice | np.ndarray) -> "Texts":
        return Texts(self.data, self.starts[which], self.stops[which])

    def as_lines(self) -> np.ndarray:
        """For the host's reader. A line end within a text becomes a space."""
        out = np.empty(self.span.stop - self.span.start + self.size, np.uint8)
        return out[: _write_lines(self, out)]

    def as_list(self) -> list[bytes]:
        data = self.data.data
        return [bytes(data[start:stop]) for start, stop in zip(self.starts.tolist(), self.stops.tolist(), strict=True)]


def with_replaced(texts: Texts, places: np.ndarray, others: Texts) -> Texts:
    """A copy, in which the texts at these places are the others."""
    starts, stops = texts.starts.copy(), texts.stops.copy()
    starts[places], stops[places] = len(texts.data) + others.starts, len(texts.data) + others.stops
    return Texts.between(*gather_strings(np.append(texts.data, others.data), starts, stops), new_bytes)


def shortened(texts: Texts, max_characters: int) -> Texts:
    """Each text's first characters. 0 is no limit."""
    if not max_characters:
        return texts
    out = texts._replace(stops=texts.stops.copy())
    _shorten(out, max_characters)
    return out


@compiled
def _shorten(texts: Texts, max_characters: int) -> None:
    for text in range(len(texts.starts)):
        texts.stops[text] = after_characters(texts.data, texts.starts[text], texts.stops[text], max_characters)


@inlined
def after_characters(data: np.ndarray, position: int, stop: int, count: int) -> int:
    """Where a text's first characters end."""
    while 0 < count < stop - position:
        if count >= 8 and not load_word(data, position) & _EACH_BYTE * np.uint64(0x80):
            position, count = position + 8, count - 8
        else:
            position, count = character_at(data, position, stop)[1], count - 1
    return stop if count else position


@inlined
def _after_mark(data: np.ndarray, start: int, stop: int) -> int:
    return start + 3 if stop - start >= 3 and load_word(data, start) & np.uint64(0xFFFFFF) == 0xBFBBEF else start


@compiled
def _split(out: Texts, size: int, drops_cr: bool, drops_mark: bool) -> int:
    """Returns the number of lines, even if `out` has no room for all."""
    data, count, start = out.data, 0, 0
    for block in range(0, size, 64):
        ends = equal_bytes(data, block, _LF)
        while ends and block + trailing_zeros(ends) < size:
            end = block + trailing_zeros(ends)
            ends &= ends - np.uint64(1)
            if count < len(out.starts):
                out.starts[count] = _after_mark(data, start, end) if drops_mark else start
                out.stops[count] = end - int(drops_cr and end > start and data[end - 1] == _CR)
            count, start = count + 1, end + 1
    return count


@inlined
def trimmed(texts: Texts, text: int, fasttext: bool) -> tuple[int, int]:
    """Without the line ends that close it. fastText takes a byte order mark for letters, and other models drop it."""
    data, start, stop = texts.data, texts.starts[text], texts.stops[text]
    while stop > start and (data[stop - 1] == _LF or data[stop - 1] == _CR):
        stop -= 1
    return start if fasttext else _after_mark(data, start, stop), stop


@inlined
def token_end(data: np.ndarray, position: int, stop: int, separators: int) -> int:
    """`separators` has a bit for each byte up to the space that ends a token."""
    while position < stop:
        word = load_word(data, position)
        up_to_space = (word - _EACH_BYTE * np.uint64(0x21)) & ~word & _EACH_BYTE * np.uint64(0x80)
        position += trailing_zeros(up_to_space) >> 3
        if up_to_space:
            if separators >> data[np.uint64(position)] & 1:
                break
            position += 1
    return min(position, stop)


@inlined
def character_at(data: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    """Its code, and the position after it. A byte that is not UTF-8 is a lone surrogate, as to Python."""
    lead = int(np.int64(data[np.uint64(start)]))
    if lead < 0x80:
        return lead, start + 1
    size = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    code, is_valid = lead & 0x7F >> size, 0xC2 <= lead <= 0xF4 and start + size <= stop
    for position in range(np.uint64(start + 1), np.uint64(start + size)):  # The padding makes this safe.
        code = code << 6 | int(np.int64(data[position])) & 0x3F
        is_valid &= data[position] >> 6 == 2
    is_shortest = size == 2 or code >= (0x800 if size == 3 else 0x10000)
    if is_valid and is_shortest and code <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF:
        return code, start + size
    return ESCAPED_BYTES + lead, start + 1


@compiled
def _write_lines(texts: Texts, out: np.ndarray) -> int:
    size = 0
    for text in range(len(texts.starts)):
        start, stop = trimmed(texts, text, True)
        source, target = texts.data[start:stop], out[size:]
        for i in range(np.uint64(stop - start)):
            target[i] = _SPACE if source[i] == _LF or source[i] == _CR else source[i]
        target[stop - start] = _LF
        size += stop - start + 1
    return size
