// The middle of a tile's step: its TILE examples are scored against its NEGATIVES negatives, and the scores become the
// directions of its bags' updates. embedgpu/backends/cpu/step.py is the twin.
//
// A block owns the tile. A thread owns a patch of the score matrix while scoring. A subwarp (subwarp.cuh) owns one
// example while taking the loss, and one bag while updating.
#pragma once
#include "tile.cuh"

static_assert(FASTTEXT ? EVERY_OUTPUT || PATHS || LOSS == NEGATIVE_SAMPLING : LOSS == HINGE || LOSS == SAMPLED_SOFTMAX,
              "the step lacks this loss");

__device__ inline void score(Tile& tile) {
    // The largest patch that still keeps most threads busy.
    constexpr int HEIGHT = TILE * NEGATIVES >= 2 * THREADS ? 4 : TILE * NEGATIVES >= THREADS ? 2 : 1;
    constexpr int WIDTH = TILE * NEGATIVES >= 5 * THREADS ? 2 : 1;
    constexpr int DOWN = (TILE + HEIGHT - 1) / HEIGHT, ACROSS = NEGATIVES ? (NEGATIVES + WIDTH - 1) / WIDTH : 1;
    if (NEGATIVES == 0) return;
    for (int patch = threadIdx.x; patch < DOWN * ACROSS; patch += THREADS) {
        const auto example = [&](int y) { return min(patch / ACROSS * HEIGHT + y, TILE - 1); };
        const auto negative = [&](int x) { return FIRST_NEGATIVE + min(patch % ACROSS + x * ACROSS, NEGATIVES - 1); };
        float sums[HEIGHT][WIDTH] = {};
#pragma unroll 4
        for (int chunk = 0; chunk < CHUNKS; ++chunk)
#pragma unroll
            for (int y = 0; y < HEIGHT; ++y)
#pragma unroll
                for (int x = 0; x < WIDTH; ++x)
                    sums[y][x] = add_dot(sums[y][x], tile.vectors[example(y)][chunk], tile.vectors[negative(x)][chunk]);
#pragma unroll
        for (int y = 0; y < HEIGHT; ++y)
#pragma unroll
            for (int x = 0; x < WIDTH; ++x) {
                const bool ignored =
                    !EVERY_OUTPUT && (tile.bags[negative(x)].size == 0 ||
                                      tile.fingerprints[negative(x)] == tile.fingerprints[TILE + example(y)]);
                tile.score_grads[example(y)][negative(x) - FIRST_NEGATIVE] = ignored ? IGNORED : sums[y][x];
            }
    }
}

__device__ inline void add_tile_vector(Vector& sum, float factor, const Tile& tile, int index) {
    for_my_chunks([&](int slot, int chunk) { add_scaled(sum.chunks[slot], factor, tile.vectors[index][chunk]); });
}

// Adds the negatives, each times its score gradient.
__device__ inline void add_negatives(Vector& sum, const Tile& tile, int example, bool exists) {
    for_each_passing<NEGATIVES>(
        [&](int j) { return exists && fabsf(tile.score_grads[example][j]) > (FASTTEXT ? SMALLEST_SCORE_GRAD : 0); },
        [&](int j) { add_tile_vector(sum, tile.score_grads[example][j], tile, FIRST_NEGATIVE + j); });
}

