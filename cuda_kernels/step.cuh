// The phases of one tile: TILE examples and NEGATIVES negatives. embedgpu/backends/cpu/step.py is the twin.
//
// A block owns the tile. A team (team.cuh) owns one bag while projecting and updating, and one example while
// taking the loss. A thread owns one draw while sampling, and a patch of the score matrix while scoring.
#pragma once
#include "losses.cuh"
#include "sampler.cuh"
#include "waves.cuh"

struct Rule {
    float length_power;
    float margin;
    float negatives_per_answer;
    float repeats;
    int max_violators;
    float max_norm;
    u32 drop_lhs;
    u32 drop_rhs;
    double start_rate;
    double rate_drop;
    bool learns;
    float width_share;
};

constexpr bool FASTTEXT = OBJECTIVE != int(STARSPACE);
constexpr bool WINDOWS = OBJECTIVE >= int(SKIPGRAM);
constexpr bool EVERY_OUTPUT = LOSS == FULL_SOFTMAX || LOSS == ONE_VS_ALL;
static_assert(FASTTEXT ? EVERY_OUTPUT || LOSS == NEGATIVE_SAMPLING : LOSS == HINGE || LOSS == SAMPLED_SOFTMAX,
              "the step lacks this loss");
constexpr int BAGS = 2 * TILE + NEGATIVES;  // Left sides, right sides, negatives.
constexpr int FIRST_NEGATIVE = 2 * TILE;
constexpr float SMALLEST_NORM = 1.f / (1 << 23);
constexpr float NO_CAP = 3e38f;
constexpr float SMALLEST_PUSH = 1e-8f;
constexpr float FEWEST_REMEMBERED = 16;

// In shared memory if it fits, otherwise in global memory. Odd pitches spread rows over the banks.
struct Tile {
    float4 vectors[BAGS][CHUNKS | 1];
    Bag bags[BAGS];                    // Size 0 once dropout has left nothing.
    u32 fingerprints[BAGS];            // Equal for equal bags.
    float energies[BAGS];              // Each vector's squared length divided by DIM.
    float pulls[TILE][NEGATIVES | 1];  // Scores, and then coefficients.
    float answer_pulls[TILE];
    float weights[TILE];
#if OBJECTIVE
    float shares[TILE];              // The part of its gradient that each feature of a left side takes.
    float own_pulls[TILE][ANSWERS];  // On each of its sampled answers.
#endif
};
static_assert(sizeof(Tile) <= TILE_BYTES, "the host reserves too little for a tile");

// How many bags beyond the first TEAMS have been claimed in each phase. `sample` clears both.
__shared__ int claimed_to_project, claimed_to_update;

// Calls visit(entry, place) for a bag's features, one per lane. A dropped feature is an empty entry.
template <class Visit>
__device__ inline void for_each_feature(const Sampler& sampler, const Bag& bag, u32 drop_below, bool is_left,
                                        Visit visit) {
    const Corpus& corpus = sampler.corpus;
    const Lexicon& lexicon = sampler.lexicon;
    const auto feature = [&](int place) {
        if (place >= bag.size || (DROPOUT && feature_bits(bag.dropout_key, place) < drop_below)) return Entry{};
        const i64 position = bag.position(place);
        if (FASTTEXT && position < 0) return Entry{int(-1 - position), 1.f};
        const int row = __ldg(corpus.tokens + position);
        if (WINDOWS && !is_sampled(lexicon, row, bag.dropout_key, position)) return Entry{};
        return Entry{row, WEIGHTED && corpus.weights ? __ldg(corpus.weights + position) : 1.f};
    };
    Entry next = feature(team_lane());
    for (int first = 0, listed = 0; __any_sync(WHOLE_WARP, first < bag.size); first += LANES) {
        const Entry entry = next;
        next = feature(first + LANES + team_lane());
        if (!SUBWORDS || !__any_sync(WHOLE_WARP, is_left || !FASTTEXT)) {
            visit(entry, first + team_lane());
            continue;
        }
        // The lanes have a word each. They now share out the rows of one word after the other.
        for (u32 pending = team_ballot(entry.row >= 0); __any_sync(WHOLE_WARP, pending);) {
            const Entry word = take_entry(entry, pending);
            const bool expands = (is_left || !FASTTEXT) && word.row >= 0 && word.row < lexicon.expanded;
            const i64 start = expands ? __ldg(lexicon.subword_starts + word.row) : 0;
            const int count = expands ? __ldg(lexicon.subword_starts + word.row + 1) - start : word.row >= 0;
            for (int i = team_lane(); __any_sync(WHOLE_WARP, i < count); i += LANES) {
                const int row = i >= count ? -1 : expands ? __ldg(lexicon.subwords + start + i) : word.row;
                visit(Entry{row, i < count ? word.factor : 0}, listed + i);
            }
            listed += count;
        }
    }
}

