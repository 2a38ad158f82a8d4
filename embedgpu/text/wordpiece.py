"""BERT's WordPiece in compiled code. `cuda_kernels/wordpiece.cu` is the twin.

A text is normalised, and each word then takes the longest pieces that fit. The rare text that needs more than that,
such as one that spells out [SEP], is left to the library.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from embedgpu.compiled.intrinsics import load_word, store_word
from embedgpu.compiled.jit import bound, compiled, helper, inlined
from embedgpu.core.lists import Lists
from embedgpu.core.symbols import (
    END_TOKEN,
    PADDING,
    Lookup,
    Strings,
    SymbolTable,
    find_symbol,
    is_end_token,
    key_of,
    pack_strings,
    padded,
)
from embedgpu.core.texts import TEXT_PADDING, Texts, bits_of, character_at, shortened, token_end, with_replaced
from embedgpu.core.tokenizer import NO_MARKUP, GpuCutter, Markup
from embedgpu.text.cutting import TextByText
from embedgpu.text.wordpiece_tables import (
    BREAK,
    ENDING_BYTES,
    FOR_LIBRARY,
    MARKUP,
    TABLED_CODES,
    Normalizing,
    normalizing_of,
)

_SPACE = 32
_GROWTH = 4  # No character's spelling has more bytes than so many times its own.
_LONGEST_SINGLE_TEXT = 1 << 14
_NEEDS_LIBRARY, _LACKS_BYTES = -1, -2


class Vocabulary(NamedTuple):
    lookup: Lookup  # A token's place is its id.
    prefix: np.ndarray  # It marks a piece that continues a word.
    prefix_size: int
    longest: int  # In bytes.
    max_word_characters: int
    unknown_id: int  # It stands for a whole word that cannot be cut.


class Cutting(NamedTuple):
    normalizing: Normalizing
    vocabulary: Vocabulary
    names: Strings  # By id: what a piece is written as, with the space after it.
    ascii: np.ndarray  # uint32, by byte: up to three bytes that it becomes, and their number. 0 needs a closer look.
    label_prefix: np.ndarray
    label_prefix_size: int  # -1 if a text has no labels.
    separators: int  # A bit for each byte up to the space.
    has_end_token: bool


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
def _normalize(cutting: Cutting, data: np.ndarray, start: int, stop: int, out: np.ndarray, size: int) -> int:
    """Write the text's words from out[size] on. Returns where they end, or `_NEEDS_LIBRARY`."""
    spellings, endings, position = cutting.normalizing.spellings, cutting.normalizing.endings, start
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
            return _NEEDS_LIBRARY
        first, size = size, _copy(spellings.data, spellings.starts[code], spellings.starts[code + 1], out, size)
        for place in range(first, size):
            if out[place] == FOR_LIBRARY:
                return _NEEDS_LIBRARY
        ending = load_word(out, size - 8) >> np.uint64(8 * (8 - ENDING_BYTES))
        for place in range(len(endings)):
            if endings[place] == ending:
                return _NEEDS_LIBRARY
    return size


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
def _add_word(vocabulary: Vocabulary, words: np.ndarray, start: int, stop: int, ids: np.ndarray, count: int) -> int:
    """Like `_cut_word`, and quick for a word that is one piece, as most are."""
    piece = find_symbol(vocabulary.lookup, key_of(words, start, stop), words, start, stop)
    if piece < 0 or stop - start > vocabulary.max_word_characters:
        return _cut_word(vocabulary, words, start, stop, ids, count)
    ids[np.uint64(count)] = piece
    return count + 1


@inlined
def _normalize_text(cutting: Cutting, texts: Texts, text: int, words: np.ndarray) -> tuple[int, int]:
    """Where its words start and end in `words`. The bytes before them leave room for a prefix and an ending."""
    start = cutting.vocabulary.prefix_size + PADDING
    store_word(words, start - PADDING, np.uint64(0))
    return start, _normalize(cutting, texts.data, texts.starts[text], texts.stops[text], words, start)


