"""Cutting a corpus into shards that each fit in memory and each resemble the whole.

A shard is a random set of stripes, and a stripe is a stretch of lines. So reading stays sequential, and a file
that is sorted by label still gives every shard all its labels.
"""

from functools import partial

import numpy as np

from embedgpu.compiled.intrinsics import CACHE_LINE_BYTES, copy_cache_line
from embedgpu.compiled.jit import compiled, helper
from embedgpu.core.corpus import Corpus, Extent
from embedgpu.system.threads import for_each

STRIPES_PER_SHARD = 256


def stripes_of(corpus: Corpus, count: int) -> np.ndarray:
    """The first lines of at most `count` stripes with about the same number of tokens, and the end."""
    targets = np.linspace(0, len(corpus.tokens), count, endpoint=False).astype(np.int64)
    lines = np.searchsorted(corpus.line_starts, np.searchsorted(corpus.bag_starts, targets))
    return np.unique(np.append(lines, corpus.lines))


@helper
def _copy(source: np.ndarray, target: np.ndarray, shift: int) -> None:
    for i in range(len(source)):
        target[i] = source[i] + shift


@helper
def _copy_past_cache(source: np.ndarray, target: np.ndarray) -> None:
    """Memory is the limit, and an ordinary store first reads what it overwrites."""
    step = CACHE_LINE_BYTES // target.itemsize
    unaligned_bytes = int(-np.int64(target.ctypes.data) % CACHE_LINE_BYTES)
    first = min(len(source), unaligned_bytes // target.itemsize)
    stop = len(source) - (len(source) - first) % step
    _copy(source[:first], target, 0)
    for index in range(first, stop, step):
        copy_cache_line(source, target, index)
    _copy(source[stop:], target[stop:], 0)


@compiled
def _copy_stripes(corpus: Corpus, shard: Corpus, stripes: np.ndarray) -> None:
    """A row of `stripes` has a first line and a stop, and then the token, bag and line of the shard that they go to."""
    for number in range(len(stripes)):
        first, stop, token, bag, line = stripes[number]
        # The slices of `Corpus.stretch`, which sized the shard: they fit even if a file's offsets are damaged.
        line_starts = corpus.line_starts[first : stop + 1]
        bag_starts = corpus.bag_starts[line_starts[0] : line_starts[-1] + 1]
        tokens = slice(bag_starts[0], bag_starts[-1])
        _copy_past_cache(corpus.tokens[tokens], shard.tokens[token:])
        _copy_past_cache(corpus.weights[tokens], shard.weights[token:])
        _copy(bag_starts, shard.bag_starts[bag:], token - bag_starts[0])
        _copy(line_starts, shard.line_starts[line:], bag - line_starts[0])
        _copy(corpus.line_weights[first:stop], shard.line_weights[line:], 0)


class Shard:
    def __init__(self, corpus: Corpus, first_lines: np.ndarray, stop_lines: np.ndarray) -> None:
        self._corpus = corpus
        self.stripes = [corpus.stretch(first, stop) for first, stop in zip(first_lines, stop_lines, strict=True)]
        sizes = [(len(stripe.tokens), len(stripe.bag_starts) - 1, stripe.lines) for stripe in self.stripes]
        offsets = np.cumsum([(0, 0, 0), *sizes], axis=0)
        self._copies = np.column_stack([first_lines, stop_lines, offsets[:-1]])
        weighted = len(corpus.weights) > 0, len(corpus.line_weights) > 0
        self._arrays = Extent._make((*offsets[-1].tolist(), *weighted)).arrays()
        lengths = [size * np.dtype(dtype).itemsize for size, dtype in self._arrays]
        self._sizes = [length + -length % CACHE_LINE_BYTES for length in lengths]
        self.nbytes = sum(self._sizes)

    def gather(self, buffer: np.ndarray, threads: int) -> Corpus:
        """Copy the stripes into a buffer of `nbytes` or more."""
        arrays = zip(np.split(buffer, np.cumsum(self._sizes)), self._arrays, strict=False)
        shard = Corpus(*(region[: size * np.dtype(dtype).itemsize].view(dtype) for region, (size, dtype) in arrays))
        # One call for each thread: a call for each stripe would have them queue for the GIL.
        for_each(partial(_copy_stripes, self._corpus, shard), np.array_split(self._copies, threads), threads)
        return shard


def cut_into_shards(corpus: Corpus, count: int, seed: int) -> list[Shard]:
    """At most `count` shards."""
    edges = stripes_of(corpus, count * STRIPES_PER_SHARD)
    order = np.random.default_rng(seed).permutation(len(edges) - 1)
    groups = [np.sort(group) for group in np.array_split(order, min(count, len(order)))]
    return [Shard(corpus, edges[group], edges[group + 1]) for group in groups]


def sample_of(corpus: Corpus, share: float, seed: int) -> Corpus:
    """Random stripes that hold about this share of the tokens."""
    edges = stripes_of(corpus, int(STRIPES_PER_SHARD / share))
    chosen = np.random.default_rng(seed).permutation(len(edges) - 1)[:STRIPES_PER_SHARD]
    stripes = (corpus.stretch(edges[stripe], edges[stripe + 1]) for stripe in np.sort(chosen))
    return Corpus.joined(
        [
            each._replace(
                bag_starts=each.bag_starts - each.bag_starts[0], line_starts=each.line_starts - each.line_starts[0]
            )
            for each in stripes
        ]
    )
