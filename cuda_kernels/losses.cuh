// From one example's scores to its loss and its score gradients. A subwarp owns the example.
// embedgpu/backends/cpu/losses.py is the twin, and gives the reason for `relief`.
//
// Each function replaces the scores with the loss's derivatives by them. A negative to be ignored scores IGNORED.
#pragma once
#include "loss_terms.cuh"
#include "subwarp.cuh"

struct Outcome {
    float loss;
    float answer_grad;  // 0 if there is no update.
};

struct Scores {
    float* values;
    bool exist;  // Not for a subwarp without an example.

    // Calls visit(score) for this lane's share.
    template <class Visit>
    __device__ void for_each(Visit visit) const {
        for (int first = 0; exist && first < NEGATIVES; first += 32)
            for_my_share<NEGATIVES>(first, [&](int j) { visit(values[j]); });
    }
};

__device__ inline Outcome hinge(float answer, Scores scores, float margin, int limit) {
    float loss = 0;
    int violators = 0;
    for (int first = 0; first < NEGATIVES; first += 32) {
        const auto excess = [&](int j) { return margin - answer + scores.values[j]; };
        u32 picked = subwarp_mask<NEGATIVES>(first, [&](int j) { return scores.exist && excess(j) > 0; });
        while (violators + __popc(picked) > limit) picked &= ~(0x80000000u >> __clz(picked));
        violators += __popc(picked);
        for_my_share<NEGATIVES>(first, [&](int j) {
            const bool is_picked = picked >> (j - first) & 1;
            if (is_picked) loss += excess(j);
            if (scores.exist) scores.values[j] = is_picked;
        });
    }
    const float score_grad = __fdividef(1, violators);
    if (violators > 1) scores.for_each([&](float& score) { score *= score_grad; });
    return {subwarp_sum(loss) * (1.f / NEGATIVES), violators ? -1.f : 0.f};
}

__device__ inline Outcome softmax(float answer, Scores scores, float inverse_temperature) {
    float highest = IGNORED, rival_mass = 0;
    answer *= inverse_temperature;
    scores.for_each([&](float& score) { highest = fmaxf(highest, score *= inverse_temperature); });
    highest = subwarp_max(highest);
    const bool has_rivals = highest != IGNORED;
    highest = fmaxf(highest, answer);
    scores.for_each([&](float& score) { rival_mass += score = __expf(score - highest); });
    rival_mass = subwarp_sum(rival_mass);
    const float mass = rival_mass + __expf(answer - highest), share = 1 / mass;
    scores.for_each([&](float& score) { score *= share; });
    // A softmax that is sure of its answer has a gradient of exactly 0, and still feeds Adagrad.
    return {logf(mass) + highest - answer, has_rivals ? fminf(-rival_mass * share, -1e-30f) : 0.f};
}

__device__ inline void sigmoids(Scores scores) {
    scores.for_each([&](float& score) { score = fminf(sigmoid(score), 1 - LEAST_CHANCE); });
}

__device__ inline float logistic_losses(Scores scores) {
    float loss = 0;
    scores.for_each([&](float score_grad) { loss += logistic_loss(score_grad); });
    return subwarp_sum(loss);
}

// The tile's negatives stand in for `wanted` of the example's own. `relief` weakens those that fastText would repeat.
__device__ inline float sampled_negatives(Scores scores, float wanted, float relief) {
    int usable = 0;
    scores.for_each([&](float score) { usable += score != IGNORED; });
    const float weight = wanted / max(1, subwarp_sum(usable));
    sigmoids(scores);
    const float loss = weight * logistic_losses(scores);
    scores.for_each([&](float& score) { score *= __fdividef(weight, 1 + relief * score); });
    return loss;
}

// In these two, the negatives are all the outputs. for_each_answer(visit) calls visit(score) in one lane.
template <class Answers>
__device__ inline float one_vs_all(Scores scores, Answers for_each_answer) {
    sigmoids(scores);
    for_each_answer([&](float& score) { score -= score >= 0; });  // A repeated answer counts once.
    return logistic_losses(scores);
}

template <class Answers>
__device__ inline float full_softmax(Scores scores, Answers for_each_answer) {
    float highest = IGNORED, mass = 0, loss = 0, answers = 0;
    scores.for_each([&](float score) { highest = fmaxf(highest, score); });
    highest = subwarp_max(highest);
    for_each_answer([&](float score) { loss += highest - score, ++answers; });
    scores.for_each([&](float& score) { mass += score = __expf(score - highest); });
    mass = subwarp_sum(mass), answers = subwarp_sum(answers);
    const float share = answers / mass;
    scores.for_each([&](float& score) { score *= share; });
    for_each_answer([&](float& score) { score -= 1; });
    return subwarp_sum(loss) + answers * logf(mass);
}
