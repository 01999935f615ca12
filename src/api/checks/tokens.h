#ifndef BA_API_CHECKS_TOKENS_H
#define BA_API_CHECKS_TOKENS_H

#include "api/checks/tensor.h"
#include "core/rowwise.h"

/* Checks a tensor of new tokens, dense or packed, with its `cu_seqlens` and the presence of `at`.
 */
bandattn_status ba_check_new_tokens(const char *name, const bandattn_tensor *t,
                                    const bandattn_tensor *cu_seqlens, const bandattn_per_seq *at,
                                    ba_new_tokens *added, ba_view *view, bandattn_error *error);

/* The role of a float tensor with the shape of the checked `like`, but for its last axis. */
ba_role ba_role_like(const char *name, const char *axes, const bandattn_tensor *like,
                     int64_t channels);

/* Whether the host can tell each sequence's tokens and their positions. */
static inline bool ba_tokens_are_readable(const ba_new_tokens *added) {
    return !added->on_device || !(added->tokens.starts.dtype || added->at.each.dtype);
}

#endif
