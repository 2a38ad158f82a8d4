// How a bag meets the table, in both steps: its rows are summed, and in the end they are updated.
//
// A subwarp (subwarp.cuh) owns the bag, and a thread one of its features at a time. Blocks own nothing here.
#pragma once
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
    float regularization;
    float relation_weight;
    bool learns;
    float concurrency_share;
    int tiles_at_once;
};

constexpr bool FASTTEXT = OBJECTIVE != int(STARSPACE);
constexpr bool WINDOWS = OBJECTIVE >= int(SKIPGRAM);
constexpr bool EVERY_OUTPUT = LOSS == FULL_SOFTMAX || LOSS == ONE_VS_ALL;
constexpr bool PATHS = LOSS == HIERARCHICAL_SOFTMAX;
// An example needs an input and an answer. To one-vs-all, a text without one is a negative for every label.
constexpr bool NEEDS_NO_ANSWER = OBJECTIVE == int(SUPERVISED) && LOSS == ONE_VS_ALL;
constexpr float SMALLEST_NORM = 1.f / (1 << 23);
constexpr float NO_CAP = 3e38f;
constexpr float FEWEST_REMEMBERED = 16;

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
        Entry entry = {row, WEIGHTED && corpus.weights ? __ldg(corpus.weights + position) : 1.f};
        if (LOSS == MASKED_SOFTMAX && place >= bag.first_size)
            entry.factor *= recency_weight(sampler.recency, bag.size - place);
        return entry;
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

// A bag's rows, summed.
struct Pool {
    Vector sum;
    int size = 0;
    u32 fingerprint = 0;
};

// Without `is_summed`, the features are only counted.
__device__ inline Pool pool(const Sampler& sampler, const Weights& weights, const Rule& rule, const Bag& bag,
                            bool is_left, bool is_summed) {
    constexpr bool COUNTED = DROPOUT || SUBWORDS || WINDOWS || PATHS;
    const i64 first_row = is_left ? 0 : weights.rhs_offset;
    Pool pool;
    for_each_feature(sampler, bag, is_left ? rule.drop_lhs : rule.drop_rhs, is_left, [&](Entry entry, int place) {
        // Under dot, a row that awaits its cap would lengthen the next steps, and those the next rows.
        accumulate<ROWS_IN_FLIGHT, !COSINE && !FASTTEXT && !LISTS_ROWS>(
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

// What turns a bag's sum into its vector.
__device__ inline float pooling_factor(const Rule& rule, float square, int size) {
    return COSINE ? unit_factor(square) : __powf(max(size, 1), -rule.length_power);
}

// The factor on an input's gradient. `error` is the L1 norm of its score gradients.
__device__ inline float gradient_limit(float square, float error, int answers, float rate) {
    answers = max(1, answers);
    const float of_window = OBJECTIVE == int(SKIPGRAM) ? in_turn(rate * square / (error + answers), answers) : 1;
    return LOSS == ONE_VS_ALL ? of_window * clipping(error, answers) : of_window;
}

// An example that is wrong about many outputs alike has a long gradient, but no more curvature for it.
__device__ inline float gradient_mean_square(float square, float error, int answers) {
    return square / fmaxf(1, error / (2 * max(1, answers))) * (1.f / DIM);
}

// What a bag's rows are stepped against.
struct Direction {
    Vector vector;
    float factor = 0;       // 0 if they stay.
    float mean_square = 0;  // Adagrad sums it. For fastText, how far a whole step moves scores, over DIM.
};

// Steps the rows of a bag on a `side`: 0 is the left. reweigh(entry) may change the factor of each lane's feature.
template <class Reweigh>
__device__ inline void step_rows(const Sampler& sampler, const Weights& weights, const Rule& rule, const Bag& bag,
                                 int side, const Direction& direction, float rate, u32* touched_count,
                                 Reweigh reweigh) {
    const i64 first_row = side ? weights.rhs_offset : 0;
    for_each_feature(sampler, bag, side ? rule.drop_rhs : rule.drop_lhs, !side, [&](Entry entry, int place) {
        reweigh(entry);
        const i64 row = first_row + max(entry.row, 0);
        const float2 traffic = __ldg(&row_state(weights, row).traffic);
        const float stands_for = fmaxf(1, traffic.y * rule.concurrency_share);
        float crowding = traffic.x * rule.concurrency_share;
        // Atomics on one address queue up, so the hottest rows get a random sample of their updates.
        if (feature_bits(~bag.dropout_key, place) * 0x1p-32f * stands_for > 1) entry = {};
        if (LISTS_ROWS && entry.row >= 0) mark_touched(weights, row, touched_count);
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
