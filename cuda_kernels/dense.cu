// Training against every output, in waves. embedgpu/backends/cpu/dense.py is the twin.
//
// A block owns one tile of the wave while its inputs are projected, differentiated and updated, and a subwarp owns an
// example or a portion of its input. In between, all blocks share the two products of products.cuh. Last, a subwarp
// owns an output, and updates it by the whole wave's gradient. The blocks meet after each of these phases.
//
// The host defines the names in capitals; see embedgpu/backends/gpu/shape.py.
#include "products.cuh"
#include "schedule.cuh"

static_assert(EVERY_OUTPUT && NEGATIVES == 0, "the dense step lacks this loss");
constexpr float REMEMBERED_WAVES = 4;  // In the running mean of how far a wave moves an output's scores.
constexpr float LOAD_BUDGET = 4;       // How far a wave may move them. embedgpu/planning/job.py says why.

// Where the phases leave their results for one another.
struct DenseWorkspace {
    u32* inputs;        // Fragments of the wave's examples. An example's rider is its mean square.
    u32* outputs;       // Fragments of the outputs. Their riders are 1, and so add up to the mass of the weights.
    float* partials;    // COLUMNS for each split and example: its sums, and after the rider's their exponent and loss.
    u64* output_grads;  // COLUMNS for each output, in fixed point: its gradient, and as the rider its load.
};

__device__ inline Fragment* fragments(u32* words) { return reinterpret_cast<Fragment*>(words); }

__device__ inline float* partial(const DenseWorkspace& dense, const Division& division, int split, int example) {
    return dense.partials + (i64(split) * division.queries + example) * COLUMNS;
}

// Under cosine, only the part of a gradient that turns a vector counts.
__device__ inline void keep_turning_part(Vector& gradient, const Vector& vector) {
    if (!COSINE) return;
    const float unit = unit_factor(vector.dot(vector)), along = gradient.dot(vector) * unit * unit;
    for_my_chunks([&](int slot, int) { add_scaled(gradient.chunks[slot], -along, vector.chunks[slot]); });
}

// Calls visit(output, its row, exists) for each output, in one subwarp of the grid.
template <class Visit>
__device__ inline void for_each_output(const Lexicon& lexicon, const Weights& weights, Visit visit) {
    int output = (threadIdx.x / 32 * gridDim.x + blockIdx.x) * SUBWARPS_PER_WARP + subwarp_index() % SUBWARPS_PER_WARP;
    for (; __any_sync(WHOLE_WARP, output < lexicon.outputs); output += SUBWARPS * gridDim.x)
        visit(output, weights.rhs_offset + lexicon.first_output + min(output, lexicon.outputs - 1),
              output < lexicon.outputs);
}

__device__ inline void put_output(const DenseWorkspace& dense, int output, const Vector& vector, bool exists) {
    const float factor = COSINE ? unit_factor(vector.dot(vector)) : 1;
    if (exists) put_in_fragment(fragments(dense.outputs), output, vector, factor, 1);
}

// What all outputs make of an example. The true vector and mass are 2^exponent times these.
struct Expectation {
    Vector vector;
    float mass = 0, exponent = IGNORED, loss = 0;
};

__device__ inline Expectation join_splits(const DenseWorkspace& dense, const Division& division, int example) {
    Expectation whole;
    for (int split = subwarp_lane(); split < division.splits; split += LANES)
        whole.exponent = fmaxf(whole.exponent, __ldcg(partial(dense, division, split, example) + RIDER + 2));
    whole.exponent = subwarp_max(whole.exponent);
#pragma unroll 4
    for (int split = 0; split < division.splits; ++split) {
        const float4* chunks = reinterpret_cast<float4*>(partial(dense, division, split, example));
        const float4 end = __ldcg(chunks + CHUNKS);
        const float factor = power_of_two(end.z - whole.exponent);
        for_my_chunks(
            [&](int slot, int chunk) { add_scaled(whole.vector.chunks[slot], factor, __ldcg(chunks + chunk)); });
        whole.mass += factor * end.x, whole.loss += end.w * (1 / LOG2_E);
    }
    return whole;
}

// The answers that count. In one-vs-all, a repeated one counts once.
template <class Visit>
__device__ inline void for_each_counted_answer(const Sampler& sampler, const Bag& bag, Visit visit) {
    for_each_answer(sampler, bag, [&](Entry answer, int place) {
        Bag earlier = bag;
        earlier.size = LOSS == ONE_VS_ALL && answer.row >= 0 ? place : 0;
        bool is_repeat = false;
        for_each_feature(sampler, earlier, 0, false, [&](Entry other, int) { is_repeat |= other.row == answer.row; });
        visit(subwarp_ballot(is_repeat) ? -1 : answer.row);
    });
}

