// Reading and updating the tables, which every block does at once and without locks.
// A deterministic run leaves the tables alone during a wave, and sums its updates as integers, in any order.
#pragma once
#include "adagrad.cuh"
#include "subwarp.cuh"

// All that an update needs besides the row itself, in one sector of memory.
struct __align__(16) RowState {
    float2 traffic;    // Its `Job.crowding`, and how many updates each one that is written stands for.
    float squares[2];  // For each side, Adagrad's sum or fastText's running mean.
};

// Rows are numbered through both tables.
struct Weights {
    float* table;
    float* row_states;       // A RowState for each row.
    const int* sweep_order;  // The left-hand table's rows, the hot ones first.
    i64 rows;                // That are capped: those of the left-hand table, or none.
    i64 hot_rows;
    i64 rhs_offset;
    int sweep_quota;  // Hot rows, and as many others, that each tile caps.
    // For waves.
    u64* sums;     // SUMS_PER_ROW for each row, 0 between waves.
    u32* marks;    // 1 for a row that this wave has touched.
    int* touched;  // Those rows.
};

constexpr int SUMS_PER_ROW = 4 * CHUNKS + 4;  // Each component of all chunks in turn, then the two `squares`.
constexpr float FIXED_POINT_UNIT = 0x1p36f;

__device__ inline void add_fixed(u64* sum, float value) {
    atomicAdd(sum, u64(__float2ll_rn(value * FIXED_POINT_UNIT)));
}

__device__ inline void add_atomically(float4* target, float4 change) {
#if VECTOR_ATOMICS
    atomicAdd(target, change);
#else
    atomicAdd(&target->x, change.x);
    atomicAdd(&target->y, change.y);
    atomicAdd(&target->z, change.z);
    atomicAdd(&target->w, change.w);
#endif
}

constexpr int ROWS_IN_FLIGHT = CHUNKS_PER_LANE >= LOADS_IN_FLIGHT ? 1 : LOADS_IN_FLIGHT / CHUNKS_PER_LANE;

__device__ inline float4* chunk_address(const Weights& weights, i64 row, int chunk) {
    return reinterpret_cast<float4*>(weights.table + row * ROW_STRIDE) + chunk;
}

__device__ inline RowState& row_state(const Weights& weights, i64 row) {
    return reinterpret_cast<RowState*>(weights.row_states)[row];
}

// Past L1, which never learns of other blocks' updates.
__device__ inline float4 read_chunk(const Weights& weights, i64 row, int chunk) {
    return __ldcg(chunk_address(weights, row, chunk));
}

__device__ inline Vector read_row(const Weights& weights, i64 row) {
    return read_vector([&](int chunk) { return read_chunk(weights, row, chunk); });
}

__device__ inline void add_to_row(const Weights& weights, i64 row, float factor, const Vector& direction) {
    for_my_chunks([&](int slot, int chunk) {
        const float4 change = factor * direction.chunks[slot];
#if DETERMINISTIC
        u64* sums = weights.sums + row * SUMS_PER_ROW + chunk;
        add_fixed(sums, change.x);
        add_fixed(sums + CHUNKS, change.y);
        add_fixed(sums + 2 * CHUNKS, change.z);
        add_fixed(sums + 3 * CHUNKS, change.w);
#else
        add_atomically(chunk_address(weights, row, chunk), change);
#endif
    });
}

// Adds to one of a row's Adagrad sums, and returns the factor on the update.
__device__ inline float adagrad_factor(const Weights& weights, i64 row, int side, float mean_square, bool active) {
    float* squares = row_state(weights, row).squares;
#if DETERMINISTIC
    if (!active) return 0;
    add_fixed(weights.sums + row * SUMS_PER_ROW + 4 * CHUNKS + side, mean_square);
    const float2 before = __ldcg(reinterpret_cast<float2*>(squares));
    return rsqrtf((side ? before.y : before.x) + mean_square + ADAGRAD_EPSILON) *
           reach(before.x + before.y, mean_square);
#else
    float before = 0;
    // Lanes that share a row get their turns in no fixed order, unless they go one by one.
    for (int turn = 0; turn < (SERIAL ? LANES : 1); ++turn) {
        if (active && (!SERIAL || turn == subwarp_lane())) before = atomicAdd(squares + side, mean_square);
        if (SERIAL) __syncwarp();
    }
    return rsqrtf(before + mean_square + ADAGRAD_EPSILON);
#endif
}

// Moves one of a row's running means a share of the way to `value`, and returns the new mean.
__device__ inline float remember(const Weights& weights, i64 row, int side, float value, float share) {
    float* mean = row_state(weights, row).squares + side;
    float before = __ldcg(mean);
    if (before < 0) *mean = before = 0;  // A burst of writes that all saw the same mean has overshot.
    const float change = share * (value - before);
    if (DETERMINISTIC)
        add_fixed(weights.sums + row * SUMS_PER_ROW + 4 * CHUNKS + side, change);
    else  // Blocks that run in step all read the mean before any adds to it. Only the atomic shows them one another.
        before = fmaxf(before, atomicAdd(mean, change));
    return before + change;
}

// Adds a multiple of `direction` to the row of each of the subwarp's entries.
__device__ inline void scatter(const Weights& weights, i64 first_row, Entry mine, const Vector& direction) {
    for (u32 pending = subwarp_ballot(mine.row >= 0 && mine.factor != 0); __any_sync(WHOLE_WARP, pending);) {
        const Entry entry = take_entry(mine, pending);
        if (entry.row >= 0) add_to_row(weights, first_row + entry.row, entry.factor, direction);
    }
}

// Shrinks a row to `max_norm`. Only one subwarp may cap a row at a time. A negative row means none.
__device__ inline void cap_row(const Weights& weights, i64 row, float max_norm) {
    Vector vector;
    if (row >= 0) vector = read_row(weights, row);
    const float factor = shrinkage(vector.dot(vector), max_norm);
    if (factor == 1) return;
    if (LISTS_ROWS)  // Then nothing else writes meanwhile.
        for_my_chunks([&](int slot, int chunk) { *chunk_address(weights, row, chunk) = factor * vector.chunks[slot]; });
    else
        add_to_row(weights, row, factor - 1, vector);  // So that no concurrent update is lost.
}

// Caps every row of the left-hand table. A subwarp owns a row.
extern "C" __global__ void __launch_bounds__(THREADS) cap_rows(Weights weights, float max_norm) {
    const i64 row = i64(blockIdx.x) * SUBWARPS + subwarp_index();
    cap_row(weights, row < weights.rows ? row : -1, max_norm);
}
