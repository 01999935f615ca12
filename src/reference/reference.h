/* The definition in float64. A function may run out of memory before it writes, or be
 * interrupted between rows. */
#ifndef BA_REFERENCE_H
#define BA_REFERENCE_H

#include "core/delta_rule.h"
#include "core/gradients.h"
#include "core/indexer.h"

bandattn_status ba_reference_attention(const ba_problem *p);

/* The problem's `out` is the matrix, with `keys` entries on its last axis. */
bandattn_status ba_reference_weights(const ba_problem *p, int32_t kind, int64_t keys);

bandattn_status ba_reference_backward(const ba_problem *p, const ba_gradients *g);

bandattn_status ba_reference_indexer(const ba_indexer *p);
bandattn_status ba_reference_delta_rule(const ba_delta_rule *p);

#endif
