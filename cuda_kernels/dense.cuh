// What the stages of the dense step share: a wave, and where they leave their results for one another.
#pragma once
#include "bags.cuh"
#include "halves.cuh"

enum Keys { OUTPUTS, BATCH, DRAWN, TARGETS, CATALOGUE, ENTITIES };  // embedgpu/planning/waves.py describes them.
constexpr bool KEYS_ARE_BAGS = KEYS == BATCH || KEYS == DRAWN;
constexpr bool HAS_CATALOGUE = KEYS == CATALOGUE || KEYS == ENTITIES;
constexpr bool SOFTMAX = LOSS != ONE_VS_ALL;
// A key's load sums |score gradient| times each input's squared length. It bounds how far a step moves its scores.
constexpr bool HAS_LOADS = !KEYS_ARE_BAGS && !ADAGRAD;
constexpr float LOG2_E = 1.44269504f;
constexpr float LOWEST_EXPONENT = -1e30f;  // It is finite, so that it can be subtracted from itself.
constexpr int KEY_TILE = 64;               // Vectors are padded to a multiple of this many.
static_assert(EVERY_OUTPUT || KEYS == DRAWN || KEYS == TARGETS || HAS_CATALOGUE, "the dense step lacks this loss");

// The host lists the waves, and reads their losses. A wave's bags are its inputs, its right sides and its drawn keys.
struct Wave {
    i64 first_tile;
    int examples;  // The last ones may be empty.
    float rate;
    double loss;
    u32 touched;   // How many rows are listed.
    u32 heaviest;  // The bits of the largest `weighted_answers`.
    u32 items;     // In a catalogue, how many items are listed,
    u32 features;  // and how many of their features.
};

// What is known of an example.
struct Input {
    float weight;  // 0 if there is no update.
    int answers;
    int own_key;        // Among bags or in a graph, the key that is its answer.
    float share;        // The part of its gradient that each feature takes.
    float mean_square;  // Of its gradient.
    // Of a history's answers: their summed weights, and the binary logarithm of the sum of their exponentials.
    float answers_weight;
    float answers_log2_mass;
};

constexpr int BAG_BYTES = 24, INPUT_BYTES = 28;
static_assert(sizeof(Bag) == BAG_BYTES && sizeof(Input) == INPUT_BYTES, "the host reserves other sizes");

// The wave's inputs or its keys, as the products see them. The weight of a score is its exponential or its sigmoid.
struct Operand {
    f16* halves;
    float* offsets;  // What is taken from the binary logarithms of the weights of its scores.
    float* riders;   // With loads, what each of those weights counts in the mass: 1, or an input's squared length.
    float* sums;   // Of the other operand's vectors, each times a weight. The products decide the layout.
};

struct DenseWorkspace {
    u8* bags;             // A Bag for each.
    float* vectors;       // CHUNKS float4s for each bag. An input's becomes its gradient.
    float* portion_sums;  // One more for each portion of a bag, with its count of features.
    u8* examples;         // An Input for each.
    u64* fingerprints;    // For each key among bags: equal for equal ones, and 0 for an empty one.
    u8* answer_sums;      // For each key, CHUNKS + 1 `AnswerSum`s from the examples that it answers,
    bool* is_answer;      // and among outputs, whether it has any. A catalogue has both for each row,
    int* listed;          // and lists those that a wave will step.
    Operand inputs;
    Operand keys;
    f16* scores;  // Only for stored.cuh,
    float* totals;
    int product_blocks;  // and only for fused.cuh.
    int portions;        // Into which a bag is cut. They divide SUBWARPS.
};

struct Step {
    Sampler sampler;
    Weights weights;
    Rule rule;
    DenseWorkspace dense;
};

// Element `index` of a buffer of Ts.
template <class T>
__device__ inline T& at(void* buffer, i64 index = 0) {
    return static_cast<T*>(buffer)[index];
}

__device__ inline int round_up(int count, int unit) { return (count + unit - 1) / unit * unit; }

__device__ inline int count_keys(const Step& step, const Wave& wave) {
    if (HAS_CATALOGUE) return step.sampler.negatives;
    return KEYS_ARE_BAGS ? wave.examples + step.sampler.negatives : step.sampler.lexicon.outputs;
}

// A softmax has a distribution for each of an example's answers.
__device__ inline float weighted_answers(const Input& input) { return input.weight * (SOFTMAX ? input.answers : 1); }

// What turns the weights of an example's scores into its weighted score gradients, were there no answers.
__device__ inline float input_offset(const Input& input, float log2_mass) {
    return input.weight == 0 ? -IGNORED : (SOFTMAX ? log2_mass : 0) - log2f(weighted_answers(input));
}

// The binary logarithm of the weight of a score, which is given in bits. In one-vs-all this also adds to the loss, in
// bits, as if the key were no answer.
__device__ inline float log_weight(float score, float offset, float& loss) {
    if (SOFTMAX) return score - offset;
    const float bend = __log2f(1 + power_of_two(-fabsf(score)));
    loss = fmaf(offset == 0, fminf(fmaxf(score, 0) + bend, -log2f(LEAST_CHANCE)), loss);
    return fminf(score, 0) - bend - offset;
}

// What the products found for an input or a key: the weighted sum of the others' vectors, and the mass of the weights,
// which for a key is its load. The true sums are 2^exponent times these.
struct Expectation {
    Vector vector;
    float mass = 0, exponent = LOWEST_EXPONENT, loss = 0;
};
