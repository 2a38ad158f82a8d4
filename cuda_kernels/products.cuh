// For each query, the sum of all keys, each times the exponential or the sigmoid of its score against the query.
//
// With examples as queries and outputs as keys, that is the gradient of the examples. With the roles swapped it is the
// gradient of the outputs. Scores go from one matrix product to the next in registers, and never reach memory.
//
// A warp owns 16 queries and one panel of their sums' columns. A block owns some warps' queries and one split of the
// keys, which its warps read together. A thread owns the elements that halves.cuh gives it.
#pragma once
#include "halves.cuh"
#include "losses.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int QUERIES_PER_WARP = 16, FRAGMENT = 32;
constexpr int STEPS = (CHUNKS + 3) / 4;  // Of 16 dimensions.
// A key brings a number of its own, which is summed like its components, in the column after them.
constexpr int RIDER = 4 * CHUNKS;
constexpr int STRIPS = RIDER / 8 + 1;  // Of 8 columns.
constexpr int COLUMNS = 8 * STRIPS;
constexpr int PANELS = (STRIPS + MOST_STRIPS - 1) / MOST_STRIPS, STRIPS_PER_PANEL = (STRIPS + PANELS - 1) / PANELS;
constexpr int HELD_STEPS = STEPS <= 19 ? STEPS : 0;  // Up to dim 304, the queries stay in registers.
constexpr float LOG2_E = 1.44269504f;
// A half ends at 2^16, and loses digits below 2^-14. So a query's weights are scaled to make the largest about 2^6,
// and are scaled anew only when one passes 2^15.
constexpr float USUAL_EXPONENT = 6, LARGEST_EXPONENT = 15;

// FRAGMENT vectors as halves, twice, in the order in which the lanes need them. Unused places hold 0.
struct Fragment {
    uint4 by_row[2][STEPS][32];    // For 16 vectors and a step: a chunk of vector g, then of vector g + 8.
    uint4 by_column[STRIPS][32];   // For a strip: column g of vectors 2t and 2t + 1 in each eight.
    float2 offsets[FRAGMENT / 2];  // What is taken from the exponent of a key's weights.
};
static_assert(sizeof(Fragment) == FRAGMENT_BYTES, "the host and the kernel disagree on a fragment");

__device__ inline void put_in_fragment(Fragment* fragments, int number, const Vector& vector, float factor,
                                       float rider) {
    Fragment& own = fragments[number / FRAGMENT];
    const int place = number % FRAGMENT;
    const auto put = [&](int column, u32 half) {
        uint4& holder = own.by_column[column / 8][column % 8 * 4 + place % 8 / 2];
        reinterpret_cast<unsigned short*>(&holder)[place / 8 * 2 + place % 2] = half;
    };
    for_my_chunks([&](int slot, int chunk) {
        const float4 value = factor * vector.chunks[slot];
        const u32 xy = halves(value.x, value.y), zw = halves(value.z, value.w);
        uint4& holder = own.by_row[place / 16][chunk / 4][place % 8 * 4 + chunk % 4];
        reinterpret_cast<uint2*>(&holder)[place % 16 / 8] = {xy, zw};
        put(4 * chunk, xy), put(4 * chunk + 1, xy >> 16), put(4 * chunk + 2, zw), put(4 * chunk + 3, zw >> 16);
    });
    if (subwarp_lane() == 0) put(RIDER, halves(rider, 0));
}

__device__ inline float& offset_of(Fragment* fragments, int number) {
    return reinterpret_cast<float*>(fragments[number / FRAGMENT].offsets)[number % FRAGMENT];
}

// How the work is shared out. Where queries are too few to occupy every block, the keys are split too.
struct Division {
    int queries, keys, warps, fragments, splits, groups;

    __device__ Division(int queries, int keys) : queries(queries), keys(keys) {
        const int blocks = gridDim.x;
        warps = (queries + QUERIES_PER_WARP - 1) / QUERIES_PER_WARP, fragments = (keys + FRAGMENT - 1) / FRAGMENT;
        const int fewest = (warps + WARPS - 1) / WARPS * PANELS;
        splits = max(1, min(blocks / fewest, fragments / 2));
        const int rounds = (fewest * splits + blocks - 1) / blocks;
        groups = min(warps, rounds * blocks / (splits * PANELS));
    }
};

