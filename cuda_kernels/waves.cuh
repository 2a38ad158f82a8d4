// Deterministic training goes in waves of one tile for each block. Between them, all blocks meet and commit the
// wave's integer sums to the table. A subwarp owns a row while committing.
#pragma once
#include "losses.cuh"
#include "table.cuh"

// Places among a launch's counters, which start at 0, each in a cache line of its own.
enum Counter { CLAIMED = 0, ARRIVED = 32, TOUCHED = 64, TOUCHED_BY_ODD_WAVES = 96 };

// Sums beyond this are about to wrap round, which would hide that the run has diverged.
constexpr float LARGEST_SUM = 0x1p24f;

__device__ inline void mark_touched(const Weights& weights, i64 row, u32* count) {
    if (!__ldcg(weights.marks + row) && !atomicExch(weights.marks + row, 1)) weights.touched[atomicAdd(count, 1)] = row;
}

// A barrier for the whole grid, in two halves, with room between them for work that does not read the table.
struct GridBarrier {
    u32* arrived;
    u32 expected = 0;

    __device__ void arrive() {
        __syncthreads();
        expected += gridDim.x;
        if (threadIdx.x == 0) __threadfence(), atomicAdd(arrived, 1);
    }

    __device__ void wait() const {
        if (threadIdx.x == 0) {
            while (int(*static_cast<volatile u32*>(arrived) - expected) < 0) {
            }
            __threadfence();
        }
        __syncthreads();
    }

    __device__ void sync() { arrive(), wait(); }
};

__device__ inline float as_float(u64 sum) {
    const float value = __ll2float_rn(sum) * (1 / FIXED_POINT_UNIT);
    return fabsf(value) < LARGEST_SUM ? value : __int_as_float(0x7FC00000);
}

// What divides the sum of a wave's updates of a row. Those could not see what the others added to the row's `squares`,
// so they could not tell that they were many. Only one side of a row is in use under fastText's objectives.
__device__ inline float joint_damping(const Weights& weights, i64 row, float before, float added,
                                      float concurrency_share) {
    if (ADAGRAD) return reach(before, added);
    if (!OBJECTIVE) return 1;
    const float crowding = __ldg(&row_state(weights, row).traffic).x * concurrency_share;
    return fmaxf(1, crowding * (before + added) * (1 / SCORE_BUDGET));
}

__device__ inline void commit(const Weights& weights, float max_norm, float concurrency_share, u32 count) {
    // Neighbours in the list go to different blocks, so that a short list still occupies them all.
    for (u32 i = subwarp_index() * gridDim.x + blockIdx.x; __any_sync(WHOLE_WARP, i < count);
         i += SUBWARPS * gridDim.x) {
        const i64 row = i < count ? __ldcg(weights.touched + i) : -1;
        u64* sums = weights.sums + row * SUMS_PER_ROW;
        Vector vector;
        float2 *squares = reinterpret_cast<float2*>(row_state(weights, row).squares), before = {}, added = {};
        constexpr bool HAS_SQUARES = ADAGRAD || OBJECTIVE;
        if (HAS_SQUARES && row >= 0) {
            before = __ldcg(squares);
            added = {as_float(__ldcg(sums + 4 * CHUNKS)), as_float(__ldcg(sums + 4 * CHUNKS + 1))};
        }
        if (row >= 0) {
            const float damping =
                joint_damping(weights, row, before.x + before.y, added.x + added.y, concurrency_share);
            vector = read_vector([&](int chunk) {
                const auto sum = [&](int component) { return as_float(__ldcg(sums + component * CHUNKS + chunk)); };
                float4 value = read_chunk(weights, row, chunk);
                const float4 change = {sum(0), sum(1), sum(2), sum(3)};
                add_scaled(value, 1 / damping, change);
                return value;
            });
        }
        const float factor = shrinkage(vector.dot(vector), max_norm);
        __syncwarp();  // All lanes have read the squares.
        if (row < 0) continue;
        for_my_chunks([&](int slot, int chunk) {
            *chunk_address(weights, row, chunk) = (row < weights.rows ? factor : 1) * vector.chunks[slot];
            for (int component = 0; component < 4; ++component) sums[component * CHUNKS + chunk] = 0;
        });
        if (subwarp_lane()) continue;
        if (HAS_SQUARES) {
            *squares = {fmaxf(0, before.x + added.x), fmaxf(0, before.y + added.y)};
            sums[4 * CHUNKS] = sums[4 * CHUNKS + 1] = 0;
        }
        weights.marks[row] = 0;
    }
}