// The products treated every output as a negative. This adds the answers, which are few, in full precision. It leaves
// the example's gradient in the place of its right side, and returns its weighted loss.
__device__ inline float differentiate(const Sampler& sampler, const Weights& weights, const Rule& rule,
                                      const DenseWorkspace& dense, const Division& division, Tile& tile, float rate,
                                      int example, bool exists) {
    const int number = blockIdx.x * TILE + example;
    const bool usable = exists && is_usable(tile, example);
    const Bag bag = usable ? tile.bags[TILE + example] : Bag{};
    float weight = usable ? tile.weights[example] : 0, answers = 0;
    for_each_answer(sampler, bag, [&](Entry answer, int) {
        if (answer.row >= 0) weight *= fmaxf(0, answer.factor), ++answers;
    });

    constexpr bool SOFTMAX = LOSS == FULL_SOFTMAX;
    Expectation expected = join_splits(dense, division, number);
    Vector& gradient = expected.vector;
    const Vector input = tile_vector(tile, example);
    const float log_mass = (expected.exponent + log2f(expected.mass)) * (1 / LOG2_E);
    const float mean_square = tile.mean_squares[example];
    const float scale = SOFTMAX ? answers / expected.mass : power_of_two(expected.exponent);
    for_my_chunks([&](int slot, int) { gradient.chunks[slot] = scale * gradient.chunks[slot]; });
    float loss = expected.loss, error = scale * expected.mass;  // The L1 norm of the score gradients.
    for_each_counted_answer(sampler, bag, [&](int row) {
        const Vector answer = row < 0 ? Vector{} : read_row(weights, weights.rhs_offset + row);
        const float unit = COSINE ? unit_factor(answer.dot(answer)) : 1;
        const float score = input.dot(answer) * unit * rule.inverse_temperature;
        if (row < 0) return;
        const float chance = SOFTMAX ? answers * __expf(score - log_mass) : fminf(sigmoid(score), 1 - LEAST_CHANCE);
        const float extra_error = fabsf(chance - 1) - chance;
        loss += SOFTMAX ? log_mass - score : logistic_loss(chance - 1) - logistic_loss(chance);
        error += extra_error;
        for_my_chunks([&](int slot, int) { add_scaled(gradient.chunks[slot], -unit, answer.chunks[slot]); });
        if (!rule.learns || weight == 0) return;
        u64* sums = dense.output_grads + i64(row - sampler.lexicon.first_output) * COLUMNS;
        for_my_chunks([&](int slot, int chunk) {
            const float4 term = -weight * input.chunks[slot];
            u64* own = sums + 4 * chunk;
            add_fixed(own, term.x), add_fixed(own + 1, term.y), add_fixed(own + 2, term.z), add_fixed(own + 3, term.w);
        });
        if (subwarp_lane() == 0) add_fixed(sums + RIDER, weight * mean_square * extra_error);
    });
    keep_turning_part(gradient, input);
    const float square = gradient.dot(gradient);
    if (!exists) return 0;
    for_my_chunks([&](int slot, int chunk) { tile.vectors[TILE + example][chunk] = gradient.chunks[slot]; });
    if (subwarp_lane()) return 0;
    offset_of(fragments(dense.inputs), number) = weight == 0 ? -IGNORED
                                                 : SOFTMAX   ? log_mass * LOG2_E - log2f(answers * weight)
                                                             : -log2f(weight);
    finish_gradient(tile, example, square, error, answers, rate);
    tile.answer_grads[example] = weight;
    return weight == 0 ? 0 : weight * fmaxf(0, loss) + 0 * (loss + square + mean_square);  // A NaN must show.
}

__device__ inline void update_inputs(const Sampler& sampler, const Weights& weights, const Rule& rule, const Tile& tile,
                                     float rate, u32* touched_count) {
    for_each_claimed<TILE * PORTIONS>(claimed_to_update, [&](int task, bool exists) {
        const int example = task / PORTIONS;
        const float weight = exists ? tile.answer_grads[example] : 0;
        const Direction direction = {tile_vector(tile, TILE + example),
                                     weight == 0 ? 0 : weight * share_of(tile, example),
                                     tile.mean_squares[TILE + example]};
        step_bag(sampler, weights, rule, tile, example, task % PORTIONS, direction, rate, touched_count);
    });
}

// An output's load sums |score gradient| times each input's mean square. It bounds how far a step moves scores.
__device__ inline void update_outputs(const Sampler& sampler, const Weights& weights, const Rule& rule,
                                      const DenseWorkspace& dense, float rate) {
    for_each_output(sampler.lexicon, weights, [&](int output, i64 row, bool exists) {
        u64* sums = dense.output_grads + i64(exists ? output : 0) * COLUMNS;
        const auto sum = [&](int column) { return as_float(__ldcg(sums + column)); };
        Vector vector = read_row(weights, row);
        Vector gradient = read_vector([&](int chunk) {
            return float4{sum(4 * chunk), sum(4 * chunk + 1), sum(4 * chunk + 2), sum(4 * chunk + 3)};
        });
        float* state = row_state(weights, row).squares + 1;
        const float before = __ldcg(state), moved = rate * rule.inverse_temperature * fmaxf(0, sum(RIDER)) * DIM;
        keep_turning_part(gradient, vector);
        const float after =
            before + (ADAGRAD ? gradient.dot(gradient) * (1.f / DIM) : (moved - before) / REMEMBERED_WAVES);
        // The mean alone would let a rare label's answer overshoot, and the whole next wave would be wrong about it.
        const float crowding = fmaxf(after, moved) / LOAD_BUDGET;
        const float step = ADAGRAD ? rate * rsqrtf(after + ADAGRAD_EPSILON) : rate / fmaxf(1, crowding);
        for_my_chunks([&](int slot, int) { add_scaled(vector.chunks[slot], -step, gradient.chunks[slot]); });
        const float factor = shrinkage(vector.dot(vector), row < weights.rows ? rule.max_norm : NO_CAP);
        for_my_chunks([&](int slot, int) { vector.chunks[slot] = factor * vector.chunks[slot]; });
        put_output(dense, output, vector, exists);
        __syncwarp();  // All lanes have read the load and the state.
        if (!exists) return;
        for_my_chunks([&](int slot, int chunk) {
            *chunk_address(weights, row, chunk) = vector.chunks[slot];
            reinterpret_cast<uint4*>(sums)[2 * chunk] = reinterpret_cast<uint4*>(sums)[2 * chunk + 1] = {};
        });
        if (subwarp_lane() == 0) *state = after, sums[RIDER] = 0;
    });
}