// A lane's part of the results for its two queries. The true sums are 2^exponent times these.
struct Sums {
    float4 strips[STRIPS_PER_PANEL] = {};
    float exponents[2] = {-1e30f, -1e30f};
    float losses[2] = {};  // In one-vs-all, as if no key were an answer, in bits.
};

struct Queries {
    const uint4* source;
    uint4 held[HELD_STEPS + 1];

    __device__ uint4 load(int step) const {
        const uint4 rows = source[32 * step];
        return {rows.x, rows.z, rows.y, rows.w};
    }

    __device__ Queries(const Fragment* fragments, int warp)
        : source(fragments[warp / 2].by_row[warp % 2][0] + warp_lane()) {
#pragma unroll
        for (int step = 0; step < HELD_STEPS; ++step) held[step] = load(step);
    }
};

// scores[i] is for keys 8i + 2t and 8i + 2t + 1.
__device__ inline void score_fragment(float4 (&scores)[4], const Queries& queries, const Fragment& keys) {
#pragma unroll(HELD_STEPS ? STEPS : 8)
    for (int step = 0; step < STEPS; ++step) {
        const uint4 rows = HELD_STEPS ? queries.held[step] : queries.load(step);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const uint4 columns = keys.by_row[half][step][warp_lane()];
            multiply(scores[2 * half], rows, {columns.x, columns.y});
            multiply(scores[2 * half + 1], rows, {columns.z, columns.w});
        }
    }
}

// Replaces each score with the binary logarithm of its weight. Only the first `count` keys exist.
__device__ inline void take_exponents(float4 (&scores)[4], Sums& sums, const Fragment& keys, int count,
                                      float inverse_temperature) {
    const auto exponent = [&](float score, float offset, float& loss) {
        score *= inverse_temperature * LOG2_E;
        if (LOSS != ONE_VS_ALL) return score - offset;
        const float bend = __log2f(1 + power_of_two(-fabsf(score)));
        if (offset == 0) loss += fminf(fmaxf(score, 0) + bend, -log2f(LEAST_CHANCE));
        return fminf(score, 0) - bend - offset;
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const int pair = 4 * i + warp_lane() % 4;
        float2 offsets = keys.offsets[pair];
        if (2 * pair >= count) offsets.x = -IGNORED;
        if (2 * pair + 1 >= count) offsets.y = -IGNORED;
        float4& own = scores[i];
        own = {exponent(own.x, offsets.x, sums.losses[0]), exponent(own.y, offsets.y, sums.losses[0]),
               exponent(own.z, offsets.x, sums.losses[1]), exponent(own.w, offsets.y, sums.losses[1])};
    }
}

__device__ inline void keep_in_range(Sums& sums, const float4 (&exponents)[4]) {
    float highest[2] = {IGNORED, IGNORED}, factors[2];
#pragma unroll
    for (const float4& each : exponents) {
        highest[0] = fmaxf(highest[0], fmaxf(each.x, each.y));
        highest[1] = fmaxf(highest[1], fmaxf(each.z, each.w));
    }
    if (!__any_sync(WHOLE_WARP,
                    fmaxf(highest[0] - sums.exponents[0], highest[1] - sums.exponents[1]) > LARGEST_EXPONENT))
        return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
        for (int step = 1; step < 4; step *= 2)
            highest[row] = fmaxf(highest[row], __shfl_xor_sync(WHOLE_WARP, highest[row], step));
        const float exponent = fmaxf(sums.exponents[row], highest[row] - USUAL_EXPONENT);
        factors[row] = power_of_two(sums.exponents[row] - exponent);
        sums.exponents[row] = exponent;
    }
#pragma unroll
    for (float4& each : sums.strips)
        each = {each.x * factors[0], each.y * factors[0], each.z * factors[1], each.w * factors[1]};
}

