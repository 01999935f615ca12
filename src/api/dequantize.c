#include "api/checks/format.h"
#include "api/checks/overlap.h"
#include "api/context.h"
#include "api/growable.h"
#include "cpu/rowwise/rowwise.h"

/* Moves the axes of a view to the right, so that the last of four is the channels. */
static void align_right(ba_view *view, int rank) {
    for (int axis = 3; axis >= 0; axis--)
        view->stride[axis] = axis >= 4 - rank ? view->stride[axis - (4 - rank)] : 0;
}

static bandattn_status check_tensors(const bandattn_dequantize_args *a, bool on_device,
                                     ba_dequantize *p, bandattn_error *error) {
    const ba_stored stored = {"cache",   "format",  "scale",  &a->cache,
                              &a->scale, a->format, on_device};
    const int rank = (int)ba_clamp(a->cache.rank, 1, 4);
    ba_role role =
        BA_ROLE("cache", "(..., D) with 1 to 4 axes", BA_FLOATS, BA_ANY, BA_ANY, BA_ANY, BA_ANY);
    role.rank = rank;
    BA_TRY(ba_size_stored(&stored, &role, &p->dim, error));
    BA_TRY(ba_check_stored(&stored, &role, p->dim, false, &p->cache, &p->scale, error));

    role.name = "out";
    role.axes = "the cache's shape in channels";
    memcpy(role.shape, a->cache.shape, sizeof role.shape);
    role.shape[rank - 1] = p->dim;
    BA_TRY(ba_check_tensor(&a->out, &role, &p->out, error));
    for (int axis = 0; axis < 3; axis++)
        p->shape[axis] = axis >= 4 - rank ? role.shape[axis - (4 - rank)] : 1;
    align_right(&p->cache, rank);
    align_right(&p->scale, rank);
    align_right(&p->out, rank);
    return BANDATTN_OK;
}

bandattn_status bandattn_dequantize(const bandattn_context *context,
                                    const bandattn_dequantize_args *args, bandattn_error *error) {
    bandattn_context c;
    bandattn_dequantize_args a;
    ba_dequantize p = {0};
    BA_TRY(ba_resolve_context(context, &c, error));
    BA_TRY(ba_read_struct("args", args, BA_SIZE_THROUGH(bandattn_dequantize_args, out), &a,
                          sizeof a, error));
    BA_TRY(check_tensors(&a, c.device.kind, &p, error));
    const ba_named tensors[] = {{"out", &a.out}, {"cache", &a.cache}, {"scale", &a.scale}};
    BA_TRY(ba_check_overlap(tensors, 1, sizeof tensors / sizeof *tensors, error));
    if (c.device.kind) return ba_gpu_dequantize(&c.device, &p, error);
    ba_cpu_dequantize(&p, c.features, &c.threads);
    return BANDATTN_OK;
}
