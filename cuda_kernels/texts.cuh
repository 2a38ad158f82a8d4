// Raw texts, each cut into segments of equal size.
#pragma once
#include "random.cuh"

struct Texts {
    const u8* data;
    const i64* plan;  // For each text its start, its stop and its first segment. The last row has the segments' number.
    i64 count;
    i64 segments;
};

// Every text has a segment, so the search is only as long as there are further ones.
__device__ inline i64 text_of(i64 segment, Texts texts) {
    i64 low = max(0ll, segment - (texts.segments - texts.count)), high = min(segment, texts.count - 1);
    while (low < high) {
        const i64 middle = (low + high + 1) / 2;
        if (texts.plan[3 * middle + 2] <= segment)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}
