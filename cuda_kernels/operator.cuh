// ComplEx, the operator by which a relation acts on an entity. embedgpu/backends/cpu/operator.py is the twin.
//
// A thread owns a chunk of a row, which is two complex numbers. No thread needs another's.
#pragma once

// The vector that is compared with the tails.
__device__ inline float4 act(float4 head, float4 relation) {
    const float4 &a = head, &b = relation;
    return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x, a.z * b.z - a.w * b.w, a.z * b.w + a.w * b.z};
}

// The vector whose product with any x is that of act(x, known), or of act(known, x), with `tail`.
__device__ inline float4 act_backwards(float4 known, float4 tail) {
    return act({known.x, -known.y, known.z, -known.w}, tail);
}

// Of N3, which is the sum of the cubed moduli.
__device__ inline float4 penalty_gradient(float4 a) {
    const float first = 3 * sqrtf(a.x * a.x + a.y * a.y), second = 3 * sqrtf(a.z * a.z + a.w * a.w);
    return {first * a.x, first * a.y, second * a.z, second * a.w};
}
