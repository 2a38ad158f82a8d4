// Merging several processes' changes to their copies of the table. embedgpu/backends/cpu/replica.py is the twin.
//
// In each kernel a warp owns a row, and a thread every 32nd column of it. A block is only a group of warps.
#include "adagrad.cuh"
#include "warp.cuh"

// A row's state is four floats, of which the last two are Adagrad's sums or fastText's running means.
struct Replica {
    float* table;
    float* states;
    float* old_table;
    float* old_states;
    i64 stride;
    bool adagrad;
};

constexpr int CHANGE_EXTRAS = 4;  // After a row's change: those of its two sums, its squared length, and 1.

extern "C" __global__ void find_changed(Replica replica, i64 rows, bool* changed) {
    const i64 row = warp_index();
    if (row >= rows) return;
    const int lane = warp_lane();
    bool differs = lane < 2 && replica.states[4 * row + 2 + lane] != replica.old_states[4 * row + 2 + lane];
    for (i64 i = row * replica.stride + lane; i < (row + 1) * replica.stride; i += 32)
        differs |= replica.table[i] != replica.old_table[i];
    differs = __any_sync(WHOLE_WARP, differs);
    if (lane == 0) changed[row] = differs;
}

extern "C" __global__ void gather(Replica replica, const i64* rows, i64 count, float* changes) {
    if (warp_index() >= count) return;
    const i64 row = rows[warp_index()], stride = replica.stride, state = 4 * row + 2 + warp_lane();
    float* change = changes + warp_index() * (stride + CHANGE_EXTRAS);
    const float *now = replica.states + 4 * row + 2, *old = replica.old_states + 4 * row + 2;
    const float weight = replica.adagrad ? reach(old[0] + old[1], (now[0] - old[0]) + (now[1] - old[1])) : 1;
    float square = 0;
    for (int column = warp_lane(); column < stride; column += 32) {
        const i64 place = row * stride + column;
        const float difference = weight * (replica.table[place] - replica.old_table[place]);
        change[column] = difference, square += difference * difference;
    }
    square = warp_sum(square);
    if (warp_lane() < 2) change[stride + warp_lane()] = replica.states[state] - replica.old_states[state];
    if (warp_lane() == 2 || warp_lane() == 3) change[stride + warp_lane()] = warp_lane() == 2 ? square : 1;
}

extern "C" __global__ void merge(Replica replica, const i64* rows, i64 count, const float* sums, const float* least,
                                 i64 capped_rows, float max_norm) {
    if (warp_index() >= count) return;
    const i64 row = rows[warp_index()], stride = replica.stride, state = 4 * row + 2 + warp_lane();
    const float* change = sums + warp_index() * (stride + CHANGE_EXTRAS);
    float *now = replica.table + row * stride, *old = replica.old_table + row * stride;
    float together = 0, square = 0;
    for (int column = warp_lane(); column < stride; column += 32) together += change[column] * change[column];
    together = warp_sum(together);
    const float apart = change[stride + 2], *old_sums = replica.old_states + 4 * row + 2;
    float factor = together > apart ? fmaxf(least[warp_index()], apart / together) : 1;
    if (replica.adagrad) factor /= reach(old_sums[0] + old_sums[1], change[stride] + change[stride + 1]);
    for (int column = warp_lane(); column < stride; column += 32) {
        now[column] = old[column] + factor * change[column];
        square += now[column] * now[column];
    }
    square = warp_sum(square);
    const bool is_long = row < capped_rows && square > max_norm * max_norm;
    const float shrinkage = is_long ? max_norm * fmaf(0, square, rsqrtf(square)) : 1;  // NaN after an overflow.
    for (int column = warp_lane(); column < stride; column += 32) old[column] = now[column] *= shrinkage;
    const float among = replica.adagrad ? 1 : change[stride + 3];  // Means are averaged over the processes.
    if (warp_lane() < 2) replica.states[state] = replica.old_states[state] += change[stride + warp_lane()] / among;
}
