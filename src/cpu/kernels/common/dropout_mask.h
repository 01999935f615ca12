/* The dropout mask in the transposed layout, with a row in each lane: that of core/dropout.h, or
 * the caller's. */
#ifndef BA_CPU_DROPOUT_MASK_H
#define BA_CPU_DROPOUT_MASK_H

#include "cpu/kernels/common/strip.h"

/* Writes the factor for each of a column's weights, 0 or keep_scale, as lines `stride` apart. */
void with_vec(ba_generate_dropout_mask)(const ba_step *step, int row, index_range keys,
                                        float *restrict keep, ptrdiff_t stride);

/* The mask of a column of the forward pass, a vector for each key, or NULL without dropout. */
INLINE const float *dropout_mask_of(const ba_step *step, column c, index_range keys, float *room) {
    if (!step->dropout.params) return NULL;
    with_vec(ba_generate_dropout_mask)(step, c.row, keys, room, VEC);
    return room;
}

INLINE vec after_dropout(vec weight, const float *keep, ptrdiff_t j) {
    return keep ? vec_mul(weight, vec_load(keep + j * VEC)) : weight;
}

#endif
