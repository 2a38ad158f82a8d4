// The names of the losses, and what both steps compute for a single score or example.
// embedgpu/backends/cpu/losses.py is the twin, and gives the reasons for `in_turn` and `clipping`.
#pragma once

#define IGNORED __int_as_float(0xFF800000)
enum Loss {
    HINGE, SAMPLED_SOFTMAX, NEGATIVE_SAMPLING, FULL_SOFTMAX, ONE_VS_ALL, HIERARCHICAL_SOFTMAX, TO_TARGET, MASKED_SOFTMAX,
    TRIPLE_SOFTMAX
};
constexpr float LEAST_CHANCE = 1e-6f;
constexpr float SCORE_BUDGET = 2;
constexpr float MOST_ERROR_PER_ANSWER = 8;  // A softmax has at most 2.

__device__ inline float sigmoid(float score) { return __fdividef(1, 1 + __expf(-fmaxf(score, -60))); }

// The size of a logistic score gradient is the chance that the model gave to the wrong side.
__device__ inline float logistic_loss(float score_grad) { return -__logf(fmaxf(1 - fabsf(score_grad), LEAST_CHANCE)); }

// The factor on a sum of steps that fastText takes one after another, if the whole sum would move scores so far.
__device__ inline float in_turn(float moved, int steps) {
    const float excess = moved / SCORE_BUDGET;
    return excess > 1 ? fmaxf(__fdividef(1 + __logf(excess), excess), __fdividef(1, steps)) : 1;
}

// The factor on an input's gradient under one-vs-all. `error` is the L1 norm of its score gradients.
__device__ inline float clipping(float error, int answers) {
    const float most = MOST_ERROR_PER_ANSWER * answers;
    return error > most ? most / error : 1;
}
