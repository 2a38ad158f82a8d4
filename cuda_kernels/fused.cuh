// The products for narrow rows, in which scores go from one matrix product to the next in registers.
//
// For each query, `sum_keys` adds up all keys, each times the weight of its score. With the inputs as queries, that
// gives their gradients. With the roles swapped it gives those of the keys. So scores are computed twice, which up to
// dim 256 costs less than taking them to memory and back.
//
// A block owns a group of queries and a stretch of the keys, which it copies to shared memory tile by tile. A warp owns
// 16 of the queries, and a thread the elements that tensor_cores.cuh gives it.
#pragma once
#include "dense.cuh"
#include "tensor_cores.cuh"

constexpr int GROUP = PRODUCT_THREADS / 2;  // Queries.
constexpr int STEPS = (CHUNKS + 3) / 4;     // Of 16 dimensions.
constexpr int PANELS = WIDTH / 64;
constexpr int TILES_AHEAD = STAGES - 2;  // One more tile is being scored, and the one before may still be summed.
constexpr int PIECES_OF_A_GROUP = 24;          // At most, roughly. Joining more would take longer than they save.
// A half ends at 2^16, and loses digits below 2^-14. So a query's weights are scaled to make the largest about 2^6,
// and are scaled anew only when one passes 2^15.
constexpr float USUAL_EXPONENT = 6, LARGEST_EXPONENT = 15;

// Eight vectors are WIDTH uint4s, a core for each eight of their columns.
__device__ inline void put_halves(const Operand& operand, int number, const Vector& vector, float factor, float) {
    uint4* row = &at<uint4>(operand.halves, i64(number / 8) * WIDTH + number % 8);
    for_my_chunks([&](int slot, int chunk) {
        at<uint2>(row + chunk / 2 * CORE, chunk % 2) = four_halves(factor * vector.chunks[slot]);
    });
}

struct __align__(128) KeyTile {
    uint4 halves[KEY_TILE / 8 * WIDTH];
    float2 offsets[KEY_TILE / 2];
    float2 riders[KEY_TILE / 2];
    Delivery delivery;
};
static_assert(sizeof(KeyTile) == KEY_TILE * (2 * WIDTH + 8) + 128, "the host reserves another size");

// The pairs of a group and a tile stand in one line, of which each block gets an equal stretch. Every piece that
// this makes of a group has its own partial sums.
struct Division {
    int tiles, units, per_block;

    __device__ Division(const DenseWorkspace& dense, int queries, int keys) {
        tiles = (keys + KEY_TILE - 1) / KEY_TILE;
        units = (queries + GROUP - 1) / GROUP * tiles;
        per_block = max((tiles + PIECES_OF_A_GROUP - 1) / PIECES_OF_A_GROUP,
                        (units + dense.product_blocks - 1) / dense.product_blocks);
    }

    __device__ int first_block(int group) const { return group * tiles / per_block; }

    __device__ int last_block(int group) const { return ((group + 1) * tiles - 1) / per_block; }
};

// CHUNKS chunks, and one with the mass, the exponent and the loss.
__device__ inline float4* partial_sums(const Operand& queries, int block, int query) {
    return &at<float4>(queries.sums, (i64(block) * GROUP + query) * (CHUNKS + 1));
}

// A lane's part of the results for its two queries. The true sums are 2^exponent times these.
struct Sums {
    Panel panels[PANELS] = {};
    float masses[2] = {}, losses[2] = {};
    float exponents[2] = {LOWEST_EXPONENT, LOWEST_EXPONENT};

    __device__ void pin_all() {
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) pin(panels[panel]);
    }
};

__device__ inline void keep_in_range(Sums& sums, const Panel& exponents) {
    float highest[2] = {IGNORED, IGNORED}, factors[2];
#pragma unroll
    for (const float4& each : exponents) {
        highest[0] = fmaxf(highest[0], fmaxf(each.x, each.y));
        highest[1] = fmaxf(highest[1], fmaxf(each.z, each.w));
    }
    const float excess = fmaxf(highest[0] - sums.exponents[0], highest[1] - sums.exponents[1]);
    if (!__any_sync(WHOLE_WARP, excess > LARGEST_EXPONENT)) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
        const float exponent = fmaxf(sums.exponents[row], warp_max<4>(highest[row]) - USUAL_EXPONENT);
        factors[row] = power_of_two(sums.exponents[row] - exponent);
        sums.exponents[row] = exponent;
        sums.masses[row] *= factors[row];
    }