#if OBJECTIVE
// fastText scores each feature of the right side as an answer of its own. Leaves the example's gradient in the
// place of that side's vector, with its mean square.
__device__ inline Outcome take_loss(const Sampler& sampler, const Weights& weights, const Rule& rule, Tile& tile,
                                    float rate, int example, bool exists, bool usable) {
    const Scores scores = {tile.score_grads[example], usable};
    const float left_square = tile.mean_squares[example] * DIM;
    const Bag bag = usable ? tile.bags[TILE + example] : Bag{};
    const auto for_each_answer_row = [&](auto visit) {
        for_each_answer(sampler, bag, [&](Entry answer, int) { visit(answer.row); });
    };
    const auto for_each_answer_score = [&](auto visit) {
        __syncwarp();
        for_each_answer_row([&](int row) {
            if (row >= 0 && subwarp_lane() == 0) visit(scores.values[row - sampler.lexicon.first_output]);
        });
        __syncwarp();
    };
    Vector gradient;
    float loss = 0;
    int answers = 0;
    if (LOSS == NEGATIVE_SAMPLING || PATHS) {
        const Vector left = tile_vector(tile, example);
        for_each_answer(sampler, bag, [&](Entry entry, int) {
            const int row = entry.row;
            const float turn = PATHS ? entry.factor : 1;
            Vector answer;
            if (row >= 0)
                answer = read_vector([&](int chunk) { return read_chunk(weights, weights.rhs_offset + row, chunk); });
            const float score_grad = -turn * sigmoid(-turn * left.dot(answer));
            if (row < 0) return;
            for_my_chunks([&](int slot, int) { add_scaled(gradient.chunks[slot], score_grad, answer.chunks[slot]); });
            if (subwarp_lane() == 0) tile.own_grads[example][answers] = score_grad;
            loss += logistic_loss(score_grad), ++answers;
        });
        loss += sampled_negatives(scores, rule.negatives_per_answer * answers, rule.repeats * rate * left_square / 2);
    } else {
        for_each_answer_row([&](int row) { answers += row >= 0; });
        if (LOSS == FULL_SOFTMAX) loss = full_softmax(scores, for_each_answer_score);
        if (LOSS == ONE_VS_ALL) loss = one_vs_all(scores, for_each_answer_score);
    }
    __syncwarp();
    add_negatives(gradient, tile, example, usable);
    const float square = gradient.dot(gradient);
    float error = 0;
    scores.for_each([&](float score_grad) { error += fabsf(score_grad); });
    error = subwarp_sum(error);
    if (exists)
        for_my_chunks([&](int slot, int chunk) { tile.vectors[TILE + example][chunk] = gradient.chunks[slot]; });
    if (exists && subwarp_lane() == 0) finish_gradient(tile, example, square, error, answers, rate);
    return {loss + 0 * (square + left_square), float(usable)};
}
#else
// For -popularity. Corrects the negatives' scores, and returns the change to the answer's. The twin says why.
__device__ inline float correct_for_draws(const Lexicon& lexicon, const Tile& tile, Scores scores, int example,
                                          float inverse_temperature) {
    const auto correction = [&](int bag) {
        return __ldg(lexicon.corrections + (-1 - tile.bags[bag].start - lexicon.first_output));
    };
    int twins = 0;
    scores.for_each([&](float& score) {
        twins += score == IGNORED;
        score -= correction(FIRST_NEGATIVE + int(&score - scores.values));
    });
    twins = subwarp_sum(twins);
    return scores.exist ? __logf(1 + twins) / inverse_temperature - correction(TILE + example) : 0;
}

__device__ inline Outcome take_loss(const Sampler& sampler, const Weights&, const Rule& rule, Tile& tile, float,
                                    int example, bool, bool usable) {
    float answer = tile_vector(tile, example).dot(tile_vector(tile, TILE + example));
    const Scores scores = {tile.score_grads[example], usable};
    if (CORRECTED) answer += correct_for_draws(sampler.lexicon, tile, scores, example, rule.inverse_temperature);
    const Outcome outcome = LOSS == SAMPLED_SOFTMAX ? softmax(answer, scores, rule.inverse_temperature)
                                                    : hinge(answer, scores, rule.margin, rule.max_violators);
    return {outcome.loss + 0 * answer, outcome.answer_grad};  // A NaN violates no margin, but must show.
}
#endif

// Turns scores into their gradients. Returns this warp's share of the tile's loss, in its first lane.
__device__ inline float differentiate(const Sampler& sampler, const Weights& weights, const Rule& rule, Tile& tile,
                                      float rate) {
    float loss = 0;
    for_each_by_subwarp(subwarp_index(), TILE, [&](int example, bool exists) {
        const bool usable = exists && is_usable(tile, example) && tile.weights[example] != 0;
        const Outcome outcome = take_loss(sampler, weights, rule, tile, rate, example, exists, usable);
        if (!exists || subwarp_lane()) return;
        tile.answer_grads[example] = outcome.answer_grad;
        if (usable) loss += tile.weights[example] * outcome.loss;
    });
    for (int step = 16; step >= LANES; step /= 2) loss += __shfl_xor_sync(WHOLE_WARP, loss, step);
    return loss;
}

