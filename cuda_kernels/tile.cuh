// How a tile meets the table: its bags are drawn and projected, and in the end their rows are updated.
//
// A block owns the tile. A thread owns one draw while sampling. A subwarp (subwarp.cuh) owns one bag while projecting
// and updating, or one of the PORTIONS into which a long left side is cut.
#pragma once
#include "bags.cuh"
#include "losses.cuh"

constexpr int BAGS = 2 * TILE + NEGATIVES;  // Left sides, right sides, negatives.
constexpr int FIRST_NEGATIVE = 2 * TILE;
constexpr float SMALLEST_SCORE_GRAD = 1e-8f;

static_assert(PORTIONS == 1 || !(SUBWORDS || WINDOWS), "these draw by a word's place in the whole bag");

#if BF16
// Four numbers as bfloat16, for a card whose shared memory is too small for the tile otherwise.
struct __align__(8) Chunk {
    u32 xy, zw;

    __device__ static u32 rounded(float value) { return __float_as_uint(value) + (value == value ? 0x8000 : 0) >> 16; }

    __device__ void operator=(float4 value) {
        *this = Chunk{rounded(value.x) | rounded(value.y) << 16, rounded(value.z) | rounded(value.w) << 16};
    }

    __device__ operator float4() const {
        const Chunk both = *this;
        return {__int_as_float(both.xy << 16), __int_as_float(both.xy & 0xFFFF0000), __int_as_float(both.zw << 16),
                __int_as_float(both.zw & 0xFFFF0000)};
    }
};
#else
using Chunk = float4;
#endif

// In shared memory if it fits, otherwise in global memory. Odd pitches spread rows over the banks.
struct Tile {
    Chunk vectors[BAGS][CHUNKS | 1];
#if PORTIONS > 1
    float4 portions[TILE * PORTIONS][CHUNKS | 1];  // Their sums,
    int portion_sizes[TILE * PORTIONS];            // and how many features went into each.
#endif
    Bag bags[BAGS];                          // Size 0 once dropout has left nothing.
    u32 fingerprints[BAGS];                  // Equal for equal bags.
    float mean_squares[BAGS];                // Each vector's squared length divided by DIM.
    float score_grads[TILE][NEGATIVES | 1];  // Scores, and then their gradients.
    float answer_grads[TILE];
    float weights[TILE];
#if OBJECTIVE
    float shares[TILE];              // The part of its gradient that each feature of a left side takes.
    float own_grads[TILE][ANSWERS];  // Score gradients of its sampled answers, or of the nodes above them.
#endif
};
static_assert(sizeof(Tile) <= TILE_BYTES, "the host reserves too little for a tile");

// How many bags beyond the first SUBWARPS have been claimed in each phase. `sample` clears both.
__shared__ int claimed_to_project, claimed_to_update;

__device__ inline void sample(const Sampler& sampler, const TilePlace& place, Tile& tile) {
    constexpr int EXAMPLE_THREADS = (TILE + 31) / 32 * 32;  // Negatives start in a warp of their own.
    if (threadIdx.x == 0) claimed_to_project = claimed_to_update = 0;
    for (int i = threadIdx.x; i < EXAMPLE_THREADS + NEGATIVES; i += THREADS) {
        if (i < TILE) {
            const Example example = draw_example(sampler, place, i);
            tile.bags[i] = example.left;
            tile.bags[TILE + i] = example.right;
            tile.weights[i] = example.weight;
        } else if (i >= EXAMPLE_THREADS) {
            tile.bags[FIRST_NEGATIVE + i - EXAMPLE_THREADS] = draw_negative(sampler, place, i - EXAMPLE_THREADS);
        }
    }
}

