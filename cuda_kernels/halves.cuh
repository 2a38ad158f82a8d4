// Half-precision numbers, in pairs.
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

__device__ inline uint2 four_halves(float4 value) { return {halves(value.x, value.y), halves(value.z, value.w)}; }
