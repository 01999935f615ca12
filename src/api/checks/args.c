#include "api/checks/args.h"

#include "api/checks/band.h"
#include "api/checks/cache.h"
#include "api/checks/form.h"
#include "api/checks/format.h"
#include "api/checks/key_blocks.h"
#include "api/checks/number.h"
#include "api/growable.h"
#include "api/workspace.h"
#include "runtime/float_mode.h"

int ba_float_types(const ba_call *call) {
    const bool on_kernels = call->purpose <= BA_FOR_GPU || call->purpose == BA_FOR_INDEXER;
    return on_kernels ? BA_FLOATS : BA_FLOATS | BA_F64;
}

static bool writes_matrix(const ba_call *call) { return call->purpose >= BA_FOR_WEIGHTS; }
static bool is_indexer(const ba_call *call) { return call->purpose >= BA_FOR_INDEXER; }

static const char *out_name(const ba_call *call) {
    return is_indexer(call) ? "scores" : writes_matrix(call) ? "weights" : "out";
}

/* The axes of a mask or a matrix. The indexer's have a row for each KV head. */
static const char *matrix_axes(const ba_call *call, bool packed) {
    if (is_indexer(call)) return packed ? "(Hk, T, Sk) with cu_seqlens_q" : "(B, Hk, Sq, Sk)";
    return packed ? "(H, T, Sk) with cu_seqlens_q" : "(B, H, Sq, Sk)";
}

static bool packed_queries(const bandattn_args *a) { return ba_given(&a->cu_seqlens_q); }

/* Packed queries may also read a dense cache, which then shows by its rank. */
static bool packed_keys(const bandattn_args *a) {
    return ba_given(&a->cu_seqlens_k) ||
           (packed_queries(a) && !ba_given(&a->block_table) && a->k.rank != 4);
}

static ba_role query_role(const ba_call *call, ba_role dense, const char *packed_axes) {
    return packed_queries(&call->args) ? ba_packed_role(dense, packed_axes) : dense;
}

static ba_role q_role(const ba_call *call) {
    return query_role(
        call, BA_ROLE("q", "(B, Sq, H, D)", ba_float_types(call), BA_ANY, BA_ANY, BA_ANY, BA_ANY),
        "(T, H, D) with cu_seqlens_q");
}

static ba_role k_role(const ba_call *call) {
    const ba_problem *p = &call->problem;
    if (ba_given(&call->args.block_table))
        return BA_ROLE("k", "(pages, page size, Hk, D)", ba_float_types(call), BA_ANY, BA_ANY,
                       BA_ANY, p->dim);
    const ba_role dense =
        BA_ROLE("k", "(B, Sk, Hk, D)", ba_float_types(call), p->batch, BA_ANY, BA_ANY, p->dim);
    return packed_keys(&call->args) ? ba_packed_role(dense, "(Tk, Hk, D)") : dense;
}

static ba_role v_role(const ba_call *call) {
    ba_role role = k_role(call);
    role.name = "v";
    role.axes = "k's shape with any last axis";
    memcpy(role.shape, call->args.k.shape, sizeof role.shape);
    role.shape[role.rank - 1] = BA_ANY;
    return role;
}

static ba_stored stored_keys(const ba_call *call) {
    const bandattn_args *a = &call->args;
    return (ba_stored){
        "k", "k_format", "k_scale", &a->k, &a->k_scale, a->k_format, call->problem.on_device};
}

static ba_stored stored_values(const ba_call *call) {
    const bandattn_args *a = &call->args;
    return (ba_stored){
        "v", "v_format", "v_scale", &a->v, &a->v_scale, a->v_format, call->problem.on_device};
}

/* The last axis of a mask or of the weights. In any form but the dense one, a size that covers the
 * keys will do. */
static int64_t key_axis(const ba_call *call) {
    const bandattn_args *a = &call->args;
    const bool dense =
        !ba_given(&a->block_table) && !a->ring && !packed_queries(a) && !packed_keys(a);
    return dense ? call->problem.cache.slots.size : BA_ANY;
}

static ba_role out_role(const ba_call *call) {
    const ba_problem *p = &call->problem;
    const int64_t tokens = p->queries.size;
    const int types = ba_float_types(call);
    if (writes_matrix(call))
        return query_role(call,
                          BA_ROLE(out_name(call), matrix_axes(call, false), types, p->batch,
                                  p->heads, tokens, key_axis(call)),
                          matrix_axes(call, true));
    return query_role(call,
                      BA_ROLE("out", "(B, Sq, H, Dv)", types, p->batch, tokens, p->heads, p->v_dim),
                      "(T, H, Dv)");
}

