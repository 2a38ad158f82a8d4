// Counter-based random numbers. embedgpu/compiled/random.py is the twin of this file, bit for bit.
#pragma once

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;
using u8 = unsigned char;
using f16 = unsigned short;  // The bits of a half-precision number.

constexpr u64 GOLDEN = 0x9E3779B97F4A7C15ull;
constexpr u64 MIX_A = 0xBF58476D1CE4E5B9ull;
constexpr u64 MIX_B = 0x94D049BB133111EBull;
constexpr u32 PLACE_STEP = 0x9E3779B9u;

// Output number `counter` of the SplitMix64 stream `key`. It serves as the key of further streams.
__device__ inline u64 draw(u64 key, i64 counter) {
    u64 state = key + (u64(counter) + 1) * GOLDEN;
    state = (state ^ (state >> 30)) * MIX_A;
    state = (state ^ (state >> 27)) * MIX_B;
    return state ^ (state >> 31);
}

// Like `draw`, but any stretch of the stream covers the range evenly, as steps of the golden ratio do.
__device__ inline u64 spread(u64 key, i64 counter) { return key + u64(counter) * GOLDEN; }

// Random bits as an integer in [0, count).
__device__ inline i64 below(u64 bits, i64 count) { return __umul64hi(bits, count); }

// Element `index` of a random permutation of [0, count), with no table.
// Each round is a bijection on the next power of two; values that land outside go round again.
__device__ inline i64 shuffled(i64 index, i64 count, u64 key) {
    const int bits = max(1, 64 - __clzll(count - 1));
    const u64 mask = (1ull << bits) - 1;
    u64 value = index;
    do {
        for (int turn = 0; turn < 4; ++turn) {
            value = (value * MIX_A + (key >> (11 * turn))) & mask;
            value ^= value >> ((bits + 1) >> 1);
        }
    } while (value >= u64(count));
    return value;
}

// 32 random bits for a position of a bag.
__device__ inline u32 feature_bits(u32 key, u32 position) {
    u32 state = key + position * PLACE_STEP;
    state = (state ^ (state >> 16)) * 0x7FEB352Du;
    return (state ^ (state >> 15)) * 0x846CA68Bu;
}
