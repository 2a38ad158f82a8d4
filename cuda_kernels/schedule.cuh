// How the blocks of train.cu share a launch: its range of tiles, its waves, and the rows to cap.
#pragma once
#include "tile.cuh"

// Places among a launch's counters, which start at 0, each in a cache line of its own.
enum Counter { CLAIMED = 0, ARRIVED = 32, TOUCHED = 64, TOUCHED_BY_ODD_WAVES = 96 };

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

struct Launch {
    i64 first, stop, first_epoch;
    u32* counters;
    double* losses;
};

__device__ inline Tile& my_tile(float4* shared, float* spill) {
    return *reinterpret_cast<Tile*>(SPILL ? reinterpret_cast<float4*>(spill) + i64(blockIdx.x) * (TILE_BYTES / 16)
                                          : shared);
}

// Caps the block's next few rows of sweep_order[first, stop). Each row belongs to one block.
// The last subwarps go first, because the first warps are sampling meanwhile.
__device__ inline void sweep(const Weights& weights, float max_norm, u32 first, u32 stop, u32 turn) {
    const u32 owned = (stop - first + gridDim.x - 1) / gridDim.x, quota = min(owned, u32(weights.sweep_quota));
    for_each_by_subwarp(SUBWARPS - 1 - subwarp_index(), quota, [&](u32 i, bool exists) {
        const u32 place = first + (turn * quota + i) % owned * gridDim.x + blockIdx.x;
        cap_row(weights, exists && place < stop ? __ldg(weights.sweep_order + place) : -1, max_norm);
    });
}

__device__ inline void sweep(const Weights& weights, const Rule& rule, u32 turn) {
    if (FASTTEXT || !rule.learns) return;
    sweep(weights, rule.max_norm, 0, weights.hot_rows, turn);
    sweep(weights, rule.max_norm, weights.hot_rows, weights.rows, turn);
}

// A wave's tiles are [first, stop). It ends where its epoch or the launch does.
struct Wave {
    i64 first, stop;
    TilePlace place;  // Of this block's tile.

    __device__ void start_at(const Sampler& sampler, const Rule& rule, i64 number, i64 last_stop) {
        const i64 tiles = sampler.pair_tiles + sampler.word_tiles, within = number % tiles;
        first = number;
        stop = min(last_stop, number - within + min(tiles, (within / rule.tiles_at_once + 1) * rule.tiles_at_once));
        place = locate_tile(sampler, number + blockIdx.x);
    }

    __device__ bool has_tile() const { return first + blockIdx.x < stop; }

    __device__ void prepare(const Sampler& sampler, Tile& tile) const {
        if (has_tile()) sample(sampler, place, tile);
    }
};
