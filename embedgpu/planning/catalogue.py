"""Drawing a wave's keys from a catalogue of items. `cuda_kernels/sampler.cuh` has the twin.

The items lie side by side on a line, each as wide as its chance to be drawn. A comb with a tooth for each key is laid
on that line at a random phase. So no item is drawn twice, and an item's key follows from its place without a search.
"""

import numpy as np

from embedgpu.compiled.jit import inlined
from embedgpu.compiled.random import below, draw, spread
from embedgpu.planning.lexicon import CERTAIN, Lexicon


@inlined
def phase_of_wave(seed: np.uint64, tile: int) -> int:
    return below(spread(draw(seed, -2), tile), CERTAIN)


@inlined
def item_of_key(lexicon: Lexicon, phase: int, key: int) -> int:
    """The last tooth may lie past the end. It then gives the number of items."""
    item, end = 0, lexicon.outputs + 1
    while end - item > 1:
        middle = (item + end) >> 1
        item, end = (middle, end) if lexicon.noise[middle] <= phase + key * CERTAIN else (item, middle)
    return item


@inlined
def key_of_item(lexicon: Lexicon, phase: int, item: int) -> int:
    """-1 if it was not drawn."""
    key = (lexicon.noise[item] - phase + CERTAIN - 1) // CERTAIN
    return key if phase + key * CERTAIN < lexicon.noise[item + 1] else -1


@inlined
def chance_of_item(lexicon: Lexicon, item: int) -> float:
    return (lexicon.noise[item + 1] - lexicon.noise[item]) / CERTAIN


@inlined
def recency_weight(recency: np.float32, distance: int) -> np.float32:
    """Of an item that is so many places from the present, where its neighbours on both sides have the distance 1."""
    return np.float32(distance) ** -recency if recency else np.float32(1)
