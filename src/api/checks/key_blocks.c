#include "api/checks/key_blocks.h"

#include "api/checks/form.h"

static ba_role role_of(const ba_problem *p) {
    const ba_role dense = BA_ROLE("key_blocks", "(B, heads, ceil(Sq / qb), n)", BA_INDICES, BA_ANY,
                                  BA_ANY, BA_ANY, BA_ANY);
    return p->packed_queries ? ba_packed_role(dense, "(heads, T, n) with cu_seqlens_q") : dense;
}

static bandattn_status check_block_size(const bandattn_args *a, const ba_problem *p,
                                        bandattn_error *error) {
    const int64_t qb = a->block_size[0], kb = a->block_size[1];
    if (!qb && !kb)
        return BA_BAD_VALUE("key_blocks is set without block_size: give (qb, kb), the queries that "
                            "share a list and the keys in a block. Lists of single tokens for each "
                            "query have (1, 1)");
    if (ba_min(qb, kb) < 1 || ba_max(qb, kb) > BA_MAX_POSITION)
        return BA_BAD_VALUE("block_size is (" I64 ", " I64 "): each must be 1 to 2^31 - 1", qb, kb);
    if (p->packed_queries && qb != 1)
        return BA_BAD_VALUE("block_size is (" I64 ", " I64
                            "): with cu_seqlens_q each query has its "
                            "own list, so qb must be 1",
                            qb, kb);
    return BANDATTN_OK;
}

bandattn_status ba_size_key_blocks(const bandattn_args *a, ba_problem *p, bandattn_error *error) {
    if (!ba_given(&a->key_blocks))
        return a->block_size[0] || a->block_size[1]
                   ? BA_BAD_VALUE("block_size is set without key_blocks: give both or neither")
                   : BANDATTN_OK;
    if (p->on_device)
        return BA_FAIL(BANDATTN_UNSUPPORTED, "key_blocks is set: only the CPU has it. On a GPU, "
                                             "give the chosen keys as a bool mask");
    BA_TRY(check_block_size(a, p, error));
    const ba_role role = role_of(p);
    BA_TRY(ba_check_shape(&a->key_blocks, &role, error));

    const int64_t *shape = a->key_blocks.shape + role.rank - 3, batch = a->key_blocks.shape[0];
    const int64_t qb = a->block_size[0], lists = ba_ceil_div(p->queries.size, qb);
    if (!role.packed && batch != 1 && batch != p->batch)
        return BA_BAD_VALUE("key_blocks has " I64 " sequences on its first axis: it must have 1 or "
                            "B = " I64,
                            batch, p->batch);
    if (shape[0] != 1 && shape[0] != p->kv_heads && shape[0] != p->heads)
        return BA_BAD_VALUE("key_blocks has " I64 " heads: in %s, heads must be 1, Hk = " I64
                            " or H = " I64,
                            shape[0], role.axes, p->kv_heads, p->heads);
    if (shape[1] != lists)
        return BA_BAD_VALUE("key_blocks has " I64 " lists on its last axis but one: " I64
                            " queries in blocks of " I64 " need " I64,
                            shape[1], p->queries.size, qb, lists);
    p->key_blocks = (ba_key_blocks){.given = true,
                                    .entries = shape[2],
                                    .heads = p->heads / shape[0],
                                    .queries = qb,
                                    .block_keys = a->block_size[1]};
    return BANDATTN_OK;
}

static bandattn_status check_list(const ba_key_blocks *k, const ba_sequence *seq, int64_t i,
                                  int64_t h, bandattn_error *error) {
    const ba_view list = ba_list_of(k, seq, i, h);
    for (int64_t n = 0; n < k->entries; n++)
        if (ba_index_at(&list, n, 0, 0) < -1)
            return BA_BAD_VALUE("key_blocks has " I64 " at entry " I64 " of the list for query " I64
                                " and head " I64 " of sequence " I64
                                ": it must be a block's index, or -1 for none",
                                ba_index_at(&list, n, 0, 0), n, i, h, seq->index);
    return BANDATTN_OK;
}

bandattn_status ba_check_key_blocks(const bandattn_args *a, ba_problem *p, bandattn_error *error) {
    ba_key_blocks *k = &p->key_blocks;
    if (!k->given) return BANDATTN_OK;
    const ba_role role = role_of(p);
    BA_TRY(ba_check_tensor(&a->key_blocks, &role, &k->lists, error));
    for (int64_t b = 0; k->entries && b < p->batch; b++) {
        const ba_sequence seq = ba_sequence_at(p, b);
        for (int64_t h = 0; h < p->heads; h += k->heads)
            for (int64_t i = 0; i < seq.q_len; i += k->queries)
                BA_TRY(check_list(k, &seq, i, h, error));
    }
    return BANDATTN_OK;
}
