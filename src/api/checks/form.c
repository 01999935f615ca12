#include "api/checks/form.h"

ba_role ba_packed_role(ba_role dense, const char *axes) {
    ba_role role = dense;
    role.axes = axes;
    role.rank--;
    role.packed = true;
    memcpy(role.shape, dense.shape + 1, sizeof *role.shape * (size_t)role.rank);
    return role;
}

static ba_role starts_role(const char *name, int64_t batch) {
    return BA_ROLE(name, "(B + 1)", BA_INDICES, batch == BA_ANY ? BA_ANY : batch + 1);
}

bandattn_status ba_count_sequences(const char *name, const bandattn_tensor *starts, int64_t *batch,
                                   bandattn_error *error) {
    const ba_role role = starts_role(name, *batch);
    BA_TRY(ba_check_shape(starts, &role, error));
    if (!starts->shape[0])
        return BA_BAD_VALUE("%s is empty: it must hold at least its first 0", name);
    *batch = starts->shape[0] - 1;
    return BANDATTN_OK;
}

bandattn_status ba_check_starts(const char *name, const bandattn_tensor *starts, bool on_device,
                                ba_tokens *tokens, bandattn_error *error) {
    const ba_role role = starts_role(name, BA_ANY);
    BA_TRY(ba_check_optional(starts, &role, &tokens->starts, error));
    for (int64_t b = 0, before = 0; tokens->starts.dtype && !on_device && b < starts->shape[0];
         b++) {
        const int64_t start = ba_index_at(&tokens->starts, b, 0, 0);
        if (b == 0 && start) return BA_BAD_VALUE("%s[0] is " I64 ": it must be 0", name, start);
        if (start < before)
            return BA_BAD_VALUE("%s[" I64 "] is " I64 ", after " I64
                                ": cumulative lengths must not decrease",
                                name, b, start, before);
        if (start > tokens->size)
            return BA_BAD_VALUE("%s[" I64 "] is " I64 ": it must be at most " I64
                                ", the number of packed tokens",
                                name, b, start, tokens->size);
        before = start;
    }
    return BANDATTN_OK;
}

static ba_role table_role(int64_t batch) {
    return BA_ROLE("block_table", "(B, pages of a sequence)", BA_INDICES, batch, BA_ANY);
}

bandattn_status ba_size_cache(const char *name, const bandattn_tensor *k,
                              const bandattn_tensor *table, int64_t batch, ba_cache *cache,
                              bandattn_error *error) {
    cache->slots.size = k->shape[k->rank - 3];
    if (!ba_given(table)) return BANDATTN_OK;
    const ba_role role = table_role(batch);
    BA_TRY(ba_check_shape(table, &role, error));
    cache->pages = k->shape[0];
    cache->page_size = k->shape[1];
    if (!cache->page_size) return BA_BAD_VALUE("%s has page size 0: it must be at least 1", name);
    cache->slots.size = ba_min(table->shape[1] * cache->page_size, BA_MAX_POSITION + 1);
    return BANDATTN_OK;
}

bandattn_status ba_check_table(const bandattn_tensor *table, ba_cache *cache,
                               bandattn_error *error) {
    const ba_role role = table_role(BA_ANY);
    return ba_check_optional(table, &role, &cache->table, error);
}