__device__ inline void sample(const Sampler& sampler, const TilePlace& place, Tile& tile) {
    constexpr int EXAMPLE_THREADS = (TILE + 31) / 32 * 32;  // Negatives start in a warp of their own.
    if (threadIdx.x == 0) claimed_to_project = claimed_to_update = 0;
    for (int i = threadIdx.x; i < EXAMPLE_THREADS + NEGATIVES; i += THREADS) {
        if (i < TILE) {
            const Example example = draw_example(sampler, place, i);
            tile.bags[i] = example.left;
            tile.bags[TILE + i] = example.right;
            tile.weights[i] = example.weight;
        } else if (i >= EXAMPLE_THREADS) {
            tile.bags[FIRST_NEGATIVE + i - EXAMPLE_THREADS] = draw_negative(sampler, place, i - EXAMPLE_THREADS);
        }
    }
}

__device__ inline void project(const Sampler& sampler, const Weights& weights, const Rule& rule, Tile& tile) {
    for_each_claimed<BAGS>(claimed_to_project, [&](int index, bool exists) {
        const Bag bag = exists ? tile.bags[index] : Bag{};
        const i64 first_row = index < TILE ? 0 : weights.rhs_offset;
        Vector sum;
        u32 fingerprint = 0;
        int size = 0;
        constexpr bool COUNTED = DROPOUT || SUBWORDS || WINDOWS;
        const bool is_left = index < TILE, is_summed = !FASTTEXT || is_left || index >= FIRST_NEGATIVE;
        for_each_feature(sampler, bag, is_left ? rule.drop_lhs : rule.drop_rhs, is_left, [&](Entry entry, int place) {
            // Under dot, a row that awaits its cap would lengthen the next steps, and those the next rows.
            accumulate<ROWS_IN_FLIGHT, !COSINE && !FASTTEXT && !DETERMINISTIC>(
                sum, is_summed ? entry : Entry{}, first_row ? NO_CAP : rule.max_norm,
                [&](int row, int chunk) { return read_chunk(weights, first_row + row, chunk); });
            const u32 kept = COUNTED ? team_ballot(entry.row >= 0) : 0;
            if (COUNTED) place = size + votes_before_me(kept);
            size += __popc(kept);
            if (entry.row >= 0)
                fingerprint += feature_bits(entry.row + 0x2C1B3C6Du * __float_as_uint(entry.factor), place);
        });
        if (!COUNTED) size = bag.size;
        fingerprint = team_sum(fingerprint);
        const float square = sum.dot(sum);
        const float factor = COSINE ? inverse_length(fmaxf(square, SMALLEST_NORM * SMALLEST_NORM))
                                    : __powf(max(size, 1), -rule.length_power);
        if (!exists) return;
        for_my_chunks([&](int slot, int chunk) { tile.vectors[index][chunk] = factor * sum.chunks[slot]; });
        if (team_lane() == 0) {
            if (size == 0) tile.bags[index].size = 0;
            tile.fingerprints[index] = fingerprint;
            tile.energies[index] = square * factor * factor * (1.f / DIM);
#if OBJECTIVE
            if (is_left) tile.shares[index] = OBJECTIVE == SUPERVISED ? factor : 1;
#endif
        }
    });
}

