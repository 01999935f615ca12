/* Attention under the steps in which a graph masks its scores.
 *
 * The steps become one additive mask, for a bounded number of rows at a time. Graphs hide a key
 * with a finite number. So a row with no visible key is still a softmax, and that is kept. In other
 * rows a number that swamps any score becomes -inf, so that its keys are skipped. */
#ifndef PLUGIN_MASKS_H
#define PLUGIN_MASKS_H

#include "common/doubts.h"
#include "common/view.h"

typedef enum mask_action {
    ADD_BIAS,    /* x is added */
    FILL_UNLESS, /* `number` stands where x is not positive */
    FILL_WHERE,  /* and where it is */
    FILL_FUTURE, /* and for row i after key i + offset; there is no x */
    RAISE_TO,    /* `number` is the least that remains; there is no x */
} mask_action;

typedef struct mask_step {
    mask_action action;
    float number;
    view x; /* broadcasts to (B, H, Sq, Sk); float for a bias, and otherwise bool or int32 */
    int64_t offset;
} mask_step;

enum { MAX_MASK_STEPS = 8 };

/* `args` has no mask, and its band, if any, is causal from one offset. `empty_is_zero` is as in
 * row_rules. */
OrtStatus *attend_masked(node_run *run, const bandattn_args *args, const mask_step *steps,
                         int count, bool empty_is_zero);

#endif
