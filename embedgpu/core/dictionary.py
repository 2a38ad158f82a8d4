"""The words and labels of a model."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Bags
from embedgpu.core.symbols import END_TOKEN, Lookup, Ranges, Strings, SymbolTable, pack_strings
from embedgpu.core.tokenizer import Tokenizer, as_piece, unlike_a_label


@dataclass(frozen=True)
class Spelling:
    """Where a model's text departs from the usual rules: StarSpace trained it, it came from memory, or it is cut."""

    empty_tokens: bool = False  # Each extra space yields a token.
    carriage_returns: bool = False  # CR is an ordinary byte.
    literal: bool = False  # Labels came apart from the text, in which nothing was markup.
    integer_labels: bool = False
    tokenizer: Tokenizer | None = None  # Without one, the words are not cut.
    alphabet: str | None = None  # In a pruned model, characters that stand for those of all the words that it had.


@dataclass(frozen=True, eq=False)
class Pruning:
    """The buckets that a pruned model has kept. An n-gram of any other is no feature, or else has the blank row."""

    kept: np.ndarray  # int32, in the order of their rows.
    buckets: int
    has_blank_row: bool = False  # It is the last, and all 0. With it, a mean divides by as many rows as it did.

    @property
    def rows(self) -> int:
        return len(self.kept) + 1 if self.has_blank_row else len(self.kept)

    @functools.cached_property
    def places(self) -> np.ndarray:
        """Each bucket's place among the rows, from 1, or else 0."""
        places = np.full(self.buckets, self.rows if self.has_blank_row else 0, np.int32)
        places[self.kept] = np.arange(1, len(self.kept) + 1)
        return places


