// What the step, the waves and the merges share of Adagrad.
#pragma once

constexpr float ADAGRAD_EPSILON = 1e-6f;

// Adagrad's steps over a stretch that adds `added` to a row's sums are inversely proportional to this. Updates that
// did not know of one another are multiplied by their own reach, and their sum is divided by the joint one.
__device__ inline float reach(float before, float added) {
    return sqrtf(before + ADAGRAD_EPSILON) + sqrtf(before + ADAGRAD_EPSILON + added);
}
