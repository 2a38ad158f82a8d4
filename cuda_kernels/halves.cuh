// Half-precision numbers, and the small matrix product that a warp computes on tensor cores.
//
// Lane 4 * g + t holds these elements of the matrices, and a register holds two neighbours:
//
//     a, 16 x 16   rows g and g + 8, columns from 2t on; then the same rows, columns from 2t + 8 on
//     b, 16 x 8    column g, rows from 2t on; then rows from 2t + 8 on
//     c, 16 x 8    columns 2t and 2t + 1 of row g, then of row g + 8, as floats
#pragma once
#include "warp.cuh"

#ifdef __CUDA_ARCH__  // The emulator has its own.
__device__ inline u32 halves(float low, float high) {
    u32 pair;
#if CAPABILITY >= 80
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
#endif
    return pair;
}

__device__ inline float2 floats(u32 pair) {
    float2 both;
    asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(both.x), "=f"(both.y)
        : "r"(pair));
    return both;
}

__device__ inline float power_of_two(float exponent) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
    return exponent;
}
#endif

// c += a * b
__device__ inline void multiply(float4& c, uint4 a, uint2 b) {
#if defined(__CUDA_ARCH__) && CAPABILITY >= 80
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
#else
    const auto eight_columns = [&](u32 top, u32 bottom, u32 right) {
#if defined(__CUDA_ARCH__) && CAPABILITY >= 75
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
            : "r"(top), "r"(bottom), "r"(right));
#else  // Without tensor cores, a lane fetches its two rows and two columns from the lanes that hold them.
        const auto add = [](float& sum, float2 row, float2 column) { sum += row.x * column.x + row.y * column.y; };
        const auto from = [](u32 pair, int lane) { return floats(__shfl_sync(WHOLE_WARP, pair, lane)); };
#pragma unroll
        for (int t = 0; t < 4; ++t) {
            const int row = warp_lane() / 4 * 4 + t, column = warp_lane() % 4 * 8 + t;
            const float2 upper = from(top, row), lower = from(bottom, row);
            const float2 even = from(right, column), odd = from(right, column + 4);
            add(c.x, upper, even), add(c.y, upper, odd), add(c.z, lower, even), add(c.w, lower, odd);
        }
#endif
    };
    eight_columns(a.x, a.y, b.x);
    eight_columns(a.z, a.w, b.y);
#endif
}

// From global to shared memory. Newer cards copy in the background, until the thread calls `finish_copies`.
__device__ inline void start_copy(uint4* target, const uint4* source) {
#if defined(__CUDA_ARCH__) && CAPABILITY >= 80
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(u32(__cvta_generic_to_shared(target))), "l"(source)
                 : "memory");
#else
    *target = __ldcg(source);
#endif
}

__device__ inline void finish_copies() {
#if defined(__CUDA_ARCH__) && CAPABILITY >= 80
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}
