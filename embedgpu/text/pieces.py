"""Cutting a text that has been scanned. The tokenizer sees each distinct word, or each distinct phrase, once."""

import os
from dataclasses import replace

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.lists import Lists, offsets_of
from embedgpu.core.symbols import END_TOKEN, Strings, SymbolTable, gather_strings, pack_strings
from embedgpu.core.tokenizer import Tokenizer, unlike_a_label
from embedgpu.system.threads import usable_threads
from embedgpu.text.scan import NOT_IN_NGRAMS, Splitting, Stream, hash_strings
from embedgpu.text.tokens import Kept, KeptInMemory, ScannedBlock, Tokenized, Vocabulary


def are_words(strings: Strings, splitting: Splitting) -> np.ndarray:
    labels = strings.start_with(splitting.label_prefix.tobytes()) & (not splitting.literal)
    return ~(labels | strings.equal(END_TOKEN) & splitting.end_token)


class _CutWhenRead:
    """A block's stream with each word replaced by its pieces, which share the word's weight."""

    def __init__(self, kept: Kept, places: np.ndarray, pieces: Lists, hashes: np.ndarray) -> None:
        self._kept, self._places, self._pieces, self._hashes = kept, places, pieces, hashes

    def stream(self) -> Stream:
        old = self._kept.stream()
        tokens, repeats = old.ids >= 0, np.ones(len(old.ids), np.int64)
        pieces, repeats[tokens] = self._pieces.joined(self._places[old.ids[tokens]])
        new = Stream(*(np.repeat(array, repeats) if len(array) else array for array in old))
        new.ids[new.ids >= 0] = pieces
        if len(new.hashes):
            new.hashes[new.ids >= 0] = self._hashes[pieces]
        return new


def _in_phrases(text: Tokenized, splitting: Splitting) -> Tokenized:
    """The same text, in which words that follow one another are one token, with single spaces between them."""
    is_word = np.append(are_words(text.seen.strings, splitting), False)  # The last is for what is no token.
    spaced, phrases, parts = pack_strings(b" " + each for each in text.seen.strings.as_list()), SymbolTable(), {}
    for number, part in text.parts.items():
        old = part.kept.stream()
        is_token, places = old.ids >= 0, np.full(len(old.ids), -1)
        places[is_token] = text.numberings[part.numbering][old.ids[is_token]]
        is_first = np.ones(len(old.ids), bool)
        is_first[1:] = ~(is_word[places[1:]] & is_word[places[:-1]])
        data, starts = spaced.take(places[is_token])
        edges = starts[np.append(is_first[is_token], True)]
        new = Stream(*(array[is_first] if len(array) else array for array in old))
        new.ids[new.ids >= 0] = phrases.add(gather_strings(data, edges[:-1] + 1, edges[1:]).keyed())
        parts[number] = ScannedBlock(KeptInMemory(new), part.lines, 0)
    seen = Vocabulary(phrases.strings, phrases.keys, phrases.counts)
    return replace(text, seen=seen, parts=parts, numberings={0: np.arange(len(phrases), dtype=np.int32)})


def cut_into_pieces(text: Tokenized, tokenizer: Tokenizer, splitting: Splitting, settings: Settings) -> Tokenized:
    """The same text, as if it had been written in pieces."""
    if not (tokenizer.cuts_word_by_word or settings.traits.learns_words):
        text = _in_phrases(text, splitting)
    seen, prefix, threads = text.seen, os.fsencode(settings.label), usable_threads(settings.thread)
    is_word = are_words(seen.strings, splitting)
    words = seen.strings.take(np.flatnonzero(is_word))
    encoded, names = tokenizer.pieces(words, threads)
    spelled = pack_strings(unlike_a_label(name, prefix) for name in names)
    symbols = spelled.followed_by(seen.strings.take(np.flatnonzero(~is_word)))
    lengths = np.zeros(seen.size, np.int64)
    lengths[is_word] = np.diff(encoded.starts)
    whole = np.where(is_word, -1, len(names) + np.cumsum(~is_word) - 1)
    pieces = Lists(offsets_of(lengths), encoded.items).led_by(whole)
    table = SymbolTable()
    counts = np.bincount(pieces.items, np.repeat(seen.counts, np.diff(pieces.starts)), symbols.size).astype(np.int64)
    pieces = pieces._replace(items=table.add(symbols.keyed(), counts)[pieces.items])
    hashes = np.where(table.strings.start_with(prefix), NOT_IN_NGRAMS, hash_strings(table.strings))
    parts = {
        number: ScannedBlock(_CutWhenRead(part.kept, text.numberings[part.numbering], pieces, hashes), part.lines, 0)
        for number, part in text.parts.items()
    }
    vocabulary = Vocabulary(table.strings, table.keys, table.counts)
    return replace(text, seen=vocabulary, parts=parts, numberings={0: np.arange(len(table), dtype=np.int32)})
