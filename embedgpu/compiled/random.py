"""Counter-based random numbers. `cuda_kernels/random.cuh` is the twin of this file, bit for bit."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from embedgpu.compiled.intrinsics import I32, I64, broadcast, multiply_high, operation
from embedgpu.compiled.jit import helper, inlined

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIX_A = np.uint64(0xBF58476D1CE4E5B9)
_MIX_B = np.uint64(0x94D049BB133111EB)
_SHUFFLE_ROUNDS = 4
_PLACE_STEP = 0x9E3779B9


def seed_of_part(seed: int, part: int) -> int:
    """For one of several processes. The first keeps the seed."""
    return (seed + part * int(_MIX_B)) % 2**64


@inlined
def draw(key: np.uint64, counter: int) -> np.uint64:
    """Output number `counter` of the SplitMix64 stream `key`. It serves as the key of further streams."""
    state = key + (np.uint64(counter) + np.uint64(1)) * _GOLDEN
    state = (state ^ (state >> np.uint64(30))) * _MIX_A
    state = (state ^ (state >> np.uint64(27))) * _MIX_B
    return state ^ (state >> np.uint64(31))


@inlined
def spread(key: np.uint64, counter: int) -> np.uint64:
    """Like `draw`, but any stretch of the stream covers the range evenly, as steps of the golden ratio do."""
    return key + np.uint64(counter) * _GOLDEN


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
def feature_bits(key: np.uint32, place: int) -> int:
    """32 random bits for a place of a bag."""
    state = np.int64(key) + place * _PLACE_STEP & 0xFFFFFFFF
    state = (state ^ state >> 16) * 0x7FEB352D & 0xFFFFFFFF
    return int((state ^ state >> 15) * 0x846CA68B & 0xFFFFFFFF)


@operation(types.uint64, types.uint32, types.int64, types.uint32)
def survivors(builder: Any, key: Any, first: Any, drop_below: Any) -> Any:
    """A bit for each of 64 places of a bag, from `first` on, whose feature dropout keeps.

    `drop_below` is the chance of dropout times 2^32. This is `feature_bits` on vectors.
    """
    kind = ir.VectorType(I32, 64)

    def each(value: int) -> Any:
        return ir.Constant(kind, [value] * 64)

    start = builder.add(key, builder.mul(builder.trunc(first, I32), I32(_PLACE_STEP)))
    steps = ir.Constant(kind, [place * _PLACE_STEP % 2**32 for place in range(64)])
    state = builder.add(broadcast(builder, start, 64), steps)
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        state = builder.mul(builder.xor(state, builder.lshr(state, each(shift))), each(factor))
    return builder.bitcast(builder.icmp_unsigned(">=", state, broadcast(builder, drop_below, 64)), I64)
