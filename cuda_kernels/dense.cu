// The dense step, as a kernel for each stage of a wave. embedgpu/backends/cpu/dense.py is the twin.
//
//     encode -> match_keys -> products -> differentiate -> products -> update_bags -> settle_rows -> update_outputs
//
// With fixed targets, `pull_to_targets` stands for all between `encode` and `update_bags`. catalogue.cuh has
// the stages in which whole histories differ.
//
// fused.cuh or stored.cuh has the products. In the kernels here a subwarp owns one thing: a portion of a bag, an
// example, a key or a row. A warp is a group of subwarps that move in step, and a block holds all portions of its bags.
//
// The host defines the names in capitals; see embedgpu/backends/gpu/dense_shape.py.
#include "stages.cuh"
#if FUSED
#include "fused.cuh"
#else
#include "stored.cuh"
#endif
#if HISTORIES
#include "catalogue.cuh"
#endif

constexpr int RESIDENT_BLOCKS = CHUNKS_PER_LANE <= 2 ? 4 : 1;  // Short rows wait for memory more than for registers.
constexpr float REMEMBERED_WAVES = 4;  // In the running mean of how far a wave moves an output's scores.
constexpr float LOAD_BUDGET = 4;       // How far a wave may move them. embedgpu/planning/job.py says why.

// Encode.

// The subwarp of a bag's first portion gets the whole.
__device__ inline Pool join_portions(const DenseWorkspace& dense, const Task& task, Pool own) {
    const auto place = [&](int portion) { return (i64(task.number) * dense.portions + portion) * (CHUNKS + 1); };
    if (task.exists && task.portion > 0) {
        store_vector(dense.portion_sums, place(task.portion), own.sum);
        if (task.writes()) at<int>(dense.portion_sums, 4 * (place(task.portion) + CHUNKS)) = own.size;
    }
    __syncthreads();
    for (int portion = 1; task.exists && task.portion == 0 && portion < dense.portions; ++portion) {
        own.sum.add(1, load_vector(dense.portion_sums, place(portion)));
        own.size += at<int>(dense.portion_sums, 4 * (place(portion) + CHUNKS));
    }
    return own;
}

// Of the features before dropout, in any order. It is never 0.
__device__ inline u64 fingerprint_of(const Corpus& corpus, const Bag& bag) {
    u64 total = 0;
    for (int place = subwarp_lane(); place < bag.size; place += LANES) {
        const i64 position = bag.position(place);
        const float weight = position >= 0 && corpus.weights ? corpus.weights[position] : 1;
        total += draw(u64(__float_as_uint(weight)) << 32, position >= 0 ? corpus.tokens[position] : -1 - position);
    }
    return subwarp_sum(total) | 1;
}

__device__ inline Input describe(const Sampler& sampler, const Example& example, int features, float pooling) {
    Input input = {features ? example.weight : 0, 0, 0, OBJECTIVE == int(SUPERVISED) ? pooling : 1};
    if (KEYS_ARE_BAGS || HISTORIES) {  // The answers of a history share one distribution.
        input.answers = 1;
        return input;
    }
    for_each_answer(sampler, example.right, [&](Entry answer, int) {
        if (answer.row < 0) return;
        input.weight *= fmaxf(0, answer.factor);  // An output's weight is its example's.
        ++input.answers;
    });
    if (input.answers == 0 && !NEEDS_NO_ANSWER) input.weight = 0;
    return input;
}

