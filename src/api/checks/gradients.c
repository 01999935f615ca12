#include "api/checks/gradients.h"

#include "api/checks/tensor.h"
#include "api/growable.h"

bandattn_status ba_check_differentiable(const ba_call *call, bandattn_error *error) {
    if (ba_given(&call->args.mask_scale))
        return BA_FAIL(BANDATTN_UNSUPPORTED, "mask_scale is set: it has no backward pass. Scale "
                                             "the mask itself, or use alibi_slopes");
    const bool of_keys = BA_QUANTIZED >> call->args.k.dtype & 1;
    if (of_keys || BA_QUANTIZED >> call->args.v.dtype & 1)
        return BA_FAIL(BANDATTN_UNSUPPORTED,
                       "%s is quantised: there are no gradients through a quantised cache. Train "
                       "on float k and v",
                       of_keys ? "k" : "v");
    if (!ba_given(&call->args.block_table) && !call->args.ring) return BANDATTN_OK;
    return BA_FAIL(BANDATTN_UNSUPPORTED,
                   "%s is set: there are no gradients through a paged or ring cache. Train on "
                   "dense or packed k and v",
                   call->args.ring ? "ring" : "block_table");
}

/* A gradient has the shape of its tensor, whose view has `axes` axes. */
static bandattn_status check_like(const char *name, const bandattn_tensor *gradient,
                                  const bandattn_tensor *like, int axes, int types, ba_view *view,
                                  bandattn_error *error) {
    if (ba_given(gradient) && !ba_given(like))
        return BA_BAD_VALUE("%s is given, but %s is not", name, name + 2);
    ba_role role = {.name = name, .axes = "its tensor's shape", .types = types, .rank = like->rank};
    memcpy(role.shape, like->shape, sizeof role.shape);
    ba_view own;
    BA_TRY(ba_check_optional(gradient, &role, &own, error));
    *view = (ba_view){.data = own.data, .dtype = own.dtype};
    for (int axis = 0; axis < like->rank; axis++)
        view->stride[axes - like->rank + axis] = own.stride[axis];
    return BANDATTN_OK;
}

static bandattn_status check_shapes(const ba_call *call, const bandattn_gradients *d,
                                    ba_gradients *g, bandattn_error *error) {
    const bandattn_args *a = &call->args;
    const bool exact = call->purpose == BA_FOR_REFERENCE;
    const int extra = exact ? BA_F64 : 0, floats = exact ? BA_F64 : BA_FLOATS;
    const int f32_or_f64 = exact ? BA_F64 : BA_F32;
    if (ba_given(&d->d_mask) && a->mask.dtype == BANDATTN_BOOL)
        return BA_FAIL(BANDATTN_BAD_TYPE, "d_mask is given, but a bool mask has no gradient");
    BA_TRY(check_like("d_out", &d->d_out, &a->out, 4, BA_FLOATS | extra, &g->d_out, error));
    BA_TRY(check_like("d_lse", &d->d_lse, &a->lse, 3, BA_F32 | extra, &g->d_lse, error));
    BA_TRY(check_like("d_q", &d->d_q, &a->q, 4, floats, &g->d_q, error));
    BA_TRY(check_like("d_k", &d->d_k, &a->k, 4, floats, &g->d_k, error));
    BA_TRY(check_like("d_v", &d->d_v, &a->v, 4, floats, &g->d_v, error));
    BA_TRY(check_like("d_sinks", &d->d_sinks, &a->sinks, 1, f32_or_f64, &g->d_sinks, error));
    BA_TRY(check_like("d_mask", &d->d_mask, &a->mask, 4, f32_or_f64, &g->d_mask, error));

    for (int axis = 0; axis < a->mask.rank; axis++)
        if (!a->mask.shape[axis]) g->d_mask = (ba_view){0};
    return BANDATTN_OK;
}

bandattn_status ba_check_gradients(const ba_call *call, const bandattn_gradients *given,
                                   ba_gradients *g, bandattn_error *error) {
    bandattn_gradients d;
    BA_TRY(ba_read_struct("gradients", given, BA_SIZE_THROUGH(bandattn_gradients, d_mask), &d,
                          sizeof d, error));
    BA_TRY(ba_check_differentiable(call, error));
    if (call->purpose != BA_FOR_REFERENCE && !ba_given(&call->args.lse))
        return BA_BAD_VALUE("lse is not given: the backward pass needs the forward pass's");
    if (call->purpose == BA_FOR_REFERENCE && d.merged)
        return BA_FAIL(BANDATTN_UNSUPPORTED, "merged is set: the reference needs all the keys");
    g->merged = d.merged;
    BA_TRY(check_shapes(call, &d, g, error));

    /* The gradients and the workspace are written. */
    enum { WRITTEN = 5, READ = 2, ALL = WRITTEN + BA_CALL_TENSORS + READ };
    ba_named tensors[ALL] = {{"d_q", &d.d_q},       {"d_k", &d.d_k},
                             {"d_v", &d.d_v},       {"d_sinks", &d.d_sinks},
                             {"d_mask", &d.d_mask}, [ALL - READ] = {"d_out", &d.d_out},
                             {"d_lse", &d.d_lse}};
    ba_name_tensors(call, tensors + WRITTEN);
    return ba_check_overlap(tensors, WRITTEN + 1, ALL, error);
}
