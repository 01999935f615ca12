#include "common/doubts.h"

#include <math.h>

#include "common/scan.h"

#define LARGEST_OPERAND 0x1p24f
#define LARGEST_SCORE 0x1p74f

enum { KEY_BLOCK = 128 };

static OrtStatus *doubt_from(node_run *run, const bandattn_tensor *x, float limit,
                             const char *why) {
    bool found = false;
    if (!run->doubt) TRY(reaches(run, x, limit, &found));
    if (found) run->doubt = why;
    return NULL;
}

/* ---- Inputs ---- */

OrtStatus *doubt_operand(node_run *run, const bandattn_tensor *x) {
    return doubt_from(run, x, LARGEST_OPERAND, "a query or a key is huge or not finite");
}

/* Which of the keys that every query's band holds are looked at. Keys that all queries see need no
 * look, since they show in the rows. */
typedef enum shared_keys { NONE, MASKED, ALL } shared_keys;

typedef struct inspection {
    node_run *run;
    const bandattn_args *args;
    bool found_hidden_keys;
} inspection;

static OrtStatus *inspect_keys(inspection *in, int64_t b, int64_t lo, int64_t hi) {
    if (lo >= hi) return NULL;
    const bandattn_tensor k = slice(slice(in->args->k, 0, b, 1), 1, lo, hi - lo);
    const bandattn_tensor v = slice(slice(in->args->v, 0, b, 1), 1, lo, hi - lo);
    in->found_hidden_keys = true;
    TRY(doubt_operand(in->run, &k));
    return doubt_from(in->run, &v, INFINITY, "a value is not finite");
}

/* Only the runs of blocks in which the mask hides a key. */
static OrtStatus *inspect_masked_keys(inspection *in, int64_t b, int64_t lo, int64_t hi) {
    bandattn_tensor mask = in->args->mask;
    if (mask.rank == 4 && mask.shape[0] > 1) mask = slice(mask, 0, b, 1);
    for (int64_t at = lo, count; at < hi; at += count) {
        count = hi - at < KEY_BLOCK ? hi - at : KEY_BLOCK;
        const bandattn_tensor block = slice(mask, mask.rank - 1, at, count);
        bool hides = false;
        TRY(reaches(in->run, &block, LARGEST_OPERAND, &hides));
        if (hides) continue;
        TRY(inspect_keys(in, b, lo, at));
        lo = at + count;
    }
    return inspect_keys(in, b, lo, hi);
}

/* `ranges` has those of the sequence's queries, or is NULL if there is no band. */
static OrtStatus *inspect_sequence(inspection *in, int64_t b, const int64_t *ranges,
                                   shared_keys shared) {
    const int64_t keys = in->args->k.shape[1];
    int64_t any_lo = ranges ? keys : 0, any_hi = ranges ? 0 : keys, all_lo = 0, all_hi = keys;
    for (int64_t i = 0; ranges && i < in->args->q.shape[1]; i++) {
        const int64_t lo = ranges[4 * i], hi = ranges[4 * i + 1];
        if (lo < hi && lo < any_lo) any_lo = lo;
        if (hi > any_hi) any_hi = hi;
        if (lo > all_lo) all_lo = lo;
        if (hi < all_hi) all_hi = hi;
    }
    if (shared == ALL || all_lo >= all_hi) return inspect_keys(in, b, any_lo, any_hi);
    TRY(inspect_keys(in, b, any_lo, all_lo));
    TRY(inspect_keys(in, b, all_hi, any_hi));
    return shared == MASKED ? inspect_masked_keys(in, b, all_lo, all_hi) : NULL;
}

static OrtStatus *inspect(node_run *run, const bandattn_args *args, shared_keys shared) {
    const int64_t batch = args->q.shape[0], queries = args->q.shape[1];
    int64_t *ranges = NULL;
    if (args->band) {
        TRY(allocate(run, 4 * batch * queries, sizeof *ranges, &ranges));
        const bandattn_tensor table = bandattn_tensor3(ranges, BANDATTN_I64, batch, queries, 4);
        TRY(checked(run, bandattn_key_ranges(args->band, args->k.shape[1], &table, &run->error)));
    }
    inspection in = {run, args, false};
    for (int64_t b = 0; b < batch; b++)
        TRY(inspect_sequence(&in, b, ranges ? ranges + 4 * b * queries : NULL, shared));
    if (!in.found_hidden_keys) return NULL;
    if (fabs(args->scale.value) > LARGEST_SCALE) run->doubt = "the scale is huge";
    return doubt_operand(run, &args->q);
}

OrtStatus *doubt_keys_in_use(node_run *run, const bandattn_args *args) {
    return inspect(run, args, ALL);
}

OrtStatus *doubt_hidden_keys(node_run *run, const bandattn_args *args) {
    const bandattn_tensor *mask = &args->mask;
    if (!mask->dtype) return args->band && args->q.shape[1] > 1 ? inspect(run, args, NONE) : NULL;
    /* A mask with one row, as in decode or for padding, costs less to read than the keys. */
    const bool is_one_row = mask->rank && mask->shape[mask->rank - 1] == args->k.shape[1] &&
                            (mask->rank == 1 || mask->shape[mask->rank - 2] == 1);
    return inspect(run, args, is_one_row ? MASKED : ALL);
}

/* ---- Results ---- */

/* Scores of this size are rounded coarsely, but not yet rounded away. */
static bool is_coarse(float score) { return score < -0x1p15f && score > -0x1p29f; }

/* Returns whether a row is empty. Rows past q_len are only padding. */
static bool doubt_rows(node_run *run, const bandattn_args *args, row_rules rules) {
    const int64_t *shape = args->lse.shape;
    const int64_t *q_len = args->band ? args->band->q_len.each.data : NULL;
    const float lowest = args->mask.dtype ? rules.lowest_lse : -LARGEST_SCORE;
    bool has_empty_row = false;
    for (int64_t n = 0; n < shape[0] * shape[1]; n++) {
        const float *lse = (const float *)args->lse.data + n * shape[2];
        for (int64_t i = 0; i < (q_len ? q_len[n / shape[1]] : shape[2]); i++) {
            has_empty_row |= lse[i] == -INFINITY;
            if (!(lse[i] < LARGEST_SCORE))
                run->doubt = "a score is huge or not finite";
            else if (lse[i] == -INFINITY ? !rules.empty_is_zero : lse[i] < lowest)
                run->doubt = "a row is wholly masked";
            else if (rules.has_several_masks && is_coarse(lse[i]))
                run->doubt = "a row is masked so far down that the order of the masks matters";
        }
    }
    return has_empty_row;
}

OrtStatus *attend_and_doubt(node_run *run, const bandattn_args *args, row_rules rules,
                            bool in_float64) {
    const int64_t *q = args->q.shape, rows = element_count(q, 3);
    void *const mark = run->newest_block;
    float *lse;
    TRY(allocate(run, rows, sizeof *lse, &lse));
    bandattn_args call = *args;
    call.lse = bandattn_tensor3(lse, BANDATTN_F32, q[0], q[2], q[1]);
    TRY(in_float64 ? checked(run, bandattn_reference(&call, &run->error))
                   : CALL(run, bandattn_attention, &call));
    /* Infinite operands can also make all of a row's scores -inf. */
    if (doubt_rows(run, &call, rules) && args->band) TRY(doubt_keys_in_use(run, args));
    free_since(run, mark);
    return doubt_from(run, &args->out, INFINITY, "the result is not finite");
}
