"""BERT's WordPiece in compiled code. `cuda_kernels/wordpiece.cu` is the twin.

A text is normalised, and each word then takes the longest pieces that fit. The rare text that needs more than that,
such as one that spells out [SEP], is left to the library.
"""

from typing import Any, NamedTuple

import numpy as np

from embedgpu.compiled.intrinsics import equal_bytes, load_word, prefetch, store_word, trailing_zeros
from embedgpu.compiled.jit import bound, compiled, helper, inlined
from embedgpu.core.lists import Lists
from embedgpu.core.symbols import PADDING, Strings, find_symbol, is_end_token, key_of
from embedgpu.core.texts import TEXT_PADDING, Texts, after_characters, character_at, token_end, with_replaced
from embedgpu.core.tokenizer import GpuCutter
from embedgpu.text.compiled_cutter import BoundCall, CompiledCutter
from embedgpu.text.cutting import TextByText
from embedgpu.text.wordpiece_tables import (
    BREAK,
    ENDING_BYTES,
    FOR_LIBRARY,
    MARKUP,
    TABLED_CODES,
    Cutting,
    Vocabulary,
)

_SPACE = 32
_GROWTH = 4  # No character's spelling has more bytes than so many times its own.
_LONGEST_SINGLE_TEXT = 1 << 14
_NO_LIMIT = np.iinfo(np.int64).max
_NEEDS_LIBRARY, _LACKS_BYTES = -1, -2
_REMEMBERED_BITS, _REMEMBERED_PIECES = 17, 5
_SCATTER = np.uint64(0x9E3779B97F4A7C15)


class Room(NamedTuple):
    """One thread's scratch space."""

    words: np.ndarray  # uint8: a text, normalised.
    edges: np.ndarray  # int64: where each of its words starts and ends.
    keys: np.ndarray  # uint64, for each word.
    ids: np.ndarray  # int32: its pieces.
    # int32, flat: for the words that were met last, 8 numbers each. They are its key, its pieces' count, and those.
    remembered: np.ndarray

    @classmethod
    def of(cls, cutting: Cutting, longest_text: int, old: "Room | None" = None) -> "Room":
        size = longest_text + cutting.vocabulary.prefix_size + PADDING + TEXT_PADDING
        return cls(
            words=np.empty(_GROWTH * size, np.uint8),
            edges=np.empty(2 * size, np.int64),
            keys=np.empty(size, np.uint64),
            ids=np.empty(_GROWTH * size, np.int32),
            remembered=old.remembered if old else np.zeros(8 << _REMEMBERED_BITS, np.int32),
        )


@inlined
def _copy(data: np.ndarray, start: int, stop: int, out: np.ndarray, size: int) -> int:
    for offset in range(0, stop - start, 8):
        store_word(out, size + offset, load_word(data, start + offset))
    return size + stop - start


@helper
def _markup_end(cutting: Cutting, data: np.ndarray, start: int, stop: int) -> int:
    """The end of the token at `start` if it is a label or the word </s>, and otherwise `start`."""
    end, matched = token_end(data, start, stop, cutting.separators), 0
    while matched < cutting.label_prefix_size <= end - start and data[start + matched] == cutting.label_prefix[matched]:
        matched += 1
    if matched == cutting.label_prefix_size or (cutting.has_end_token and is_end_token(data, start, end)):
        return end
    return start


@inlined
def _normalize(cutting: Cutting, data: np.ndarray, start: int, stop: int, out: np.ndarray) -> tuple[int, int]:
    """Write the text's words. Returns where they start, and where they end or else `_NEEDS_LIBRARY`."""
    spellings, endings, position = cutting.normalizing.spellings, cutting.normalizing.endings, start
    size = origin = cutting.vocabulary.prefix_size + PADDING  # It leaves room for a prefix, and for an ending.
    store_word(out, origin - PADDING, np.uint64(0))
    while position < stop:
        plain = cutting.ascii[data[np.uint64(position)]]
        if plain:
            store_word(out, size, np.uint64(plain))
            size += int(np.int64(plain)) >> 24
            position += 1
            continue
        before = _SPACE if position == start else data[position - 1]
        if before <= _SPACE and cutting.separators >> before & 1:
            end = _markup_end(cutting, data, position, stop)
            if end > position:
                out[size], out[size + 1] = BREAK, MARKUP
                size = _copy(data, position, end, out, size + 2)
                out[size] = BREAK
                size, position = size + 1, end
                continue
        code, position = character_at(data, position, stop)
        if code >= TABLED_CODES:
            return origin, _NEEDS_LIBRARY
        first, size = size, _copy(spellings.data, spellings.starts[code], spellings.starts[code + 1], out, size)
        for place in range(first, size):
            if out[place] == FOR_LIBRARY:
                return origin, _NEEDS_LIBRARY
        ending = load_word(out, size - 8) >> np.uint64(8 * (8 - ENDING_BYTES))
        for place in range(len(endings)):
            if endings[place] == ending:
                return origin, _NEEDS_LIBRARY
    return origin, size


