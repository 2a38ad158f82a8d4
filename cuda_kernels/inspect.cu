// Kernels that show whether the GPU works, and what it draws.
#include "sampler.cuh"

// A thread owns one number of the stream `key`; warps and blocks own nothing.
extern "C" __global__ void probe(u64 key, u64* out) { out[threadIdx.x] = draw(key, threadIdx.x); }

// Writes the spans and dropout key of each bag of a tile as five numbers. One block owns the tile, and a
// thread every blockDim.x-th bag; warps own nothing.
extern "C" __global__ void list_draws(Sampler sampler, i64 number, i64* out) {
    const TilePlace place = locate_tile(sampler, number);
    const int size = sampler.tile_size;
    for (int i = threadIdx.x; i < 2 * size + sampler.negatives; i += blockDim.x) {
        const Example example = draw_example(sampler, place, i % size);
        const Bag bag = i < size       ? example.left
                        : i < 2 * size ? example.right
                                       : draw_negative(sampler, place, i - 2 * size);
        const i64 fields[5] = {bag.start, bag.start + bag.first_size, bag.position(bag.first_size),
                               bag.position(bag.size), bag.dropout_key};
        for (int field = 0; field < 5; ++field) out[5 * i + field] = fields[field];
    }
}