static bandattn_status size_queries(ba_call *call, bandattn_error *error) {
    const bandattn_args *a = &call->args;
    ba_problem *p = &call->problem;
    const ba_role q = q_role(call);
    BA_TRY(ba_check_shape(&a->q, &q, error));
    BA_TRY(ba_check_head_size("q", &a->q, &p->dim, error));
    p->queries.size = a->q.shape[q.rank - 3];
    p->heads = a->q.shape[q.rank - 2];
    p->batch = q.packed ? BA_ANY : a->q.shape[0];
    return q.packed ? ba_count_sequences("cu_seqlens_q", &a->cu_seqlens_q, &p->batch, error)
                    : BANDATTN_OK;
}

static bandattn_status size_keys(ba_call *call, bandattn_error *error) {
    const bandattn_args *a = &call->args;
    ba_problem *p = &call->problem;
    if (ba_given(&a->cu_seqlens_k) && ba_given(&a->block_table))
        return BA_BAD_VALUE("cu_seqlens_k and block_table are both set: a paged cache takes its "
                            "lengths from kv_len");
    if (ba_given(&a->cu_seqlens_k))
        BA_TRY(ba_count_sequences("cu_seqlens_k", &a->cu_seqlens_k, &p->batch, error));
    const ba_role k = k_role(call);
    const ba_stored keys = stored_keys(call);
    BA_TRY(ba_size_stored(&keys, &k, &p->dim, error));
    BA_TRY(ba_size_cache("k", &a->k, &a->block_table, p->batch, &p->cache, error));
    p->cache.ring = a->ring;
    p->kv_heads = a->k.shape[k.rank - 2];
    if (p->kv_heads < 1 || p->heads < 1 || p->heads % p->kv_heads)
        return BA_BAD_VALUE("q has " I64 " heads and k has " I64 ": H must be a positive multiple "
                            "of Hk, and heads are the last axis but one",
                            p->heads, p->kv_heads);
    p->group = p->heads / p->kv_heads;
    return BANDATTN_OK;
}

bandattn_status ba_check_sizes(const bandattn_args *args, ba_purpose purpose, ba_call *call,
                               bandattn_error *error) {
    bandattn_args *a = &call->args;
    ba_problem *p = &call->problem;
    call->purpose = purpose;
    *p = (ba_problem){.on_device = purpose == BA_FOR_GPU};
    BA_TRY(ba_read_struct("args", args, BA_SIZE_THROUGH(bandattn_args, workspace_size), a,
                          sizeof *a, error));
    BA_TRY(size_queries(call, error));
    BA_TRY(size_keys(call, error));
    if (writes_matrix(call)) {
        a->v = a->v_scale = a->lse = (bandattn_tensor){0};
    } else {
        const ba_role v = v_role(call);
        const ba_stored values = stored_values(call);
        BA_TRY(ba_size_stored(&values, &v, &p->v_dim, error));
    }

    if (a->compute < 0 || a->compute > BANDATTN_BF16)
        return BA_FAIL(BANDATTN_BAD_TYPE, "compute is type %d: it must be f32, f16 or bf16",
                       a->compute);
    const bool one_type = a->q.dtype == a->k.dtype && a->q.dtype == a->v.dtype;
    p->compute = a->compute ? a->compute : one_type ? a->q.dtype : BANDATTN_F32;
    p->invariant = a->invariant;
    p->should_stop = a->should_stop;
    p->user = a->user;
    p->packed_queries = packed_queries(a);
    p->packed_keys = packed_keys(a);
    return ba_size_key_blocks(a, p, error);
}

static bandattn_status check_mask_scale(const bandattn_args *a, ba_problem *p,
                                        bandattn_error *error) {
    if (!ba_given(&a->mask_scale)) return BANDATTN_OK;
    if (p->on_device)
        return BA_FAIL(BANDATTN_UNSUPPORTED,
                       "mask_scale is set: only the CPU has it. On a GPU, use alibi_slopes");
    if (!p->mask.dtype || p->mask.dtype == BANDATTN_BOOL)
        return BA_BAD_VALUE("mask_scale is set, but there is no float mask for it to multiply");
    const ba_role role = BA_ROLE("mask_scale", "(H)", BA_FLOATS | BA_F64, p->heads);
    BA_TRY(ba_check_tensor(&a->mask_scale, &role, &p->mask_scale, error));
    for (int64_t h = 0; h < p->heads; h++) {
        const double scale = ba_real_at(&p->mask_scale, h, 0);
        if (!(scale >= 0 && scale <= 1))
            return BA_BAD_VALUE("mask_scale[" I64 "] is %g: it must be 0 to 1", h, scale);
    }
    return BANDATTN_OK;
}

