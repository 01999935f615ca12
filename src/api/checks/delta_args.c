#include "api/checks/delta_args.h"

#include "api/checks/form.h"
#include "api/checks/number.h"
#include "api/checks/overlap.h"
#include "api/growable.h"
#include "api/workspace.h"
#include "runtime/float_mode.h"

/* `role` is the dense one. */
static bandattn_status check_tokens(const bandattn_delta_rule_args *a, const bandattn_tensor *t,
                                    ba_role role, const char *packed_axes, ba_view *view,
                                    bandattn_error *error) {
    if (ba_given(&a->cu_seqlens)) role = ba_packed_role(role, packed_axes);
    return ba_check_tensor(t, &role, view, error);
}

static bandattn_status check_sizes(const bandattn_delta_rule_args *a, int floats, ba_delta_rule *p,
                                   bandattn_error *error) {
    BA_TRY(check_tokens(a, &a->q,
                        BA_ROLE("q", "(B, S, Hk, D)", floats, BA_ANY, BA_ANY, BA_ANY, BA_ANY),
                        "(T, Hk, D) with cu_seqlens", &p->q, error));
    BA_TRY(ba_check_head_size("q", &a->q, &p->dim, error));
    const int rank = a->q.rank;
    p->batch = rank == 4 ? a->q.shape[0] : BA_ANY;
    p->tokens.size = a->q.shape[rank - 3];
    p->key_heads = a->q.shape[rank - 2];
    if (rank == 3) BA_TRY(ba_count_sequences("cu_seqlens", &a->cu_seqlens, &p->batch, error));
    BA_TRY(ba_check_starts("cu_seqlens", &a->cu_seqlens, false, &p->tokens, error));

    BA_TRY(check_tokens(
        a, &a->v, BA_ROLE("v", "(B, S, H, Dv)", floats, p->batch, p->tokens.size, BA_ANY, BA_ANY),
        "(T, H, Dv) with cu_seqlens", &p->v, error));
    BA_TRY(ba_check_head_size("v", &a->v, &p->v_dim, error));
    p->heads = a->v.shape[rank - 2];
    if (p->key_heads < 1 || p->heads < 1 || p->heads % p->key_heads)
        return BA_BAD_VALUE("v has " I64 " heads and q has " I64 ": H must be a positive multiple "
                            "of Hk, and heads are the last axis but one",
                            p->heads, p->key_heads);
    return BANDATTN_OK;
}

static bandattn_status check_token_tensors(const bandattn_delta_rule_args *a, int floats,
                                           ba_delta_rule *p, bandattn_error *error) {
    const int64_t b = p->batch, s = p->tokens.size, h = p->heads;
    ba_role gate = BA_ROLE("gate", "(B, S, H) or (B, S, H, D)", floats, b, s, h, p->dim);
    if (a->gate.rank != a->q.rank) gate.rank--;
    BA_TRY(check_tokens(a, &a->k, BA_ROLE("k", "q's shape", floats, b, s, p->key_heads, p->dim),
                        "q's shape", &p->k, error));
    BA_TRY(check_tokens(a, &a->gate, gate, "(T, H) or (T, H, D)", &p->gate, error));
    BA_TRY(check_tokens(a, &a->beta, BA_ROLE("beta", "(B, S, H)", floats, b, s, h), "(T, H)",
                        &p->beta, error));
    return check_tokens(a, &a->out, BA_ROLE("out", "v's shape", floats, b, s, h, p->v_dim),
                        "v's shape", &p->out, error);
}

static bandattn_status check_states(const bandattn_delta_rule_args *a, int types, ba_delta_rule *p,
                                    bandattn_error *error) {
    ba_role role = BA_ROLE("state", "(B, H, D, Dv)", types, p->batch, p->heads, p->dim, p->v_dim);
    BA_TRY(ba_check_optional(&a->state, &role, &p->state, error));
    role.name = "state_out";
    BA_TRY(ba_check_optional(&a->state_out, &role, &p->state_out, error));
    role.name = "earlier_states";
    role.axes = "(n * B, H, D, Dv)";
    role.shape[0] = BA_ANY;
    BA_TRY(ba_check_optional(&a->earlier_states, &role, &p->earlier_states, error));
    if (!p->earlier_states.dtype || !p->batch) return BANDATTN_OK;
    p->earlier = a->earlier_states.shape[0] / p->batch;
    if (a->earlier_states.shape[0] % p->batch == 0) return BANDATTN_OK;
    return BA_BAD_VALUE("earlier_states has " I64 " entries: that must be a multiple of B = " I64,
                        a->earlier_states.shape[0], p->batch);
}

static bandattn_status check_overlap(const bandattn_delta_rule_args *a, const ba_delta_rule *p,
                                     bandattn_error *error) {
    bandattn_tensor workspace;
    BA_TRY(ba_workspace_as_tensor(a->workspace, a->workspace_size, &workspace, error));
    const ba_named tensors[] = {{"workspace", &workspace},
                                {"out", &a->out},
                                {"state_out", &a->state_out},
                                {"earlier_states", &a->earlier_states},
                                {"q", &a->q},
                                {"k", &a->k},
                                {"v", &a->v},
                                {"gate", &a->gate},
                                {"beta", &a->beta},
                                {"cu_seqlens", &a->cu_seqlens},
                                {"state", &a->state}};
    const bool in_place = ba_same_view(&p->state, &p->state_out);
    return ba_check_overlap(tensors, 4, (int)(sizeof tensors / sizeof *tensors) - in_place, error);
}

bandattn_status ba_check_delta_rule(const bandattn_delta_rule_args *given, bool for_reference,
                                    ba_delta_rule *p, bandattn_error *error) {
    bandattn_delta_rule_args a;
    BA_TRY(ba_read_struct("args", given, BA_SIZE_THROUGH(bandattn_delta_rule_args, user), &a,
                          sizeof a, error));
    *p = (ba_delta_rule){.normalize = a.normalize,
                         .heads_by_remainder = a.heads_by_remainder,
                         .should_stop = a.should_stop,
                         .user = a.user};
    const int wide = for_reference ? BA_F64 : 0;
    BA_TRY(check_sizes(&a, BA_FLOATS | wide, p, error));
    BA_TRY(check_token_tensors(&a, BA_FLOATS | wide, p, error));
    BA_TRY(check_states(&a, BA_F32 | wide, p, error));
    const ba_float_mode mode = ba_swap_float_mode(BA_KERNEL_FLOAT_MODE); /* for the default scale */
    const bandattn_status scale = ba_check_scale(a.scale, p->dim, &p->scale, error);
    ba_swap_float_mode(mode);
    BA_TRY(scale);
    return check_overlap(&a, p, error);
}
