// How the sum of a bag's rows is normalised. `Pooling` in embedgpu/core/pooling.py is the twin.
#pragma once
#include "warp.cuh"

constexpr float SMALLEST_NORM = 1.f / (1 << 23);

struct Pooling {
    bool cosine;
    double length_power;
};

// A warp owns the sum of `size` rows, and a thread every 32nd column. Returns the squared length of the sum.
__device__ inline double normalize(float* vector, int dim, i64 size, Pooling pooling) {
    double square = 0;
    for (int column = warp_lane(); column < dim; column += 32) square += double(vector[column]) * vector[column];
    square = warp_sum(square);
    const float divisor =
        pooling.cosine ? fmaxf(sqrt(square), SMALLEST_NORM) : powf(max(size, 1ll), pooling.length_power);
    for (int column = warp_lane(); column < dim; column += 32) vector[column] /= divisor;
    return square;
}
