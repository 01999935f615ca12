#include "api/check_args.h"

#include <float.h>

#include "api/check_band.h"
#include "api/growable.h"
#include "api/tensor.h"

static int float_types(const ba_call *call) {
    return call->purpose == BA_FOR_KERNELS ? BA_FLOATS : BA_FLOATS | BA_F64;
}

static ba_role q_role(const ba_call *call) {
    return (ba_role){"q",  "(B, Sq, H, D)", float_types(call), 4, {BA_ANY, BA_ANY, BA_ANY, BA_ANY},
                     false};
}

static ba_role k_role(const ba_call *call) {
    const ba_problem *p = &call->problem;
    return (ba_role){
        "k", "(B, Sk, Hk, D)", float_types(call), 4, {p->batch, BA_ANY, BA_ANY, p->dim}, false};
}

static ba_role v_role(const ba_call *call) {
    const ba_problem *p = &call->problem;
    return (ba_role){
        "v",  "(B, Sk, Hk, Dv)", float_types(call), 4, {p->batch, p->kv_size, p->kv_heads, BA_ANY},
        false};
}

static ba_role out_role(const ba_call *call) {
    const ba_problem *p = &call->problem;
    if (call->purpose == BA_FOR_WEIGHTS)
        return (ba_role){"weights",
                         "(B, H, Sq, Sk)",
                         float_types(call),
                         4,
                         {p->batch, p->heads, p->q_size, p->kv_size},
                         false};
    return (ba_role){
        "out", "(B, Sq, H, Dv)", float_types(call), 4, {p->batch, p->q_size, p->heads, p->v_dim},
        false};
}

static bandattn_status check_head_size(const char *name, const bandattn_tensor *t, int32_t *dim,
                                       bandattn_error *error) {
    const int64_t size = t->shape[t->rank - 1];
    if (size < 1 || size > BA_MAX_DIM)
        return BA_BAD_VALUE("%s has head size " I64 ": it must be 1 to %d", name, size, BA_MAX_DIM);
    *dim = (int32_t)size;
    return BANDATTN_OK;
}

bandattn_status ba_check_sizes(const bandattn_args *args, ba_purpose purpose, ba_call *call,
                               bandattn_error *error) {
    bandattn_args *a = &call->args;
    ba_problem *p = &call->problem;
    call->purpose = purpose;
    *p = (ba_problem){0};
    BA_TRY(ba_read_struct("args", args, BA_SIZE_THROUGH(bandattn_args, workspace_size), a,
                          sizeof *a, error));

    const ba_role q = q_role(call);
    BA_TRY(ba_check_shape(&a->q, &q, error));
    BA_TRY(check_head_size("q", &a->q, &p->dim, error));
    p->batch = a->q.shape[0];
    p->q_size = a->q.shape[1];
    p->heads = a->q.shape[2];

    const ba_role k = k_role(call);
    BA_TRY(ba_check_shape(&a->k, &k, error));
    p->kv_size = a->k.shape[1];
    p->kv_heads = a->k.shape[2];
    if (p->kv_heads < 1 || p->heads < 1 || p->heads % p->kv_heads)
        return BA_BAD_VALUE("q has " I64 " heads and k has " I64 ": H must be a positive multiple "
                            "of Hk, and heads are the last axis but one",
                            p->heads, p->kv_heads);
    p->group = p->heads / p->kv_heads;

    if (purpose == BA_FOR_WEIGHTS) {
        a->v = a->lse = (bandattn_tensor){0};
    } else {
        const ba_role v = v_role(call);
        BA_TRY(ba_check_shape(&a->v, &v, error));
        BA_TRY(check_head_size("v", &a->v, &p->v_dim, error));
    }

    if (a->compute < 0 || a->compute > BANDATTN_BF16)
        return BA_FAIL(BANDATTN_BAD_TYPE, "compute is type %d: it must be f32, f16 or bf16",
                       a->compute);
    const bool one_type = a->q.dtype == a->k.dtype && a->q.dtype == a->v.dtype;
    p->compute = a->compute ? a->compute : one_type ? a->q.dtype : BANDATTN_F32;
    return BANDATTN_OK;
}