// Draws the wave's bags, and gives each its vector.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) encode(Step step, u8* own_wave) {
    const auto& [sampler, weights, rule, dense] = step;
    Wave& wave = at<Wave>(own_wave);
    const int examples = wave.examples;
    if (examples == 0) return;
    const Task task(count_pooled_bags(step, wave), dense.portions);
    const bool is_left = task.number < examples, is_drawn = KEYS == DRAWN && task.number >= 2 * examples;
    const int key = task.number - examples;
    const TilePlace place = locate_tile(sampler, wave.first_tile);
    Example example = {};
    if (task.exists && is_drawn) example.right = draw_negative(sampler, place, key - examples);
    if (task.exists && !is_drawn) example = draw_example(sampler, place, is_left ? task.number : key);
    const Bag bag = is_left ? example.left : example.right;

    Pool whole = pool(sampler, weights, rule, bag.portion(task.portion, dense.portions), is_left, true);
    if (dense.portions > 1) whole = join_portions(dense, task, whole);
    const bool finishes = task.exists && task.portion == 0;
    if (!__any_sync(WHOLE_WARP, finishes)) return;
    const float square = whole.sum.dot(whole.sum), factor = pooling_factor(rule, square, whole.size);
    const Input input = describe(sampler, example, whole.size, factor);
    const u64 fingerprint = KEYS_ARE_BAGS ? fingerprint_of(sampler.corpus, is_left ? Bag{} : bag) : 0;
    if (!finishes) return;

    whole.sum.scale(factor);
    store_vector(dense.vectors, i64(task.number) * CHUNKS, whole.sum);
    if (is_left && KEYS != TARGETS) put_halves(dense.inputs, task.number, whole.sum, 1, square * factor * factor);
    if (!is_left) put_halves(dense.keys, key, whole.sum, 1, 0);
    if (!task.writes()) return;
    at<Bag>(dense.bags, task.number) = bag;
    if (!is_left) {
        dense.fingerprints[key] = whole.size ? fingerprint : 0;
        return;
    }
    if (!KEYS_ARE_BAGS) at<Bag>(dense.bags, examples + task.number) = example.right;
    at<Input>(dense.examples, task.number) = input;
    const u32 heaviness = __float_as_uint(fabsf(weighted_answers(input)));
    if (!FUSED && heaviness > __ldcg(&wave.heaviest)) atomicMax(&wave.heaviest, heaviness);
}

__device__ inline void put_output(const DenseWorkspace& dense, const Task& task, const Vector& row) {
    const float factor = COSINE ? unit_factor(row.dot(row)) : 1;
    if (task.exists) put_halves(dense.keys, task.number, row, factor, 0);
}

// Once before a range of waves. Afterwards `update_outputs` keeps the keys up to date.
extern "C" __global__ void __launch_bounds__(THREADS) encode_outputs(Step step) {
    const Task task(step.sampler.lexicon.outputs);
    put_output(step.dense, task, read_row(step.weights, output_row(step, task.number)));
    task.pad(step.dense.keys, step.sampler.lexicon.outputs);
    if (!task.writes()) return;
    step.dense.keys.offsets[task.number] = 0;
    step.dense.keys.riders[task.number] = 1;
}

#if KEYS
// A key that equals an earlier right side gives way to it. embedgpu/backends/cpu/bag_keys.py explains the drawn keys.
extern "C" __global__ void __launch_bounds__(THREADS) match_keys(Step step, u8* own_wave) {
    const DenseWorkspace& dense = step.dense;
    const Wave& wave = at<Wave>(own_wave);
    if (wave.examples == 0) return;
    const Task task(count_keys(step, wave));
    task.pad(dense.keys, count_keys(step, wave));
    const int key = task.number, earlier = min(key, wave.examples);
    const u64 own = dense.fingerprints[key];
    int first = key;
#pragma unroll 8
    for (int other = subwarp_lane(); other < earlier; other += LANES)
        if (dense.fingerprints[other] == own) first = min(first, other);
    for (int distance = LANES / 2; distance; distance /= 2)
        first = min(first, __shfl_xor_sync(WHOLE_WARP, first, distance));
    if (task.exists) clear_answer(dense, key);
    if (!task.writes()) return;
    float offset = 0;
    if (key < wave.examples) {
        at<Input>(dense.examples, key).own_key = first;
        if (own == 0) at<Input>(dense.examples, key).weight = 0;
    } else {
        const Lexicon& lexicon = step.sampler.lexicon;
        const i64 output = -1 - at<Bag>(dense.bags, wave.examples + key).start - lexicon.first_output;
        const float chance = float(lexicon.noise[output + 1] - lexicon.noise[output]) / lexicon.noise[lexicon.outputs];
        offset = log2f(step.sampler.negatives * chance);
    }
    dense.keys.offsets[key] = own == 0 || first != key ? -IGNORED : offset;
}
#endif

// Loss and backward.

