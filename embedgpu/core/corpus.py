"""Examples as flat arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embedgpu.core.lists import expand_ranges


class Share(NamedTuple):
    """Which of several processes reads. They take blocks in turn, so each gets all parts of a sorted file."""

    number: int = 0
    parts: int = 1


class Extent(NamedTuple):
    """The size of a corpus, or a position in one."""

    tokens: int
    bags: int
    lines: int
    weighted_tokens: bool
    weighted_lines: bool

    def arrays(self) -> list[tuple[int, type]]:
        """The length and dtype of each array of `Corpus`."""
        return [
            (self.tokens, np.int32),
            (self.tokens if self.weighted_tokens else 0, np.float32),
            (self.bags + 1, np.int64),
            (self.lines + 1, np.int64),
            (self.lines if self.weighted_lines else 0, np.float32),
        ]


class Corpus(NamedTuple):
    """Lines of bags of features.

    A line's first bag holds its words and may be empty. The others are its items: one label each in the
    fastText format, one document each in labelDoc. Free text has the first bag only.
    """

    tokens: np.ndarray  # int32 rows of the table. If a GPU read them they may still be there: see `on_host`.
    weights: np.ndarray  # float32, one per token; empty if all are 1.
    bag_starts: np.ndarray  # int64 offsets into tokens, and the end.
    line_starts: np.ndarray  # int64 offsets into bag_starts, and the end.
    line_weights: np.ndarray  # float32, one per line; empty if all are 1.

    @property
    def lines(self) -> int:
        return len(self.line_starts) - 1

    @property
    def items(self) -> int:
        return len(self.bag_starts) - 1 - self.lines

    @property
    def are_items(self) -> np.ndarray:
        """For each bag."""
        are_items = np.ones(len(self.bag_starts) - 1, bool)
        are_items[self.line_starts[:-1]] = False
        return are_items

    @property
    def lines_of_bags(self) -> np.ndarray:
        return np.repeat(np.arange(self.lines), np.diff(self.line_starts))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)

    def on_host(self) -> "Corpus":
        """Tokens that a GPU holds can only be counted and sliced. This fetches them all."""
        return self._replace(tokens=self.tokens[:])

    def stretch(self, first: int, stop: int) -> "Corpus":
        """Views of a range of lines. Their offsets still count from the start of this corpus."""
        line_starts = self.line_starts[first : stop + 1]
        bag_starts = self.bag_starts[line_starts[0] : line_starts[-1] + 1]
        tokens = slice(bag_starts[0], bag_starts[-1])
        return Corpus(self.tokens[tokens], self.weights[tokens], bag_starts, line_starts, self.line_weights[first:stop])

    @classmethod
    def empty(cls, extent: Extent) -> "Corpus":
        corpus = cls(*(np.empty(size, dtype) for size, dtype in extent.arrays()))
        corpus.bag_starts[0] = corpus.line_starts[0] = 0
        return corpus

    @classmethod
    def joined(cls, parts: Sequence["Corpus"]) -> "Corpus":
        extents = [
            (len(each.tokens), len(each.bag_starts) - 1, each.lines, len(each.weights), len(each.line_weights))
            for each in parts
        ]
        offsets = [Extent(*offset) for offset in np.cumsum([(0,) * 5, *extents], axis=0).tolist()]
        corpus = cls.empty(offsets[-1])
        for part, offset in zip(parts, offsets, strict=False):
            corpus.place(part, offset)
        return corpus

    def place(self, part: "Corpus", at: Extent) -> None:
        """Copy a smaller corpus to a position in this one."""
        tokens, lines = slice(at.tokens, at.tokens + len(part.tokens)), slice(at.lines, at.lines + part.lines)
        self.tokens[tokens] = part.tokens
        self.bag_starts[at.bags : at.bags + len(part.bag_starts)] = part.bag_starts + at.tokens
        self.line_starts[at.lines : lines.stop + 1] = part.line_starts + at.bags
        if len(self.weights):
            self.weights[tokens] = part.weights if len(part.weights) else 1
        if len(self.line_weights):
            self.line_weights[lines] = part.line_weights if len(part.line_weights) else 1


class Bags(NamedTuple):
    """Bags picked from a token array. Row (a, b, c, d) of `spans` is tokens[a:b] followed by tokens[c:d]."""

    tokens: np.ndarray
    weights: np.ndarray
    spans: np.ndarray

    @classmethod
    def between(cls, tokens: np.ndarray, weights: np.ndarray, starts: np.ndarray) -> "Bags":
        stops = starts[1:]
        return cls(tokens, weights, np.stack([starts[:-1], stops, stops, stops], axis=1))

    @classmethod
    def of_corpus(cls, corpus: Corpus) -> "Bags":
        return cls.between(corpus.tokens, corpus.weights, corpus.bag_starts)

    @classmethod
    def texts_of(cls, corpus: Corpus) -> "Bags":
        """Each line's first bag, which holds its words."""
        return cls.of_corpus(corpus).take(corpus.line_starts[:-1])

    @classmethod
    def of_rows(cls, rows: np.ndarray) -> "Bags":
        """Each row alone in a bag."""
        return cls.between(rows.astype(np.int32), np.empty(0, np.float32), np.arange(len(rows) + 1, dtype=np.int64))

    @property
    def size(self) -> int:
        return len(self.spans)

    def take(self, which: slice | np.ndarray) -> "Bags":
        return self._replace(spans=self.spans[which])

    def trimmed(self) -> "Bags":
        """The same bags over only the stretch of tokens that they use."""
        pairs = self.spans.reshape(-1, 2)
        used = pairs[pairs[:, 1] > pairs[:, 0]]
        start, stop = (used.min(), used.max()) if len(used) else (0, 0)
        return Bags(self.tokens[start:stop], self.weights[start:stop], self.spans - start)

    def flattened(self) -> tuple[np.ndarray, np.ndarray]:
        """Every feature's bag and row."""
        starts, stops = self.spans.reshape(-1, 2).T
        return np.repeat(np.arange(2 * self.size) // 2, stops - starts), self.tokens[
            expand_ranges(starts, stops - starts)
        ]

    def rows(self, index: int) -> list[int]:
        start, stop, resume, end = self.spans[index].tolist()
        return self.tokens[start:stop].tolist() + self.tokens[resume:end].tolist()
