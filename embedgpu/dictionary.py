"""The words and labels of a model."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from embedgpu.corpus import Bags
from embedgpu.text.scan import Spelling
from embedgpu.text.symbols import Ranges, Strings, SymbolTable


@dataclass(frozen=True, eq=False)
class Dictionary:
    """Symbols in id order: the words, then the labels."""

    symbols: Strings
    counts: np.ndarray
    word_count: int
    token_count: int  # Tokens read, before the count thresholds.
    spelling: Spelling = field(default_factory=Spelling)

    @classmethod
    def from_counts(
        cls, seen: SymbolTable, label_prefix: bytes, min_words: int, min_labels: int
    ) -> tuple["Dictionary", np.ndarray]:
        """Keep the frequent symbols, most frequent first. Also returns their ids in `seen`."""
        is_label = seen.strings.start_with(label_prefix)
        words = _by_count(np.flatnonzero(~is_label & (seen.counts >= min_words)), seen.counts)
        labels = _by_count(np.flatnonzero(is_label & (seen.counts >= min_labels)), seen.counts)
        kept = np.concatenate([words, labels])
        return cls(seen.strings.take(kept), seen.counts[kept], len(words), int(seen.counts.sum())), kept

    def __len__(self) -> int:
        return self.symbols.size

    @property
    def label_count(self) -> int:
        return len(self) - self.word_count

    def has_same_symbols(self, other: "Dictionary") -> bool:
        mine, theirs, size = self.symbols, other.symbols, self.symbols.starts[-1]
        return np.array_equal(mine.starts, theirs.starts) and np.array_equal(mine.data[:size], theirs.data[:size])

    @functools.cached_property
    def _index(self) -> tuple[SymbolTable, np.ndarray]:
        table = SymbolTable()
        slots = table.add(self.symbols.keyed())
        # A model that StarSpace wrote can repeat a symbol; the first counts. The extra last entry answers -1.
        ids = np.full(len(table) + 1, -1, np.int32)
        ids[slots[::-1]] = np.arange(len(self) - 1, -1, -1)
        return table, ids

    def find(self, strings: Ranges) -> np.ndarray:
        """The ids of strings, -1 for those that are unknown."""
        table, ids = self._index
        return ids[table.find(strings)]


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