@dataclass(frozen=True, eq=False)
class Dictionary:
    """Symbols in id order: the words, then the labels."""

    symbols: Strings
    counts: np.ndarray
    word_count: int
    token_count: int  # Tokens read, before the count thresholds.
    spelling: Spelling = field(default_factory=Spelling)
    pruning: Pruning | None = None

    @classmethod
    def from_counts(
        cls, symbols: Strings, counts: np.ndarray, is_label: np.ndarray, settings: Settings, spelling: Spelling
    ) -> tuple["Dictionary", np.ndarray]:
        """Keep the frequent symbols, most frequent first. Also returns their places in `symbols`."""
        words = _by_count(np.flatnonzero(~is_label & (counts >= settings.min_count)), counts)
        labels = _by_count(np.flatnonzero(is_label & (counts >= settings.min_count_label)), counts)
        kept = np.concatenate([words, labels])
        return cls(symbols.take(kept), counts[kept], len(words), int(counts.sum()), spelling), kept

    def with_spelling(self, spelling: Spelling) -> "Dictionary":
        return replace(self, spelling=spelling)

    def with_label_prefix(self, old: str, new: str) -> "Dictionary":
        """A tokenizer's pieces are spelled so that none starts like a label, as ##ing would under the prefix #."""
        if old == new or not self.spelling.tokenizer:
            return self
        names, old_prefix, new_prefix = self.symbols.as_list(), os.fsencode(old), os.fsencode(new)
        words = [unlike_a_label(as_piece(name, old_prefix), new_prefix) for name in names[: self.word_count]]
        return replace(self, symbols=pack_strings([*words, *names[self.word_count :]]))

    def grown(
        self, symbols: Strings, counts: np.ndarray, is_label: np.ndarray, settings: Settings
    ) -> tuple["Dictionary", np.ndarray]:
        """Add new words after the words, and new labels after the labels. Also returns the old symbols' new ids."""
        added, _ = Dictionary.from_counts(symbols, counts, is_label, settings, self.spelling)
        old, new, words = np.arange(len(self)), len(self) + np.arange(len(added)), self.word_count
        order = np.concatenate([old[:words], new[: added.word_count], old[words:], new[added.word_count :]])
        joined = self.symbols.followed_by(added.symbols).take(order), np.append(self.counts, added.counts)[order]
        sizes = words + added.word_count, self.token_count + added.token_count
        return Dictionary(*joined, *sizes, self.spelling), np.flatnonzero(order < len(self))

    def __len__(self) -> int:
        return self.symbols.size

    @property
    def label_count(self) -> int:
        return len(self) - self.word_count

    def has_same_symbols(self, other: "Dictionary") -> bool:
        mine, theirs, size = self.symbols, other.symbols, self.symbols.starts[-1]
        return np.array_equal(mine.starts, theirs.starts) and np.array_equal(mine.data[:size], theirs.data[:size])

    @functools.cached_property
    def lookup(self) -> Lookup:
        table = SymbolTable()
        places, slots = table.add(self.symbols.keyed()), table.slots
        if len(table) < len(self):
            # Of a repeated symbol the last counts, as in StarSpace and fastText. But in texts that came apart from
            # their labels, a word that is spelled like a label is the word.
            ids, order = np.empty(len(table), np.uint64), slice(None, None, -1 if self.spelling.literal else 1)
            ids[places[order]] = np.arange(len(self))[order]
            slots[1::2] = ids[slots[1::2]]
        return Lookup(*self.symbols, slots, np.uint64(len(slots) // 2 - 1))

    def find(self, strings: Ranges) -> np.ndarray:
        """The ids of strings, -1 for those that are unknown."""
        return self.lookup.find(strings)

    @property
    def bucket_places(self) -> np.ndarray:
        """See `Pruning`. It is empty if every bucket has a row."""
        return self.pruning.places if self.pruning else np.empty(0, np.int32)

    def _last_row_of(self, symbol: bytes) -> int:
        return int(np.flatnonzero(self.symbols.equal(symbol)).max(initial=-1))

    @functools.cached_property
    def end_row(self) -> int:
        """The id of fastText's word for the end of a line, or -1."""
        return self._last_row_of(END_TOKEN)

    @functools.cached_property
    def start_row(self) -> int:
        """The id of the piece that only says that a word starts, or -1."""
        tokenizer = self.spelling.tokenizer
        return self._last_row_of(tokenizer.word_start) if tokenizer and tokenizer.word_start else -1

    @functools.cached_property
    def _label_ids(self) -> dict[bytes, int]:
        ids = np.arange(self.word_count, len(self))
        return dict(zip(self.symbols.take(ids).as_list(), ids.tolist(), strict=True))

    def find_label(self, name: bytes, prefix: bytes) -> int:
        """The id of a label, or -1. One that came from a file may be named with its prefix or without."""
        if not self.spelling.literal and name in self._label_ids:
            return self._label_ids[name]
        return self._label_ids.get(prefix + name, -1)


class BagSpeller:
    """Writes a bag as StarSpace does: each symbol and a space, without weights or n-grams."""

    def __init__(self, dictionary: Dictionary) -> None:
        self._size = len(dictionary)
        self._symbol = functools.cache(lambda row: dictionary.symbols.at(row) + b" ")

    def spell(self, bags: Bags, index: int) -> bytes:
        return b"".join([self._symbol(row) for row in bags.rows(index) if row < self._size])

    def cached(self, bags: Bags) -> Callable[[int], bytes]:
        return functools.lru_cache(1 << 16)(functools.partial(self.spell, bags))


def _by_count(ids: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Sort by descending count; ties keep their order."""
    # NumPy sorts 16-bit keys by radix, in linear time. Few symbols are more frequent than that.
    ceiling = np.iinfo(np.uint16).max
    ids = ids[np.argsort((ceiling - np.minimum(counts[ids], ceiling)).astype(np.uint16), kind="stable")]
    frequent = ids[: np.count_nonzero(counts[ids] >= ceiling)]
    frequent[:] = frequent[np.argsort(-counts[frequent], kind="stable")]
    return ids
