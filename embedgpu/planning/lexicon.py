"""What the sampler and the step know about each word, and any fixed targets. `sampler.cuh` has the twin."""

from typing import NamedTuple

import numpy as np

from embedgpu.config.settings import FastTextSettings
from embedgpu.core.lists import Lists, offsets_of
from embedgpu.core.model_data import ModelData
from embedgpu.core.tree import paths_to_root

_NOISE_PRECISION = 1024
CERTAIN = 1 << 24  # In a catalogue, the share of `Lexicon.noise` that an item has if every wave draws it.


class ItemFeatures(NamedTuple):
    """Item i adds the right-hand rows[starts[i]:starts[i + 1]], each times its weight, to its own."""

    starts: np.ndarray  # int64
    rows: np.ndarray  # int32. They are words. Empty if no item has any.
    weights: np.ndarray  # float32


class Network(NamedTuple):
    """What random walks follow. Node i has the edges from starts[i] to starts[i + 1]."""

    starts: np.ndarray  # int64
    neighbours: np.ndarray  # int32
    shares: np.ndarray  # float32: of its node's weight, that of the edges before each. Empty if all weigh the same.
    longest_walk: int  # 0 if there is no network.


def _chances_in_catalogue(counts: np.ndarray, keys: int) -> np.ndarray:
    """They add up to `keys`, and follow the square roots of the counts up to 1. An item that nobody has gets 0."""
    if keys >= np.count_nonzero(counts):
        return (counts > 0).astype(np.float64)
    roots = np.sqrt(counts)
    ascending = np.sort(roots)
    # For each number of the commonest items that are certain, the factor that would make the others add up.
    factors = (keys - np.arange(keys)) / np.cumsum(ascending)[::-1][:keys]
    return np.minimum(1, roots * factors.max())


class Lexicon(NamedTuple):
    # Each of the first `expanded` words stands for the rows subwords[subword_starts[word]:subword_starts[word + 1]].
    subword_starts: np.ndarray
    subwords: np.ndarray
    expanded: int
    discards: np.ndarray  # uint32: each word's chance of being left out of a window, times 2^32. Empty if none is.
    # The outputs are the labels, or fastText's words. Output i is drawn if a number falls in noise[i:i + 2].
    noise: np.ndarray
    # float32, or empty without -popularity. A label that is drawn twice as often must count half as much in a softmax,
    # so the logarithm of its share is taken off its score.
    corrections: np.ndarray
    # Under hierarchical softmax, output i stands for paths[path_starts[i]:path_starts[i + 1]]: see `paths_to_root`.
    path_starts: np.ndarray
    paths: np.ndarray
    first_output: int
    outputs: int
    # float32, flat (targets, row stride): unit vectors. With any, a line's item is the number of its own, and no row.
    targets: np.ndarray
    item_features: ItemFeatures
    network: Network

    @classmethod
    def none(cls) -> "Lexicon":
        drawing = np.empty(0, np.uint32), np.empty(0, np.int64), np.empty(0, np.float32)
        no_features = ItemFeatures(*Lists.none(), np.empty(0, np.float32))
        no_network = Network(*Lists.none(), np.empty(0, np.float32), 0)
        return cls(*Lists.none(), 0, *drawing, *Lists.none(), 0, 0, np.empty(0, np.float32), no_features, no_network)

    @property
    def longest_path(self) -> int:
        return int(np.diff(self.path_starts).max(initial=1))

    @classmethod
    def of(cls, model: ModelData) -> "Lexicon":
        lexicon, settings, dictionary = cls.none(), model.settings, model.dictionary
        words = dictionary.word_count
        if settings.maxn and settings.has_word_examples:
            starts, rows = model.symbol_lists(np.arange(words))
            lexicon = lexicon._replace(subword_starts=starts, subwords=rows, expanded=words)
        outputs = model.tables.regions.span(settings.traits.outputs or "labels")
        counts = np.maximum(1, dictionary.counts[outputs])
        lexicon = lexicon._replace(first_output=outputs.start, outputs=len(counts))
        if settings.training_loss.has_catalogue:
            chances = _chances_in_catalogue(dictionary.counts[outputs], settings.neg_search_limit)
            return lexicon._replace(noise=offsets_of((chances * CERTAIN).astype(np.int64)))
        if not (settings.traits.outputs or settings.corrects_for_draws):
            return lexicon
        if settings.traits.learns_words:
            assert isinstance(settings, FastTextSettings)
            ratios = settings.t * dictionary.token_count / counts
            chances = 1 - np.minimum(1, np.sqrt(ratios) + ratios)
            lexicon = lexicon._replace(discards=(chances * (2**32 - 1)).astype(np.uint32))
        if settings.training_loss.follows_paths:
            starts, rows = paths_to_root(dictionary.counts[outputs], outputs.start)
            lexicon = lexicon._replace(path_starts=starts, paths=rows)
        shares = (np.sqrt(counts) * _NOISE_PRECISION).astype(np.int64)
        if settings.corrects_for_draws:
            corrections = np.log(shares / _NOISE_PRECISION) / settings.inverse_temperature
            lexicon = lexicon._replace(corrections=corrections.astype(np.float32))
        return lexicon._replace(noise=offsets_of(shares))