__device__ inline void score(Tile& tile) {
    // The largest patch that still keeps most threads busy.
    constexpr int HEIGHT = TILE * NEGATIVES >= 2 * THREADS ? 4 : TILE * NEGATIVES >= THREADS ? 2 : 1;
    constexpr int WIDTH = TILE * NEGATIVES >= 5 * THREADS ? 2 : 1;
    constexpr int DOWN = (TILE + HEIGHT - 1) / HEIGHT, ACROSS = (NEGATIVES + WIDTH - 1) / WIDTH;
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
                tile.pulls[example(y)][negative(x) - FIRST_NEGATIVE] = ignored ? IGNORED : sums[y][x];
            }
    }
}

__device__ inline Vector tile_vector(const Tile& tile, int index) {
    return read_vector([&](int chunk) { return tile.vectors[index][chunk]; });
}

__device__ inline void add_tile_vector(Vector& sum, float factor, const Tile& tile, int index) {
    for_my_chunks([&](int slot, int chunk) { add_scaled(sum.chunks[slot], factor, tile.vectors[index][chunk]); });
}

// Adds the negatives, each times its coefficient.
__device__ inline void add_negatives(Vector& sum, const Tile& tile, int example, bool exists) {
    for_each_passing<NEGATIVES>(
        [&](int j) { return exists && fabsf(tile.pulls[example][j]) > (FASTTEXT ? SMALLEST_PUSH : 0); },
        [&](int j) { add_tile_vector(sum, tile.pulls[example][j], tile, FIRST_NEGATIVE + j); });
}

#if OBJECTIVE
// fastText scores each feature of the right side as an answer of its own. Leaves the example's gradient in the
// place of that side's vector, with its energy.
__device__ inline Outcome take_loss(const Sampler& sampler, const Weights& weights, const Rule& rule, Tile& tile,
                                    float rate, int example, bool exists, bool usable) {
    const Scores scores = {tile.pulls[example], usable};
    const float left_square = tile.energies[example] * DIM;
    const Bag bag = usable ? tile.bags[TILE + example] : Bag{};
    const auto for_each_answer = [&](auto visit) {
        for_each_feature(sampler, bag, 0, false, [&](Entry mine, int) {
            for (u32 pending = team_ballot(mine.row >= 0); __any_sync(WHOLE_WARP, pending);)
                visit(take_entry(mine, pending).row);
        });
    };
    const auto for_each_answer_score = [&](auto visit) {
        __syncwarp();
        for_each_answer([&](int row) {
            if (row >= 0 && team_lane() == 0) visit(scores.values[row - sampler.lexicon.first_output]);
        });
        __syncwarp();
    };
    Vector gradient;
    float loss = 0;
    int answers = 0;
    if (LOSS == NEGATIVE_SAMPLING) {
        const Vector left = tile_vector(tile, example);
        for_each_answer([&](int row) {
            Vector answer;
            if (row >= 0)
                answer = read_vector([&](int chunk) { return read_chunk(weights, weights.rhs_offset + row, chunk); });
            const float pull = -sigmoid(-left.dot(answer));
            if (row < 0) return;
            for_my_chunks([&](int slot, int) { add_scaled(gradient.chunks[slot], pull, answer.chunks[slot]); });
            if (team_lane() == 0) tile.own_pulls[example][answers] = pull;
            loss += logistic_loss(pull), ++answers;
        });
        loss += sampled_negatives(scores, rule.negatives_per_answer * answers, rule.repeats * rate * left_square / 2);
    } else {
        for_each_answer([&](int row) { answers += row >= 0; });
        if (LOSS == FULL_SOFTMAX) loss = full_softmax(scores, for_each_answer_score);
        if (LOSS == ONE_VS_ALL) loss = one_vs_all(scores, for_each_answer_score);
    }
    __syncwarp();
    add_negatives(gradient, tile, example, usable);
    const float square = gradient.dot(gradient);
    float error = 0;
    scores.for_each([&](float pull) { error += fabsf(pull); });
    error = team_sum(error);
    if (exists)
        for_my_chunks([&](int slot, int chunk) { tile.vectors[TILE + example][chunk] = gradient.chunks[slot]; });
    if (exists && team_lane() == 0) {
        if (OBJECTIVE == int(SKIPGRAM)) tile.shares[example] *= in_turn(rate * square / (error + answers), answers);
        // An example that is wrong about many outputs alike has a long gradient, but no more curvature for it.
        tile.energies[TILE + example] = square / fmaxf(1, error / max(1, 2 * answers)) * (1.f / DIM);
    }
    return {loss + 0 * (square + left_square), float(usable)};
}
#else
__device__ inline Outcome take_loss(const Sampler&, const Weights&, const Rule& rule, Tile& tile, float, int example,
                                    bool, bool usable) {
    const float answer = tile_vector(tile, example).dot(tile_vector(tile, TILE + example));
    const Scores scores = {tile.pulls[example], usable};
    const Outcome outcome =
        LOSS == SAMPLED_SOFTMAX ? softmax(answer, scores) : hinge(answer, scores, rule.margin, rule.max_violators);
    return {outcome.loss + 0 * answer, outcome.answer_pull};  // A NaN violates no margin, but must show.
}
#endif

