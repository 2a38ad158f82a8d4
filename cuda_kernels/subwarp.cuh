// A subwarp is LANES neighbouring lanes of a warp that hold one vector between them, in registers.
// Small rows and short bags get small subwarps, so that a warp works on several at once.
//
// Every function here must be reached by the whole warp. Loops therefore run until the warp's slowest
// subwarp is done, and a subwarp that has no work passes an empty entry.
#pragma once
#include "warp.cuh"

constexpr int CHUNKS = (DIM + 3) / 4;  // A chunk is one float4 of a row.
constexpr int CHUNKS_PER_LANE = (CHUNKS + LANES - 1) / LANES;
constexpr int SUBWARPS = THREADS / LANES, SUBWARPS_PER_WARP = 32 / LANES;

__device__ inline int subwarp_index() { return threadIdx.x / LANES; }

__device__ inline int subwarp_lane() { return threadIdx.x % LANES; }

// Calls visit(i, exists) for each i below `count`, one per subwarp. `place` is this subwarp's place in the queue.
// Subwarps past the end come along with the last one, for the warp's sake, and must not write.
template <class Visit>
__device__ inline void for_each_by_subwarp(int place, int count, Visit visit) {
    for (int i = place; __any_sync(WHOLE_WARP, i < count); i += SUBWARPS) visit(min(i, count - 1), i < count);
}

// The same for work of unequal length: a warp that is done claims the next. `claimed` is shared, and starts at 0.
template <int COUNT, class Visit>
__device__ inline void for_each_claimed(int& claimed, Visit visit) {
    for (int i = subwarp_index(); __any_sync(WHOLE_WARP, i < COUNT);) {
        visit(min(i, COUNT - 1), i < COUNT);
        if (COUNT <= SUBWARPS) return;
        if (threadIdx.x % 32 == 0) i = SUBWARPS + atomicAdd(&claimed, SUBWARPS_PER_WARP);
        i = __shfl_sync(WHOLE_WARP, i, 0) + subwarp_index() % SUBWARPS_PER_WARP;
    }
}

// A bit for each lane of the subwarp that votes yes.
__device__ inline u32 subwarp_ballot(bool vote) {
    return (__ballot_sync(WHOLE_WARP, vote) >> (threadIdx.x % 32 - subwarp_lane())) & (WHOLE_WARP >> (32 - LANES));
}

__device__ inline int votes_before_me(u32 ballot) { return __popc(ballot & ((1u << subwarp_lane()) - 1)); }

template <class T>
__device__ inline T subwarp_sum(T value) {
    return warp_sum<LANES>(value);
}

__device__ inline float subwarp_max(float value) { return warp_max<LANES>(value); }

__device__ inline float4 operator*(float a, float4 x) { return {a * x.x, a * x.y, a * x.z, a * x.w}; }

__device__ inline void add_scaled(float4& sum, float a, float4 x) {
    sum = {fmaf(a, x.x, sum.x), fmaf(a, x.y, sum.y), fmaf(a, x.z, sum.z), fmaf(a, x.w, sum.w)};
}

__device__ inline float add_dot(float sum, float4 a, float4 b) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// NaN if the square has overflowed. The true 0 would wipe out the row and hide the divergence.
__device__ inline float inverse_length(float square) { return fmaf(0, square, rsqrtf(square)); }

__device__ inline float shrinkage(float square, float max_norm) {
    return square > max_norm * max_norm ? max_norm * inverse_length(square) : 1;
}

// Calls visit(slot, chunk) for each chunk of a vector that this lane holds.
template <class Visit>
__device__ inline void for_my_chunks(Visit visit) {
#pragma unroll
    for (int slot = 0; slot < CHUNKS_PER_LANE; ++slot) {
        const int chunk = slot * LANES + subwarp_lane();
        if ((slot + 1) * LANES <= CHUNKS || chunk < CHUNKS) visit(slot, chunk);
    }
}

struct Vector {
    float4 chunks[CHUNKS_PER_LANE] = {};

    __device__ float dot(const Vector& other) const {
        float sum = 0;
        for_my_chunks([&](int slot, int) { sum = add_dot(sum, chunks[slot], other.chunks[slot]); });
        return subwarp_sum(sum);
    }

    __device__ void scale(float factor) {
        for_my_chunks([&](int slot, int) { chunks[slot] = factor * chunks[slot]; });
    }

    __device__ void add(float factor, const Vector& other) {
        for_my_chunks([&](int slot, int) { add_scaled(chunks[slot], factor, other.chunks[slot]); });
    }
};

template <class Read>
__device__ inline Vector read_vector(Read read) {
    Vector vector;
    for_my_chunks([&](int slot, int chunk) { vector.chunks[slot] = read(chunk); });
    return vector;
}

// A row with a factor. Each lane of a subwarp brings one, and the subwarp works through them together.
struct Entry {
    int row = -1;  // Negative: none.
    float factor = 0;
};

// The entry of the first lane in `pending`, which is then removed from it.
__device__ inline Entry take_entry(Entry mine, u32& pending) {
    const int lane = __ffs(pending) - 1;
    const Entry entry = {__shfl_sync(WHOLE_WARP, mine.row, lane, LANES),
                         __shfl_sync(WHOLE_WARP, mine.factor, lane, LANES)};
    pending &= pending - 1;
    return lane < 0 ? Entry{} : entry;
}

// Adds the subwarp's entries to `sum`, with BATCH rows on their way from memory at a time.
// With CAPPED, a row longer than `max_norm` counts as if it had been shrunk to that length.
template <int BATCH, bool CAPPED, class Read>
__device__ inline void accumulate(Vector& sum, Entry mine, float max_norm, Read read) {
    for (u32 pending = subwarp_ballot(mine.row >= 0); __any_sync(WHOLE_WARP, pending);) {
        Vector rows[BATCH];
        float factors[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const Entry entry = take_entry(mine, pending);
            factors[i] = entry.factor;
            if (entry.row >= 0) rows[i] = read_vector([&](int chunk) { return read(entry.row, chunk); });
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            if (CAPPED) factors[i] *= shrinkage(rows[i].dot(rows[i]), max_norm);
            for_my_chunks([&](int slot, int) { add_scaled(sum.chunks[slot], factors[i], rows[i].chunks[slot]); });
        }
    }
}

// Calls visit(i) for this lane's share of the 32 numbers from `first` on, as far as they are below COUNT.
template <int COUNT, class Visit>
__device__ inline void for_my_share(int first, Visit visit) {
#pragma unroll
    for (int step = 0; step < (COUNT < 32 ? COUNT : 32); step += LANES)
        if (first + step + subwarp_lane() < COUNT) visit(first + step + subwarp_lane());
}

// A bit for each of those numbers that passes a test. The whole subwarp learns all the bits.
template <int COUNT, class Test>
__device__ inline u32 subwarp_mask(int first, Test test) {
    u32 mask = 0;
    for_my_share<COUNT>(first, [&](int i) { mask |= u32(test(i)) << (i - first); });
    return LANES == 32 ? __ballot_sync(WHOLE_WARP, mask) : subwarp_sum(mask);
}

// Calls visit(i), in every lane of the subwarp, for each i below COUNT that passes a test.
// Subwarps go at their own pace here, so `visit` may not talk to other lanes.
template <int COUNT, class Test, class Visit>
__device__ inline void for_each_passing(Test test, Visit visit) {
    for (int first = 0; first < COUNT; first += 32)
        for (u32 mask = subwarp_mask<COUNT>(first, test); mask; mask &= mask - 1) visit(first + __ffs(mask) - 1);
}
