// The products treat every key as a negative. An example's answers are few, and are added in full precision.
//
// A subwarp owns the example that adds to a key's sums, or the key that takes them.
#pragma once
#include "dense.cuh"

// Four numbers that many examples add to. As integers, their order does not matter.
struct __align__(16) AnswerSum {
#if DETERMINISTIC
    u64 parts[4];

    __device__ void add(float4 term) {
        add_fixed(parts, term.x), add_fixed(parts + 1, term.y);
        add_fixed(parts + 2, term.z), add_fixed(parts + 3, term.w);
    }

    __device__ float4 value() const {
        return {as_float(parts[0]), as_float(parts[1]), as_float(parts[2]), as_float(parts[3])};
    }
#else
    float4 sum;

    __device__ void add(float4 term) { add_atomically(&sum, term); }

    __device__ float4 value() const { return sum; }
#endif
};

// The chunks of the key's gradient, and then its load.
__device__ inline AnswerSum* answer_sums(const DenseWorkspace& dense, int key) {
    return &at<AnswerSum>(dense.answer_sums, i64(key) * (CHUNKS + 1));
}

__device__ inline void add_to_answer(const DenseWorkspace& dense, int key, float factor, const Vector& input,
                                     float load) {
    AnswerSum* sums = answer_sums(dense, key);
    for_my_chunks([&](int slot, int chunk) { sums[chunk].add(factor * input.chunks[slot]); });
    if (KEYS_ARE_BAGS || subwarp_lane()) return;
    if (HAS_LOADS) sums[CHUNKS].add({load, 0, 0, 0});
    dense.is_answer[key] = true;
}

__device__ inline void clear_answer(const DenseWorkspace& dense, int key) {
    AnswerSum* sums = answer_sums(dense, key);
    for_my_chunks([&](int, int chunk) { sums[chunk] = {}; });
    if (KEYS_ARE_BAGS || subwarp_lane()) return;
    sums[CHUNKS] = {};
    dense.is_answer[key] = false;
}

// Calls visit(key), in every lane of the subwarp, for each answer that counts, or with -1. In one-vs-all, a repeated
// one counts once.
template <class Visit>
__device__ inline void for_each_answer_key(const Sampler& sampler, const Input& input, const Bag& right, Visit visit) {
    if (KEYS_ARE_BAGS) return visit(input.weight != 0 ? input.own_key : -1);
    for_each_answer(sampler, input.weight != 0 ? right : Bag{}, [&](Entry answer, int place) {
        bool is_repeat = false;
        if (!SOFTMAX) {
            Bag earlier = right;
            earlier.size = answer.row >= 0 ? place : 0;
            for_each_feature(sampler, earlier, 0, false, [&](Entry each, int) { is_repeat |= each.row == answer.row; });
            is_repeat = subwarp_ballot(is_repeat);
        }
        visit(answer.row < 0 || is_repeat ? -1 : answer.row - sampler.lexicon.first_output);
    });
}