// Turns scores into coefficients. Returns this warp's share of the tile's loss, in its first lane.
__device__ inline float differentiate(const Sampler& sampler, const Weights& weights, const Rule& rule, Tile& tile,
                                      float rate) {
    float loss = 0;
    for_each_by_team(team_index(), TILE, [&](int example, bool exists) {
        const bool usable =
            exists && tile.bags[example].size && tile.bags[TILE + example].size && tile.weights[example] != 0;
        const Outcome outcome = take_loss(sampler, weights, rule, tile, rate, example, exists, usable);
        if (!exists || team_lane()) return;
        tile.answer_pulls[example] = outcome.answer_pull;
        if (usable) loss += tile.weights[example] * outcome.loss;
    });
    for (int step = 16; step >= LANES; step /= 2) loss += __shfl_xor_sync(WHOLE_WARP, loss, step);
    return loss;
}

// What a bag's features move against.
struct Direction {
    Vector vector;
    float factor = 0;  // 0 if they stay.
    float energy = 0;  // What Adagrad adds to their sums. For fastText, how far a whole step moves scores, over DIM.
};

__device__ inline Direction left_direction(const Tile& tile, int example, bool exists) {
    const float answer_pull = exists ? tile.answer_pulls[example] : 0;
    if (!__any_sync(WHOLE_WARP, answer_pull != 0)) return {};
#if OBJECTIVE
    const float factor = answer_pull * tile.weights[example] * tile.shares[example];
    return {tile_vector(tile, TILE + example), factor, tile.energies[TILE + example]};
#else
    Vector gradient;
    add_tile_vector(gradient, answer_pull, tile, TILE + example);
    add_negatives(gradient, tile, example, answer_pull != 0);
    return {gradient, answer_pull != 0 ? tile.weights[example] : 0, ADAGRAD ? gradient.dot(gradient) * (1.f / DIM) : 0};
#endif
}

__device__ inline Direction right_direction(const Tile& tile, int example, bool exists) {
    const float factor = exists && !EVERY_OUTPUT ? tile.weights[example] * tile.answer_pulls[example] : 0;
    return {tile_vector(tile, example), factor, tile.energies[example]};
}