@helper
def _cut_word(vocabulary: Vocabulary, words: np.ndarray, start: int, stop: int, ids: np.ndarray, count: int) -> int:
    """Add its pieces to `ids`, and return their new number. The prefix is written over the bytes before each piece."""
    characters = 0
    for place in range(start, stop):
        characters += int(words[place] & 0xC0 != 0x80)
    first_piece, first, piece = count, start, 0 if characters <= vocabulary.max_word_characters else -1
    while start < stop and piece >= 0:
        end, piece = min(stop, first + vocabulary.longest), -1
        while end > start:
            piece = find_symbol(vocabulary.lookup, key_of(words, first, end), words, first, end)
            if piece >= 0:
                break
            end -= 1
        ids[count] = piece
        count, start, first = count + 1, end, end - vocabulary.prefix_size
        for place in range(vocabulary.prefix_size):
            words[first + place] = vocabulary.prefix[place]
    if piece >= 0:
        return count
    ids[first_piece] = vocabulary.unknown_id
    return first_piece + 1


@inlined
def _entry_of(key: np.uint64) -> np.uint64:
    return ((key ^ key >> np.uint64(32)) * _SCATTER >> np.uint64(64 - _REMEMBERED_BITS)) * np.uint64(8)


@inlined
def _find_words(room: Room, start: int, stop: int) -> int:
    """Fill the edges and the keys. Returns twice the number of words."""
    count, was_break = np.uint64(0), np.uint64(1)
    for block in range(start, stop + 1, 64):
        breaks = equal_bytes(room.words, block, BREAK)
        if stop - block < 64:
            breaks |= ~np.uint64(0) << np.uint64(stop - block)
        changes, was_break = breaks ^ (breaks << np.uint64(1) | was_break), breaks >> np.uint64(63)
        while changes:
            room.edges[count] = block + trailing_zeros(changes)
            count, changes = count + np.uint64(1), changes & changes - np.uint64(1)
    for word in range(count // np.uint64(2)):
        key = room.keys[word] = key_of(room.words, room.edges[word + word], room.edges[word + word + np.uint64(1)])
        prefetch(room.remembered, _entry_of(key))
    return int(np.int64(count))


@inlined
def _add_word(vocabulary: Vocabulary, room: Room, edge: int, count: int) -> int:
    """Like `_cut_word`, and quick for a word that was met lately. `edge` is the place of its start."""
    key, ids, remembered = room.keys[edge // 2], room.ids, room.remembered
    entry = _entry_of(key)
    low, high, first = np.int32(key), np.int32(key >> np.uint64(32)), entry + np.uint64(3)
    if remembered[entry] == low and remembered[entry + np.uint64(1)] == high:
        for place in range(np.uint64(_REMEMBERED_PIECES)):  # Copying too many spares a branch.
            ids[np.uint64(count) + place] = remembered[first + place]
        return count + remembered[entry + np.uint64(2)]
    after = _cut_word(vocabulary, room.words, room.edges[edge], room.edges[edge + 1], ids, count)
    if after - count <= _REMEMBERED_PIECES:
        remembered[entry], remembered[entry + np.uint64(1)], remembered[entry + np.uint64(2)] = low, high, after - count
        for place in range(np.uint64(_REMEMBERED_PIECES)):
            remembered[first + place] = ids[np.uint64(count) + place]
    return after


@helper
def list_pieces(cutting: Cutting, data: np.ndarray, start: int, stop: int, room: Room) -> int:
    """Put a text's ids in the room. Returns their number, or -1 if it holds markup or needs the library."""
    start, stop = _normalize(cutting, data, start, stop, room.words)
    count, edges = 0, room.edges
    for edge in range(0, _find_words(room, start, stop), 2):
        if room.words[np.uint64(edges[edge])] == MARKUP:
            return _NEEDS_LIBRARY
        count = _add_word(cutting.vocabulary, room, edge, count)
    return _NEEDS_LIBRARY if stop == _NEEDS_LIBRARY else count


@compiled
def _list_ids(cutting: Cutting, texts: Texts, room: Room, out: Lists, is_left_out: np.ndarray) -> None:
    out.starts[0] = 0
    for text in range(len(texts.starts)):
        count = list_pieces(cutting, texts.data, texts.starts[text], texts.stops[text], room)
        for place in range(count):
            out.items[out.starts[text] + place] = room.ids[place]
        out.starts[text + 1], is_left_out[text] = out.starts[text] + max(0, count), count < 0


def ids_of(cutting: Cutting, texts: Texts) -> tuple[Lists, np.ndarray]:
    """Each text's pieces, and the places of the texts that were left to the library."""
    most, is_left_out = _GROWTH * (texts.span.stop - texts.span.start), np.empty(texts.size, bool)
    out = Lists(np.empty(texts.size + 1, np.int64), np.empty(most, np.int32))
    _list_ids(cutting, texts, Room.of(cutting, texts.lengths.max(initial=0)), out, is_left_out)
    return Lists(out.starts, out.items[: out.starts[-1]]), np.flatnonzero(is_left_out)


@inlined
def _spell_text(
    cutting: Cutting, room: Room, start: int, stop: int, max_pieces: int, out: np.ndarray, size: int
) -> int:
    names, words, ids, pieces = cutting.names, room.words, room.ids, 0
    for edge in range(0, _find_words(room, start, stop), 2):
        position, end = room.edges[edge], room.edges[edge + 1]
        if words[np.uint64(position)] == MARKUP:
            if size + end - position + TEXT_PADDING > len(out):
                return _LACKS_BYTES
            size = _copy(words, position + 1, end, out, size) + 1
            out[size - 1] = _SPACE
        elif pieces < max_pieces:
            count = min(_add_word(cutting.vocabulary, room, edge, 0), max_pieces - pieces)
            for place in range(np.uint64(count)):
                first, last = names.starts[np.uint32(ids[place])], names.starts[np.uint32(ids[place] + 1)]
                if size + last - first + TEXT_PADDING > len(out):
                    return _LACKS_BYTES
                size = _copy(names.data, first, last, out, size)
            pieces += count
    return size


@compiled
def _spell(
    cutting: Cutting, texts: Texts, max_characters: int, max_pieces: int, room: Room, out: Strings,
    is_left_out: np.ndarray,
) -> int:  # fmt: skip
    """Returns the number of bytes, or else `_LACKS_BYTES` or, if a text was left out, `_NEEDS_LIBRARY`."""
    size = out.starts[0] = 0
    is_whole = True
    for text in range(len(texts.starts)):
        end = after_characters(texts.data, texts.starts[text], texts.stops[text], max_characters)
        start, stop = _normalize(cutting, texts.data, texts.starts[text], end, room.words)
        is_left_out[text] = stop == _NEEDS_LIBRARY
        is_whole &= stop != _NEEDS_LIBRARY
        size = out.starts[text + 1] = _spell_text(cutting, room, start, stop, max_pieces, out.data, size)
        if size == _LACKS_BYTES:
            return size
    return size if is_whole else _NEEDS_LIBRARY


class WordPieceCutter(CompiledCutter):
    """A `Cutter`. `by_library` cuts the texts that the tables cannot. A limit of 0 is none."""

    def __init__(self, cutting: Cutting, by_library: TextByText, max_characters: int, max_pieces: int) -> None:
        super().__init__(_LONGEST_SINGLE_TEXT)
        self.cutting, self._by_library = cutting, by_library
        self.max_characters, self.max_pieces = max_characters or _NO_LIMIT, max_pieces or _NO_LIMIT
        self.on_gpu = GpuCutter("wordpiece.cu", cutting, max_characters, max_pieces)

    def room(self, longest_text: int, old: Room | None = None) -> Room:
        return Room.of(self.cutting, longest_text, old)

    def _arguments(self, texts: Texts, size: int) -> tuple[Any, ...]:
        out = Strings(np.empty(size + TEXT_PADDING, np.uint8), np.empty(texts.size + 1, np.int64))
        room, is_left_out = self.room(texts.lengths.max(initial=0)), np.empty(texts.size, bool)
        return self.cutting, texts, self.max_characters, self.max_pieces, room, out, is_left_out

    def cut(self, texts: Texts) -> Texts:
        arguments = self._arguments(texts, 2 * (texts.span.stop - texts.span.start) + TEXT_PADDING)
        while _spell(*arguments) == _LACKS_BYTES:
            arguments = self._arguments(texts, 2 * len(arguments[-2].data))
        out, left_out = arguments[-2], np.flatnonzero(arguments[-1])
        cut = Texts(out.data[: out.starts[-1] + TEXT_PADDING], out.starts[:-1], out.starts[1:])
        return with_replaced(cut, left_out, self._by_library.cut(texts.take(left_out))) if len(left_out) else cut

    def _bound(self) -> BoundCall:
        texts = Texts.of([bytes(_LONGEST_SINGLE_TEXT)])
        arguments = self._arguments(texts, _GROWTH * _LONGEST_SINGLE_TEXT)
        return bound(_spell, *arguments), texts.data.data, texts.stops.data, arguments[-2].data.data
