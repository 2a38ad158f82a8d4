// The stages of a wave of whole histories. embedgpu/backends/cpu/catalogue.py is the twin.
//
//     encode, encode_items -> weigh_answers -> products -> differentiate_histories -> update_bags -> settle_rows
//         -> update_items -> update_features
//
// A subwarp owns a key, an example or a row. A warp is a group of subwarps that move in step, and blocks own nothing.
#pragma once
#include "stages.cuh"
#include "stored.cuh"

// An item's own row and those of its features, summed. A negative item gives 0.
__device__ inline Vector compose_item(const Step& step, int item) {
    const ItemFeatures& features = step.sampler.lexicon.item_features;
    Vector vector;
    if (item >= 0) vector = read_row(step.weights, output_row(step, item));
    if (!features.rows || item < 0) return vector;
    for (i64 feature = features.starts[item]; feature < features.starts[item + 1]; ++feature)
        vector.add(features.weights[feature], read_row(step.weights, step.weights.rhs_offset + features.rows[feature]));
    return vector;
}

// Lists a right-hand row once in a wave. The features' list comes first, with room for all of them.
__device__ inline void list_row(const Step& step, Wave& wave, int row) {
    const int first_item = step.sampler.lexicon.first_output;
    u32* mark = step.weights.marks + step.weights.rhs_offset + row;
    if (subwarp_lane() || __ldcg(mark) || atomicExch(mark, 1)) return;
    const u32 place = row < first_item ? atomicAdd(&wave.features, 1) : first_item + atomicAdd(&wave.items, 1);
    step.dense.listed[place] = row;
}

extern "C" __global__ void __launch_bounds__(THREADS) encode_items(Step step, u8* own_wave) {
    Wave& wave = at<Wave>(own_wave);
    const Lexicon& lexicon = step.sampler.lexicon;
    const Task task(count_keys(step, wave));
    const int item = item_of_key(lexicon, phase_of_wave(step.sampler, wave.first_tile), task.number);
    const bool is_drawn = item < lexicon.outputs;
    const Vector vector = compose_item(step, is_drawn ? item : -1);
    const float unit = unit_factor(vector.dot(vector));
    if (!task.exists) return;
    put_halves(step.dense.keys, task.number, vector, unit, 0);
    if (is_drawn && step.rule.learns) list_row(step, wave, lexicon.first_output + item);
    if (task.writes()) step.dense.keys.offsets[task.number] = is_drawn ? log2f(chance_of_item(lexicon, item)) : -IGNORED;
}

// Calls visit(item, its weight, its unit vector, its score), in every lane of the subwarp, for each of an example's
// answers.
template <class Visit>
__device__ inline void for_each_scored_answer(const Step& step, const Wave& wave, int example, bool counts,
                                              const Vector& input, Visit visit) {
    const Corpus& corpus = step.sampler.corpus;
    const Bag left = at<Bag>(step.dense.bags, example);
    const Bag right = counts ? at<Bag>(step.dense.bags, wave.examples + example) : Bag{};
    for (int place = subwarp_lane(); __any_sync(WHOLE_WARP, place < right.size); place += LANES) {
        Entry mine;
        // An answer's bits are among the lowest, and an input's among the highest, so no item is both.
        if (place < right.size && ~feature_bits(left.dropout_key, left.first_size + place) >= step.rule.drop_rhs) {
            const float weight = corpus.weights ? corpus.weights[right.start + place] : 1;
            mine = {corpus.tokens[right.start + place], weight * recency_weight(step.sampler.recency, place + 1)};
        }
        for (u32 pending = subwarp_ballot(mine.row >= 0); __any_sync(WHOLE_WARP, pending);) {
            const Entry answer = take_entry(mine, pending);
            const int item = answer.row < 0 ? -1 : answer.row - step.sampler.lexicon.first_output;
            Vector vector = compose_item(step, item);
            vector.scale(unit_factor(vector.dot(vector)));
            const float score = vector.dot(input) * step.rule.inverse_temperature;
            if (item >= 0) visit(item, answer.factor, vector, score);
        }
    }
}

// The answers are masked out of the products, and count exactly. The products need their mass beforehand.
extern "C" __global__ void __launch_bounds__(THREADS) weigh_answers(Step step, u8* own_wave) {
    Wave& wave = at<Wave>(own_wave);
    const Task task(wave.examples);
    Input input = task.exists ? at<Input>(step.dense.examples, task.number) : Input{};
    float highest = LOWEST_EXPONENT, mass = 0, wanted = 0;
    for_each_scored_answer(step, wave, task.number, input.weight != 0, bag_vector(step.dense, task.number),
                           [&](int, float weight, const Vector&, float score) {
                               const float before = highest;
                               highest = fmaxf(highest, score * LOG2_E);
                               mass = mass * power_of_two(before - highest) + power_of_two(score * LOG2_E - highest);
                               wanted += weight;
                           });
    __syncwarp();  // All lanes have read the example.
    if (!task.writes()) return;
    input.weight *= sqrtf(wanted);  // A user with many answers counts more, but not in proportion.
    input.answers_weight = wanted;
    input.answers_log2_mass = mass > 0 ? highest + log2f(mass) : 0;
    at<Input>(step.dense.examples, task.number) = input;
    const u32 heaviness = __float_as_uint(input.weight);
    if (heaviness > __ldcg(&wave.heaviest)) atomicMax(&wave.heaviest, heaviness);
}