#pragma unroll
    for (int strip = 0; strip < 8 * PANELS; ++strip) {
        float4& each = sums.panels[strip / 8][strip % 8];
        each = {each.x * factors[0], each.y * factors[0], each.z * factors[1], each.w * factors[1]};
    }
}

// From a tile's scores to their weights, as the left factors of four products with 16 keys each.
__device__ inline void weigh(Panel& scores, uint4 (&weights)[4], Sums& sums, const KeyTile& tile, float to_bits) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const auto [even, odd] = tile.offsets[4 * i + warp_lane() % 4];
        const float4 own = to_bits * scores[i];
        scores[i] = {log_weight(own.x, even, sums.losses[0]), log_weight(own.y, odd, sums.losses[0]),
                     log_weight(own.z, even, sums.losses[1]), log_weight(own.w, odd, sums.losses[1])};
    }
    keep_in_range(sums, scores);
    const auto pair = [&](int i, int row) {
        const float even = power_of_two((row ? scores[i].z : scores[i].x) - sums.exponents[row]);
        const float odd = power_of_two((row ? scores[i].w : scores[i].y) - sums.exponents[row]);
        const float2 riders = HAS_LOADS ? tile.riders[4 * i + warp_lane() % 4] : float2{1, 1};
        sums.masses[row] = fmaf(odd, riders.y, fmaf(even, riders.x, sums.masses[row]));
        return halves(even, odd);
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) weights[i] = {pair(2 * i, 0), pair(2 * i, 1), pair(2 * i + 1, 0), pair(2 * i + 1, 1)};
}

__device__ inline void add_tile(Sums& sums, const uint4 (&queries)[STEPS], const KeyTile& tile, float to_bits,
                                const Turns& turns) {
    await_products();  // The sums of the tile before. Their weights make room for the scores.
    Panel scores;
    begin_products();
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
        multiply<false, CORE, WIDTH>(scores, queries[step], tile.halves, 2 * step * CORE, step > 0);
    end_products();
    await_products();
    pin(scores), sums.pin_all();

    uint4 weights[4];
    weigh(scores, weights, sums, tile, to_bits);

    sums.pin_all();
    turns.take();
    begin_products();
#pragma unroll
    for (int i = 0; i < 4; ++i)
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel)
            multiply<true, WIDTH, CORE>(sums.panels[panel], weights[i], tile.halves, 2 * i * WIDTH + 8 * panel * CORE,
                                        true);
    end_products();
    turns.pass();
}

__device__ inline void store_sums(const Sums& sums, const Operand& queries, int first_query) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
        float4* out = partial_sums(queries, blockIdx.x, first_query + warp_lane() / 4 + 8 * row);
#pragma unroll
        for (int strip = 0; strip < 8 * PANELS; ++strip) {
            const float4 both = sums.panels[strip / 8][strip % 8];
            const int pair = 4 * strip + warp_lane() % 4;
            if (pair < 2 * CHUNKS) at<float2>(out, pair) = row ? float2{both.z, both.w} : float2{both.x, both.y};
        }
        const float4 end = {warp_sum<4>(sums.masses[row]), sums.exponents[row], warp_sum<4>(sums.losses[row]), 0};
        if (warp_lane() % 4 == 0) out[CHUNKS] = end;
    }
}

__device__ inline void load_queries(uint4 (&held)[STEPS], const Operand& queries, int first_query) {
    const u32* upper = &at<u32>(queries.halves, i64(first_query / 8) * WIDTH * 4 + warp_lane());
    const u32* lower = upper + WIDTH * 4;
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
        held[step] = {upper[64 * step], lower[64 * step], upper[64 * step + 32], lower[64 * step + 32]};
}

