// From one example's scores to its loss and the pull on each negative. A team owns the example.
// embedgpu/backends/cpu/losses.py is the twin.
//
// Both functions replace the scores with the negatives' coefficients. A negative that must be
// ignored scores IGNORED.
#pragma once
#include "team.cuh"

#define IGNORED __int_as_float(0xFF800000)

struct Outcome {
    float loss;
    float answer_pull;  // 0 if there is no update.
};

struct Scores {
    float* values;
    bool exist;  // Not for a team without an example.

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
        u32 picked = team_mask<NEGATIVES>(first, [&](int j) { return scores.exist && excess(j) > 0; });
        while (violators + __popc(picked) > limit) picked &= ~(0x80000000u >> __clz(picked));
        violators += __popc(picked);
        for_my_share<NEGATIVES>(first, [&](int j) {
            const bool is_picked = picked >> (j - first) & 1;
            if (is_picked) loss += excess(j);
            if (scores.exist) scores.values[j] = is_picked;
        });
    }
    const float pull = __fdividef(1, violators);
    if (violators > 1) scores.for_each([&](float& score) { score *= pull; });
    return {team_sum(loss) * (1.f / NEGATIVES), violators ? -1.f : 0.f};
}

__device__ inline Outcome softmax(float answer, Scores scores) {
    float highest = IGNORED, rival_mass = 0;
    scores.for_each([&](float score) { highest = fmaxf(highest, score); });
    highest = team_max(highest);
    const bool has_rivals = highest != IGNORED;
    highest = fmaxf(highest, answer);
    scores.for_each([&](float& score) { rival_mass += score = __expf(score - highest); });
    rival_mass = team_sum(rival_mass);
    const float mass = rival_mass + __expf(answer - highest), share = 1 / mass;
    scores.for_each([&](float& score) { score *= share; });
    // A softmax that is sure of its answer pulls with exactly 0, and still feeds Adagrad.
    return {logf(mass) + highest - answer, has_rivals ? fminf(-rival_mass * share, -1e-30f) : 0.f};
}
