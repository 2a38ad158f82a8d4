// Projecting bags and ranking candidates. Nothing here depends on a compile-time setting.
//
// Vectors are rows of `width` floats: for scoring a multiple of 16, padded with zeros.
#include "warp.cuh"

constexpr float SMALLEST_NORM = 1.f / (1 << 23);

// Row (a, b, c, d) of `spans` is tokens[a:b] followed by tokens[c:d].
struct Bags {
    const int* tokens;
    const float* weights;  // Null if all are 1.
    const i64* spans;
    i64 size;
};

struct Exclusions {
    const int* ids;
    const i64* starts;
};

struct Ranking {
    float* answer_scores;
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
extern "C" __global__ void project(const float* table, i64 table_width, Bags bags, int dim, bool cosine,
                                   float length_power, float* out, i64 width) {
    const i64 bag = warp_index();
    if (bag >= bags.size) return;
    const i64* spans = bags.spans + 4 * bag;
    float square = 0;
    for (int column = threadIdx.x % 32; column < dim; column += 32) {
        float sum = 0;
        for (int span = 0; span < 4; span += 2)
#pragma unroll 4
            for (i64 i = spans[span]; i < spans[span + 1]; ++i)
                sum += (bags.weights ? bags.weights[i] : 1.f) * table[bags.tokens[i] * table_width + column];
        out[bag * width + column] = sum;
        square += sum * sum;
    }
    const float size = max(spans[1] - spans[0] + spans[3] - spans[2], 1ll), length = sqrtf(warp_sum(square));
    const float divisor = cosine ? fmaxf(length, SMALLEST_NORM) : powf(size, length_power);
    for (int column = threadIdx.x % 32; column < dim; column += 32) out[bag * width + column] /= divisor;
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

__device__ inline bool is_worse(float score, int id, float other_score, int other_id) {
    return score < other_score || (score == other_score && id < other_id);
}

// The arrays are a heap of k entries with the worst first.
__device__ inline void offer(float* scores, int* ids, int k, float score, int id) {
    if (is_worse(score, id, scores[0], ids[0])) return;
    int node = 0;
    for (int child = 1; child < k; node = child, child = 2 * child + 1) {
        if (child + 1 < k && is_worse(scores[child + 1], ids[child + 1], scores[child], ids[child])) ++child;
        if (is_worse(score, id, scores[child], ids[child])) break;
        scores[node] = scores[child], ids[node] = ids[child];
    }
    scores[node] = score, ids[node] = id;
}

// A warp owns a query's row of the window, and a thread every 32nd float4 of it; the first thread also
// owns the query's heap. A block is only a group of warps.
extern "C" __global__ void tally(Window window, Exclusions excluded, int k, Ranking out) {
    if (warp_index() >= window.queries) return;
    const int lane = threadIdx.x % 32;
    const i64 query = window.first_query + warp_index();
    float* row = window.scores + warp_index() * window.pitch;
    const float absent = __int_as_float(0x7FC00000);  // NaN fails every comparison.
    const int padded = (window.candidates + SIDE - 1) / SIDE * SIDE;
    for (int i = window.candidates + lane; i < padded; i += 32) row[i] = absent;
    for (i64 i = excluded.starts[query] + lane; i < excluded.starts[query + 1]; i += 32) {
        const int place = excluded.ids[i] - window.first_candidate;
        if (0 <= place && place < window.candidates) row[place] = absent;
    }
    __syncwarp();

    float* top_scores = out.top_scores + query * k;
    const float answer = out.answer_scores[query];
    float worst = k ? top_scores[0] : absent;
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
                    offer(top_scores, out.top_ids + query * k, k, row[i], window.first_candidate + i);
                    worst = top_scores[0];
                }
        worst = __shfl_sync(WHOLE_WARP, worst, 0);
    }
    better = warp_sum(better), tied = warp_sum(tied);
    if (lane == 0) out.better[query] += better, out.tied[query] += tied;
}
