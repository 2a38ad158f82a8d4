// The end of a wave. The rows that it touched are capped, and in a deterministic run they first get its integer sums.
// A subwarp owns a row, and the whole grid shares them out.
#pragma once
#include "loss_terms.cuh"
#include "table.cuh"

constexpr double LOSS_GRID = 1 << 16;  // Sums of multiples of its inverse are exact, so their order does not matter.

__device__ inline double on_grid(float loss) { return rint(loss * LOSS_GRID) / LOSS_GRID; }

// Sums beyond this are about to wrap round, which would hide that the run has diverged.
constexpr float LARGEST_SUM = 0x1p24f;

__device__ inline void mark_touched(const Weights& weights, i64 row, u32* count) {
    if (!__ldcg(weights.marks + row) && !atomicExch(weights.marks + row, 1)) weights.touched[atomicAdd(count, 1)] = row;
}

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

// Calls visit(row) for each row of a list, or with -1.
template <class Visit>
__device__ inline void for_each_listed(const int* rows, u32 count, Visit visit) {
    // Neighbours in the list go to different blocks, so that a short list still occupies them all.
    for (u32 i = subwarp_index() * gridDim.x + blockIdx.x; __any_sync(WHOLE_WARP, i < count); i += SUBWARPS * gridDim.x)
        visit(i < count ? __ldcg(rows + i) : -1);
}

__device__ inline void cap_touched(const Weights& weights, float max_norm, u32 count) {
    for_each_listed(weights.touched, count, [&](i64 row) {
        cap_row(weights, row < weights.rows ? row : -1, max_norm);
        if (row >= 0 && subwarp_lane() == 0) weights.marks[row] = 0;
    });
}

__device__ inline void commit(const Weights& weights, float max_norm, float concurrency_share, u32 count) {
    for_each_listed(weights.touched, count, [&](i64 row) {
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
        if (row < 0) return;
        for_my_chunks([&](int slot, int chunk) {
            *chunk_address(weights, row, chunk) = (row < weights.rows ? factor : 1) * vector.chunks[slot];
            for (int component = 0; component < 4; ++component) sums[component * CHUNKS + chunk] = 0;
        });
        if (subwarp_lane()) return;
        if (HAS_SQUARES) {
            *squares = {fmaxf(0, before.x + added.x), fmaxf(0, before.y + added.y)};
            sums[4 * CHUNKS] = sums[4 * CHUNKS + 1] = 0;
        }
        weights.marks[row] = 0;
    });
}