// All pushes on a negative as one, or in the serial mode those of a single example.
__device__ inline Direction negative_direction(const Tile& tile, int j, bool exists, int only, float rate) {
    Direction direction;
    float sum = 0;
    int count = 0;
    const auto pushes = [&](int example) {
        return exists && (!SERIAL || example == only) && tile.answer_pulls[example] != 0 &&
               rate * fabsf(tile.pulls[example][j]) > SMALLEST_PUSH;
    };
    for_each_passing<TILE>(pushes, [&](int example) {
        const float push = tile.weights[example] * tile.pulls[example][j];
        add_tile_vector(direction.vector, push, tile, example);
        direction.energy += (FASTTEXT ? fabsf(push) : 1) * tile.energies[example];
        direction.factor = 1, sum += push, ++count;
    });
    if (LOSS == NEGATIVE_SAMPLING)
        direction.factor *= in_turn(rate * direction.vector.dot(direction.vector) / sum, count);
    return direction;
}

__device__ inline void step_bag(const Sampler& sampler, const Weights& weights, const Rule& rule, const Tile& tile,
                                int index, const Direction& direction, float rate, u32* touched_count) {
    if (!__any_sync(WHOLE_WARP, direction.factor != 0)) return;
    const Bag bag = direction.factor != 0 ? tile.bags[index] : Bag{};
    const int side = index >= TILE;
    const i64 first_row = side ? weights.rhs_offset : 0;
    int answers = 0;
    for_each_feature(sampler, bag, side ? rule.drop_rhs : rule.drop_lhs, !side, [&](Entry entry, int place) {
#if OBJECTIVE
        const u32 kept = team_ballot(entry.row >= 0);
        if (entry.row >= 0 && side && index < FIRST_NEGATIVE)
            entry.factor = tile.own_pulls[index - TILE][answers + votes_before_me(kept)];
        answers += __popc(kept);
#endif
        const i64 row = first_row + max(entry.row, 0);
        const float2 traffic = __ldg(&row_state(weights, row).traffic);
        const float stands_for = fmaxf(1, traffic.y * rule.width_share);
        float crowd = traffic.x * rule.width_share;
        // Atomics on one address queue up, so the hottest rows get a random sample of their updates.
        if (feature_bits(~bag.dropout_key, place) * 0x1p-32f * stands_for > 1) entry = {};
        if (DETERMINISTIC && entry.row >= 0) mark_touched(weights, row, touched_count);
        entry.factor *= -rate * direction.factor;
        if (FASTTEXT && crowd > 0 && entry.row >= 0) {
            const float moved = fabsf(entry.factor) * direction.energy * DIM;
            const float share = stands_for / (2 * crowd + FEWEST_REMEMBERED);
            crowd *= remember(weights, row, side, moved, share) * (1 / SCORE_BUDGET);
        }
        entry.factor *= __fdividef(stands_for, fmaxf(1, crowd));
        if (ADAGRAD) entry.factor *= adagrad_factor(weights, row, side, direction.energy * stands_for, entry.row >= 0);
        scatter(weights, first_row, entry, direction.vector);
    });
}

__device__ inline void update(const Sampler& sampler, const Weights& weights, const Rule& rule, const Tile& tile,
                              float rate, u32* touched_count) {
    const auto step = [&](int index, const Direction& direction) {
        step_bag(sampler, weights, rule, tile, index, direction, rate, touched_count);
    };
    if (SERIAL) {  // One team, in StarSpace's order.
        if (threadIdx.x >= 32) return;
        const bool mine = team_index() == 0;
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
    constexpr int SIDE = (TILE * LANES + 31) / 32 * 32 / LANES;
    for_each_claimed<2 * SIDE + NEGATIVES>(claimed_to_update, [&](int task, bool exists) {
        const int example = min(task % SIDE, TILE - 1), j = task - 2 * SIDE;
        const Direction direction = task < SIDE ? left_direction(tile, example, task < TILE)
                                    : j < 0     ? right_direction(tile, example, task - SIDE < TILE)
                                                : negative_direction(tile, j, exists, 0, rate);
        step(task < SIDE ? example : j < 0 ? TILE + example : FIRST_NEGATIVE + j, direction);
    });
}
