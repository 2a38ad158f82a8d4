// As much of CUDA C++ as the kernels use. Only one fiber runs at a time, so atomic operations are plain ones.
#pragma once
#include <math.h>

#include <array>
#include <bit>
#include <cstring>
#include <type_traits>

#include "fibers.h"

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

alignas(128) static char dynamic_shared_memory[256 << 10];

// Threads together.

inline void __syncthreads() { emulator::block.wait(); }
inline void __syncwarp() { emulator::my_warp().wait(); }
inline void __threadfence() {}

namespace emulator {

// Every lane brings a value and sees all 32. The two trays take turns, since a lane may come back with its next value
// before the others have looked.
template <class T>
const std::array<T, WARP>& exchange(T value) {
    static std::array<T, WARP> trays[MOST_THREADS / WARP][2];
    auto& tray = trays[threadIdx.x / WARP][my_warp().openings % 2];
    tray[threadIdx.x % WARP] = value;
    __syncwarp();
    return tray;
}

}  // namespace emulator

template <class T>
T __shfl_sync(unsigned, T value, int lane, int width = 32) {
    return emulator::exchange(value)[threadIdx.x % 32 / width * width + (lane & (width - 1))];
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int bits) { return emulator::exchange(value)[threadIdx.x % 32 ^ bits]; }

inline unsigned __ballot_sync(unsigned, bool vote) {
    unsigned ballot = 0, lane = 0;
    for (bool each : emulator::exchange(vote)) ballot |= unsigned(each) << lane++;
    return ballot;
}

inline bool __any_sync(unsigned lanes, bool vote) { return __ballot_sync(lanes, vote); }

// Memory.

template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldcg(const T* address) { return *address; }
template <class T> T atomicExch(T* address, std::type_identity_t<T> value) { return std::exchange(*address, value); }
template <class T> T atomicAdd(T* address, std::type_identity_t<T> value) { return atomicExch(address, *address + value); }
template <class T> T atomicMax(T* address, T value) { return atomicExch(address, std::max(*address, value)); }
template <class T> T atomicCAS(T* address, T old, T value) { return atomicExch(address, *address == old ? value : *address); }

inline void atomicAdd(float4* address, float4 value) {
    *address = {address->x + value.x, address->y + value.y, address->z + value.z, address->w + value.w};
}

// Arithmetic.

template <class A, class B> auto min(A a, B b) { return std::min<std::common_type_t<A, B>>(a, b); }
template <class A, class B> auto max(A a, B b) { return std::max<std::common_type_t<A, B>>(a, b); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __ffs(unsigned bits) { return bits ? std::countr_zero(bits) + 1 : 0; }
inline int __clz(unsigned bits) { return std::countl_zero(bits); }
inline int __clzll(unsigned long long bits) { return std::countl_zero(bits); }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t(a) * b >> 64; }
inline float __int_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline long long __float2ll_rn(float value) { return llrintf(value); }
inline float __ll2float_rn(long long value) { return value; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline unsigned halves(float low, float high) { return std::bit_cast<unsigned>(std::array{_Float16(low), _Float16(high)}); }
inline float2 floats(unsigned pair) { return {std::bit_cast<std::array<_Float16, 2>>(pair)[0], std::bit_cast<std::array<_Float16, 2>>(pair)[1]}; }
#define power_of_two exp2f
#define __log2f log2f
#define __expf expf
#define __logf logf
#define __powf powf

// Tensor cores. cuda_kernels/tensor_cores.cuh says which lane holds what.

template <bool TRANSPOSED>
uint4 load_cores(const uint4* row) {
    const auto& rows = emulator::exchange(reinterpret_cast<const unsigned short*>(row));
    const unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const auto element = [&](int core, int i) { return TRANSPOSED ? rows[8 * core + 2 * t + i][g] : rows[8 * core + g][2 * t + i]; };
    const auto pair = [&](int core) { return unsigned(element(core, 0) | element(core, 1) << 16); };
    return {pair(0), pair(1), pair(2), pair(3)};
}

inline void multiply_strip(float4& c, uint4 a, uint2 b) {
    struct Held { float2 upper[2], lower[2], column[2]; };
    const auto& lanes = emulator::exchange(Held{{floats(a.x), floats(a.z)}, {floats(a.y), floats(a.w)}, {floats(b.x), floats(b.y)}});
    const auto dot = [](const float2* x, const float2* y) { return x[0].x * y[0].x + x[0].y * y[0].y + x[1].x * y[1].x + x[1].y * y[1].y; };
    for (int i = 0; i < 4; ++i) {
        const Held &row = lanes[threadIdx.x % 32 / 4 * 4 + i], &even = lanes[threadIdx.x % 4 * 8 + i], &odd = lanes[threadIdx.x % 4 * 8 + 4 + i];
        c = {c.x + dot(row.upper, even.column), c.y + dot(row.upper, odd.column), c.z + dot(row.lower, even.column), c.w + dot(row.lower, odd.column)};
    }
}
