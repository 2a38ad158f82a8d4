// Projecting bags and ranking candidates. Nothing here depends on a compile-time setting.
//
// Vectors are rows of `width` floats: for scoring a multiple of 16, padded with zeros.
#include "heap.cuh"
#include "pooling.cuh"

constexpr double CHANCE_OFFSET = 1e-5, PRUNING_MARGIN = 1.001;
constexpr int SIGMOID_REACH = 8, SIGMOID_STEPS = 32;
enum Link { RAW, BY_SOFTMAX, BY_SIGMOID };

// Row (a, b, c, d) of `spans` is tokens[a:b] followed by tokens[c:d].
struct Bags {
    const int* tokens;
    const float* weights;  // Null if all are 1.
    const i64* spans;
    i64 size;
};

struct Exclusions {
    const int* ids;
    const i64* starts;  // Null if there are none.
};

struct TopK {
    int k;
    int link;
    double least;
};

struct Tree {
    const int* children;
    int labels;
    int depth;
};

struct Ranking {
    float* answer_scores;  // These three are null if there are no answers.
    int* better;
    int* tied;
    float* top_scores;
    int* top_ids;
};

// The rectangle of the score matrix that is in `scores`.
struct Window {
    float* scores;
    i64 first_query;
    int queries;
    int first_candidate;
    int candidates;
    int pitch;
};

// A warp owns a bag, and a thread every 32nd column of it. A block is only a group of warps.
extern "C" __global__ void project(const float* table, i64 table_width, Bags bags, int dim, Pooling pooling,
                                   float* out, i64 width) {
    const i64 bag = warp_index();
    if (bag >= bags.size) return;
    const i64* spans = bags.spans + 4 * bag;
    for (int column = threadIdx.x % 32; column < dim; column += 32) {
        float sum = 0;
        for (int span = 0; span < 4; span += 2)
#pragma unroll 4
            for (i64 i = spans[span]; i < spans[span + 1]; ++i)
                sum += (bags.weights ? bags.weights[i] : 1.f) * table[bags.tokens[i] * table_width + column];
        out[bag * width + column] = sum;
    }
    normalize(out + bag * width, dim, spans[1] - spans[0] + spans[3] - spans[2], pooling);
}

// A thread owns a query; warps and blocks own nothing. It sums in the order that `score` does, so that a
// candidate with the answer's vector ties with it.
extern "C" __global__ void score_answers(const float* queries, const float* answers, i64 count, i64 width, float* out) {
    const i64 query = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (query >= count) return;
    float sum = 0;
    for (i64 i = query * width; i < (query + 1) * width; ++i) sum = fmaf(queries[i], answers[i], sum);
    out[query] = sum;
}

constexpr int SIDE = 128, DEPTH = 16;

// Copies DEPTH columns of SIDE vectors into shared memory, transposed. Vectors past `count` repeat the last.
__device__ inline void stage(float (*panel)[SIDE + 4], const float* vectors, i64 width, int first, int count) {
    for (int i = threadIdx.x; i < SIDE * DEPTH / 4; i += blockDim.x) {
        const int row = i / (DEPTH / 4), column = i % (DEPTH / 4) * 4;
        const float4 chunk = *reinterpret_cast<const float4*>(vectors + min(first + row, count - 1) * width + column);
        panel[column][row] = chunk.x, panel[column + 1][row] = chunk.y;
        panel[column + 2][row] = chunk.z, panel[column + 3][row] = chunk.w;
    }
}

// A block of 256 threads owns SIDE x SIDE scores, a warp 16 rows of them, and a thread 8 x 8 in four
// quarters. `window.scores` has room for whole blocks.
extern "C" __global__ void __launch_bounds__(256)
    score(const float* queries, const float* candidates, i64 width, Window window) {
    __shared__ __align__(16) float left[DEPTH][SIDE + 4], right[DEPTH][SIDE + 4];
    const int top = threadIdx.x / 16 * 4, edge = threadIdx.x % 16 * 4;
    const auto spread = [](int i) { return i % 4 + i / 4 * (SIDE / 2); };
    float sums[8][8] = {};
    for (int column = 0; column < width; column += DEPTH) {
        stage(left, queries + window.first_query * width + column, width, blockIdx.y * SIDE, window.queries);
        stage(right, candidates + window.first_candidate * width + column, width, blockIdx.x * SIDE, window.candidates);
        __syncthreads();
#pragma unroll
        for (int k = 0; k < DEPTH; ++k)
#pragma unroll
            for (int y = 0; y < 8; ++y)
#pragma unroll
                for (int x = 0; x < 8; ++x)
                    sums[y][x] = fmaf(left[k][top + spread(y)], right[k][edge + spread(x)], sums[y][x]);
        __syncthreads();
    }
#pragma unroll
    for (int y = 0; y < 8; ++y) {
        float* row = window.scores + i64(blockIdx.y * SIDE + top + spread(y)) * window.pitch + blockIdx.x * SIDE + edge;
        *reinterpret_cast<float4*>(row) = {sums[y][0], sums[y][1], sums[y][2], sums[y][3]};
        *reinterpret_cast<float4*>(row + SIDE / 2) = {sums[y][4], sums[y][5], sums[y][6], sums[y][7]};
    }
}

__device__ inline Heap heap_of(i64 query, TopK listing, Ranking out) {
    return {out.top_scores + query * listing.k, out.top_ids + query * listing.k, listing.k};
}