extern "C" __global__ void __launch_bounds__(THREADS) differentiate_histories(Step step, u8* own_wave) {
    const DenseWorkspace& dense = step.dense;
    Wave& wave = at<Wave>(own_wave);
    const Task task(wave.examples);
    const Input input = task.exists ? at<Input>(dense.examples, task.number) : Input{};
    const Vector vector = bag_vector(dense, task.number);
    Expectation expected = expectation_of_input(step, wave, task.number);
    const float log_mass = (expected.exponent + log2f(expected.mass)) * (1 / LOG2_E);
    Vector& gradient = expected.vector;
    gradient.scale(1 / expected.mass);
    float loss = log_mass;
    for_each_scored_answer(step, wave, task.number, input.weight != 0, vector,
                           [&](int item, float weight, const Vector& answer, float score) {
                               const float target = weight / input.answers_weight;
                               const float score_grad = __expf(score - log_mass) - target;
                               loss -= target * score;
                               gradient.add(score_grad, answer);
                               if (!step.rule.learns) return;
                               const int row = step.sampler.lexicon.first_output + item;
                               add_to_answer(dense, row, input.weight * score_grad, vector, 0);
                               list_row(step, wave, row);
                           });
    keep_turning_part(gradient, vector);
    const float square = gradient.dot(gradient);
    add_loss(wave, input.weight != 0 && subwarp_lane() == 0 ? input.weight * loss : 0);
    if (task.exists) store_vector(dense.vectors, i64(task.number) * CHUNKS, gradient);
    if (task.writes()) at<Input>(dense.examples, task.number).mean_square = input.weight * input.weight * square / DIM;
}

// What the answers, or for a feature its items, have added up for a right-hand row. A negative row gives 0.
__device__ inline Vector summed_gradient(const DenseWorkspace& dense, int row) {
    if (row < 0 || !dense.is_answer[row]) return {};
    const AnswerSum* sums = answer_sums(dense, row);
    return read_vector([&](int chunk) { return sums[chunk].value(); });
}

// Steps a listed row once, by the whole wave's gradient, and takes it off the list. A negative row means none.
__device__ inline void step_listed_row(const Step& step, const Wave& wave, int row, const Vector& gradient) {
    const i64 own = step.weights.rhs_offset + max(0, row);
    float* state = row_state(step.weights, own).squares + 1;
    const float after = *state + gradient.dot(gradient) * (1.f / DIM);
    const bool was_summed = row >= 0 && step.dense.is_answer[row];
    __syncwarp();  // All lanes have read the state and the sums.
    if (row < 0) return;
    Vector vector = read_row(step.weights, own);
    vector.add(-wave.rate * rsqrtf(after + ADAGRAD_EPSILON), gradient);
    store_vector(step.weights.table, own * (ROW_STRIDE / 4), vector);
    if (was_summed) clear_answer(step.dense, row);
    if (subwarp_lane() == 0) *state = after, step.weights.marks[own] = 0;
}

// The grid shares out the items that were drawn or were answers.
extern "C" __global__ void __launch_bounds__(THREADS) update_items(Step step, u8* own_wave) {
    Wave& wave = at<Wave>(own_wave);
    const Lexicon& lexicon = step.sampler.lexicon;
    const ItemFeatures& features = lexicon.item_features;
    const i64 phase = phase_of_wave(step.sampler, wave.first_tile);
    for_each_listed(step.dense.listed + lexicon.first_output, wave.items, [&](int row) {
        const int item = row < 0 ? -1 : row - lexicon.first_output;
        const int key = row < 0 ? -1 : key_of_item(lexicon, phase, item);
        Vector gradient = summed_gradient(step.dense, row);
        if (key >= 0) gradient.add(power_of_two(stored_exponent(wave)), read_sums(step.dense.keys, key));
        keep_turning_part(gradient, compose_item(step, item));
        step_listed_row(step, wave, row, gradient);
        if (!features.rows || row < 0) return;
        for (i64 feature = features.starts[item]; feature < features.starts[item + 1]; ++feature) {
            add_to_answer(step.dense, features.rows[feature], features.weights[feature], gradient, 0);
            list_row(step, wave, features.rows[feature]);
        }
    });
}

// The grid shares out the features of those items.
extern "C" __global__ void __launch_bounds__(THREADS) update_features(Step step, u8* own_wave) {
    const Wave& wave = at<Wave>(own_wave);
    for_each_listed(step.dense.listed, wave.features,
                    [&](int row) { step_listed_row(step, wave, row, summed_gradient(step.dense, row)); });
}
