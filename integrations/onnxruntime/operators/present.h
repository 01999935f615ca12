/* Filling a node's present outputs: its KV cache after this step. */
#ifndef PLUGIN_PRESENT_H
#define PLUGIN_PRESENT_H

#include "common/run.h"

/* Writes the past, which may be absent, and then `current`, which may be too, and zeros in the
 * slots that remain. All are (B, tokens, heads, channels) of one type, and the past and the present
 * lie heads first. If `lengths` is not NULL, only so many tokens of each sequence's past are
 * copied. */
OrtStatus *fill_present(const node_run *run, const bandattn_tensor *past, const int64_t *lengths,
                        const bandattn_tensor *current, const bandattn_tensor *present);

/* The present output of this index and (B, heads, slots, channels) shape, or temporary memory if
 * the node does not have it. */
OrtStatus *make_present(node_run *run, size_t index, int32_t dtype, const int64_t *shape,
                        bandattn_tensor *present);

#endif
