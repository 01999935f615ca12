#include "api/checks/tokens.h"

#include "api/checks/form.h"
#include "api/checks/number.h"

bandattn_status ba_check_new_tokens(const char *name, const bandattn_tensor *t,
                                    const bandattn_tensor *cu_seqlens, const bandattn_per_seq *at,
                                    ba_new_tokens *added, ba_view *view, bandattn_error *error) {
    ba_role role = BA_ROLE(name, "(B, S, heads, D)", BA_FLOATS, BA_ANY, BA_ANY, BA_ANY, BA_ANY);
    if (ba_given(cu_seqlens)) role = ba_packed_role(role, "(T, heads, D) with cu_seqlens");
    BA_TRY(ba_check_tensor(t, &role, view, error));
    added->batch = role.packed ? BA_ANY : t->shape[0];
    added->tokens.size = t->shape[t->rank - 3];
    added->heads = t->shape[t->rank - 2];
    if (role.packed) BA_TRY(ba_count_sequences("cu_seqlens", cu_seqlens, &added->batch, error));
    BA_TRY(ba_check_starts("cu_seqlens", cu_seqlens, added->on_device, &added->tokens, error));
    BA_TRY(ba_check_per_seq("at", at, added->batch, &added->at, error));
    if (!added->at.given)
        return BA_BAD_VALUE(
            "at is not given: it must be the position of each sequence's first new token");
    return BANDATTN_OK;
}

ba_role ba_role_like(const char *name, const char *axes, const bandattn_tensor *like,
                     int64_t channels) {
    ba_role role = {.name = name,
                    .axes = axes,
                    .types = BA_FLOATS,
                    .rank = like->rank,
                    .packed = like->rank == 3};
    memcpy(role.shape, like->shape, sizeof role.shape);
    role.shape[role.rank - 1] = channels;
    return role;
}