static bandattn_status check_dropout_mask(const bandattn_args *a, ba_role role, ba_problem *p,
                                          bandattn_error *error) {
    if (!ba_given(&a->dropout_mask)) return BANDATTN_OK;
    if (p->on_device)
        return BA_FAIL(BANDATTN_UNSUPPORTED,
                       "dropout_mask is set: only the CPU has it. On a GPU, use a seed");
    if (a->dropout == 0)
        return BA_BAD_VALUE("dropout_mask is set, but dropout is 0: give the rate that drew it");
    role.name = "dropout_mask";
    role.types = BA_BOOL;
    return ba_check_tensor(&a->dropout_mask, &role, &p->dropout_mask, error);
}

static bandattn_status check_tensors(ba_call *call, bandattn_error *error) {
    const bandattn_args *a = &call->args;
    ba_problem *p = &call->problem;
    const ba_role q = q_role(call), k = k_role(call), v = v_role(call), out = out_role(call);
    BA_TRY(ba_check_tensor(&a->q, &q, &p->q, error));
    const ba_stored keys = stored_keys(call), values = stored_values(call);
    BA_TRY(ba_check_stored(&keys, &k, p->dim, false, &p->k, &p->k_scale, error));
    if (!writes_matrix(call))
        BA_TRY(ba_check_stored(&values, &v, p->v_dim, false, &p->v, &p->v_scale, error));
    if (!is_indexer(call) || ba_given(&a->out))
        BA_TRY(ba_check_tensor(&a->out, &out, &p->out, error));

    const int floats = ba_float_types(call);
    const int64_t tokens = p->queries.size;
    const ba_role lse = query_role(
        call, BA_ROLE("lse", "(B, H, Sq)", BA_F32 | BA_F64, p->batch, p->heads, tokens), "(H, T)");
    ba_role mask = query_role(call,
                              BA_ROLE("mask", matrix_axes(call, false), floats | BA_BOOL, p->batch,
                                      p->heads, tokens, key_axis(call)),
                              matrix_axes(call, true));
    ba_role slopes = BA_ROLE("alibi_slopes", "(B, H)", BA_FLOATS | BA_F64, p->batch, p->heads);
    mask.broadcasts = slopes.broadcasts = true;
    BA_TRY(ba_check_optional(&a->lse, &lse, &p->lse, error));
    BA_TRY(ba_check_optional(&a->mask, &mask, &p->mask, error));
    BA_TRY(ba_check_optional(&a->alibi_slopes, &slopes, &p->slopes, error));
    BA_TRY(check_mask_scale(a, p, error));
    BA_TRY(check_dropout_mask(a, mask, p, error));
    p->mask_keys = a->mask.rank ? a->mask.shape[a->mask.rank - 1] : 1;
    return ba_check_sinks(&a->sinks, p->heads, p->on_device, &p->sinks, error);
}

static bandattn_status check_forms(const bandattn_args *a, ba_problem *p, bandattn_error *error) {
    BA_TRY(ba_check_starts("cu_seqlens_q", &a->cu_seqlens_q, p->on_device, &p->queries, error));
    BA_TRY(ba_check_table(&a->block_table, &p->cache, error));
    if (ba_given(&a->cu_seqlens_k))
        return ba_check_starts("cu_seqlens_k", &a->cu_seqlens_k, p->on_device, &p->cache.slots,
                               error);
    if (!packed_keys(a)) return BANDATTN_OK;
    if (p->cache.slots.size != p->queries.size)
        return BA_BAD_VALUE("k has " I64 " packed tokens and q has " I64 ": give cu_seqlens_k",
                            p->cache.slots.size, p->queries.size);
    p->cache.slots = p->queries;
    return BANDATTN_OK;
}

static __attribute__((noinline)) bandattn_status
check_numbers(const bandattn_args *a, ba_problem *p, bandattn_error *error) {
    BA_TRY(ba_check_scale(a->scale, p->dim, &p->scale, error));
    if (!ba_fits_f32(a->softcap) || a->softcap < 0)
        return BA_BAD_VALUE("softcap is %g: it must be positive and finite in f32", a->softcap);
    if (!(a->dropout >= 0 && a->dropout <= 1))
        return BA_BAD_VALUE("dropout is %g: it must be 0 to 1", a->dropout);
    p->dropout = ba_dropout_of(a->dropout, a->seed);
    p->softcap = a->softcap;

    for (int64_t i = 0; p->slopes.dtype && !p->on_device && i < p->batch * p->heads; i++) {
        const double slope = ba_real_at(&p->slopes, i / p->heads, i % p->heads);
        if (!ba_fits_f32(slope))
            return BA_BAD_VALUE("alibi_slopes is %g for head " I64 ": it must be finite in f32",
                                slope, i % p->heads);
    }
    return BANDATTN_OK;
}