// From what the products found and from its answers, to an example's loss and gradient.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) differentiate(Step step, u8* own_wave) {
    const Rule& rule = step.rule;
    const DenseWorkspace& dense = step.dense;
    Wave& wave = at<Wave>(own_wave);
    const int examples = wave.examples;
    if (examples == 0) return;
    const Task task(examples);
    task.pad(dense.inputs, examples);
    Input input = task.exists ? at<Input>(dense.examples, task.number) : Input{};
    const Bag right = at<Bag>(dense.bags, examples + task.number);
    const Vector vector = bag_vector(dense, task.number);
    const float square = vector.dot(vector);

    Expectation expected = expectation_of_input(step, wave, task.number);
    const float log2_mass = expected.exponent + log2f(expected.mass), log_mass = log2_mass * (1 / LOG2_E);
    const float scale = SOFTMAX ? input.answers / expected.mass : power_of_two(expected.exponent);
    Vector& gradient = expected.vector;
    gradient.scale(scale);
    float loss = expected.loss * (1 / LOG2_E), error = scale * expected.mass;  // The L1 norm of the score gradients.
    for_each_answer_key(step.sampler, input, right, [&](int key) {
        Vector answer;
        if (key >= 0)
            answer = KEYS_ARE_BAGS ? bag_vector(dense, examples + key) : read_row(step.weights, output_row(step, key));
        const float unit = COSINE ? unit_factor(answer.dot(answer)) : 1;
        const float score = vector.dot(answer) * unit * rule.inverse_temperature;
        if (key < 0) return;
        const float chance =
            SOFTMAX ? input.answers * __expf(fminf(0, score - log_mass)) : fminf(sigmoid(score), 1 - LEAST_CHANCE);
        const float extra_error = fabsf(chance - 1) - chance;
        loss += SOFTMAX ? log_mass - score : logistic_loss(chance - 1) - logistic_loss(chance);
        error += extra_error;
        gradient.add(-unit, answer);
        if (rule.learns) add_to_answer(dense, key, -input.weight, vector, input.weight * square * extra_error);
    });
    keep_turning_part(gradient, vector);
    const float gradient_square = gradient.dot(gradient);

    loss = input.weight * fmaxf(0, loss) + 0 * (loss + gradient_square + square);  // A NaN must show.
    add_loss(wave, input.weight != 0 && subwarp_lane() == 0 ? loss : 0);
    if (task.exists) store_vector(dense.vectors, i64(task.number) * CHUNKS, gradient);
    if (!task.writes()) return;
    input.share *= gradient_limit(gradient_square, error, input.answers, wave.rate);
    input.mean_square = gradient_mean_square(gradient_square, error, input.answers);
    at<Input>(dense.examples, task.number) = input;
    dense.inputs.offsets[task.number] = input_offset(input, log2_mass);
    dense.inputs.riders[task.number] = square;
}

// An example's loss is 1 less the cosine with its target. embedgpu/backends/cpu/targets.py is the twin.
extern "C" __global__ void __launch_bounds__(THREADS) pull_to_targets(Step step, u8* own_wave) {
    const DenseWorkspace& dense = step.dense;
    Wave& wave = at<Wave>(own_wave);
    if (wave.examples == 0) return;
    const Task task(wave.examples);
    const float weight = task.exists ? at<Input>(dense.examples, task.number).weight : 0;
    const Bag right = at<Bag>(dense.bags, wave.examples + task.number);
    const i64 number = weight != 0 ? step.sampler.corpus.tokens[right.start] : 0;
    const Vector target = load_vector(const_cast<float*>(step.sampler.lexicon.targets), number * (ROW_STRIDE / 4));
    Vector gradient = bag_vector(dense, task.number);
    const float cosine = gradient.dot(target);
    gradient.scale(cosine);
    gradient.add(-1, target);
    const float square = gradient.dot(gradient);
    add_loss(wave, weight != 0 && subwarp_lane() == 0 ? weight * (1 - cosine) : 0);
    if (task.exists) store_vector(dense.vectors, i64(task.number) * CHUNKS, gradient);
    if (task.writes()) at<Input>(dense.examples, task.number).mean_square = square * (1.f / DIM);
}

struct KeyGradient {
    Vector vector;
    float load;
};

