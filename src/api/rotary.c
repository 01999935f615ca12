#include "api/checks/number.h"
#include "api/checks/overlap.h"
#include "api/checks/tokens.h"
#include "api/context.h"
#include "api/growable.h"
#include "cpu/rowwise/rowwise.h"

static bandattn_status check_angles(const bandattn_rotary_args *a, ba_rotary *p,
                                    bandattn_error *error) {
    const ba_role cos = BA_ROLE("cos", "(positions, pairs)", BA_FLOATS, BA_ANY, BA_ANY);
    BA_TRY(ba_check_tensor(&a->cos, &cos, &p->cos, error));
    const int64_t positions = a->cos.shape[0], pairs = a->cos.shape[1];
    const ba_role sin = BA_ROLE("sin", "cos's shape", BA_FLOATS, positions, pairs);
    BA_TRY(ba_check_tensor(&a->sin, &sin, &p->sin, error));
    if (2 * pairs > p->dim)
        return BA_BAD_VALUE("cos has " I64
                            " angles for each position: a head of size %d has only %d pairs",
                            pairs, p->dim, p->dim / 2);
    p->pairs = (int32_t)pairs;
    p->positions = positions;

    for (int64_t b = 0; ba_tokens_are_readable(&p->added) && b < p->added.batch; b++) {
        const int64_t count = ba_range_size(ba_tokens_of(&p->added.tokens, b));
        if (count > positions)
            return BA_BAD_VALUE("cos has " I64 " positions: sequence " I64 " alone has " I64
                                " tokens",
                                positions, b, count);
        BA_TRY(ba_check_value("at", &p->added.at, b, 0, positions - count,
                              "or the tokens run past the end of cos", error));
    }
    return BANDATTN_OK;
}

bandattn_status bandattn_rotary(const bandattn_context *context, const bandattn_rotary_args *args,
                                bandattn_error *error) {
    bandattn_context c;
    bandattn_rotary_args a;
    ba_rotary p = {0};
    BA_TRY(ba_resolve_context(context, &c, error));
    BA_TRY(ba_read_struct("args", args, BA_SIZE_THROUGH(bandattn_rotary_args, cu_seqlens), &a,
                          sizeof a, error));
    p.added.on_device = c.device.kind;
    BA_TRY(ba_check_new_tokens("x", &a.x, &a.cu_seqlens, &a.at, &p.added, &p.x, error));
    BA_TRY(ba_check_head_size("x", &a.x, &p.dim, error));
    const ba_role out = ba_role_like("out", "x's shape", &a.x, p.dim);
    BA_TRY(ba_check_tensor(&a.out, &out, &p.out, error));
    BA_TRY(check_angles(&a, &p, error));
    p.interleaved = a.interleaved;

    const bool in_place = ba_same_view(&p.x, &p.out);
    const ba_named tensors[] = {{"out", &a.out},
                                {"cos", &a.cos},
                                {"sin", &a.sin},
                                {"at", &a.at.each},
                                {"cu_seqlens", &a.cu_seqlens},
                                {"x", &a.x}};
    BA_TRY(ba_check_overlap(tensors, 1, (int)(sizeof tensors / sizeof *tensors) - in_place, error));
    if (c.device.kind) return ba_gpu_rotary(&c.device, &p, error);
    ba_cpu_rotary(&p, c.features, &c.threads);
    return BANDATTN_OK;
}
