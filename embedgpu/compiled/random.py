"""Counter-based random numbers. `cuda_kernels/random.cuh` is the twin of this file, bit for bit."""

import numpy as np

from embedgpu.compiled.intrinsics import multiply_high
from embedgpu.compiled.jit import helper, inlined

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIX_A = np.uint64(0xBF58476D1CE4E5B9)
_MIX_B = np.uint64(0x94D049BB133111EB)
_SHUFFLE_ROUNDS = 4


@inlined
def draw(key: np.uint64, counter: int) -> np.uint64:
    """Output number `counter` of the SplitMix64 stream `key`. It serves as the key of further streams."""
    state = key + (np.uint64(counter) + np.uint64(1)) * _GOLDEN
    state = (state ^ (state >> np.uint64(30))) * _MIX_A
    state = (state ^ (state >> np.uint64(27))) * _MIX_B
    return state ^ (state >> np.uint64(31))


@inlined
def below(bits: np.uint64, count: int) -> int:
    """Random bits as an integer in range(count)."""
    return int(np.int64(multiply_high(bits, np.uint64(count))))


@helper
def shuffled(index: int, count: int, key: np.uint64) -> int:
    """Element `index` of a random permutation of range(count), with no table.

    Each round is a bijection on the next power of two; values that land outside go round again.
    """
    bits = 1
    while count - 1 >> bits:
        bits += 1
    mask, shift = np.uint64((1 << bits) - 1), np.uint64((bits + 1) >> 1)
    value = np.uint64(index)
    while True:
        for turn in range(_SHUFFLE_ROUNDS):
            value = (value * _MIX_A + (key >> np.uint64(11 * turn))) & mask
            value ^= value >> shift
        if value < np.uint64(count):
            return int(np.int64(value))


@inlined
def survives(key: np.uint32, position: int, drop_below: int) -> bool:
    """Whether dropout keeps the feature at a position of a bag. `drop_below` is the chance times 2^32."""
    state = np.uint32(key + np.uint32(position) * np.uint32(0x9E3779B9))
    state = np.uint32((state ^ (state >> np.uint32(16))) * np.uint32(0x7FEB352D))
    state = np.uint32((state ^ (state >> np.uint32(15))) * np.uint32(0x846CA68B))
    return state >= drop_below
