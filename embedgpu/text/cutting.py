"""Cutting queries with any tokenizer, a word or a text at a time."""

import codecs
import itertools
import re
from collections.abc import Callable

import numpy as np

from embedgpu.compiled.jit import compiled
from embedgpu.core.lists import Lists, offsets_of
from embedgpu.core.symbols import END_TOKEN, Ranges, Strings, SymbolTable, key_of, pack_strings
from embedgpu.core.texts import Texts, bits_of, new_bytes, token_end, trimmed
from embedgpu.core.tokenizer import Markup, Tokenizer, unlike_a_label
from embedgpu.text.scan import WEIGHT_MARKER

_MOST_REMEMBERED_BYTES = 1 << 28
_BYTES_PER_ENTRY = 120  # Of a dictionary of strings, beside their letters.
_MOST_MET_WORDS, _MOST_MET_BYTES = 500_000, 1 << 24  # For each thread.
_ONE_BY_ONE_BYTES = 1 << 14  # Below this, finding the distinct words costs more than it saves.


@compiled
def _list_words(texts: Texts, spaces: int, keeps_mark: bool, words: Ranges, firsts: np.ndarray) -> int:
    count = 0
    for text in range(len(texts.starts)):
        firsts[text] = count
        position, stop = trimmed(texts, text, keeps_mark)
        while position < stop:
            end = token_end(texts.data, position, stop, spaces)
            if end > position:
                words.starts[count], words.stops[count] = position, end
                words.keys[count] = key_of(texts.data, position, end)
                count += 1
            position = end + 1
    firsts[len(texts.starts)] = count
    return count


def list_words(texts: Texts, spaces: bytes, keeps_mark: bool) -> tuple[Ranges, np.ndarray]:
    """All the texts' words, and the offsets of each text's among them."""
    most = (texts.span.stop - texts.span.start) // 2 + texts.size
    words = Ranges(texts.data, np.empty(most, np.int64), np.empty(most, np.int64), np.empty(most, np.uint64))
    firsts = np.empty(texts.size + 1, np.int64)
    count = _list_words(texts, bits_of(spaces), keeps_mark, words, firsts)
    return Ranges(texts.data, words.starts[:count], words.stops[:count], words.keys[:count]), firsts


