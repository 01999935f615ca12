/* Elements of any type, and reductions of floats. */
#ifndef BA_GPU_NUMBERS_H
#define BA_GPU_NUMBERS_H

#include <tile.h>

#include "gpu/job.h"

namespace ba {

constexpr int THREADS = WARPS * LANES;

/* A bool loads as the bias that it stands for. */
GPU_FN float load_float(const char *at, int32_t dtype) {
    if (dtype == BANDATTN_F32) return *(const float *)at;
    if (dtype == BANDATTN_BOOL) return *at ? 0 : -INFINITY;
    const uint16_t half = *(const uint16_t *)at;
    return dtype == BANDATTN_F16 ? from_f16(half) : ba_from_bf16(half);
}

GPU_FN void store_float(char *at, int32_t dtype, float x) {
    if (dtype == BANDATTN_F32)
        *(float *)at = x;
    else
        *(uint16_t *)at = dtype == BANDATTN_F16 ? to_f16(x) : ba_to_bf16(x);
}

/* Channel e of a row of the tensor. */
GPU_FN float channel(const ba_view &t, const char *row, int e) {
    return load_float(row + e * t.stride[3], t.dtype);
}

/* Over every `step`th channel from `first` on. */
GPU_FN float dot_of(const ba_view &a, const char *x, const ba_view &b, const char *y, int count,
                    int first = 0, int step = 1) {
    float sum = 0;
    for (int e = first; e < count; e += step)
        sum = fmaf(channel(a, x, e), channel(b, y, e), sum);
    return sum;
}

/* Joins a word across the lanes of the warp. Every lane gets the same result. */
template <class Join> GPU_FN uint32_t across_warp(uint32_t x, Join join) {
    UNROLL
    for (int lanes = 1; lanes < LANES; lanes *= 2)
        x = join(x, shuffle_xor(x, lanes));
    return x;
}

struct add_floats {
    GPU_FN uint32_t operator()(uint32_t a, uint32_t b) const {
        return ba_bits_of_float(ba_float_of_bits(a) + ba_float_of_bits(b));
    }
};

struct max_floats {
    GPU_FN uint32_t operator()(uint32_t a, uint32_t b) const {
        return ba_bits_of_float(fmaxf(ba_float_of_bits(a), ba_float_of_bits(b)));
    }
};

GPU_FN float row_sum(float x) {
    return ba_float_of_bits(across_row(ba_bits_of_float(x), add_floats()));
}
GPU_FN float row_max(float x) {
    return ba_float_of_bits(across_row(ba_bits_of_float(x), max_floats()));
}
GPU_FN float warp_sum(float x) {
    return ba_float_of_bits(across_warp(ba_bits_of_float(x), add_floats()));
}
GPU_FN float warp_max(float x) {
    return ba_float_of_bits(across_warp(ba_bits_of_float(x), max_floats()));
}

} // namespace ba

#endif
