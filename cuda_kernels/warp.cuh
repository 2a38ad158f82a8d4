// What a whole warp does together.
#pragma once
#include "random.cuh"

constexpr u32 WHOLE_WARP = 0xFFFFFFFFu;

__device__ inline i64 warp_index() { return (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 32; }

__device__ inline int warp_lane() { return threadIdx.x % 32; }

// This and `warp_max` reduce within each group of GROUP neighbouring lanes.
template <int GROUP = 32, class T>
__device__ inline T warp_sum(T value) {
    for (int step = GROUP / 2; step; step /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, step);
    return value;
}

template <int GROUP = 32>
__device__ inline float warp_max(float value) {
    for (int step = GROUP / 2; step; step /= 2) value = fmaxf(value, __shfl_xor_sync(WHOLE_WARP, value, step));
    return value;
}

// How many of the lanes before this one have their bit set.
__device__ inline int lanes_before_me(u32 ballot) { return __popc(ballot & ((1u << warp_lane()) - 1)); }
