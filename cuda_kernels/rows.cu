// Whole tables: drawing their first values, and what saving them needs.
//
// In each kernel a warp owns a row, and a thread every 32nd of its columns. A block is only a group of warps.
#include "warp.cuh"

constexpr int TERMS = 4096;

// embedgpu/core/initial.py is the twin, and describes the fields.
struct Draw {
    u64 seed;
    const float* terms;
    int dim;
    i64 random_rows;
    i64 first_zero;
    i64 zero_stop;
    const float* scales;
};

extern "C" __global__ void draw_rows(float* table, i64 rows, int stride, Draw recipe, i64 scaled_rows) {
    const i64 row = warp_index();
    const i64 source = scaled_rows ? row % scaled_rows : row;
    const float scale = scaled_rows ? recipe.scales[source] : 1;
    const u64 key = draw(draw(recipe.seed, -1), source);
    const bool is_zero = row >= recipe.random_rows || (recipe.first_zero <= row && row < recipe.zero_stop);
    for (int column = warp_lane(); row < rows && column < stride; column += 32) {
        const u64 bits = draw(key, column);
        const float value = recipe.terms[bits % TERMS] + recipe.terms[TERMS + (bits >> 32) % TERMS];
        table[row * stride + column] = is_zero || column >= recipe.dim ? 0 : scale * value;
    }
}

// Sets found[0] if there is a NaN or an infinity.
extern "C" __global__ void find_overflow(const float* table, i64 rows, int stride, bool* found) {
    const i64 row = warp_index();
    for (int column = warp_lane(); row < rows && column < stride; column += 32)
        if (0 * table[row * stride + column] != 0) *found = true;
}

extern "C" __global__ void copy_columns(const float* table, i64 rows, int stride, int columns, float* out) {
    const i64 row = warp_index();
    for (int column = warp_lane(); row < rows && column < columns; column += 32)
        out[row * columns + column] = table[row * stride + column];
}
