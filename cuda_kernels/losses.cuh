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
    int count;  // NEGATIVES, or 0 for a team without an example.

    // Calls visit(j, exists) for each negative, one per lane. Lanes past the end come along, for the warp's sake.
    template <class Visit>
    __device__ void for_each(Visit visit) const {
#pragma unroll 4
        for (int first = 0; first < NEGATIVES; first += LANES) visit(first + team_lane(), first + team_lane() < count);
    }

    __device__ float& operator[](int j) const { return values[j]; }
};

__device__ inline Outcome hinge(float answer, Scores scores, float margin, int limit) {
    float loss = 0;
    int violators = 0;
    scores.for_each([&](int j, bool exists) {
        const float excess = exists ? margin - answer + scores[j] : 0;
        const u32 violating = team_ballot(excess > 0);
        const bool picked = excess > 0 && violators + votes_before_me(violating) < limit;
        if (exists) scores[j] = picked;
        if (picked) loss += excess;
        violators += __popc(violating);
    });
    const float pull = 1.f / max(1, min(violators, limit));
    scores.for_each([&](int j, bool exists) {
        if (exists) scores[j] *= pull;
    });
    return {team_sum(loss) / NEGATIVES, violators ? -1.f : 0.f};
}

__device__ inline Outcome softmax(float answer, Scores scores) {
    float highest = IGNORED, rival_mass = 0;
    scores.for_each([&](int j, bool exists) {
        if (exists) highest = fmaxf(highest, scores[j]);
    });
    highest = team_max(highest);
    const bool has_rivals = highest != IGNORED;
    highest = fmaxf(highest, answer);
    scores.for_each([&](int j, bool exists) {
        if (exists) rival_mass += scores[j] = expf(scores[j] - highest);
    });
    rival_mass = team_sum(rival_mass);
    const float mass = rival_mass + expf(answer - highest), share = 1 / mass;
    scores.for_each([&](int j, bool exists) {
        if (exists) scores[j] *= share;
    });
    // A softmax that is sure of its answer pulls with exactly 0, and still feeds Adagrad.
    return {logf(mass) + highest - answer, has_rivals ? fminf(-rival_mass * share, -1e-30f) : 0.f};
}
