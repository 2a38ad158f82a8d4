// What the kernels of the dense step's stages have in common. In each, a subwarp owns one `Task`.
#pragma once
#include "answers.cuh"

// A subwarp's part in `count` things. Those past the end come along with the last, for the warp's sake.
struct Task {
    int asked, number, portion;
    bool exists;

    __device__ Task(int count, int portions = 1) {
        const int subwarp = blockIdx.x * SUBWARPS + subwarp_index();
        asked = subwarp / portions, portion = subwarp % portions;
        number = min(asked, count - 1), exists = asked < count;
    }

    __device__ bool writes() const { return exists && subwarp_lane() == 0; }

    // The products read whole tiles, so what follows the last vector must weigh nothing.
    __device__ void pad(const Operand& operand, int count) const {
        if (!exists && asked < round_up(count, KEY_TILE) && subwarp_lane() == 0) operand.offsets[asked] = -IGNORED;
    }
};

__device__ inline int count_pooled_bags(const Step& step, const Wave& wave) {
    return wave.examples + (KEYS_ARE_BAGS ? count_keys(step, wave) : 0);
}

__device__ inline Vector load_vector(float* vectors, i64 first_chunk) {
    return read_vector([&](int chunk) { return at<float4>(vectors, first_chunk + chunk); });
}

__device__ inline Vector bag_vector(const DenseWorkspace& dense, int bag) {
    return load_vector(dense.vectors, i64(bag) * CHUNKS);
}

__device__ inline void store_vector(float* vectors, i64 first_chunk, const Vector& vector) {
    for_my_chunks([&](int slot, int chunk) { at<float4>(vectors, first_chunk + chunk) = vector.chunks[slot]; });
}

__device__ inline i64 output_row(const Step& step, int output) {
    return step.weights.rhs_offset + step.sampler.lexicon.first_output + output;
}

// Under cosine, only the part of a gradient that turns a vector counts.
__device__ inline void keep_turning_part(Vector& gradient, const Vector& vector) {
    if (!COSINE) return;
    const float unit = unit_factor(vector.dot(vector));
    gradient.add(-gradient.dot(vector) * unit * unit, vector);
}

// Each thread brings its part. Atomics on one address queue up, so a block makes only one.
__device__ inline void add_loss(Wave& wave, float loss) {
    __shared__ float of_warps[THREADS / 32];
    loss = warp_sum(loss);
    if (warp_lane() == 0) of_warps[threadIdx.x / 32] = loss;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    loss = warp_sum(threadIdx.x < THREADS / 32 ? of_warps[threadIdx.x] : 0);
    if (threadIdx.x == 0 && loss != 0) atomicAdd(&wave.loss, on_grid(loss));
}
