#include "api/checks/cache.h"
#include "api/checks/form.h"
#include "api/checks/format.h"
#include "api/checks/number.h"
#include "api/checks/overlap.h"
#include "api/checks/tokens.h"
#include "api/context.h"
#include "api/growable.h"
#include "cpu/rowwise/rowwise.h"

/* `n` is 0 for the keys and 1 for the values. */
static bandattn_status check_cache(const bandattn_append_args *a, ba_append *p, int n,
                                   const ba_role *role, bandattn_error *error) {
    const bool on_device = p->added.on_device;
    const ba_stored stored[] = {
        {"k_cache", "k_format", "k_scale", &a->k_cache, &a->k_scale, a->k_format, on_device},
        {"v_cache", "v_format", "v_scale", &a->v_cache, &a->v_scale, a->v_format, on_device}};
    p->computes_scale[n] = n ? a->compute_v_scale : a->compute_k_scale;
    BA_TRY(ba_size_stored(&stored[n], role, &p->dim[n], error));
    return ba_check_stored(&stored[n], role, p->dim[n], p->computes_scale[n], &p->to[n],
                           &p->scale[n], error);
}

static bandattn_status check_tensors(const bandattn_append_args *a, ba_append *p,
                                     bandattn_error *error) {
    BA_TRY(ba_check_new_tokens("k", &a->k, &a->cu_seqlens, &a->at, &p->added, &p->from[0], error));
    BA_TRY(ba_check_head_size("k", &a->k, &p->dim[0], error));
    const bool paged = ba_given(&a->block_table);
    const ba_role k_cache =
        BA_ROLE("k_cache", paged ? "(pages, page size, Hk, D)" : "(B, Sk, Hk, D)", BA_FLOATS,
                paged ? BA_ANY : p->added.batch, BA_ANY, p->added.heads, p->dim[0]);
    BA_TRY(check_cache(a, p, 0, &k_cache, error));
    BA_TRY(
        ba_size_cache("k_cache", &a->k_cache, &a->block_table, p->added.batch, &p->cache, error));
    BA_TRY(ba_check_table(&a->block_table, &p->cache, error));
    p->cache.ring = a->ring;

    p->tensors = ba_given(&a->v) || ba_given(&a->v_cache) ? 2 : 1;
    if (p->tensors == 1)
        return a->v_format || ba_given(&a->v_scale) || a->compute_v_scale
                   ? BA_BAD_VALUE("v_format or v_scale is set, but there is no v_cache")
                   : BANDATTN_OK;
    const ba_role v = ba_role_like("v", "k's shape with any last axis", &a->k, BA_ANY);
    BA_TRY(ba_check_tensor(&a->v, &v, &p->from[1], error));
    BA_TRY(ba_check_head_size("v", &a->v, &p->dim[1], error));
    const ba_role v_cache =
        ba_role_like("v_cache", "k_cache's shape with Dv", &a->k_cache, p->dim[1]);
    return check_cache(a, p, 1, &v_cache, error);
}

static bandattn_status check_fit(const ba_append *p, int64_t b, bandattn_error *error) {
    const ba_sequence seq = ba_append_sequence(p, b);
    if (seq.q_len > seq.kv_size)
        return BA_BAD_VALUE("k has " I64 " new tokens for sequence " I64
                            ": they do not fit in its " I64 " slots",
                            seq.q_len, b, seq.kv_size);
    const int64_t end = p->cache.ring ? BA_MAX_POSITION + 1 : seq.kv_size;
    BA_TRY(ba_check_value(
        "at", &p->added.at, b, 0, end - seq.q_len,
        p->cache.ring ? BA_POSITION_LIMIT : "or the new tokens do not fit in the cache", error));
    if (p->added.on_device) return BANDATTN_OK;
    return ba_check_pages(&p->cache, &seq, (ba_range){seq.q_offset, seq.q_offset + seq.q_len},
                          error);
}

bandattn_status bandattn_append(const bandattn_context *context, const bandattn_append_args *args,
                                bandattn_error *error) {
    bandattn_context c;
    bandattn_append_args a;
    ba_append p = {0};
    BA_TRY(ba_resolve_context(context, &c, error));
    BA_TRY(ba_read_struct("args", args, BA_SIZE_THROUGH(bandattn_append_args, block_table), &a,
                          sizeof a, error));
    p.added.on_device = c.device.kind;
    BA_TRY(check_tensors(&a, &p, error));
    for (int64_t b = 0; ba_tokens_are_readable(&p.added) && b < p.added.batch; b++)
        BA_TRY(check_fit(&p, b, error));
    const bandattn_tensor none = {0};
    const ba_named tensors[] = {{"k_cache", &a.k_cache},
                                {"v_cache", &a.v_cache},
                                {"k_scale", a.compute_k_scale ? &a.k_scale : &none},
                                {"v_scale", a.compute_v_scale ? &a.v_scale : &none},
                                {"k_scale", a.compute_k_scale ? &none : &a.k_scale},
                                {"v_scale", a.compute_v_scale ? &none : &a.v_scale},
                                {"k", &a.k},
                                {"v", &a.v},
                                {"at", &a.at.each},
                                {"cu_seqlens", &a.cu_seqlens},
                                {"block_table", &a.block_table}};
    BA_TRY(ba_check_overlap(tensors, 4, sizeof tensors / sizeof *tensors, error));
    if (c.device.kind) return ba_gpu_append(&c.device, &p, error);
    ba_cpu_append(&p, c.features, &c.threads);
    return BANDATTN_OK;
}
