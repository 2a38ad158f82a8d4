// Copies from global to shared memory, which newer cards make in the background. A block owns them.
// On Hopper its first thread hands them to the copy engine. Elsewhere each thread copies 16 bytes at a time.
#pragma once
#include "warp.cuh"

#ifdef __CUDA_ARCH__
#define HOPPER (CAPABILITY == 90)
#define COPIES_IN_BACKGROUND (CAPABILITY >= 80)
__device__ inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
#else
#define HOPPER 0
#endif

// Some copies that are awaited together. It lies in shared memory, and serves again and again.
struct Delivery {
    u64 barrier;

    // Once, before a __syncthreads().
    __device__ void prepare() {
#if HOPPER
        if (threadIdx.x) return;
        asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(shared_address(&barrier))
                     : "memory");
#endif
    }

    // Only these threads call `add`.
    __device__ static bool is_my_job() { return !HOPPER || threadIdx.x == 0; }

    template <int BYTES>
    __device__ void add(void* target, const void* source) {
#if HOPPER
        asm volatile(
            "mbarrier.expect_tx.shared.b64 [%3], %2;"
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                shared_address(target)),
            "l"(source), "n"(BYTES), "r"(shared_address(&barrier))
            : "memory");
#else
        for (int i = threadIdx.x; i < BYTES / 16; i += blockDim.x) {
            uint4* to = static_cast<uint4*>(target) + i;
            const uint4* from = static_cast<const uint4*>(source) + i;
#if COPIES_IN_BACKGROUND
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
#else
            *to = __ldcg(from);
#endif
        }
#endif
    }

    // It may be empty.
    __device__ void send() {
#if HOPPER
        if (threadIdx.x == 0)
            asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
#elif COPIES_IN_BACKGROUND
        asm volatile("cp.async.commit_group;" ::: "memory");
#endif
    }

    // It has served `uses` times before, and LATER others were sent since. Only on Hopper does a thread not wait
    // for the whole block here.
    template <int LATER>
    __device__ void await(u32 uses) {
#if HOPPER
        asm volatile(
            "{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra AGAIN;}" ::"r"(
                shared_address(&barrier)),
            "r"(uses % 2)
            : "memory");
#elif COPIES_IN_BACKGROUND
        asm volatile("cp.async.wait_group %0;" ::"n"(LATER) : "memory");
#endif
        if (!HOPPER) __syncthreads();
    }
};
