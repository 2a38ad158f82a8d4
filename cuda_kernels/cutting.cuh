// What the tokenizers' kernels share. Each function is the work of one thread.
#pragma once
#include "texts.cuh"

constexpr int CUT_BYTES = 128;  // Of a segment.
constexpr int ESCAPED_BYTES = 0xDC00;

// It advances `position`. A byte that is not UTF-8 is a lone surrogate.
__device__ inline int next_character(const u8* data, i64& position, i64 stop) {
    const int lead = data[position++];
    if (lead < 0x80) return lead;
    const int more = lead < 0xE0 ? 1 : lead < 0xF0 ? 2 : 3;
    int code = lead & 0x3F >> more;
    bool is_valid = 0xC2 <= lead && lead <= 0xF4 && position + more <= stop;
    for (int i = 0; is_valid && i < more; ++i) {
        code = code << 6 | (data[position + i] & 0x3F);
        is_valid = data[position + i] >> 6 == 2;
    }
    const bool is_shortest = more == 1 || code >= (more == 2 ? 0x800 : 0x10000);
    if (!is_valid || !is_shortest || code > 0x10FFFF || (0xD800 <= code && code <= 0xDFFF)) return ESCAPED_BYTES + lead;
    position += more;
    return code;
}

// `separators` has a bit for each byte up to the space.
__device__ inline bool is_among(i64 separators, u8 byte) { return byte <= ' ' && separators >> byte & 1; }

__device__ inline bool starts_with(const u8* bytes, i64 size, const u8* other, int count) {
    bool same = 0 <= count && count <= size;
    for (int i = 0; same && i < count; ++i) same = bytes[i] == other[i];
    return same;
}

// Whether the token at these bytes is fastText's word for the end of a line.
__device__ inline bool is_end_token(const u8* bytes, i64 size, i64 separators) {
    const u8 end_token[] = {'<', '/', 's', '>'};
    return starts_with(bytes, size, end_token, 4) && (size == 4 || is_among(separators, bytes[4]));
}

// A segment owns the tokens that start from `position` and before `limit`. Its text ends at `stop`.
struct Segment {
    i64 position, limit, stop;

    __device__ static Segment at(i64 segment, Texts texts, i64 separators) {
        const i64* plan = texts.plan + 3 * text_of(segment, texts);
        const i64 start = plan[0], stop = plan[1];
        i64 position = start + (segment - plan[2]) * CUT_BYTES;
        const i64 limit = min(position + CUT_BYTES, stop);
        while (start < position && position < limit && !is_among(separators, texts.data[position - 1])) ++position;
        return {position, limit, stop};
    }
};
