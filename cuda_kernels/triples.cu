// The dense step for the triples of a graph. embedgpu/backends/cpu/triples.py is the twin.
//
//     encode_triples, encode_keys -> products -> differentiate_triples -> update_keys
//
// An example has two softmaxes: one over entities for its tail, and one over relations. Each has a `Step`, whose
// outputs are those rows, and the stages for keys and the products run once for each. The two share the sums of rows.
//
// A subwarp owns an example, a key or a row. A warp is a group of subwarps that move in step, and blocks own nothing.
#include "operator.cuh"
#include "stages.cuh"
#include "stored.cuh"

constexpr float ELEMENT_EPSILON = 1e-12f;

// As rows of the table.
struct Triple {
    int head, relation, tail;
    bool exists;
};

// embedgpu/planning/triples.py has the twins of this and of `draw_triple`.
__device__ inline int end_of_walk(const Network& network, int node, u64 key) {
    for (int step = below(draw(key, -1), network.longest_walk); step >= 0; --step) {
        i64 edge = network.starts[node], end = network.starts[node + 1];
        const u64 bits = draw(key, step);
        const float share = float(bits >> 40) * 0x1p-24f;
        while (network.shares && end - edge > 1) {
            const i64 middle = (edge + end) >> 1;
            (network.shares[middle] <= share ? edge : end) = middle;
        }
        node = network.neighbours[edge + below(bits, end - edge)];
    }
    return node;
}

// Past the end of the epoch it gives rows that are safe to read.
__device__ inline Triple draw_triple(const Sampler& sampler, i64 tile, int example) {
    const i64 index = tile % sampler.pair_tiles * sampler.tile_size + example;
    if (index >= sampler.pairs) return {};
    const u64 key = draw(sampler.seed, tile / sampler.pair_tiles);
    const i64 number = shuffled(index, sampler.pairs, key);
    const int* tokens = sampler.corpus.tokens + 3 * (number / 2);
    const int is_reversed = number % 2, first_entity = sampler.lexicon.first_output;
    const Network& network = sampler.lexicon.network;
    const int head = first_entity + tokens[0];
    const int tail = first_entity + (network.longest_walk ? end_of_walk(network, tokens[0], draw(key, index)) : tokens[2]);
    return is_reversed ? Triple{tail, 2 * tokens[1] + 1, head, true} : Triple{head, 2 * tokens[1], tail, true};
}

// -1 if this wave has not drawn it.
__device__ inline int key_of_row(const Step& step, const Wave& wave, int row) {
    const Sampler& sampler = step.sampler;
    const int output = row - sampler.lexicon.first_output;
    if (sampler.every_output) return output;
    return key_of_item(sampler.lexicon, phase_of_wave(sampler, wave.first_tile), output);
}

// Calls visit(chunk, head, relation, tail) for this lane's chunks. Whole rows would not fit in the registers.
template <class Visit>
__device__ inline void for_chunks_of(const Weights& weights, const Triple& triple, Visit visit) {
#pragma unroll 2
    for (int chunk = subwarp_lane(); chunk < CHUNKS; chunk += LANES)
        visit(chunk, read_chunk(weights, triple.head, chunk), read_chunk(weights, triple.relation, chunk),
              read_chunk(weights, triple.tail, chunk));
}

__device__ inline i64 chunk_of_operand(int number, int chunk) { return i64(number) * (WIDTH / 4) + chunk; }

// The answer is masked out of the products, and counts exactly.
__device__ inline void post_answer(const Step& step, const Wave& wave, int example, int row, float weight, float score) {
    Input input = {weight, 1, weight != 0 ? key_of_row(step, wave, row) : -1};
    input.answers_log2_mass = score * LOG2_E;
    at<Input>(step.dense.examples, example) = input;
}

extern "C" __global__ void __launch_bounds__(THREADS) encode_triples(Step step, u8* own_wave, Step of_relations) {
    Wave& wave = at<Wave>(own_wave);
    const Task task(wave.examples);
    const Triple triple = draw_triple(step.sampler, wave.first_tile, task.number);
    float score = 0;
    for_chunks_of(step.weights, triple, [&](int chunk, float4 head, float4 relation, float4 tail) {
        const float4 query = act(head, relation);
        score = add_dot(score, query, tail);
        if (!task.exists) return;
        const i64 place = chunk_of_operand(task.number, chunk);
        at<uint2>(step.dense.inputs.halves, place) = four_halves(query);
        at<uint2>(of_relations.dense.inputs.halves, place) = four_halves(act_backwards(head, tail));
    });
    score = subwarp_sum(score);
    if (!task.writes()) return;
    const float relation_weight = step.rule.relation_weight;
    post_answer(step, wave, task.number, triple.tail, triple.exists ? 1 : 0, score);
    post_answer(of_relations, wave, task.number, triple.relation, triple.exists ? relation_weight : 0, score);
    if (task.number == 0) wave.heaviest = __float_as_uint(fmaxf(1, relation_weight));
}

// It lists the keys' rows. Where every output is a key it runs only before a range of waves, and `update_keys` keeps
// the keys up to date.
extern "C" __global__ void __launch_bounds__(THREADS) encode_keys(Step step, u8* own_wave) {
    const Sampler& sampler = step.sampler;
    const Lexicon& lexicon = sampler.lexicon;
    const Task task(sampler.negatives);
    if (!task.exists) return;
    int output = task.number;
    if (!sampler.every_output)
        output = item_of_key(lexicon, phase_of_wave(sampler, at<Wave>(own_wave).first_tile), task.number);
    const int row = output < lexicon.outputs ? lexicon.first_output + output : -1;
    put_halves(step.dense.keys, task.number, read_row(step.weights, max(0, row)), 1, 0);
    if (!task.writes()) return;
    step.dense.listed[task.number] = row;
    if (sampler.every_output) return;
    step.dense.keys.offsets[task.number] = row >= 0 ? log2f(chance_of_item(lexicon, output)) : -IGNORED;
}

