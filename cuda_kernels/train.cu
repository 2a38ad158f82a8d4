// Hogwild training with shared negatives. embedgpu/backends/cpu/step.py is the twin.
//
// A block owns one tile at a time: TILE examples and NEGATIVES negatives. It claims tiles until none is left.
// A team (team.cuh) owns one bag while projecting and updating, and one example while taking the loss.
// A thread owns one draw while sampling, and a patch of the score matrix while scoring.
// A warp is only a group of teams that move in step.
//
// The host defines the names in capitals; see embedgpu/backends/gpu/shape.py.
#include "losses.cuh"
#include "sampler.cuh"
#include "table.cuh"

struct Rule {
    float length_power;
    float margin;
    int max_violators;
    float max_norm;
    u32 drop_lhs;
    u32 drop_rhs;
    double start_rate;
    double rate_drop;
    bool learns;
};

constexpr int TEAMS = THREADS / LANES;
constexpr int BAGS = 2 * TILE + NEGATIVES;  // Left sides, right sides, negatives.
constexpr int FIRST_NEGATIVE = 2 * TILE;
constexpr float SMALLEST_NORM = 1.f / (1 << 23);
constexpr float NO_CAP = 3e38f;
constexpr float ADAGRAD_EPSILON = 1e-6f;
constexpr float SMALLEST_PUSH = 1e-8f;

// In shared memory if it fits, otherwise in global memory. Odd pitches spread rows over the banks.
struct Tile {
    float4 vectors[BAGS][CHUNKS | 1];
    Bag bags[BAGS];                    // Size 0 once dropout has left nothing.
    u32 fingerprints[BAGS];            // Equal for equal bags.
    float energies[BAGS];              // Each vector's squared length divided by DIM.
    float pulls[TILE][NEGATIVES | 1];  // Scores, and then coefficients.
    float answer_pulls[TILE];
    float weights[TILE];
};
static_assert(sizeof(Tile) <= TILE_BYTES, "the host reserves too little for a tile");

__device__ inline int team_index() { return threadIdx.x / LANES; }

// Calls visit(i, exists) for each i in [first, stop), one per team. Teams past the end come along with
// the last one, for the warp's sake, and must not write.
template <class Visit>
__device__ inline void for_each_by_team(int first, int stop, Visit visit) {
    for (int i = first + team_index(); __any_sync(WHOLE_WARP, i < stop); i += TEAMS) visit(min(i, stop - 1), i < stop);
}

// Calls visit(entry, place) for a bag's features, one per lane. A dropped feature is an empty entry.
template <class Visit>
__device__ inline void for_each_feature(const Corpus& corpus, const Bag& bag, u32 drop_below, Visit visit) {
    const auto feature = [&](int place) {
        if (place >= bag.size || (DROPOUT && feature_bits(bag.dropout_key, place) < drop_below)) return Entry{};
        const i64 position = bag.position(place);
        return Entry{__ldg(corpus.tokens + position),
                     WEIGHTED && corpus.weights ? __ldg(corpus.weights + position) : 1.f};
    };
    Entry next = feature(team_lane());
    for (int first = 0; __any_sync(WHOLE_WARP, first < bag.size); first += LANES) {
        const Entry entry = next;
        next = feature(first + LANES + team_lane());
        visit(entry, first + team_lane());
    }
}

