// The most that a card can do with random rows of 128 floats.
// A warp owns four rows at a time, and a thread one float4 of each. A block is only a group of warps.
extern "C" __global__ void touch_rows(float4* table, unsigned rows, int turns, bool read, bool update, float* sink) {
    unsigned long long state = (blockIdx.x * blockDim.x + threadIdx.x) / 32 * 0x9E3779B97F4A7C15ull + 1;
    float total = 0;
    for (int turn = 0; turn < turns; ++turn) {
        float4* chunks[4];
        float4 values[4] = {};
        for (int i = 0; i < 4; ++i) {
            state = state * 6364136223846793005ull + 1442695040888963407ull;
            chunks[i] = table + 32ll * __umulhi(state >> 32, rows) + threadIdx.x % 32;
            if (read) values[i] = __ldcg(chunks[i]);
        }
        for (int i = 0; i < 4; ++i) {
            total += values[i].x + values[i].y + values[i].z + values[i].w;
            const float change = 1e-6f * (1 - values[i].x);
            if (!update) continue;
#if __CUDA_ARCH__ >= 900
            atomicAdd(chunks[i], make_float4(change, change, change, change));
#else
            for (int part = 0; part < 4; ++part) atomicAdd(&chunks[i]->x + part, change);
#endif
        }
    }
    if (total == 12345.678f) *sink = total;  // Keeps the loads.
}