// What one softmax has found for an example, all of it times the softmax's weight.
struct Outcome {
    const float* sums;  // Of the rivals' vectors. Times `scale`, each counts by its probability.
    float scale = 0, answer_gradient = 0, loss = 0;

    __device__ Outcome(const Step& step, int example) : sums(step.dense.inputs.sums + i64(example) * WIDTH) {
        const Input input = at<Input>(step.dense.examples, example);
        if (input.weight == 0) return;
        const float4 totals = at<float4>(step.dense.totals, example);
        const float surprise = totals.y + log2f(totals.x) - input.answers_log2_mass;  // In bits.
        scale = input.weight / totals.x;
        answer_gradient = input.weight * (power_of_two(-surprise) - 1);
        loss = input.weight * surprise * (1 / LOG2_E);
    }

    // The gradient of the softmax's query. The answer's part is that of both softmaxes, as both give it one score.
    __device__ float4 gradient(int chunk, float4 answer, float of_answer) const {
        float4 sum = scale * __ldg(reinterpret_cast<const float4*>(sums) + chunk);
        add_scaled(sum, of_answer, answer);
        return sum;
    }
};

// Marks a row whose gradient has been added to. One that is no key is listed after the keys.
__device__ inline void note_row(const Step& step, Wave& wave, int row) {
    step.dense.is_answer[row] = true;
    if (key_of_row(step, wave, row) >= 0 || atomicExch(step.weights.marks + row, 1)) return;
    step.dense.listed[step.sampler.negatives + atomicAdd(&wave.items, 1)] = row;
}

extern "C" __global__ void __launch_bounds__(THREADS) differentiate_triples(Step step, u8* own_wave, Step of_relations) {
    Wave& wave = at<Wave>(own_wave);
    const Task task(wave.examples);
    const Triple triple = draw_triple(step.sampler, wave.first_tile, task.number);
    const Outcome tails(step, task.number), relations(of_relations, task.number);
    add_loss(wave, task.writes() ? tails.loss + relations.loss : 0);
    if (!(task.exists && triple.exists && step.rule.learns)) return;
    const float of_answer = tails.answer_gradient + relations.answer_gradient;
    for_chunks_of(step.weights, triple, [&](int chunk, float4 head, float4 relation, float4 tail) {
        const auto add = [&](int row, float4 own, float4 gradient) {
            add_scaled(gradient, step.rule.regularization, penalty_gradient(own));
            answer_sums(step.dense, row)[chunk].add(gradient);
        };
        const float4 of_query = tails.gradient(chunk, tail, of_answer);
        float4 of_head = act_backwards(relation, of_query);
        add_scaled(of_head, 1, act_backwards(relations.gradient(chunk, relation, 0), tail));
        add(triple.head, head, of_head);
        add(triple.relation, relation, act_backwards(head, of_query));
        add(triple.tail, tail, act(head, relations.gradient(chunk, relation, of_answer)));
    });
    if (subwarp_lane()) return;
    note_row(step, wave, triple.head);
    note_row(of_relations, wave, triple.relation);
    note_row(step, wave, triple.tail);
}

__device__ inline float4 adagrad_direction(float4 gradient, float4& squares) {
    const auto element = [](float own, float& sum) { return own * rsqrtf((sum += own * own) + ELEMENT_EPSILON); };
    return {element(gradient.x, squares.x), element(gradient.y, squares.y), element(gradient.z, squares.z),
            element(gradient.w, squares.w)};
}

// Steps the keys, and the rows that are listed after them, once and by the whole wave's gradient. The right-hand table
// has Adagrad's sum for each element.
extern "C" __global__ void __launch_bounds__(THREADS) update_keys(Step step, u8* own_wave) {
    const auto& [sampler, weights, rule, dense] = step;
    const Wave& wave = at<Wave>(own_wave);
    const Task task(sampler.negatives + (sampler.every_output ? 0 : wave.items));
    const int row = task.exists ? dense.listed[task.number] : -1;
    const bool is_key = task.number < sampler.negatives, was_summed = row >= 0 && dense.is_answer[row];
    __syncwarp();  // All lanes have read the mark.
    if (row < 0) return;
    const float scale = power_of_two(stored_exponent(wave)), rate = wave.rate;
#pragma unroll 2
    for (int chunk = subwarp_lane(); chunk < CHUNKS; chunk += LANES) {
        const i64 place = chunk_of_operand(task.number, chunk);
        float4 value = read_chunk(weights, row, chunk), squares = read_chunk(weights, weights.rhs_offset + row, chunk);
        float4 gradient = is_key ? scale * at<float4>(dense.keys.sums, place) : float4{};
        if (was_summed) {
            add_scaled(gradient, 1, answer_sums(dense, row)[chunk].value());
            answer_sums(dense, row)[chunk] = {};
        }
        add_scaled(value, -rate, adagrad_direction(gradient, squares));
        *chunk_address(weights, row, chunk) = value;
        *chunk_address(weights, weights.rhs_offset + row, chunk) = squares;
        if (sampler.every_output) at<uint2>(dense.keys.halves, place) = four_halves(value);
    }
    if (subwarp_lane() == 0) dense.is_answer[row] = false, weights.marks[row] = 0;
}
