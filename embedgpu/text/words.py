"""`-tokenizer words`: folding case, and splitting off punctuation, in any script."""

import string
from dataclasses import dataclass

import numpy as np

from embedgpu.core.lists import Lists, offsets_of
from embedgpu.core.symbols import Strings, SymbolTable
from embedgpu.core.texts import Texts, new_bytes
from embedgpu.core.tokenizer import NO_MARKUP, Cutter, Markup
from embedgpu.text.cutting import WordByWord, list_words
from embedgpu.text.folder import Folder
from embedgpu.text.folding import pieces_of

_COMPILED_FROM = 1 << 19  # Bytes of words. Python has folded fewer before the tables are made.


def _pieces_by_tables(words: Strings) -> tuple[Lists, list[bytes]]:
    cut = Folder(NO_MARKUP).cut(Texts.between(words.data, words.starts, new_bytes))
    pieces, firsts = list_words(cut, spaces=b"\0", keeps_mark=True)
    distinct = SymbolTable()
    return Lists(firsts, distinct.add(pieces)), distinct.strings.as_list()


@dataclass(frozen=True)
class Words:
    """A `Tokenizer`. It is a rule, and has nothing to learn."""

    definition = b"words"
    word_start = b""
    cuts_word_by_word = True

    def stored(self) -> bytes:
        return self.definition

    def pieces(self, words: Strings, threads: int) -> tuple[Lists, list[bytes]]:
        if len(words.data) >= _COMPILED_FROM:
            return _pieces_by_tables(words)
        split = [pieces_of(word) for word in words.as_list()]
        places: dict[str, int] = {}
        items = np.array([places.setdefault(piece, len(places)) for pieces in split for piece in pieces], np.int32)
        lists = Lists(offsets_of(np.fromiter(map(len, split), np.int64)), items)
        return lists, [piece.encode(errors="surrogateescape") for piece in places]

    def cutter(self, markup: Markup, threads: int) -> Cutter:
        # A punctuation mark is a piece of its own, so no piece starts with a longer prefix that has one.
        prefix = markup.label_prefix
        if prefix.isascii() and len(prefix) > 1 and set(prefix.decode()) & set(string.punctuation):
            return Folder(markup)
        return WordByWord(self, markup, threads)