__device__ inline Direction left_direction(const Tile& tile, int example, bool exists) {
    const float answer_grad = exists ? tile.answer_grads[example] : 0;
    if (!__any_sync(WHOLE_WARP, answer_grad != 0)) return {};
#if OBJECTIVE
    const float factor = answer_grad * tile.weights[example] * tile.shares[example];
    return {tile_vector(tile, TILE + example), factor, tile.mean_squares[TILE + example]};
#else
    Vector gradient;
    add_tile_vector(gradient, answer_grad, tile, TILE + example);
    add_negatives(gradient, tile, example, answer_grad != 0);
    return {gradient, answer_grad != 0 ? tile.weights[example] : 0, ADAGRAD ? gradient.dot(gradient) * (1.f / DIM) : 0};
#endif
}

__device__ inline Direction right_direction(const Tile& tile, int example, bool exists) {
    const float factor = exists && !EVERY_OUTPUT ? tile.weights[example] * tile.answer_grads[example] : 0;
    return {tile_vector(tile, example), factor, tile.mean_squares[example]};
}

// A negative's whole gradient, or in the serial mode the term of a single example.
__device__ inline Direction negative_direction(const Tile& tile, int j, bool exists, int only, float rate) {
    Direction direction;
    float sum = 0;
    int count = 0;
    const auto takes_part = [&](int example) {
        return exists && (!SERIAL || example == only) && tile.answer_grads[example] != 0 &&
               rate * fabsf(tile.score_grads[example][j]) > SMALLEST_SCORE_GRAD;
    };
    for_each_passing<TILE>(takes_part, [&](int example) {
        const float factor = tile.weights[example] * tile.score_grads[example][j];
        add_tile_vector(direction.vector, factor, tile, example);
        direction.mean_square += (FASTTEXT ? fabsf(factor) : 1) * tile.mean_squares[example];
        direction.factor = 1, sum += factor, ++count;
    });
    if (LOSS == NEGATIVE_SAMPLING)
        direction.factor *= in_turn(rate * direction.vector.dot(direction.vector) / sum, count);
    return direction;
}

__device__ inline void update(const Sampler& sampler, const Weights& weights, const Rule& rule, const Tile& tile,
                              float rate, u32* touched_count) {
    const auto step = [&](int index, const Direction& direction, int portion = 0) {
        step_bag(sampler, weights, rule, tile, index, portion, direction, rate, touched_count);
    };
    if (SERIAL) {  // One subwarp, in StarSpace's order.
        if (threadIdx.x >= 32) return;
        const bool mine = subwarp_index() == 0;
        for (int example = 0; example < TILE; ++example) {
            step(example, left_direction(tile, example, mine));
            step(TILE + example, right_direction(tile, example, mine));
        }
        for (int j = 0; j < NEGATIVES; ++j)
            for (int example = 0; example < TILE; ++example)
                step(FIRST_NEGATIVE + j, negative_direction(tile, j, mine, example, rate));
        return;
    }
    // Each kind of bag starts in a warp of its own.
    constexpr int LEFT = (TILE * PORTIONS * LANES + 31) / 32 * 32 / LANES,
                  RIGHT = (TILE * LANES + 31) / 32 * 32 / LANES;
    for_each_claimed<LEFT + RIGHT + NEGATIVES>(claimed_to_update, [&](int task, bool exists) {
        const int place = task < LEFT ? task / PORTIONS : task - LEFT, example = min(place, TILE - 1);
        const int j = task - LEFT - RIGHT;
        const Direction direction = task < LEFT ? left_direction(tile, example, place < TILE)
                                    : j < 0     ? right_direction(tile, example, place < TILE)
                                                : negative_direction(tile, j, exists, 0, rate);
        step(task < LEFT ? example : j < 0 ? TILE + example : FIRST_NEGATIVE + j, direction, task % PORTIONS);
    });
}