__device__ inline void add_fragment(Sums& sums, const Queries& queries, const Fragment& keys, int count, int panel,
                                    float inverse_temperature) {
    float4 scores[4] = {};
    score_fragment(scores, queries, keys);
    take_exponents(scores, sums, keys, count, inverse_temperature);
    keep_in_range(sums, scores);
    const auto weights = [&](float even, float odd, int row) {
        return halves(power_of_two(even - sums.exponents[row]), power_of_two(odd - sums.exponents[row]));
    };
    const auto sixteen = [&](float4 a, float4 b) {
        return uint4{weights(a.x, a.y, 0), weights(a.z, a.w, 1), weights(b.x, b.y, 0), weights(b.z, b.w, 1)};
    };
    const uint4 first = sixteen(scores[0], scores[1]), second = sixteen(scores[2], scores[3]);
#pragma unroll
    for (int i = 0; i < STRIPS_PER_PANEL; ++i) {
        const uint4 columns = keys.by_column[min(panel * STRIPS_PER_PANEL + i, STRIPS - 1)][warp_lane()];
        multiply(sums.strips[i], first, {columns.x, columns.y});
        multiply(sums.strips[i], second, {columns.z, columns.w});
    }
}

// Calls visit(fragment, its number) for fragments [first, stop). The block copies them to `stages`, which is shared
// memory, STAGED_FRAGMENTS at a time. With two STAGES it fills one while it reads the other, and with none it reads
// global memory.
template <class Visit>
__device__ inline void for_each_fragment(const Fragment* fragments, int first, int stop, Fragment* stages,
                                         Visit visit) {
    const auto fill = [&](int stage, int start) {
        uint4* target = reinterpret_cast<uint4*>(stages + stage * STAGED_FRAGMENTS);
        for (int i = threadIdx.x; i < min(STAGED_FRAGMENTS, stop - start) * (FRAGMENT_BYTES / 16); i += THREADS)
            start_copy(target + i, reinterpret_cast<const uint4*>(fragments + start) + i);
    };
    if (STAGES == 2) fill(0, first);
    for (int start = first, stage = 0; start < stop; start += STAGED_FRAGMENTS, stage ^= STAGES == 2) {
        if (STAGES == 1) __syncthreads(), fill(0, start);
        finish_copies();
        __syncthreads();
        if (STAGES == 2) fill(!stage, start + STAGED_FRAGMENTS);
        const Fragment* batch = STAGES ? stages + stage * STAGED_FRAGMENTS : fragments + start;
#pragma unroll 1
        for (int i = 0; i < min(STAGED_FRAGMENTS, stop - start); ++i) visit(batch[i], start + i);
    }
    __syncthreads();
}

// What one split of the keys gave for two neighbouring columns of a query.
struct Result {
    int split, query, column;
    float2 sums;
    float exponent, loss;
};

template <class Emit>
__device__ inline void sum_keys(const Fragment* all_queries, const Fragment* keys, const Division& division,
                                float inverse_temperature, Fragment* stages, Emit emit) {
    const auto share = [](int count, int part, int parts) { return int(i64(count) * part / parts); };
    for (int task = blockIdx.x; task < division.groups * division.splits * PANELS; task += gridDim.x) {
        const int panel = task % PANELS, group = task / PANELS % division.groups;
        const int split = task / PANELS / division.groups;
        const int warp = share(division.warps, group, division.groups) + threadIdx.x / 32;
        const bool has_queries = warp < share(division.warps, group + 1, division.groups);
        const Queries queries(all_queries, has_queries ? warp : 0);
        Sums sums;
        const int first = share(division.fragments, split, division.splits);
        const int stop = share(division.fragments, split + 1, division.splits);
        for_each_fragment(keys, first, stop, stages, [&](const Fragment& fragment, int number) {
            if (has_queries)
                add_fragment(sums, queries, fragment, division.keys - number * FRAGMENT, panel, inverse_temperature);
        });
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            const int query = warp * QUERIES_PER_WARP + warp_lane() / 4 + 8 * row;
            float loss = sums.losses[row];
            for (int step = 1; step < 4; step *= 2) loss += __shfl_xor_sync(WHOLE_WARP, loss, step);
#pragma unroll
            for (int i = 0; i < STRIPS_PER_PANEL; ++i) {
                const int column = 8 * (panel * STRIPS_PER_PANEL + i) + warp_lane() % 4 * 2;
                const float4 both = sums.strips[i];
                if (has_queries && query < division.queries && column < COLUMNS)
                    emit(Result{split, query, column, row ? float2{both.z, both.w} : float2{both.x, both.y},
                                sums.exponents[row], loss});
            }
        }
    }
}
