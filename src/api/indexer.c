/* The indexer's entry points. Its queries, keys and masks go through the checks of attention. */
#include "cpu/indexer/indexer.h"
#include "api/checks/args.h"
#include "api/checks/form.h"
#include "api/growable.h"
#include "api/plan.h"
#include "reference/reference.h"

static bandattn_args as_attention(const bandattn_indexer_args *a) {
    bandattn_args args = BANDATTN_ARGS_INIT;
    args.q = a->q;
    args.k = a->k;
    args.k_format = (int32_t)ba_clamp(a->k_format, INT32_MIN, INT32_MAX);
    args.k_scale = a->k_scale;
    args.out = a->scores;
    args.band = a->band;
    args.mask = a->mask;
    args.cu_seqlens_q = a->cu_seqlens_q;
    args.cu_seqlens_k = a->cu_seqlens_k;
    args.block_table = a->block_table;
    args.ring = a->ring;
    args.workspace = a->workspace;
    args.workspace_size = a->workspace_size;
    args.should_stop = a->should_stop;
    args.user = a->user;
    return args;
}

static int64_t last_axis(const bandattn_tensor *t) { return t->rank ? t->shape[t->rank - 1] : 0; }

static bandattn_status check_own_tensors(const bandattn_indexer_args *a, const ba_call *call,
                                         ba_indexer *p, bandattn_error *error) {
    const ba_problem *keys = &call->problem;
    const int64_t tokens = keys->queries.size;
    ba_role weights = BA_ROLE("weights", "(B, Sq, H)", ba_float_types(call), keys->batch, tokens,
                              keys->kv_heads * p->group);
    ba_role lists = BA_ROLE("key_blocks", "(B, Hk, Sq, top)", BA_INDICES, keys->batch,
                            keys->kv_heads, tokens, BA_ANY);
    if (keys->packed_queries) {
        weights = ba_packed_role(weights, "(T, H) with cu_seqlens_q");
        lists = ba_packed_role(lists, "(Hk, T, top) with cu_seqlens_q");
    }
    BA_TRY(ba_check_tensor(&a->weights, &weights, &p->weights, error));
    BA_TRY(ba_check_optional(&a->key_blocks, &lists, &p->key_blocks, error));
    if (!p->key_blocks.dtype && !keys->out.dtype)
        return BA_BAD_VALUE("neither key_blocks nor scores is given: the call would write nothing");
    p->top = last_axis(&a->key_blocks);
    p->score_keys = last_axis(&a->scores);

    ba_named tensors[1 + BA_CALL_TENSORS + 1] = {{"key_blocks", &a->key_blocks}};
    ba_name_tensors(call, tensors + 1);
    tensors[1 + BA_CALL_TENSORS] = (ba_named){"weights", &a->weights};
    return ba_check_overlap(tensors, 3, 1 + BA_CALL_TENSORS + 1, error);
}

static bandattn_status check(const bandattn_indexer_args *given, ba_purpose purpose, ba_indexer *p,
                             bandattn_error *error) {
    bandattn_indexer_args a;
    BA_TRY(ba_read_struct("args", given, BA_SIZE_THROUGH(bandattn_indexer_args, user), &a, sizeof a,
                          error));
    const bandattn_args args = as_attention(&a);
    ba_call call;
    BA_TRY(ba_check_sizes(&args, purpose, &call, error));
    p->group = call.problem.group;
    call.problem.heads = call.problem.kv_heads;
    call.problem.group = 1;
    BA_TRY(ba_check_contents(&call, error));
    p->keys = call.problem;
    return check_own_tensors(&a, &call, p, error);
}

static bandattn_status prepare(const bandattn_context *context, const bandattn_indexer_args *args,
                               ba_indexer *p, ba_cpu_call *call, bandattn_error *error) {
    bandattn_context c;
    BA_TRY(ba_resolve_cpu_context(context, "the indexer", &c, error));
    BA_TRY(check(args, BA_FOR_INDEXER, p, error));
    *call = (ba_cpu_call){.context = c,
                          .problem = p,
                          .plan = ba_plan_indexer,
                          .needed = ba_indexer_workspace(p, c.features, c.threads.count),
                          .size_query = "bandattn_indexer_workspace_size",
                          .workspace = args->workspace,
                          .workspace_size = args->workspace_size};
    return BANDATTN_OK;
}

bandattn_status bandattn_indexer(const bandattn_context *context, const bandattn_indexer_args *args,
                                 bandattn_error *error) {
    ba_indexer p;
    ba_cpu_call call;
    BA_TRY(prepare(context, args, &p, &call, error));
    return ba_run_call(&call, error);
}

bandattn_status bandattn_indexer_workspace_size(const bandattn_context *context,
                                                const bandattn_indexer_args *args, uint64_t *size,
                                                bandattn_error *error) {
    ba_indexer p;
    ba_cpu_call call;
    BA_TRY(prepare(context, args, &p, &call, error));
    return ba_report_workspace_size(call.needed, size, error);
}

bandattn_status bandattn_plan_indexer(const bandattn_context *context,
                                      const bandattn_indexer_args *args, bandattn_plan **plan,
                                      bandattn_error *error) {
    ba_indexer p;
    ba_cpu_call call;
    BA_TRY(prepare(context, args, &p, &call, error));
    return ba_plan_call(&call, plan, error);
}

bandattn_status bandattn_reference_indexer(const bandattn_indexer_args *args,
                                           bandattn_error *error) {
    ba_indexer p;
    BA_TRY(check(args, BA_FOR_INDEXER_REFERENCE, &p, error));
    return ba_reference_status(ba_reference_indexer(&p), error);
}