__device__ inline void sample(const Sampler& sampler, const TilePlace& place, Tile& tile) {
    constexpr int EXAMPLE_THREADS = (TILE + 31) / 32 * 32;  // Negatives start in a warp of their own.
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

__device__ inline void project(const Corpus& corpus, const Weights& weights, const Rule& rule, Tile& tile) {
    for_each_by_team(0, BAGS, [&](int index, bool exists) {
        const Bag bag = exists ? tile.bags[index] : Bag{};
        const i64 first_row = index < TILE ? 0 : weights.rhs_offset;
        Vector sum;
        u32 fingerprint = 0;
        int size = 0;
        for_each_feature(corpus, bag, index < TILE ? rule.drop_lhs : rule.drop_rhs, [&](Entry entry, int place) {
            // Under dot, a row that awaits its cap would lengthen the next steps, and those the next rows.
            accumulate<ROWS_IN_FLIGHT, !COSINE>(
                sum, entry, first_row ? NO_CAP : rule.max_norm,
                [&](int row, int chunk) { return read_chunk(weights, first_row + row, chunk); });
            const u32 kept = DROPOUT ? team_ballot(entry.row >= 0) : 0;
            if (DROPOUT) place = size + votes_before_me(kept);
            size += __popc(kept);
            if (entry.row >= 0)
                fingerprint += feature_bits(entry.row + 0x2C1B3C6Du * __float_as_uint(entry.factor), place);
        });
        if (!DROPOUT) size = bag.size;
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
                const bool ignored = tile.bags[negative(x)].size == 0 ||
                                     tile.fingerprints[negative(x)] == tile.fingerprints[TILE + example(y)];
                tile.pulls[example(y)][negative(x) - FIRST_NEGATIVE] = ignored ? IGNORED : sums[y][x];
            }
    }
}

__device__ inline Vector tile_vector(const Tile& tile, int index) {
    return read_vector([&](int chunk) { return tile.vectors[index][chunk]; });
}

// Turns scores into coefficients. Returns this thread's share of the tile's loss.
__device__ inline float differentiate(const Rule& rule, Tile& tile) {
    float loss = 0;
    for_each_by_team(0, TILE, [&](int example, bool exists) {
        const bool usable =
            exists && tile.bags[example].size && tile.bags[TILE + example].size && tile.weights[example] != 0;
        const float answer = tile_vector(tile, example).dot(tile_vector(tile, TILE + example));
        const Scores scores = {tile.pulls[example], usable};
        const Outcome outcome =
            SOFTMAX ? softmax(answer, scores) : hinge(answer, scores, rule.margin, rule.max_violators);
        if (!exists || team_lane()) return;
        tile.answer_pulls[example] = outcome.answer_pull;
        // A NaN violates no margin, but must show.
        if (usable) loss += tile.weights[example] * outcome.loss + 0 * answer;
    });
    return loss;
}

// What a bag's features move against.
struct Direction {
    Vector vector;
    float factor = 0;  // 0 if they stay.
    float energy = 0;  // What Adagrad adds to their sums.
};

__device__ inline void add_tile_vector(Vector& sum, float factor, const Tile& tile, int index) {
    for_my_chunks([&](int slot, int chunk) { add_scaled(sum.chunks[slot], factor, tile.vectors[index][chunk]); });
}

__device__ inline Direction left_direction(const Tile& tile, int example, bool exists) {
    const float answer_pull = exists ? tile.answer_pulls[example] : 0;
    if (!__any_sync(WHOLE_WARP, answer_pull != 0)) return {};
    Vector gradient;
    add_tile_vector(gradient, answer_pull, tile, TILE + example);
    for_each_passing<NEGATIVES>(
        [&](int j) { return answer_pull != 0 && tile.pulls[example][j] != 0; },
        [&](int j) { add_tile_vector(gradient, tile.pulls[example][j], tile, FIRST_NEGATIVE + j); });
    return {gradient, answer_pull != 0 ? tile.weights[example] : 0, ADAGRAD ? gradient.dot(gradient) * (1.f / DIM) : 0};
}

__device__ inline Direction right_direction(const Tile& tile, int example, bool exists) {
    const float factor = exists ? tile.weights[example] * tile.answer_pulls[example] : 0;
    return {tile_vector(tile, example), factor, tile.energies[example]};
}

// All pushes on a negative as one, or in the serial mode those of a single example.
__device__ inline Direction negative_direction(const Tile& tile, int j, bool exists, int only, float rate) {
    Direction direction;
    const auto pushes = [&](int example) {
        return exists && (!SERIAL || example == only) && tile.answer_pulls[example] != 0 &&
               rate * tile.pulls[example][j] > SMALLEST_PUSH;
    };
    for_each_passing<TILE>(pushes, [&](int example) {
        add_tile_vector(direction.vector, tile.weights[example] * tile.pulls[example][j], tile, example);
        direction.energy += tile.energies[example];
        direction.factor = 1;
    });
    return direction;
}

__device__ inline float add_to_square(float* square, float energy, bool active) {
    float before = 0;
    // Lanes that share a row get their turns in no fixed order, unless they go one by one.
    for (int turn = 0; turn < (SERIAL ? LANES : 1); ++turn) {
        if (active && (!SERIAL || turn == team_lane())) before = atomicAdd(square, energy);
        if (SERIAL) __syncwarp();
    }
    return before + energy;
}

__device__ inline void step_bag(const Corpus& corpus, const Weights& weights, const Rule& rule, const Tile& tile,
                                int index, const Direction& direction, float rate) {
    if (!__any_sync(WHOLE_WARP, direction.factor != 0)) return;
    const Bag bag = direction.factor != 0 ? tile.bags[index] : Bag{};
    const int side = index >= TILE;
    const i64 first_row = side ? weights.rhs_offset : 0;
    for_each_feature(corpus, bag, side ? rule.drop_rhs : rule.drop_lhs, [&](Entry entry, int place) {
        RowState& state = row_state(weights, first_row + max(entry.row, 0));
        const float2 damping = __ldg(&state.damping);
        // Atomics on one address queue up, so the hottest rows get a random sample of their updates.
        if (feature_bits(~bag.dropout_key, place) * 0x1p-32f > damping.y) entry = {};
        entry.factor *= -rate * direction.factor * damping.x;
        if (ADAGRAD) {
            const float energy = __fdividef(direction.energy, damping.y);
            entry.factor *= rsqrtf(add_to_square(state.squares + side, energy, entry.row >= 0) + ADAGRAD_EPSILON);
        }
        scatter(weights, first_row, entry, direction.vector);
    });
}

__device__ inline void update(const Corpus& corpus, const Weights& weights, const Rule& rule, const Tile& tile,
                              float rate) {
    const auto step = [&](int index, const Direction& direction) {
        step_bag(corpus, weights, rule, tile, index, direction, rate);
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
    for_each_by_team(0, 2 * SIDE + NEGATIVES, [&](int task, bool exists) {
        const int example = min(task % SIDE, TILE - 1), j = task - 2 * SIDE;
        const Direction direction = task < SIDE ? left_direction(tile, example, task < TILE)
                                    : j < 0     ? right_direction(tile, example, task - SIDE < TILE)
                                                : negative_direction(tile, j, exists, 0, rate);
        step(task < SIDE ? example : j < 0 ? TILE + example : FIRST_NEGATIVE + j, direction);
    });
}

// Caps the block's next few rows of sweep_order[first, stop). Each row belongs to one block.
__device__ inline void sweep(const Weights& weights, float max_norm, u32 first, u32 stop, u32 turn) {
    const u32 owned = (stop - first + gridDim.x - 1) / gridDim.x, quota = min(owned, u32(weights.sweep_quota));
    for_each_by_team(0, quota, [&](int i, bool exists) {
        const u32 place = first + (turn * quota + i) % owned * gridDim.x + blockIdx.x;
        cap_row(weights, exists && place < stop ? __ldg(weights.sweep_order + place) : -1, max_norm);
    });
}

// Trains on tiles [first, stop), adding each one's loss to losses[its epoch - first_epoch].
// `claimed` starts at 0. `spill` has TILE_BYTES for each block if a tile does not fit in shared memory.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR)
    train(Sampler sampler, Weights weights, Rule rule, i64 first, i64 stop, i64 first_epoch, u64* claimed,
          double* losses, float* spill) {
    extern __shared__ float4 shared[];
    __shared__ i64 number;
    __shared__ TilePlace place;
    __shared__ float tile_loss;
    Tile& tile = *reinterpret_cast<Tile*>(SPILL ? reinterpret_cast<float4*>(spill) + i64(blockIdx.x) * (TILE_BYTES / 16)
                                                : shared);
    const bool leader = threadIdx.x == THREADS - 1;
    if (leader) place = locate_tile(sampler, number = first + blockIdx.x), tile_loss = 0;
    __syncthreads();
    while (number < stop) {
        const float rate = rule.start_rate - number * rule.rate_drop;
        const u32 turn = u32(number) / gridDim.x;
        const i64 epoch = place.epoch;
        const i64 next = leader ? first + gridDim.x + atomicAdd(claimed, 1ull) : 0;
        sample(sampler, place, tile);
        if (rule.learns) {
            sweep(weights, rule.max_norm, 0, weights.hot_rows, turn);
            sweep(weights, rule.max_norm, weights.hot_rows, weights.rows, turn);
        }
        __syncthreads();
        if (leader) place = locate_tile(sampler, number = next);
        project(sampler.corpus, weights, rule, tile);
        __syncthreads();
        score(tile);
        __syncthreads();
        float loss = differentiate(rule, tile);
        for (int step = 16; step >= LANES; step /= 2) loss += __shfl_xor_sync(WHOLE_WARP, loss, step);
        if (threadIdx.x % 32 == 0 && loss != 0) atomicAdd(&tile_loss, loss);
        __syncthreads();
        if (leader) atomicAdd(losses + (epoch - first_epoch), double(tile_loss)), tile_loss = 0;
        if (rule.learns) update(sampler.corpus, weights, rule, tile, rate);
        if (SERIAL) __threadfence();
        __syncthreads();
    }
}

// Caps every row of the left-hand table. A team owns a row.
extern "C" __global__ void __launch_bounds__(THREADS) cap_rows(Weights weights, float max_norm) {
    const i64 row = i64(blockIdx.x) * TEAMS + team_index();
    cap_row(weights, row < weights.rows ? row : -1, max_norm);
}
