/* Turns the state of a row's online softmax into its LSE, and for the backward pass, turns the LSE
 * back into the constants that give the row's weights. */
#ifndef BA_CORE_ROW_WEIGHTS_H
#define BA_CORE_ROW_WEIGHTS_H

#include "core/scoring.h"

/* It is returned by value, since hipcc keeps a result behind a pointer in scratch memory. */
typedef struct ba_final_row {
    float denominator;
    double lse;
} ba_final_row;

/* The softmax denominator is relative to the row's maximum, and is 1 for a row that saw no key. The
 * sink logit is added only here, so it counts once however the keys were split. */
BA_INLINE ba_final_row ba_finalize_row(const ba_scoring *scoring, float max, float sum, double sink,
                                       bool wants_lse) {
    ba_final_row row = {1, sink};
    if (sum == 0) return row;
    const double top = max * scoring->unit, z = sink == -INFINITY ? sum : sum + exp(sink - top);
    if (wants_lse && z != INFINITY) row.lse = top + log(z);
    row.denominator = (float)z;
    return row;
}

/* The weight of a score x is 2^((x - max) * to_log2 + shift), and always 0 in a row without keys.
 * `max` is the row's largest score, or a number that serves as well: its LSE, or 0. */
typedef struct ba_row_weights {
    float max, shift;
    double sink_share; /* the weight of the sink logit */
} ba_row_weights;

/* Past this size, the rounding of an f32 LSE would show in the weights, and with a mask of
 * finfo.min it has lost ln Z altogether. Such a row's maximum and sum are recomputed. */
BA_INLINE bool ba_trusts_lse(double lse) { return fabs(lse) <= 32; }

BA_INLINE ba_row_weights ba_no_weights(double sink_share) {
    const ba_row_weights w = {FLT_MAX, -INFINITY, sink_share};
    return w;
}

BA_INLINE ba_row_weights ba_weights_of_lse(const ba_scoring *scoring, double lse, double sink) {
    ba_row_weights w = ba_no_weights(sink == -INFINITY ? 0 : exp(fmin(sink - lse, 0.0)));
    if (lse == -INFINITY) return w;
    /* A large LSE is subtracted from the score before the scaling, where subtraction is exact. */
    const double max = ba_trusts_lse(lse) ? 0 : lse / scoring->unit;
    w.max = fabs(max) <= FLT_MAX ? (float)max : 0;
    w.shift = (float)((w.max * scoring->unit - lse) * BA_LOG2E);
    return w;
}

BA_INLINE ba_row_weights ba_weights_of_sum(const ba_scoring *scoring, float max, float sum,
                                           double sink) {
    if (sum == 0) return ba_no_weights(sink != -INFINITY);
    const double of_sink = sink == -INFINITY ? 0 : exp(sink - max * scoring->unit);
    const ba_row_weights w = {max, (float)-log2(sum + of_sink), 1 / (1 + sum / of_sink)};
    return w;
}

#endif
