// A query's best candidates so far, as a heap with the worst first. embedgpu/backends/cpu/heaps.py is the twin.
#pragma once

__device__ inline float minus_infinity() { return __int_as_float(0xFF800000); }

__device__ inline bool is_worse(float score, int id, float other_score, int other_id) {
    return score < other_score || (score == other_score && id < other_id);
}

struct Heap {
    float* scores;
    int* ids;
    int size;

    __device__ void clear(int place) const { scores[place] = minus_infinity(), ids[place] = -1; }

    __device__ void replace_worst(float score, int id) const {
        int node = 0;
        for (int child = 1; child < size; node = child, child = 2 * child + 1) {
            if (child + 1 < size && is_worse(scores[child + 1], ids[child + 1], scores[child], ids[child])) ++child;
            if (is_worse(score, id, scores[child], ids[child])) break;
            scores[node] = scores[child], ids[node] = ids[child];
        }
        scores[node] = score, ids[node] = id;
    }

    __device__ void offer(float score, int id) const {
        if (is_worse(scores[0], ids[0], score, id)) replace_worst(score, id);
    }

    // Best first.
    __device__ void sort() const {
        for (int last = size - 1; last > 0; --last) {
            const float score = scores[last];
            const int id = ids[last];
            scores[last] = scores[0], ids[last] = ids[0];
            Heap{scores, ids, last}.replace_worst(score, id);
        }
    }
};