static bandattn_status check_tensors(ba_call *call, bandattn_error *error) {
    const bandattn_args *a = &call->args;
    ba_problem *p = &call->problem;
    const ba_role q = q_role(call), k = k_role(call), v = v_role(call), out = out_role(call);
    BA_TRY(ba_check_tensor(&a->q, &q, &p->q, error));
    BA_TRY(ba_check_tensor(&a->k, &k, &p->k, error));
    BA_TRY(ba_check_optional(&a->v, &v, &p->v, error));
    BA_TRY(ba_check_tensor(&a->out, &out, &p->out, error));

    const int floats = float_types(call);
    const ba_role lse = {
        "lse", "(B, H, Sq)", floats & (BA_F32 | BA_F64), 3, {p->batch, p->heads, p->q_size}, false};
    const ba_role mask = {
        "mask", "(B, H, Sq, Sk)", floats | BA_BOOL, 4, {p->batch, p->heads, p->q_size, p->kv_size},
        true};
    /* These two are read one number at a time, so any float will do. */
    const ba_role sinks = {"sinks", "(H)", BA_FLOATS | BA_F64, 1, {p->heads}, false};
    const ba_role slopes = {"alibi_slopes",       "(B, H)", BA_FLOATS | BA_F64, 2,
                            {p->batch, p->heads}, true};
    BA_TRY(ba_check_optional(&a->lse, &lse, &p->lse, error));
    BA_TRY(ba_check_optional(&a->mask, &mask, &p->mask, error));
    BA_TRY(ba_check_optional(&a->sinks, &sinks, &p->sinks, error));
    return ba_check_optional(&a->alibi_slopes, &slopes, &p->slopes, error);
}

static bool fits_f32(double x) { return fabs(x) <= FLT_MAX; }

static bandattn_status check_numbers(const bandattn_args *a, ba_problem *p, bandattn_error *error) {
    if (a->scale.value != 0 && !a->scale.given)
        return BA_BAD_VALUE("scale has the value %g but `given` is 0: set both", a->scale.value);
    if (!fits_f32(a->scale.value))
        return BA_BAD_VALUE("scale is %g: it must be finite in f32", a->scale.value);
    if (!fits_f32(a->softcap) || a->softcap < 0)
        return BA_BAD_VALUE("softcap is %g: it must be positive and finite in f32", a->softcap);
    p->scale = a->scale.given ? a->scale.value : 1 / sqrt(p->dim);
    p->softcap = a->softcap;

    for (int64_t h = 0; p->sinks.dtype && h < p->heads; h++)
        if (!(ba_sink_logit(p, h) < INFINITY))
            return BA_BAD_VALUE("sinks[" I64 "] is %g: a sink logit must be finite or -inf", h,
                                ba_sink_logit(p, h));
    for (int64_t i = 0; p->slopes.dtype && i < p->batch * p->heads; i++) {
        const double slope = ba_real_at(&p->slopes, i / p->heads, i % p->heads);
        if (!fits_f32(slope))
            return BA_BAD_VALUE("alibi_slopes is %g for head " I64 ": it must be finite in f32",
                                slope, i % p->heads);
    }
    return BANDATTN_OK;
}

bandattn_status ba_check_contents(ba_call *call, bandattn_error *error) {
    const bandattn_args *a = &call->args;
    bandattn_band band;
    BA_TRY(check_tensors(call, error));
    BA_TRY(check_numbers(a, &call->problem, error));
    BA_TRY(ba_check_band(a->band, &band, &call->problem, error));

    if (!a->workspace && a->workspace_size)
        return BA_BAD_VALUE("workspace is NULL but workspace_size is %" PRIu64 ": give both or "
                            "neither",
                            a->workspace_size);
    const int64_t bytes = (int64_t)(a->workspace_size < 1ULL << 60 ? a->workspace_size : 0);
    const bandattn_tensor workspace = bandattn_tensor1(a->workspace, BANDATTN_BOOL, bytes);
    const ba_named tensors[] = {
        {out_role(call).name, &a->out},
        {"lse", &a->lse},
        {"workspace", &workspace},
        {"q", &a->q},
        {"k", &a->k},
        {"v", &a->v},
        {"mask", &a->mask},
        {"sinks", &a->sinks},
        {"alibi_slopes", &a->alibi_slopes},
        BA_BAND_TENSORS(band),
    };
    return ba_check_overlap(tensors, 3, sizeof tensors / sizeof *tensors, error);
}