@compiled
def _list_ids(cutting: Cutting, texts: Texts, words: np.ndarray, out: Lists, is_left_out: np.ndarray) -> None:
    count = out.starts[0] = 0
    for text in range(len(texts.starts)):
        position, stop = _normalize_text(cutting, texts, text, words)
        is_left_out[text] = stop == _NEEDS_LIBRARY
        while position < stop:
            end = token_end(words, position, stop, 1 << BREAK)
            if end > position:
                count = _add_word(cutting.vocabulary, words, position, end, out.items, count)
            position = end + 1
        out.starts[text + 1] = count


@inlined
def _spell_text(
    cutting: Cutting, words: np.ndarray, position: int, stop: int, max_pieces: int, ids: np.ndarray, out: np.ndarray,
    size: int,
) -> int:  # fmt: skip
    names, pieces = cutting.names, 0
    while position < stop and pieces < max_pieces:
        end = token_end(words, position, stop, 1 << BREAK)
        if end > position and words[np.uint64(position)] == MARKUP:
            if size + end - position + TEXT_PADDING > len(out):
                return _LACKS_BYTES
            size = _copy(words, position + 1, end, out, size) + 1
            out[size - 1] = _SPACE
        elif end > position:
            count = min(_add_word(cutting.vocabulary, words, position, end, ids, 0), max_pieces - pieces)
            for place in range(np.uint64(count)):
                first, last = names.starts[np.uint32(ids[place])], names.starts[np.uint32(ids[place] + 1)]
                if size + last - first + TEXT_PADDING > len(out):
                    return _LACKS_BYTES
                size = _copy(names.data, first, last, out, size)
            pieces += count
        position = end + 1
    return size


@compiled
def _spell(
    cutting: Cutting, texts: Texts, max_pieces: int, words: np.ndarray, ids: np.ndarray, out: Strings,
    is_left_out: np.ndarray,
) -> int:  # fmt: skip
    """Returns the number of bytes, or else `_LACKS_BYTES` or, if a text was left out, `_NEEDS_LIBRARY`."""
    size = out.starts[0] = 0
    is_whole = True
    for text in range(len(texts.starts)):
        start, stop = _normalize_text(cutting, texts, text, words)
        is_left_out[text] = stop == _NEEDS_LIBRARY
        is_whole &= stop != _NEEDS_LIBRARY
        size = out.starts[text + 1] = _spell_text(cutting, words, start, stop, max_pieces, ids, out.data, size)
        if size == _LACKS_BYTES:
            return size
    return size if is_whole else _NEEDS_LIBRARY


