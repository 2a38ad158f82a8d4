"""Cutting a corpus into shards that each fit in memory and each resemble the whole.

A shard is a random set of stripes, and a stripe is a stretch of lines. So reading stays sequential, and a file
that is sorted by label still gives every shard all its labels.
"""

import numpy as np

from embedgpu.corpus import Corpus, Extent
from embedgpu.parallel import for_each

STRIPES_PER_SHARD = 256
_ALIGNMENT = 64


def stripes_of(corpus: Corpus, count: int) -> np.ndarray:
    """The first lines of at most `count` stripes with about the same number of tokens, and the end."""
    targets = np.linspace(0, len(corpus.tokens), count, endpoint=False).astype(np.int64)
    lines = np.searchsorted(corpus.line_starts, np.searchsorted(corpus.bag_starts, targets))
    return np.unique(np.append(lines, corpus.lines))


class Shard:
    def __init__(self, corpus: Corpus, first_lines: np.ndarray, stop_lines: np.ndarray) -> None:
        self.stripes = [corpus.stretch(first, stop) for first, stop in zip(first_lines, stop_lines, strict=True)]
        sizes = [(len(stripe.tokens), len(stripe.bag_starts) - 1, stripe.lines) for stripe in self.stripes]
        weighted = len(corpus.weights) > 0, len(corpus.line_weights) > 0
        self._offsets = [
            Extent._make((*offset, *weighted)) for offset in np.cumsum([(0, 0, 0), *sizes], axis=0).tolist()
        ]
        arrays = self._offsets[-1].arrays()
        self._sizes = [-(-size * np.dtype(dtype).itemsize // _ALIGNMENT) * _ALIGNMENT for size, dtype in arrays]
        self.nbytes = sum(self._sizes)

    def gather(self, buffer: np.ndarray, threads: int) -> Corpus:
        """Copy the stripes into a buffer of `nbytes` or more."""
        regions = np.split(buffer, np.cumsum(self._sizes))
        arrays = zip(regions, self._offsets[-1].arrays(), strict=False)
        shard = Corpus(*(region[: size * np.dtype(dtype).itemsize].view(dtype) for region, (size, dtype) in arrays))
        for_each(
            lambda number: shard.place(self.stripes[number], self._offsets[number]), range(len(self.stripes)), threads
        )
        return shard


def cut_into_shards(corpus: Corpus, count: int, seed: int, keep: int | None = None) -> list[Shard]:
    """At most `count` shards, or only the first `keep` of them."""
    edges = stripes_of(corpus, count * STRIPES_PER_SHARD)
    order = np.random.default_rng(seed).permutation(len(edges) - 1)
    groups = [np.sort(group) for group in np.array_split(order, min(count, len(order)))[:keep]]
    return [Shard(corpus, edges[group], edges[group + 1]) for group in groups]
