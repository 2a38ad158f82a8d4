// Training with shared negatives: hogwild, or in deterministic waves. embedgpu/backends/cpu/schedule.py is the twin.
//
// A block owns one tile at a time, and takes tiles until none is left. tile.cuh and step.cuh say what its subwarps and
// threads own in each phase. A warp is only a group of subwarps that move in step.
//
// The host defines the names in capitals; see embedgpu/backends/gpu/shape.py.
#include "schedule.cuh"
#include "step.cuh"

// From a tile's bags to its score gradients. Returns what `differentiate` does.
__device__ inline float assess(const Sampler& sampler, const Weights& weights, const Rule& rule, Tile& tile,
                               float rate) {
    project(sampler, weights, rule, tile);
    __syncthreads();
    score(tile);
    __syncthreads();
    return differentiate(sampler, weights, rule, tile, rate);
}

__device__ inline void hogwild(const Sampler& sampler, const Weights& weights, const Rule& rule, const Launch& launch,
                               Tile& tile) {
    __shared__ i64 number;
    __shared__ TilePlace place;
    __shared__ float tile_loss;
    const bool leader = threadIdx.x == THREADS - 1;
    if (leader) place = locate_tile(sampler, number = launch.first + blockIdx.x), tile_loss = 0;
    __syncthreads();
    while (number < launch.stop) {
        const float rate = rule.start_rate - number * rule.rate_drop;
        const u32 turn = u32(number) / gridDim.x;
        const i64 epoch = place.epoch;
        const i64 next = leader ? launch.first + gridDim.x + atomicAdd(launch.counters + CLAIMED, 1) : 0;
        sample(sampler, place, tile);
        sweep(weights, rule, turn);
        __syncthreads();
        if (leader) place = locate_tile(sampler, number = next);
        const float loss = assess(sampler, weights, rule, tile, rate);
        if (threadIdx.x % 32 == 0 && loss != 0) atomicAdd(&tile_loss, loss);
        __syncthreads();
        if (leader) atomicAdd(launch.losses + (epoch - launch.first_epoch), double(tile_loss)), tile_loss = 0;
        if (rule.learns) update(sampler, weights, rule, tile, rate, nullptr);
        if (SERIAL) __threadfence();
        __syncthreads();
    }
}

__device__ inline void waves(const Sampler& sampler, const Weights& weights, const Rule& rule, const Launch& launch,
                             Tile& tile) {
    __shared__ Wave both[2];  // This wave and the next.
    __shared__ double tile_loss;
    const bool leader = threadIdx.x == THREADS - 1;
    GridBarrier barrier = {launch.counters + ARRIVED};
    if (leader) both[0].start_at(sampler, rule, launch.first, launch.stop), tile_loss = 0;
    __syncthreads();
    both[0].prepare(sampler, tile);
    __syncthreads();
    for (int odd = 0; both[odd].first < launch.stop; odd ^= 1) {
        const i64 number = both[odd].first + blockIdx.x;
        u32* touched = launch.counters + (odd ? TOUCHED_BY_ODD_WAVES : TOUCHED);
        if (leader) both[!odd].start_at(sampler, rule, both[odd].stop, launch.stop);
        if (number < both[odd].stop) {
            const float rate = rule.start_rate - number * rule.rate_drop;
            const float loss = assess(sampler, weights, rule, tile, rate);
            if (threadIdx.x % 32 == 0 && loss != 0) atomicAdd(&tile_loss, on_grid(loss));
            __syncthreads();
            if (leader)
                atomicAdd(launch.losses + (both[odd].place.epoch - launch.first_epoch), tile_loss), tile_loss = 0;
            if (rule.learns) update(sampler, weights, rule, tile, rate, touched);
        }
        barrier.arrive();
        both[!odd].prepare(sampler, tile);
        barrier.wait();
        commit(weights, rule.max_norm, rule.concurrency_share, __ldcg(touched));
        if (leader && blockIdx.x == 0) launch.counters[odd ? TOUCHED : TOUCHED_BY_ODD_WAVES] = 0;
        barrier.sync();
    }
}

// Trains on tiles [first, stop), adding each one's loss to losses[its epoch - first_epoch].
// `spill` has TILE_BYTES for each block if a tile does not fit in shared memory.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR)
    train(Sampler sampler, Weights weights, Rule rule, i64 first, i64 stop, i64 first_epoch, u32* counters,
          double* losses, float* spill) {
    extern __shared__ float4 shared[];
    Tile& tile = my_tile(shared, spill);
    const Launch launch = {first, stop, first_epoch, counters, losses};
    if constexpr (DETERMINISTIC)
        waves(sampler, weights, rule, launch, tile);
    else
        hogwild(sampler, weights, rule, launch, tile);
}