class WordPiece:
    """The tables of a tokenizer for which `has_tables` holds."""

    def __init__(self, library: Any, description: dict[str, Any]) -> None:
        model, table = description["model"], SymbolTable()
        tokens = pack_strings(token.encode() for token in sorted(model["vocab"], key=model["vocab"].get))
        table.add(tokens.keyed())
        prefix = model["continuing_subword_prefix"].encode()
        self._normalizing = normalizing_of(library, description)
        self._vocabulary = Vocabulary(
            lookup=Lookup(*tokens, table.slots, np.uint64(len(table.slots) // 2 - 1)),
            prefix=padded(prefix),
            prefix_size=len(prefix),
            longest=int(np.diff(tokens.starts).max()),
            max_word_characters=model["max_input_chars_per_word"],
            unknown_id=model["vocab"][model["unk_token"]],
        )

    def cutting(self, markup: Markup, names: Strings) -> Cutting:
        spellings, plain = self._normalizing.spellings, np.zeros(256, np.uint32)
        for byte in range(128):
            plain[byte] = int.from_bytes(spellings.at(byte), "little") | len(spellings.at(byte)) << 24
        plain[list(b"]>")] = 0  # These may end an added token,
        if markup.has_end_token:  # and these start markup.
            plain[END_TOKEN[0]] = 0
        if markup.has_labels:
            plain[markup.label_prefix[0] if markup.label_prefix else slice(None)] = 0
        return Cutting(
            normalizing=self._normalizing,
            vocabulary=self._vocabulary,
            names=names,
            ascii=plain,
            label_prefix=padded(markup.label_prefix),
            label_prefix_size=len(markup.label_prefix) if markup.has_labels else -1,
            separators=bits_of(markup.spaces + b"\0"),
            has_end_token=markup.has_end_token,
        )

    def room_for(self, longest_text: int) -> np.ndarray:
        """For the words of one text."""
        return np.empty(_GROWTH * longest_text + self._vocabulary.prefix_size + TEXT_PADDING, np.uint8)

    def ids(self, texts: Texts) -> tuple[Lists, np.ndarray]:
        """Each text's pieces, and the places of the texts that were left to the library."""
        most = _GROWTH * (texts.span.stop - texts.span.start) + 1
        out, is_left_out = (
            Lists(np.empty(texts.size + 1, np.int64), np.empty(most, np.int32)),
            np.empty(texts.size, bool),
        )
        words = self.room_for(texts.lengths.max(initial=0))
        _list_ids(self.cutting(NO_MARKUP, pack_strings([])), texts, words, out, is_left_out)
        return Lists(out.starts, out.items[: out.starts[-1]]), np.flatnonzero(is_left_out)


class WordPieceCutter:
    """A `Cutter`. `by_library` cuts the texts that the tables cannot. A limit of 0 is none."""

    def __init__(self, wordpiece: WordPiece, by_library: TextByText, max_characters: int, max_pieces: int) -> None:
        self._wordpiece, self._by_library = wordpiece, by_library
        self._cutting = wordpiece.cutting(by_library.markup, by_library.names)
        self._max_characters, self._max_pieces = max_characters, max_pieces or np.iinfo(np.int64).max
        self._longest_single_text = min(_LONGEST_SINGLE_TEXT, max_characters or _LONGEST_SINGLE_TEXT)
        self._idle: list[tuple[Callable[[], int], memoryview, memoryview, memoryview]] = []
        self.on_gpu = GpuCutter("wordpiece.cu", self._cutting, max_characters, max_pieces)

    def _arguments(self, texts: Texts, room: int) -> tuple[Any, ...]:
        words = self._wordpiece.room_for(texts.lengths.max(initial=0))
        ids = np.empty(min(len(words), _GROWTH * self._cutting.vocabulary.max_word_characters) + 1, np.int32)
        out = Strings(np.empty(room + TEXT_PADDING, np.uint8), np.empty(texts.size + 1, np.int64))
        return self._cutting, texts, self._max_pieces, words, ids, out, np.empty(texts.size, bool)

    def cut(self, texts: Texts) -> Texts:
        kept, room = shortened(texts, self._max_characters), 2 * (texts.span.stop - texts.span.start) + TEXT_PADDING
        while True:
            *arguments, out, is_left_out = self._arguments(kept, room)
            if _spell(*arguments, out, is_left_out) != _LACKS_BYTES:  # type: ignore[call-arg]
                break
            room *= 2
        left_out = np.flatnonzero(is_left_out)
        cut = Texts(out.data[: out.starts[-1] + TEXT_PADDING], out.starts[:-1], out.starts[1:])
        return with_replaced(cut, left_out, self._by_library.cut(texts.take(left_out))) if len(left_out) else cut

    def _bound(self) -> tuple[Callable[[], int], memoryview, memoryview, memoryview]:
        """A call for one text, and its input's bytes, its input's length and its output's bytes."""
        texts = Texts.of([bytes(_LONGEST_SINGLE_TEXT)])
        arguments = self._arguments(texts, _GROWTH * _LONGEST_SINGLE_TEXT)
        return bound(_spell, *arguments), texts.data.data, texts.stops.data, arguments[-2].data.data

    def cut_one(self, text: bytes) -> bytes:
        if len(text) <= self._longest_single_text:
            try:
                buffers = self._idle.pop()
            except IndexError:
                buffers = self._bound()
            spell, source, stops, target = buffers
            source[: len(text)] = text
            stops[0] = len(text)
            size = spell()
            spelled = target[:size].tobytes() if size >= 0 else None
            self._idle.append(buffers)
            if spelled is not None:
                return spelled
        return self.cut(Texts.of([text])).as_list()[0]
