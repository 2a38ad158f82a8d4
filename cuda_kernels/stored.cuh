// The products for wide rows. cuBLAS stores the scores, `weigh_scores` turns them into their gradients in place, and
// cuBLAS multiplies those by the keys and by the inputs. embedgpu/backends/gpu/products.py makes the calls.
//
// A block owns an example's row of scores, and a thread eight of them at a time. A warp only helps to add them up.
#pragma once
#include "dense.cuh"

constexpr float LARGEST_EXPONENT_STORED = 14;  // A half ends at 2^16, and loses digits below 2^-14.
constexpr f16 MINUS_INFINITY = 0xFC00;

// For the loads, an input's squared length rides in the column after its vector.
__device__ inline void put_halves(const Operand& operand, int number, const Vector& vector, float factor, float rider) {
    uint2* row = &at<uint2>(operand.halves, i64(number) * (WIDTH / 4));
    for_my_chunks([&](int slot, int chunk) { row[chunk] = four_halves(factor * vector.chunks[slot]); });
    if (HAS_LOADS && subwarp_lane() == 0) row[CHUNKS] = four_halves({rider, 0, 0, 0});
}

// The true score gradients are 2 to this power times the stored ones.
__device__ inline float stored_exponent(const Wave& wave) {
    return wave.heaviest ? log2f(__int_as_float(wave.heaviest)) - LARGEST_EXPONENT_STORED : 0;
}

// The binary logarithms of the weights of the keys from 8 * `eighth` on.
struct Eight {
    float values[8];

    __device__ Eight(const DenseWorkspace& dense, uint4 scores, int eighth, int keys, float& loss) {
        const u32 pairs[4] = {scores.x, scores.y, scores.z, scores.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int key = 8 * eighth + 2 * i;
            const float2 both = floats(pairs[i]);
            const float2 offsets = KEYS_ARE_BAGS || HAS_CATALOGUE ? at<float2>(dense.keys.offsets, key / 2) : float2{};
            values[2 * i] = key < keys ? log_weight(both.x, offsets.x, loss) : IGNORED;
            values[2 * i + 1] = key + 1 < keys ? log_weight(both.y, offsets.y, loss) : IGNORED;
        }
    }
};

// Joins the threads' masses, each relative to its `highest`, and their losses. Every thread learns the results.
__device__ inline void join_threads(float& highest, float& mass, float& loss) {
    __shared__ float4 of_warps[THREADS / 32];
    const auto join_lanes = [&] {
        const float common = warp_max(highest);
        mass = warp_sum(mass * power_of_two(highest - common));
        loss = warp_sum(loss);
        highest = common;
    };
    join_lanes();
    if (warp_lane() == 0) of_warps[threadIdx.x / 32] = {highest, mass, loss, 0};
    __syncthreads();
    const float4 own = warp_lane() < THREADS / 32 ? of_warps[warp_lane()] : float4{LOWEST_EXPONENT, 0, 0, 0};
    highest = own.x, mass = own.y, loss = own.z;
    join_lanes();
}

// Takes the items of a history, from its first to its last answer, out of the example's row of scores.
__device__ inline void mask_history(const Step& step, const Wave& wave, int example, f16* row) {
    const Lexicon& lexicon = step.sampler.lexicon;
    const Bag left = at<Bag>(step.dense.bags, example), right = at<Bag>(step.dense.bags, wave.examples + example);
    const i64 phase = phase_of_wave(step.sampler, wave.first_tile), stop = right.start + right.size;
    for (i64 position = left.start + left.first_size + threadIdx.x; position < stop; position += THREADS) {
        const int key = key_of_item(lexicon, phase, step.sampler.corpus.tokens[position] - lexicon.first_output);
        if (key >= 0) row[key] = MINUS_INFINITY;
    }
}

// The scores are in bits, and are those of the examples from `first` on.
extern "C" __global__ void __launch_bounds__(THREADS) weigh_scores(Step step, u8* own_wave, int first) {
    const DenseWorkspace& dense = step.dense;
    const Wave& wave = at<Wave>(own_wave);
    const int example = first + blockIdx.x, keys = count_keys(step, wave), eighths = round_up(keys, KEY_TILE) / 8;
    uint4* row = &at<uint4>(dense.scores, i64(blockIdx.x) * eighths);
    float highest = LOWEST_EXPONENT, mass = 0, loss = 0;
    if (HAS_CATALOGUE) {
        const Input& input = at<Input>(dense.examples, example);
        if (HISTORIES) mask_history(step, wave, example, reinterpret_cast<f16*>(row));
        if (!HISTORIES && threadIdx.x == 0 && input.own_key >= 0) at<f16>(row, input.own_key) = MINUS_INFINITY;
        if (threadIdx.x == 0) highest = input.answers_log2_mass, mass = 1;
        __syncthreads();
    }
#pragma unroll 4
    for (int eighth = threadIdx.x; eighth < eighths; eighth += THREADS) {
        const Eight own(dense, row[eighth], eighth, keys, loss);
        const float before = highest;
        for (float value : own.values) highest = fmaxf(highest, value);
        mass *= power_of_two(before - highest);
        for (float value : own.values) mass += power_of_two(value - highest);
    }
    join_threads(highest, mass, loss);
    const float log2_mass = highest + log2f(mass);
    const float exponent = input_offset(at<Input>(dense.examples, example), log2_mass) + stored_exponent(wave);
    if (threadIdx.x == 0) at<float4>(dense.totals, example) = {power_of_two(log2_mass - exponent), exponent, loss, 0};
    if (!step.rule.learns) return;
#pragma unroll 4
    for (int eighth = threadIdx.x; eighth < eighths; eighth += THREADS) {
        const Eight own(dense, row[eighth], eighth, keys, loss);
        const auto pair = [&](int i) {
            return halves(power_of_two(own.values[i] - exponent), power_of_two(own.values[i + 1] - exponent));
        };
        row[eighth] = {pair(0), pair(2), pair(4), pair(6)};
    }
}

__device__ inline Vector read_sums(const Operand& operand, int number) {
    return read_vector([&](int chunk) { return at<float4>(operand.sums, i64(number) * (WIDTH / 4) + chunk); });
}

__device__ inline Expectation expectation_of_input(const Step& step, const Wave&, int example) {
    const float4 totals = at<float4>(step.dense.totals, example);
    return {step.rule.learns ? read_sums(step.dense.inputs, example) : Vector{}, totals.x, totals.y, totals.z};
}

__device__ inline Expectation expectation_of_key(const Step& step, const Wave& wave, int key) {
    const float mass = HAS_LOADS ? step.dense.keys.sums[i64(key) * WIDTH + 4 * CHUNKS] : 0;
    return {read_sums(step.dense.keys, key), mass, stored_exponent(wave), 0};
}
