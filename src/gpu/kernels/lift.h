/* CDNA2's matrix cores take subnormal operands for 0. In f16 that is every weight under 2^-14, and
 * so most of a long row. There, weights are multiplied by a power of two before they are rounded,
 * and their sums divided by it at the end. Everywhere else, all of this compiles to nothing. */
#ifndef BA_GPU_LIFT_H
#define BA_GPU_LIFT_H

#include "gpu/kernels/products.h"

namespace ba {

template <int32_t T> constexpr bool LIFTS = (T == BANDATTN_F16 && FLUSHES_SUBNORMALS);

/* For weights that are at most 1. */
template <int32_t T> constexpr float LIFT = LIFTS<T> ? 0x1p15f : 1;

/* For weights of any size, on one row. As in an online softmax, the gain falls when a larger one
 * comes, and the sums so far follow it. */
template <int32_t T> struct running_lift {
    float gain = 0x1p40f;

    template <int N, int COLUMNS>
    GPU_FN void raise(sums (&weights)[N], sums (&so_far)[COLUMNS], int slot) {
        if constexpr (LIFTS<T>) {
            float top = 0x1p-40f;
            for_row(weights, slot, [&](float x, int) { top = fmaxf(top, fabsf(x)); });
            const float old = gain;
            gain = fminf(gain, 0x1p14f * inverse_of_power(fminf(row_max(top), 0x1p40f)));
            scale_row(weights, slot, gain);
            scale_row(so_far, slot, gain * inverse_of_power(old));
        }
    }

    template <int COLUMNS> GPU_FN void lower(sums (&all)[COLUMNS], int slot) const {
        if constexpr (LIFTS<T>) scale_row(all, slot, inverse_of_power(gain));
    }

    /* Of the largest power of two that is at most x. */
    static GPU_FN float inverse_of_power(float x) {
        return ba_float_of_bits((254 - (ba_bits_of_float(x) >> 23)) << 23);
    }
};

} // namespace ba

#endif
