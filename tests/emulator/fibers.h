// Runs a grid on one host thread: blocks one after another, and each thread of a block as a fiber with its own stack.
// A fiber runs until it reaches a barrier. So the emulator checks what a kernel computes, and that its threads meet
// where they must. It cannot see a race between blocks.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <cstdlib>
#include <deque>
#include <functional>
#include <tuple>
#include <utility>
#include <vector>

struct Grid {
    unsigned x, y;
};
static Grid threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr unsigned MOST_THREADS = 1024, WARP = 32;
constexpr size_t STACK_BYTES = 128 << 10;

static std::function<void()> kernel;
static std::deque<unsigned> runnable;
static jmp_buf scheduler, fibers[MOST_THREADS];
static unsigned fibers_made;

// `swapcontext` would do, but it makes a system call each time.
inline void switch_stacks(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
}

inline void suspend() { switch_stacks(fibers[threadIdx.x], scheduler); }

// Threads that have returned no longer count, as on a GPU.
struct Barrier {
    unsigned members = 0, openings = 0;
    std::vector<unsigned> waiting;

    void open_if_full() {
        if (waiting.empty() || waiting.size() < members) return;
        // To the front, so that a warp runs far ahead of the others and a missing __syncthreads shows.
        for (; !waiting.empty(); waiting.pop_back()) runnable.push_front(waiting.back());
        ++openings;
    }

    void wait() {
        waiting.push_back(threadIdx.x);
        open_if_full();
        suspend();
    }

    void leave() {
        --members;
        open_if_full();
    }
};

static Barrier block, warps[MOST_THREADS / WARP];

inline Barrier& my_warp() { return warps[threadIdx.x / WARP]; }

// A fiber serves the same thread of every block.
static void serve() {
    while (true) {
        suspend();
        kernel();
        my_warp().leave();
        block.leave();
    }
}

inline void make_fiber() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&context, serve, 0);
    threadIdx.x = fibers_made++;
    if (!_setjmp(scheduler)) setcontext(&context);
}

// False if threads are left waiting for ever.
inline bool run_block() {
    block = {blockDim.x};
    for (Barrier& warp : warps) warp = {};
    for (unsigned thread = 0; thread < blockDim.x; ++thread) {
        ++warps[thread / WARP].members;
        runnable.push_back(thread);
    }
    while (!runnable.empty()) {
        threadIdx.x = runnable.front();
        runnable.pop_front();
        switch_stacks(scheduler, fibers[threadIdx.x]);
    }
    return block.members == 0;
}

// `arguments` holds the address of each argument, as for cuLaunchKernel. A launch keeps copies, since it may be replayed.
template <class... Parameters>
void copy_arguments(void (*)(Parameters...), void** arguments, char* copy) {
    new (copy) std::tuple<Parameters...>{*static_cast<Parameters*>(*arguments++)...};
}

template <class... Parameters>
bool launch(void (*function)(Parameters...), Grid grid, unsigned threads, char* copy) {
    kernel = [=] { std::apply(function, *reinterpret_cast<std::tuple<Parameters...>*>(copy)); };
    gridDim = grid;
    blockDim = {threads, 1};
    while (fibers_made < threads) make_fiber();
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
        for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x)
            if (!run_block()) return fibers_made = 0, false;  // The stuck fibers are abandoned.
    return true;
}

}  // namespace emulator
