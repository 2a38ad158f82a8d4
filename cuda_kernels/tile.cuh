// How a tile meets the table: its bags are drawn and projected, and in the end their rows are updated.
//
// A block owns the tile. A thread owns one draw while sampling. A subwarp (subwarp.cuh) owns one bag while projecting
// and updating, or one of the PORTIONS into which a long left side is cut.
#pragma once
#include "losses.cuh"
#include "sampler.cuh"
#include "waves.cuh"

struct Rule {
    float length_power;
    float margin;
    float inverse_temperature;
    float negatives_per_answer;
    float repeats;
    int max_violators;
    float max_norm;
    u32 drop_lhs;
    u32 drop_rhs;
    double start_rate;
    double rate_drop;
    bool learns;
    float concurrency_share;
    int tiles_at_once;
};

constexpr bool FASTTEXT = OBJECTIVE != int(STARSPACE);
constexpr bool WINDOWS = OBJECTIVE >= int(SKIPGRAM);
constexpr bool EVERY_OUTPUT = LOSS == FULL_SOFTMAX || LOSS == ONE_VS_ALL;
constexpr bool PATHS = LOSS == HIERARCHICAL_SOFTMAX;
constexpr int BAGS = 2 * TILE + NEGATIVES;  // Left sides, right sides, negatives.
constexpr int FIRST_NEGATIVE = 2 * TILE;
constexpr float SMALLEST_NORM = 1.f / (1 << 23);
constexpr float NO_CAP = 3e38f;
constexpr float SMALLEST_SCORE_GRAD = 1e-8f;
constexpr float FEWEST_REMEMBERED = 16;

static_assert(PORTIONS == 1 || !(SUBWORDS || WINDOWS), "these draw by a word's place in the whole bag");

#if BF16
// Four numbers as bfloat16, for a card whose shared memory is too small for the tile otherwise.
struct __align__(8) Chunk {
    u32 xy, zw;

    __device__ static u32 rounded(float value) { return __float_as_uint(value) + (value == value ? 0x8000 : 0) >> 16; }

    __device__ void operator=(float4 value) {
        *this = Chunk{rounded(value.x) | rounded(value.y) << 16, rounded(value.z) | rounded(value.w) << 16};
    }

    __device__ operator float4() const {
        const Chunk both = *this;
        return {__int_as_float(both.xy << 16), __int_as_float(both.xy & 0xFFFF0000), __int_as_float(both.zw << 16),
                __int_as_float(both.zw & 0xFFFF0000)};
    }
};
#else
using Chunk = float4;
#endif

// In shared memory if it fits, otherwise in global memory. Odd pitches spread rows over the banks.
struct Tile {
    Chunk vectors[BAGS][CHUNKS | 1];
#if PORTIONS > 1
    float4 portions[TILE * PORTIONS][CHUNKS | 1];  // Their sums,
    int portion_sizes[TILE * PORTIONS];            // and how many features went into each.
#endif
    Bag bags[BAGS];                          // Size 0 once dropout has left nothing.
    u32 fingerprints[BAGS];                  // Equal for equal bags.
    float mean_squares[BAGS];                // Each vector's squared length divided by DIM.
    float score_grads[TILE][NEGATIVES | 1];  // Scores, and then their gradients.
    float answer_grads[TILE];
    float weights[TILE];
#if OBJECTIVE
    float shares[TILE];              // The part of its gradient that each feature of a left side takes.
    float own_grads[TILE][ANSWERS];  // Score gradients of its sampled answers, or of the nodes above them.
#endif
};
static_assert(sizeof(Tile) <= TILE_BYTES, "the host reserves too little for a tile");

// How many bags beyond the first SUBWARPS have been claimed in each phase. `sample` clears both.
__shared__ int claimed_to_project, claimed_to_update;

