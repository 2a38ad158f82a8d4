// One token of a raw text: its bytes, its hash and its id. Each function is the work of one thread.
// The macro SEPARATORS has a bit for each byte up to the space that ends a token.
#pragma once
#include "random.cuh"

constexpr u32 FNV_START = 2166136261, FNV_PRIME = 16777619;
constexpr u64 KEY_MULTIPLIER = 0x9E3779B97F4A7C15ull;
constexpr int END_TOKEN_SIZE = 4;
constexpr int SEGMENT_BYTES = 2048;
constexpr u64 NGRAM_MULTIPLIER = 116049371;

struct Lookup {
    const u8* data;
    const i64* starts;
    const u64* slots;
    u64 mask;
};

__device__ inline bool separates(u8 byte) { return byte <= ' ' && u64(SEPARATORS) >> byte & 1; }

__device__ inline u32 hashed(u32 state, u8 byte) { return (state ^ u32((signed char)byte)) * FNV_PRIME; }

__device__ inline u64 home_of(u64 key) { return (key ^ key >> 32) * KEY_MULTIPLIER >> 32; }

struct Token {
    const u8* bytes = nullptr;
    i64 size = 0;
    u32 hash = FNV_START;
    u64 head = 0;  // Its first eight bytes.

    // The token that starts here, within so many bytes.
    __device__ static Token at(const u8* bytes, i64 most) {
        Token token = {bytes};
        for (u8 byte; token.size < most && !separates(byte = bytes[token.size]); ++token.size) {
            token.hash = hashed(token.hash, byte);
            if (token.size < 8) token.head |= u64(byte) << 8 * token.size;
        }
        return token;
    }

    __device__ bool is_end() const {
        return size == END_TOKEN_SIZE && head == ('<' | '/' << 8 | 's' << 16 | '>' << 24);
    }

    __device__ bool starts_with(const u8* other, i64 count) const {
        bool same = count <= size;
        for (i64 i = 0; same && i < count; ++i) same = bytes[i] == other[i];
        return same;
    }

    // As `key_of` in embedgpu/core/symbols.py. A short token is its own key.
    __device__ u64 key() const {
        if (size < 8) return head | u64(size + 1) << 56;
        u64 state = size, word = head;
        for (i64 next = 8; next - 8 < size; next += 8) {
            state = (state ^ word) * KEY_MULTIPLIER;
            state ^= state >> 32;
            word = 0;
            for (int i = 0; i < 8 && next + i < size; ++i) word |= u64(bytes[next + i]) << 8 * i;
        }
        return state | 1ull << 63;
    }

    // Its id in the dictionary, or -1.
    __device__ int find(Lookup lookup) const {
        const u64 wanted = key();
        for (u64 slot = home_of(wanted);; ++slot) {
            const u64* entry = lookup.slots + 2 * (slot & lookup.mask);
            if (!entry[0]) return -1;
            if (entry[0] != wanted) continue;
            if (size < 8) return entry[1];
            const i64* span = lookup.starts + entry[1];
            if (span[1] - span[0] == size && starts_with(lookup.data + span[0], size)) return entry[1];
        }
    }
};