static bandattn_status check_covers(const char *name, int64_t size, const ba_sequence *seq,
                                    bandattn_error *error) {
    if (size >= seq->kv_len - seq->kv_origin) return BANDATTN_OK;
    return BA_BAD_VALUE("%s has " I64 " keys on its last axis: sequence " I64
                        " needs kv_len - kv_origin = " I64,
                        name, size, seq->index, seq->kv_len - seq->kv_origin);
}

static bandattn_status check_mask_covers(const char *name, const bandattn_tensor *mask,
                                         const ba_sequence *seq, bandattn_error *error) {
    const int64_t size = mask->rank ? mask->shape[mask->rank - 1] : 1;
    return size == 1 ? BANDATTN_OK : check_covers(name, size, seq, error);
}

/* Requires that every key in use can be found. */
static bandattn_status check_keys(const ba_call *call, bandattn_error *error) {
    const ba_problem *p = &call->problem;
    const bandattn_tensor *out = &call->args.out;
    if (!ba_band_is_readable(p)) return BANDATTN_OK;
    for (int64_t b = 0; b < p->batch; b++) {
        const ba_sequence seq = ba_sequence_at(p, b);
        BA_TRY(check_mask_covers("mask", &call->args.mask, &seq, error));
        BA_TRY(check_mask_covers("dropout_mask", &call->args.dropout_mask, &seq, error));
        if (writes_matrix(call) && p->out.dtype)
            BA_TRY(check_covers(out_name(call), out->shape[out->rank - 1], &seq, error));
        BA_TRY(ba_check_visible_keys(p, &seq, error));
    }
    return BANDATTN_OK;
}

bandattn_status ba_check_contents(ba_call *call, bandattn_error *error) {
    const bandattn_args *a = &call->args;
    BA_TRY(check_tensors(call, error));
    BA_TRY(check_forms(a, &call->problem, error));
    /* The default scale is rounded here. The mode must not outlast this: a thread that starts
     * during the call would inherit it for good. */
    const ba_float_mode mode = ba_swap_float_mode(BA_KERNEL_FLOAT_MODE);
    const bandattn_status numbers = check_numbers(a, &call->problem, error);
    ba_swap_float_mode(mode);
    BA_TRY(numbers);
    const bool same_tokens = !ba_given(&a->cu_seqlens_k) && packed_queries(a) == packed_keys(a) &&
                             call->problem.queries.size == call->problem.cache.slots.size;
    BA_TRY(ba_check_band(a->band, same_tokens, &call->band, &call->problem, error));
    BA_TRY(ba_check_key_blocks(a, &call->problem, error));
    if (key_axis(call) == BA_ANY) BA_TRY(check_keys(call, error));

    BA_TRY(ba_workspace_as_tensor(a->workspace, a->workspace_size, &call->workspace, error));
    ba_named tensors[BA_CALL_TENSORS];
    ba_name_tensors(call, tensors);
    return ba_check_overlap(tensors, 3, BA_CALL_TENSORS, error);
}

void ba_name_tensors(const ba_call *call, ba_named *names) {
    const bandattn_args *a = &call->args;
    const ba_named tensors[] = {
        {"workspace", &call->workspace},
        {out_name(call), &a->out},
        {"lse", &a->lse},
        {"q", &a->q},
        {"k", &a->k},
        {"v", &a->v},
        {"k_scale", &a->k_scale},
        {"v_scale", &a->v_scale},
        {"mask", &a->mask},
        {"mask_scale", &a->mask_scale},
        {"dropout_mask", &a->dropout_mask},
        {"sinks", &a->sinks},
        {"alibi_slopes", &a->alibi_slopes},
        {"cu_seqlens_q", &a->cu_seqlens_q},
        {"cu_seqlens_k", &a->cu_seqlens_k},
        {"block_table", &a->block_table},
        {"key_blocks", &a->key_blocks},
        BA_BAND_TENSORS(call->band),
    };
    _Static_assert(sizeof tensors == BA_CALL_TENSORS * sizeof *tensors, "BA_CALL_TENSORS is stale");
    memcpy(names, tensors, sizeof tensors);
}