// Calls visit(entry, place) for a bag's features, one per lane. A dropped feature is an empty entry. An answer
// that stands for a path gives its nodes, with the factor -1 for a turn to the left.
template <class Visit>
__device__ inline void for_each_feature(const Sampler& sampler, const Bag& bag, u32 drop_below, bool is_left,
                                        Visit visit) {
    const Corpus& corpus = sampler.corpus;
    const Lexicon& lexicon = sampler.lexicon;
    const auto feature = [&](int place) {
        if (place >= bag.size || (DROPOUT && feature_bits(bag.dropout_key, place) < drop_below)) return Entry{};
        const i64 position = bag.position(place);
        if ((FASTTEXT || CORRECTED) && position < 0) return Entry{int(-1 - position), 1.f};
        const int row = __ldg(corpus.tokens + position);
        if (WINDOWS && !is_sampled(lexicon, row, bag.dropout_key, position)) return Entry{};
        return Entry{row, WEIGHTED && corpus.weights ? __ldg(corpus.weights + position) : 1.f};
    };
    Entry next = feature(subwarp_lane());
    for (int first = 0, listed = 0; __any_sync(WHOLE_WARP, first < bag.size); first += LANES) {
        const Entry entry = next;
        next = feature(first + LANES + subwarp_lane());
        const bool spells = SUBWORDS && (is_left || !FASTTEXT), climbs = PATHS && !is_left;
        if (!(SUBWORDS || PATHS) || !__any_sync(WHOLE_WARP, spells || climbs)) {
            visit(entry, first + subwarp_lane());
            continue;
        }
        // The lanes have a word each. They now share out the rows of one word after the other.
        for (u32 pending = subwarp_ballot(entry.row >= 0); __any_sync(WHOLE_WARP, pending);) {
            const Entry word = take_entry(entry, pending);
            const bool expands = word.row >= 0 && (climbs || (spells && word.row < lexicon.expanded));
            const i64* starts = climbs ? lexicon.path_starts - lexicon.first_output : lexicon.subword_starts;
            const int* rows = climbs ? lexicon.paths : lexicon.subwords;
            const i64 start = expands ? __ldg(starts + word.row) : 0;
            const int count = expands ? __ldg(starts + word.row + 1) - start : word.row >= 0;
            for (int i = subwarp_lane(); __any_sync(WHOLE_WARP, i < count); i += LANES) {
                const int row = i < count && expands ? __ldg(rows + start + i) : word.row;
                const Entry listed_row = PATHS && row < 0 ? Entry{-1 - row, -1.f} : Entry{row, word.factor};
                visit(i < count ? listed_row : Entry{}, listed + i);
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

// A bag's rows, summed.
struct Pool {
    Vector sum;
    int size = 0;
    u32 fingerprint = 0;
};

// `bag` is the tile's bag number `index`, or a portion of it.
__device__ inline Pool pool(const Sampler& sampler, const Weights& weights, const Rule& rule, const Bag& bag,
                            int index) {
    constexpr bool COUNTED = DROPOUT || SUBWORDS || WINDOWS || PATHS;
    const bool is_left = index < TILE, is_summed = !FASTTEXT || is_left || index >= FIRST_NEGATIVE;
    const i64 first_row = is_left ? 0 : weights.rhs_offset;
    Pool pool;
    for_each_feature(sampler, bag, is_left ? rule.drop_lhs : rule.drop_rhs, is_left, [&](Entry entry, int place) {
        // Under dot, a row that awaits its cap would lengthen the next steps, and those the next rows.
        accumulate<ROWS_IN_FLIGHT, !COSINE && !FASTTEXT && !DETERMINISTIC>(
            pool.sum, is_summed ? entry : Entry{}, first_row ? NO_CAP : rule.max_norm,
            [&](int row, int chunk) { return read_chunk(weights, first_row + row, chunk); });
        const u32 kept = COUNTED ? subwarp_ballot(entry.row >= 0) : 0;
        if (COUNTED) place = pool.size + votes_before_me(kept);
        pool.size += __popc(kept);
        if (entry.row >= 0)
            pool.fingerprint += feature_bits(entry.row + 0x2C1B3C6Du * __float_as_uint(entry.factor), place);
    });
    if (!COUNTED) pool.size = bag.size;
    pool.fingerprint = subwarp_sum(pool.fingerprint);
    return pool;
}

__device__ inline float unit_factor(float square) {
    return inverse_length(fmaxf(square, SMALLEST_NORM * SMALLEST_NORM));
}

__device__ inline void put_in_tile(const Pool& pool, const Rule& rule, Tile& tile, int index, bool exists) {
    const float square = pool.sum.dot(pool.sum);
    const float factor = COSINE ? unit_factor(square) : __powf(max(pool.size, 1), -rule.length_power);
    if (!exists) return;
    for_my_chunks([&](int slot, int chunk) { tile.vectors[index][chunk] = factor * pool.sum.chunks[slot]; });
    if (subwarp_lane()) return;
    if (pool.size == 0) tile.bags[index].size = 0;
    tile.fingerprints[index] = pool.fingerprint;
    tile.mean_squares[index] = square * factor * factor * (1.f / DIM);
#if OBJECTIVE
    if (index < TILE) tile.shares[index] = OBJECTIVE == SUPERVISED ? factor : 1;
#endif
}

__device__ inline void project(const Sampler& sampler, const Weights& weights, const Rule& rule, Tile& tile) {
    constexpr int LEFT = TILE * PORTIONS;
    for_each_claimed<LEFT + BAGS - TILE>(claimed_to_project, [&](int task, bool exists) {
        const int index = task < LEFT ? task / PORTIONS : task - LEFT + TILE;
        const Bag bag = exists ? tile.bags[index] : Bag{};
        const Pool own =
            pool(sampler, weights, rule, task < LEFT ? bag.portion(task % PORTIONS, PORTIONS) : bag, index);
        put_in_tile(own, rule, tile, index, exists && (PORTIONS == 1 || task >= LEFT));
#if PORTIONS > 1
        if (!exists || task >= LEFT) return;
        for_my_chunks([&](int slot, int chunk) { tile.portions[task][chunk] = own.sum.chunks[slot]; });
        if (subwarp_lane() == 0) tile.portion_sizes[task] = own.size;
#endif
    });
#if PORTIONS > 1
    __syncthreads();
    for_each_by_subwarp(subwarp_index(), TILE, [&](int example, bool exists) {
        Pool whole;
        for (int task = example * PORTIONS; task < (example + 1) * PORTIONS; ++task) {
            for_my_chunks(
                [&](int slot, int chunk) { add_scaled(whole.sum.chunks[slot], 1, tile.portions[task][chunk]); });
            whole.size += tile.portion_sizes[task];
        }
        put_in_tile(whole, rule, tile, example, exists);
    });
#endif
}

__device__ inline Vector tile_vector(const Tile& tile, int index) {
    return read_vector([&](int chunk) -> float4 { return tile.vectors[index][chunk]; });
}

// Calls visit(entry, place), in every lane of the subwarp, for each feature of a right side.
template <class Visit>
__device__ inline void for_each_answer(const Sampler& sampler, const Bag& bag, Visit visit) {
    for_each_feature(sampler, bag, 0, false, [&](Entry mine, int place) {
        for (u32 pending = subwarp_ballot(mine.row >= 0); __any_sync(WHOLE_WARP, pending);) {
            const int lane = __ffs(pending) - 1;
            visit(take_entry(mine, pending), place - subwarp_lane() + lane);
        }
    });
}

// It needs an input and an answer. To a one-vs-all classifier, a text without one is a negative for every label.
__device__ inline bool is_usable(const Tile& tile, int example) {
    constexpr bool NEEDS_NO_ANSWER = OBJECTIVE == int(SUPERVISED) && LOSS == ONE_VS_ALL;
    return tile.bags[example].size && (NEEDS_NO_ANSWER || tile.bags[TILE + example].size);
}

// For a gradient that stands in the place of the example's right side. `error` is the L1 norm of its score gradients.
__device__ inline void finish_gradient(Tile& tile, int example, float square, float error, int answers, float rate) {
    answers = max(1, answers);
#if OBJECTIVE
    if (OBJECTIVE == int(SKIPGRAM)) tile.shares[example] *= in_turn(rate * square / (error + answers), answers);
    if (LOSS == ONE_VS_ALL) tile.shares[example] *= clipping(error, answers);
#endif
    // An example that is wrong about many outputs alike has a long gradient, but no more curvature for it.
    tile.mean_squares[TILE + example] = square / fmaxf(1, error / (2 * answers)) * (1.f / DIM);
}

__device__ inline float share_of(const Tile& tile, int example) {
#if OBJECTIVE
    return tile.shares[example];
#else
    return 1;
#endif
}

// What a bag's rows are stepped against.
struct Direction {
    Vector vector;
    float factor = 0;       // 0 if they stay.
    float mean_square = 0;  // Adagrad sums it. For fastText, how far a whole step moves scores, over DIM.
};

__device__ inline void step_bag(const Sampler& sampler, const Weights& weights, const Rule& rule, const Tile& tile,
                                int index, int portion, const Direction& direction, float rate, u32* touched_count) {
    if (!__any_sync(WHOLE_WARP, direction.factor != 0)) return;
    const int side = index >= TILE;
    const Bag whole = direction.factor != 0 ? tile.bags[index] : Bag{};
    const Bag bag = side ? whole : whole.portion(portion, PORTIONS);
    const i64 first_row = side ? weights.rhs_offset : 0;
    int answers = 0;
    for_each_feature(sampler, bag, side ? rule.drop_rhs : rule.drop_lhs, !side, [&](Entry entry, int place) {
#if OBJECTIVE
        const u32 kept = subwarp_ballot(entry.row >= 0);
        if (entry.row >= 0 && side && index < FIRST_NEGATIVE)
            entry.factor = tile.own_grads[index - TILE][answers + votes_before_me(kept)];
        answers += __popc(kept);
#endif
        const i64 row = first_row + max(entry.row, 0);
        const float2 traffic = __ldg(&row_state(weights, row).traffic);
        const float stands_for = fmaxf(1, traffic.y * rule.concurrency_share);
        float crowding = traffic.x * rule.concurrency_share;
        // Atomics on one address queue up, so the hottest rows get a random sample of their updates.
        if (feature_bits(~bag.dropout_key, place) * 0x1p-32f * stands_for > 1) entry = {};
        if (DETERMINISTIC && entry.row >= 0) mark_touched(weights, row, touched_count);
        entry.factor *= -rate * direction.factor;
        if (FASTTEXT && crowding > 0 && entry.row >= 0) {
            const float moved = fabsf(entry.factor) * direction.mean_square * DIM;
            const float share = stands_for / (2 * crowding + FEWEST_REMEMBERED);
            const float mean = remember(weights, row, side, moved, share);
            crowding = DETERMINISTIC ? 1 : crowding * (mean * (1 / SCORE_BUDGET));  // Waves have `joint_damping`.
        }
        entry.factor *= __fdividef(stands_for, fmaxf(1, crowding));
        if (ADAGRAD)
            entry.factor *= adagrad_factor(weights, row, side, direction.mean_square * stands_for, entry.row >= 0);
        scatter(weights, first_row, entry, direction.vector);
    });
}