// As `train` in train.cu. All blocks take part in the products, also those that have no tile in a wave.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    train(Sampler sampler, Weights weights, Rule rule, i64 first, i64 stop, i64 first_epoch, u32* counters,
          double* losses, float* spill, DenseWorkspace dense) {
    extern __shared__ float4 shared[];
    __shared__ Wave both[2];  // This wave and the next.
    Tile& tile = my_tile(shared, spill);
    Fragment* stages = reinterpret_cast<Fragment*>(shared + (SPILL ? 0 : TILE_BYTES / 16));
    Fragment *inputs = fragments(dense.inputs), *outputs = fragments(dense.outputs);
    const bool leader = threadIdx.x == THREADS - 1;
    GridBarrier barrier = {counters + ARRIVED};
    if (leader) both[0].start_at(sampler, rule, first, stop);
    __syncthreads();
    both[0].prepare(sampler, tile);
    for_each_output(sampler.lexicon, weights, [&](int output, i64 row, bool exists) {
        put_output(dense, output, read_row(weights, row), exists);
    });
    __syncthreads();
    for (int odd = 0; both[odd].first < stop; odd ^= 1) {
        const Wave& wave = both[odd];
        const bool has_tile = wave.has_tile();
        const int examples = (wave.stop - wave.first) * TILE;
        const float rate = rule.start_rate - wave.first * rule.rate_drop;
        if (has_tile) {
            project(sampler, weights, rule, tile);
            __syncthreads();
            for_each_by_subwarp(subwarp_index(), TILE, [&](int example, bool exists) {
                if (exists)
                    put_in_fragment(inputs, blockIdx.x * TILE + example, tile_vector(tile, example), 1,
                                    tile.mean_squares[example]);
            });
        }
        barrier.arrive();
        if (leader) both[!odd].start_at(sampler, rule, wave.stop, stop);
        barrier.wait();

        const Division forward(examples, sampler.lexicon.outputs);
        sum_keys(inputs, outputs, forward, rule.inverse_temperature, stages, [&](const Result& result) {
            *reinterpret_cast<float2*>(partial(dense, forward, result.split, result.query) + result.column) =
                result.column == RIDER + 2 ? float2{result.exponent, result.loss} : result.sums;
        });
        if (!DETERMINISTIC) sweep(weights, rule, wave.first / rule.tiles_at_once);
        if (leader && blockIdx.x == 0) counters[TOUCHED] = 0;
        barrier.sync();

        float loss = 0;
        for_each_by_subwarp(subwarp_index(), has_tile ? TILE : 0, [&](int example, bool exists) {
            loss += differentiate(sampler, weights, rule, dense, forward, tile, rate, example, exists);
        });
        loss = warp_sum(loss);
        if (warp_lane() == 0 && loss != 0) atomicAdd(losses + (wave.place.epoch - first_epoch), on_grid(loss));
        barrier.sync();

        if (rule.learns) {
            if (has_tile) update_inputs(sampler, weights, rule, tile, rate, counters + TOUCHED);
            const Division backward(sampler.lexicon.outputs, examples);
            sum_keys(outputs, inputs, backward, rule.inverse_temperature, stages, [&](const Result& result) {
                u64* sums = dense.output_grads + i64(result.query) * COLUMNS + result.column;
                const float factor = power_of_two(result.exponent);
                if (result.column <= RIDER) add_fixed(sums, factor * result.sums.x);
                if (result.column < RIDER) add_fixed(sums + 1, factor * result.sums.y);
            });
        }
        barrier.arrive();
        both[!odd].prepare(sampler, tile);
        barrier.wait();

        if (!rule.learns) continue;
        // In `train`, an output can be an input too. fastText's never are, so its next wave need not wait for them.
        if (DETERMINISTIC) commit(weights, rule.max_norm, rule.concurrency_share, __ldcg(counters + TOUCHED));
        if (DETERMINISTIC && !FASTTEXT) barrier.sync();
        update_outputs(sampler, weights, rule, dense, rate);
        if (DETERMINISTIC || !FASTTEXT) barrier.sync();
    }
}