__device__ inline void put_in_tile(const Pool& pool, const Rule& rule, Tile& tile, int index, bool exists) {
    const float square = pool.sum.dot(pool.sum);
    const float factor = pooling_factor(rule, square, pool.size);
    if (!exists) return;
    for_my_chunks([&](int slot, int chunk) { tile.vectors[index][chunk] = factor * pool.sum.chunks[slot]; });
    if (subwarp_lane()) return;
    if (pool.size == 0) tile.bags[index].size = 0;
    tile.fingerprints[index] = pool.fingerprint;
    tile.mean_squares[index] = square * factor * factor * (1.f / DIM);
#if OBJECTIVE
    if (index < TILE) tile.shares[index] = OBJECTIVE == SUPERVISED ? factor : 1;
#endif
}

__device__ inline void project(const Sampler& sampler, const Weights& weights, const Rule& rule, Tile& tile) {
    constexpr int LEFT = TILE * PORTIONS;
    for_each_claimed<LEFT + BAGS - TILE>(claimed_to_project, [&](int task, bool exists) {
        const int index = task < LEFT ? task / PORTIONS : task - LEFT + TILE;
        const Bag bag = exists ? tile.bags[index] : Bag{};
        const bool is_left = index < TILE, is_summed = !FASTTEXT || is_left || index >= FIRST_NEGATIVE;
        const Pool own = pool(sampler, weights, rule, is_left ? bag.portion(task % PORTIONS, PORTIONS) : bag, is_left,
                              is_summed);
        put_in_tile(own, rule, tile, index, exists && (PORTIONS == 1 || task >= LEFT));
#if PORTIONS > 1
        if (!exists || task >= LEFT) return;
        for_my_chunks([&](int slot, int chunk) { tile.portions[task][chunk] = own.sum.chunks[slot]; });
        if (subwarp_lane() == 0) tile.portion_sizes[task] = own.size;
#endif
    });
#if PORTIONS > 1
    __syncthreads();
    for_each_by_subwarp(subwarp_index(), TILE, [&](int example, bool exists) {
        Pool whole;
        for (int task = example * PORTIONS; task < (example + 1) * PORTIONS; ++task) {
            for_my_chunks(
                [&](int slot, int chunk) { add_scaled(whole.sum.chunks[slot], 1, tile.portions[task][chunk]); });
            whole.size += tile.portion_sizes[task];
        }
        put_in_tile(whole, rule, tile, example, exists);
    });
#endif
}

__device__ inline Vector tile_vector(const Tile& tile, int index) {
    return read_vector([&](int chunk) -> float4 { return tile.vectors[index][chunk]; });
}

__device__ inline bool is_usable(const Tile& tile, int example) {
    return tile.bags[example].size && (NEEDS_NO_ANSWER || tile.bags[TILE + example].size);
}

// For a gradient that stands in the place of the example's right side. `error` is the L1 norm of its score gradients.
__device__ inline void finish_gradient(Tile& tile, int example, float square, float error, int answers, float rate) {
#if OBJECTIVE
    tile.shares[example] *= gradient_limit(square, error, answers, rate);
#endif
    tile.mean_squares[TILE + example] = gradient_mean_square(square, error, answers);
}

__device__ inline void step_bag(const Sampler& sampler, const Weights& weights, const Rule& rule, const Tile& tile,
                                int index, int portion, const Direction& direction, float rate, u32* touched_count) {
    if (!__any_sync(WHOLE_WARP, direction.factor != 0)) return;
    const int side = index >= TILE;
    const Bag whole = direction.factor != 0 ? tile.bags[index] : Bag{};
    const Bag bag = side ? whole : whole.portion(portion, PORTIONS);
    int answers = 0;
    step_rows(sampler, weights, rule, bag, side, direction, rate, touched_count, [&](Entry& entry) {
#if OBJECTIVE
        const u32 kept = subwarp_ballot(entry.row >= 0);
        if (entry.row >= 0 && side && index < FIRST_NEGATIVE)
            entry.factor = tile.own_grads[index - TILE][answers + votes_before_me(kept)];
        answers += __popc(kept);
#endif
    });
}
