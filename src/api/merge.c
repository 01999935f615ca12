#include <stdio.h>

#include "api/checks/form.h"
#include "api/checks/number.h"
#include "api/checks/overlap.h"
#include "api/checks/tokens.h"
#include "api/context.h"
#include "api/growable.h"
#include "cpu/rowwise/rowwise.h"

static ba_role lse_role(const char *name, const ba_merge *p, bool packed) {
    const ba_role dense =
        BA_ROLE(name, "(B, H, Sq)", BA_F32 | BA_F64, p->batch, p->heads, p->tokens);
    return packed ? ba_packed_role(dense, "(H, T)") : dense;
}

static bandattn_status check_part(const bandattn_merge_args *a, const ba_merge *p, int64_t n,
                                  bandattn_error *error) {
    char out_name[32], lse_name[32];
    (void)snprintf(out_name, sizeof out_name, "outs[" I64 "]", n);
    (void)snprintf(lse_name, sizeof lse_name, "lses[" I64 "]", n);
    const ba_role out = ba_role_like(out_name, "the result's shape", &a->out, p->dim);
    const ba_role lse = lse_role(lse_name, p, out.packed);
    ba_view view;
    BA_TRY(ba_check_tensor(&a->outs[n], &out, &view, error));
    BA_TRY(ba_check_tensor(&a->lses[n], &lse, &view, error));
    const ba_named tensors[] = {{"out", &a->out},
                                {"lse", &a->lse},
                                {"sinks", &a->sinks},
                                {out_name, &a->outs[n]},
                                {lse_name, &a->lses[n]}};
    return ba_check_overlap(tensors, 2, sizeof tensors / sizeof *tensors, error);
}

bandattn_status bandattn_merge(const bandattn_context *context, const bandattn_merge_args *args,
                               bandattn_error *error) {
    bandattn_context c;
    bandattn_merge_args a;
    BA_TRY(ba_resolve_context(context, &c, error));
    BA_TRY(ba_read_struct("args", args, BA_SIZE_THROUGH(bandattn_merge_args, sinks), &a, sizeof a,
                          error));
    if (a.count < 1) return BA_BAD_VALUE("count is %d: there must be at least one part", a.count);
    if (!a.outs || !a.lses)
        return BA_BAD_VALUE("%s is NULL: it is required", a.outs ? "lses" : "outs");

    ba_merge p = {.count = a.count, .outs = a.outs, .lses = a.lses};
    ba_role out =
        BA_ROLE("out", "(B, Sq, H, Dv) or (T, H, Dv)", BA_FLOATS, BA_ANY, BA_ANY, BA_ANY, BA_ANY);
    if (a.out.rank == 3) out = ba_packed_role(out, out.axes);
    BA_TRY(ba_check_tensor(&a.out, &out, &p.out, error));
    BA_TRY(ba_check_head_size("out", &a.out, &p.dim, error));
    p.batch = out.packed ? 1 : a.out.shape[0];
    p.tokens = a.out.shape[out.rank - 3];
    p.heads = a.out.shape[out.rank - 2];
    const ba_role lse = lse_role("lse", &p, out.packed);
    BA_TRY(ba_check_optional(&a.lse, &lse, &p.lse, error));
    BA_TRY(ba_check_sinks(&a.sinks, p.heads, c.device.kind, &p.sinks, error));
    for (int64_t n = 0; n < p.count; n++)
        BA_TRY(check_part(&a, &p, n, error));
    if (c.device.kind) return ba_gpu_merge(&c.device, &p, error);
    ba_cpu_merge(&p, c.features, &c.threads);
    return BANDATTN_OK;
}
