/* Checks of how tokens and caches are stored, for every call that takes them. Each has two halves:
 * one for shapes, which reads no memory, and one for contents. */
#ifndef BA_API_CHECKS_FORM_H
#define BA_API_CHECKS_FORM_H

#include "api/checks/tensor.h"
#include "core/problem.h"

/* The role for a packed tensor: `dense` without its batch axis. */
ba_role ba_packed_role(ba_role dense, const char *axes);

/* The number of sequences that cumulative lengths describe. `batch` may be BA_ANY on entry. */
bandattn_status ba_count_sequences(const char *name, const bandattn_tensor *starts, int64_t *batch,
                                   bandattn_error *error);

/* Sets `tokens->starts`, if they are given, for an axis whose size is already there. */
bandattn_status ba_check_starts(const char *name, const bandattn_tensor *starts, bool on_device,
                                ba_tokens *tokens, bandattn_error *error);

/* Sets the sizes of a cache from its checked k, and from its block table if it has one. */
bandattn_status ba_size_cache(const char *name, const bandattn_tensor *k,
                              const bandattn_tensor *table, int64_t batch, ba_cache *cache,
                              bandattn_error *error);

bandattn_status ba_check_table(const bandattn_tensor *table, ba_cache *cache,
                               bandattn_error *error);

#endif
