// c += a * b on tensor cores, where b is in shared memory.
//
// A warp owns 16 rows of a and of c, in registers. Lane 4 * g + t holds these elements, and a register of a holds two:
//
//     a, 16 x 16   rows g and g + 8, columns from 2t on; then the same rows, columns from 2t + 8 on
//     c, 16 x 64   in each eight columns: 2t and 2t + 1 of row g, then of row g + 8, as floats
//
// b is 16 x 64, and made of cores: 8 x 8 halves in 128 contiguous bytes. On Hopper four warps multiply together, and
// in the background. They must then all make the same calls, between `begin_products` and `end_products`.
#pragma once
#include "copies.cuh"

constexpr int CORE = 8;  // Its size in uint4s.
using Panel = float4[8];

#ifdef __CUDA_ARCH__  // The emulator has its own.
// Lanes 8i to 8i + 7 point at the rows of core i. A lane gets two neighbours of each core.
template <bool TRANSPOSED>
__device__ inline uint4 load_cores(const uint4* row) {
    uint4 cores;
    if (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(cores.x), "=r"(cores.y), "=r"(cores.z), "=r"(cores.w)
                     : "r"(shared_address(row)));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(cores.x), "=r"(cores.y), "=r"(cores.z), "=r"(cores.w)
                     : "r"(shared_address(row)));
    return cores;
}

// For eight columns.
__device__ inline void multiply_strip(float4& c, uint4 a, uint2 b) {
#if CAPABILITY >= 80
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
#else
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
#endif
}
#endif

#if HOPPER
#define FOUR(c) "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
#define WHOLE(c) FOUR(c[0]), FOUR(c[1]), FOUR(c[2]), FOUR(c[3]), FOUR(c[4]), FOUR(c[5]), FOUR(c[6]), FOUR(c[7])
#endif

// b begins at tile[start]. Its next core is DOWN uint4s on along its 16 rows, and ACROSS along its 64 columns. Within a
// core, the halves of a column are neighbours, or with TRANSPOSED those of a row. Unless it `adds`, c starts from 0.
template <bool TRANSPOSED, int DOWN, int ACROSS>
__device__ inline void multiply(Panel& c, uint4 a, const uint4* tile, int start, bool adds) {
#if HOPPER
    const u64 descriptor = u64(ACROSS) << 32 | (shared_address(tile) >> 4 & 0x3FFF) + (DOWN << 16) + start;
    asm volatile(
        "{.reg .pred adds; setp.ne.b32 adds, %37, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, "
        "%23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, adds, 1, 1, %38;}"
        : WHOLE(c)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(descriptor), "r"(int(adds)), "n"(int(TRANSPOSED)));
#else
    const uint4* row = tile + start + warp_lane() / 8 % 2 * DOWN + warp_lane() / 16 * ACROSS + warp_lane() % 8;
#pragma unroll
    for (int strip = 0; strip < 8; strip += 2) {
        const uint4 cores = load_cores<TRANSPOSED>(row + strip * ACROSS);
        if (!adds) c[strip] = c[strip + 1] = {};
        multiply_strip(c[strip], a, {cores.x, cores.y});
        multiply_strip(c[strip + 1], a, {cores.z, cores.w});
    }
#endif
}

__device__ inline void begin_products() {
#if HOPPER
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#endif
}

__device__ inline void end_products() {
#if HOPPER
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#endif
}

__device__ inline void await_products() {
#if HOPPER
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#endif
}

// The compiler does not know that products go on in the background. It moves no use of a panel across this.
__device__ inline void pin(Panel& c) {
#if HOPPER
    asm volatile("" : WHOLE(c)::"memory");
#endif
}

// For an `a` that serves in every round of a loop. `zero` must be one that the compiler cannot know. Without this,
// ptxas 13.0 may take the registers for dead after the first round, and put other values in them.
__device__ inline void keep(uint4& a, u32 zero) {
#if HOPPER
    a = {a.x ^ zero, a.y ^ zero, a.z ^ zero, a.w ^ zero};
#endif
}

// On Hopper, a block's groups of four warps start their products in turn. One group's exponentials then overlap with
// the others' products. Left alone, the groups would stay in step, and the tensor cores would wait for all of them.
struct Turns {
    static constexpr int GROUPS = PRODUCT_THREADS / 128;
    const int group = threadIdx.x / 128;

    __device__ void take() const {
#if HOPPER
        asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
#endif
    }

    __device__ void pass() const {
#if HOPPER
        asm volatile("bar.arrive %0, 256;" ::"r"(group + 1 < GROUPS ? 2 + group : 1) : "memory");
#endif
    }

    __device__ void begin() const {
        if (group == GROUPS - 1) pass();
    }

    __device__ void end() const {
        if (group == 0) take();
    }
};
