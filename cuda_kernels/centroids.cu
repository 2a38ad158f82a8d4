// Finding each vector's nearest centroids. embedgpu/backends/cpu/centroids.py is the twin.
//
// A thread owns one run of a vector's columns. A warp owns the same run of 32 vectors, so its threads all read the same
// centroid at once. A block is only a group of warps.
#include "warp.cuh"

constexpr int CODES = 256;
constexpr int RUNS = (DIM + RUN - 1) / RUN;

// `centroids` has a row of CODES numbers for each column.
extern "C" __global__ void nearest_codes(const float* vectors, i64 rows, int width, const float* centroids, u8* codes) {
    const i64 row = warp_index() / RUNS * 32 + warp_lane();
    const int run = warp_index() % RUNS, first = run * RUN;
    if (row >= rows) return;
    float values[RUN], nearest = __int_as_float(0x7F800000);
    for (int i = 0; i < RUN; ++i) values[i] = first + i < DIM ? vectors[row * width + first + i] : 0;
    int found = 0;
    for (int code = 0; code < CODES; ++code) {
        float distance = 0;
        for (int i = 0; i < RUN; ++i) {
            const float gap = first + i < DIM ? __ldg(centroids + (first + i) * CODES + code) - values[i] : 0;
            distance += gap * gap;
        }
        if (distance < nearest) nearest = distance, found = code;
    }
    codes[row * RUNS + run] = found;
}