class WordByWord:
    """A `Cutter`. The tokenizer sees each distinct word once, and its answers are remembered."""

    on_gpu = None

    def __init__(self, tokenizer: Tokenizer, markup: Markup, threads: int = 1) -> None:
        """`threads` share the cutting of many new words."""
        self._tokenizer, self._markup, self._threads = tokenizer, markup, threads
        self._to_spaces = bytes.maketrans(markup.spaces, b" " * len(markup.spaces))
        self._remembered: dict[bytes, bytes] = {}
        self._remembered_bytes = 0
        self._idle: list[tuple[SymbolTable, Strings]] = []

    def _spelled_anew(self, words: list[bytes]) -> dict[bytes, bytes]:
        markup, prefix = self._markup, self._markup.label_prefix
        (starts, items), names = self._tokenizer.pieces(pack_strings(words), self._threads)
        names = [unlike_a_label(name, prefix) + b"\0" for name in names]
        joined = b"".join(map(names.__getitem__, items.tolist()))
        edges = offsets_of(np.fromiter(map(len, names), np.int64)[items])[starts].tolist()
        spelled = {}
        for word, (start, stop) in zip(words, itertools.pairwise(edges), strict=True):
            if 0 in word:  # NUL ends a token, but not a word.
                spelled[word] = b"\0".join(each[:-1] for each in self.spelled(word.split(b"\0"))) + b" "
            elif markup.has_labels and word.startswith(prefix):
                spelled[word] = b" " if markup.drops_labels else word + b" "
            elif markup.has_end_token and word == END_TOKEN:
                spelled[word] = word + b" "
            else:
                spelled[word] = joined[start:stop][:-1] + b" "
        return spelled

    def spelled(self, words: list[bytes]) -> list[bytes]:
        """Each word in its pieces, and then a space."""
        remembered = self._remembered  # Another thread may replace it meanwhile.
        try:
            return [remembered[word] for word in words]
        except KeyError:
            new = self._spelled_anew([word for word in words if word not in remembered])
        remembered.update(new)
        self._remembered_bytes += _BYTES_PER_ENTRY * len(new) + sum(map(len, new)) + sum(map(len, new.values()))
        if self._remembered_bytes > _MOST_REMEMBERED_BYTES:
            self._remembered, self._remembered_bytes = {}, 0
        return [remembered[word] for word in words]

    def cut_one(self, text: bytes) -> bytes:
        if not self._markup.keeps_byte_order_mark:
            text = text.removeprefix(codecs.BOM_UTF8)
        return b"".join(self.spelled(text.translate(self._to_spaces).split(b" ")))

    def cut(self, texts: Texts) -> Texts:
        if texts.span.stop - texts.span.start < _ONE_BY_ONE_BYTES:
            return Texts.of([self.cut_one(text) for text in texts.as_list()])
        words, firsts = list_words(texts, self._markup.spaces, self._markup.keeps_byte_order_mark)
        # Each thread keeps the words that it has met in arrays, so that only new ones need Python and its lock.
        try:
            met, spellings = self._idle.pop()
        except IndexError:
            met, spellings = SymbolTable(), pack_strings([])
        ids = met.add(words)
        if len(met) > spellings.size:
            new = Strings(met.strings.data, met.strings.starts[spellings.size :])
            spellings = spellings.followed_by(pack_strings(self.spelled(new.as_list())))
        spelled = spellings.take(ids)
        if len(met) <= _MOST_MET_WORDS and len(spellings.data) <= _MOST_MET_BYTES:
            self._idle.append((met, spellings))
        return Texts.between(spelled.data, spelled.starts[firsts], new_bytes)


class TextByText:
    """A `Cutter` for a tokenizer that must see whole texts.

    `ids_of` gives their pieces, as places among `names`. A piece with an empty name is left out.
    """

    on_gpu = None

    def __init__(self, ids_of: Callable[[list[bytes]], Lists], names: list[bytes], markup: Markup) -> None:
        self._ids_of, prefix = ids_of, markup.label_prefix
        self.names = pack_strings(unlike_a_label(name, prefix) + b" " for name in names)
        self._spaces = markup.spaces + b"\0"
        rest, marks = b"[^%s]" % re.escape(self._spaces), []
        if markup.has_labels:
            marks.append(re.escape(prefix) + rest + (b"*" if prefix else b"+"))
        if markup.has_labels and not markup.has_end_token:  # To fastText's classifier it is a word.
            marks.append(rest + b"*" + WEIGHT_MARKER + rest + b"*")
        if markup.has_end_token:
            marks.append(END_TOKEN)
        self._marks = re.compile(b"(?<!%s)(%s)(?!%s)" % (rest, b"|".join(marks), rest)) if marks else None

    def _split(self, text: bytes) -> list[bytes]:
        """Stretches of words, and between each two of them a token that is not cut."""
        parts = self._marks.split(text) if self._marks else [text]
        return parts if len(parts) == 1 else [part.strip(self._spaces) for part in parts]

    def _spelled(self, texts: list[bytes]) -> list[bytes]:
        split = list(map(self._split, texts))
        starts, ids = self._ids_of([stretch for parts in split for stretch in parts[::2]])
        pieces = self.names.take(ids)
        stretches = iter(Strings(pieces.data, pieces.starts[starts]).as_list())
        for parts in split:
            parts[::2] = itertools.islice(stretches, len(parts[::2]))
            parts[1::2] = [mark + b" " for mark in parts[1::2]]
        return list(map(b"".join, split))

    def cut_one(self, text: bytes) -> bytes:
        return self._spelled([text])[0]

    def cut(self, texts: Texts) -> Texts:
        return Texts.of(self._spelled(texts.as_list()))