// `mass` has the highest score so far, and the sum of all the exponentials relative to it.
__device__ inline void add_mass(const float* row, int count, bool is_first, double* mass) {
    const float before = is_first ? minus_infinity() : mass[0];
    float highest = before, sum = 0;
    for (int i = warp_lane(); i < count; i += 32) highest = fmaxf(highest, row[i]);
    highest = warp_max(highest);
    for (int i = warp_lane(); i < count; i += 32) sum += expf(row[i] - highest);
    sum = warp_sum(sum);
    if (warp_lane() == 0) mass[1] = (is_first ? 0 : mass[1] * exp(double(before) - highest)) + sum, mass[0] = highest;
    __syncwarp();
}

// A warp owns a query's row of the window, and a thread every 32nd float4 of it; the first thread also
// owns the query's heap. A block is only a group of warps.
extern "C" __global__ void tally(Window window, Exclusions excluded, TopK listing, double* masses, Ranking out) {
    if (warp_index() >= window.queries) return;
    const int lane = warp_lane();
    const i64 query = window.first_query + warp_index();
    const Heap heap = heap_of(query, listing, out);
    float* row = window.scores + warp_index() * window.pitch;
    if (listing.link == BY_SOFTMAX) add_mass(row, window.candidates, !window.first_candidate, masses + 2 * query);
    for (int place = lane; place < heap.size && !window.first_candidate; place += 32) heap.clear(place);
    const float absent = __int_as_float(0x7FC00000);  // NaN fails every comparison.
    const int padded = (window.candidates + SIDE - 1) / SIDE * SIDE;
    for (int i = window.candidates + lane; i < padded; i += 32) row[i] = absent;
    if (excluded.starts)
        for (i64 i = excluded.starts[query] + lane; i < excluded.starts[query + 1]; i += 32) {
            const int place = excluded.ids[i] - window.first_candidate;
            if (0 <= place && place < window.candidates) row[place] = absent;
        }
    __syncwarp();

    const float answer = out.answer_scores ? out.answer_scores[query] : absent;
    float worst = heap.size ? heap.scores[0] : absent;
    int better = 0, tied = 0;
    for (int first = 0; first < padded; first += SIDE) {
        const float4 chunk = reinterpret_cast<const float4*>(row + first)[lane];
        const float scores[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
        bool promising = false;
        for (float score : scores) better += score > answer, tied += score == answer, promising |= score >= worst;
        u32 pending = __ballot_sync(WHOLE_WARP, promising);
        if (!pending) continue;
        for (; lane == 0 && pending; pending &= pending - 1)
            for (int i = first + 4 * (__ffs(pending) - 1), end = i + 4; i < end; ++i)
                if (row[i] >= worst) {
                    heap.offer(row[i], window.first_candidate + i);
                    worst = heap.scores[0];
                }
        worst = __shfl_sync(WHOLE_WARP, worst, 0);
    }
    better = warp_sum(better), tied = warp_sum(tied);
    if (lane == 0 && out.better) out.better[query] += better, out.tied[query] += tied;
}

__device__ inline double tabled_sigmoid(float score) {
    if (fabsf(score) > SIGMOID_REACH) return score > 0;
    return 1 / (1 + exp(SIGMOID_REACH - double(floorf((score + SIGMOID_REACH) * SIGMOID_STEPS)) / SIGMOID_STEPS));
}

// A thread owns a query, and turns its heap of scores into the listing. Warps and blocks own nothing.
extern "C" __global__ void report(i64 count, TopK listing, const double* masses, Ranking out) {
    const i64 query = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (query >= count) return;
    const Heap heap = heap_of(query, listing, out);
    heap.sort();
    for (int place = 0; place < heap.size; ++place) {
        double value = heap.scores[place];
        if (listing.link == BY_SOFTMAX) value = exp(value - masses[2 * query]) / masses[2 * query + 1];
        if (listing.link == BY_SIGMOID) value = tabled_sigmoid(heap.scores[place]);
        if (heap.ids[place] < 0 || float(value) < float(listing.least))
            heap.clear(place);
        else if (listing.link != RAW)
            heap.scores[place] = value + CHANCE_OFFSET;
    }
}

// Hierarchical softmax: depth first, and the likelier child first. A thread owns a query, and a column of the stacks
// `waiting` and `chances`. Warps and blocks own nothing.
extern "C" __global__ void descend(const float* queries, i64 count, const float* nodes, i64 width, Tree tree,
                                   TopK listing, int* waiting, double* chances, Ranking out) {
    const i64 query = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (query >= count || !listing.k) return;
    const Heap heap = heap_of(query, listing, out);
    for (int place = 0; place < heap.size; ++place) heap.clear(place);
    const double least = listing.least + CHANCE_OFFSET;
    i64 top = query;
    const auto push = [&](int node, double chance) { waiting[top] = node, chances[top] = chance, top += count; };
    for (push(2 * tree.labels - 2, 1); top > query;) {
        top -= count;
        const int inner = waiting[top] - tree.labels;
        const double chance = chances[top];
        if (inner < 0) {
            if (chance >= least) heap.offer(chance, waiting[top]);
        } else if (chance * PRUNING_MARGIN >= fmax(least, double(heap.scores[0]))) {
            float score = 0;
            for (int column = 0; column < width; column += 4) {
                const float4 a = *reinterpret_cast<const float4*>(queries + query * width + column);
                const float4 b = *reinterpret_cast<const float4*>(nodes + inner * width + column);
                score += a.x * b.x + a.y * b.y + (a.z * b.z + a.w * b.w);
            }
            const double odds = 1 / (1 + exp(-fabs(double(score))));
            push(tree.children[2 * inner + !(score > 0)], chance * (1 - odds + CHANCE_OFFSET));
            push(tree.children[2 * inner + (score > 0)], chance * (odds + CHANCE_OFFSET));
        }
    }
    heap.sort();
}