__device__ inline KeyGradient gradient_of_key(const Step& step, const Wave& wave, int key, const Vector& vector) {
    const Expectation expected = expectation_of_key(step, wave, key);
    const float scale = power_of_two(expected.exponent);
    KeyGradient gradient = {expected.vector, scale * expected.mass};
    gradient.vector.scale(scale);
    if (KEYS_ARE_BAGS || step.dense.is_answer[key]) {
        const AnswerSum* sums = answer_sums(step.dense, key);
        gradient.vector.add(1, read_vector([&](int chunk) { return sums[chunk].value(); }));
        gradient.load += sums[CHUNKS].value().x;
    }
    keep_turning_part(gradient.vector, vector);
    return gradient;
}

// Update.

// Steps the rows of the inputs, and of the keys that are bags, without locks.
extern "C" __global__ void __launch_bounds__(THREADS) update_bags(Step step, u8* own_wave) {
    const auto& [sampler, weights, rule, dense] = step;
    Wave& wave = at<Wave>(own_wave);
    if (wave.examples == 0) return;
    const Task task(count_pooled_bags(step, wave), dense.portions);
    const int key = task.number - wave.examples;
    const bool is_key = KEYS_ARE_BAGS && key >= 0;
    Direction direction = {bag_vector(dense, task.number)};
    if (KEYS_ARE_BAGS && __any_sync(WHOLE_WARP, is_key)) {
        const Vector gradient = gradient_of_key(step, wave, max(0, key), direction.vector).vector;
        const float square = gradient.dot(gradient);
        if (is_key) direction = {gradient, float(dense.keys.offsets[key] != -IGNORED), square * (1.f / DIM)};
    }
    if (!is_key) {
        const Input input = at<Input>(dense.examples, task.number);
        direction.factor = input.weight == 0 ? 0 : input.weight * input.share;
        direction.mean_square = input.mean_square;
    }
    const Bag bag = task.exists && direction.factor != 0 ? at<Bag>(dense.bags, task.number) : Bag{};
    step_rows(sampler, weights, rule, bag.portion(task.portion, dense.portions), is_key, direction, wave.rate,
              &wave.touched, [](Entry&) {});
}

#if LISTS_ROWS
extern "C" __global__ void __launch_bounds__(THREADS) settle_rows(Step step, u8* own_wave) {
    const u32 touched = at<Wave>(own_wave).touched;
    if (DETERMINISTIC)
        commit(step.weights, step.rule.max_norm, step.rule.concurrency_share, touched);
    else
        cap_touched(step.weights, step.rule.max_norm, touched);
}
#endif

#if !KEYS
// Steps each output once, by the whole wave's gradient.
extern "C" __global__ void __launch_bounds__(THREADS) update_outputs(Step step, u8* own_wave) {
    const auto& [sampler, weights, rule, dense] = step;
    const Wave& wave = at<Wave>(own_wave);
    const Task task(sampler.lexicon.outputs);
    if (wave.examples == 0 || !__any_sync(WHOLE_WARP, task.exists)) return;
    const i64 row = output_row(step, task.number);
    float* state = row_state(weights, row).squares + 1;
    const float before = *state;
    const bool was_answer = dense.is_answer[task.number];
    Vector vector = read_row(weights, row);
    const KeyGradient gradient = gradient_of_key(step, wave, task.number, vector);
    float after, rate = wave.rate;
    if (ADAGRAD) {
        after = before + gradient.vector.dot(gradient.vector) * (1.f / DIM);
        rate *= rsqrtf(after + ADAGRAD_EPSILON);
    } else {
        const float moved = rate * rule.inverse_temperature * fmaxf(0, gradient.load);
        after = before + (moved - before) / REMEMBERED_WAVES;
        // The mean alone would let a rare label's answer overshoot, and the whole next wave would be wrong about it.
        rate /= fmaxf(1, fmaxf(after, moved) / LOAD_BUDGET);
    }
    vector.add(-rate, gradient.vector);
    vector.scale(shrinkage(vector.dot(vector), row < weights.rows ? rule.max_norm : NO_CAP));
    put_output(dense, task, vector);
    __syncwarp();  // All lanes have read the state and the answers' sums.
    if (!task.exists) return;
    store_vector(weights.table, row * (ROW_STRIDE / 4), vector);
    if (was_answer) clear_answer(dense, task.number);
    if (task.writes()) *state = after;
}
#endif