extern "C" __global__ void __launch_bounds__(PRODUCT_THREADS, 1) sum_keys(Step step, u8* own_wave, bool is_backward) {
    extern __shared__ KeyTile stages[];
    const Wave& wave = at<Wave>(own_wave);
    if (wave.examples == 0) return;
    const DenseWorkspace& dense = step.dense;
    const Operand queries = is_backward ? dense.keys : dense.inputs, keys = is_backward ? dense.inputs : dense.keys;
    const int key_count = count_keys(step, wave);
    const Division division(dense, is_backward ? key_count : wave.examples, is_backward ? wave.examples : key_count);
    const u32 first = blockIdx.x * division.per_block, stop = min(u32(division.units), first + division.per_block);
    if (first >= stop) return;

    const auto copy_keys = [&](u32 unit) {
        KeyTile& target = stages[(unit - first) % STAGES];
        if (unit < stop && Delivery::is_my_job()) {
            const i64 key = unit % division.tiles * KEY_TILE;
            target.delivery.add<sizeof(target.halves)>(target.halves, keys.halves + key * WIDTH);
            target.delivery.add<sizeof(target.offsets)>(target.offsets, keys.offsets + key);
            if (HAS_LOADS) target.delivery.add<sizeof(target.riders)>(target.riders, keys.riders + key);
        }
        target.delivery.send();
    };
    for (int stage = 0; stage < STAGES; ++stage) stages[stage].delivery.prepare();
    __syncthreads();
    for (int ahead = 0; ahead < TILES_AHEAD; ++ahead) copy_keys(first + ahead);
    const Turns turns;
    turns.begin();

    for (u32 unit = first; unit < stop;) {
        const int group = unit / division.tiles, first_query = group * GROUP + threadIdx.x / 32 * 16;
        uint4 held[STEPS];
        load_queries(held, queries, first_query);
        Sums sums;
#pragma unroll 1
        for (const u32 end = min(stop, u32(group + 1) * division.tiles); unit < end; ++unit) {
            KeyTile& tile = stages[(unit - first) % STAGES];
            tile.delivery.await<TILES_AHEAD - 1>((unit - first) / STAGES);
#pragma unroll
            for (int i = 0; i < STEPS; ++i) keep(held[i], unit >> 31);
            add_tile(sums, held, tile, step.rule.inverse_temperature * LOG2_E, turns);
            copy_keys(unit + TILES_AHEAD);  // By now every warp is done with the tile two back.
        }
        await_products();
        sums.pin_all();
        store_sums(sums, queries, first_query);
    }
    turns.end();
}

// A subwarp joins the pieces of a query, always in the same order.
__device__ inline Expectation join_pieces(const Operand& queries, const Division& division, int query) {
    const int first = division.first_block(query / GROUP), last = division.last_block(query / GROUP);
    Expectation whole;
    for (int block = first + subwarp_lane(); block <= last; block += LANES)
        whole.exponent = fmaxf(whole.exponent, partial_sums(queries, block, query)[CHUNKS].y);
    whole.exponent = subwarp_max(whole.exponent);
#pragma unroll(CHUNKS_PER_LANE == 1 ? 8 : 4)
    for (int block = first; block <= last; ++block) {
        const float4* chunks = partial_sums(queries, block, query);
        const float4 end = chunks[CHUNKS];
        const float factor = power_of_two(end.y - whole.exponent);
        for_my_chunks([&](int slot, int chunk) { add_scaled(whole.vector.chunks[slot], factor, chunks[chunk]); });
        whole.mass += factor * end.x;
        whole.loss += end.z;
    }
    return whole;
}

__device__ inline Expectation expectation_of_input(const Step& step, const Wave& wave, int example) {
    return join_pieces(step.dense.inputs, Division(step.dense, wave.examples, count_keys(step, wave)), example);
}

__device__ inline Expectation expectation_of_key(const Step& step, const Wave& wave, int key) {
    Expectation whole = join_pieces(step.dense.keys, Division(step.dense, count_keys(step, wave), wave.examples), key);
    if (KEYS_ARE_BAGS) whole.exponent -= step.dense.keys.offsets[key];  // As a query it had no offset.
    return whole;
}
