/* The indexer's loop nest. Attention's block iterator finds the keys, and each block's scores go to
 * the caller's matrix and to each token's list of its best keys. */
#include "cpu/indexer/indexer_task.h"

#include "cpu/blocks/block_iterator.h"

typedef struct running_task {
    const ba_indexer_shared *shared;
    const ba_indexer *p;
    const ba_indexer_worker *w;
    const ba_indexer_task *task;
    ba_tile_rows rows;
} running_task;

static int64_t room_for_a_list(const ba_indexer_shared *shared) {
    return shared->top ? ba_top_keys_room(shared->top, BA_INDEXER_BLOCK) : 0;
}

ba_indexer_worker ba_take_indexer_worker(const ba_indexer_shared *shared, ba_arena *arena) {
    const ba_indexer *p = &shared->problem;
    const int64_t tokens = shared->tile_tokens, heads = tokens * p->group;
    /* An odd number of cache lines, so that the rows of a micro-kernel do not share a set. */
    const int64_t stride = ba_round_up(p->keys.dim, 16) | 16;
    ba_indexer_worker w = {.operands = {.group = (int)p->group, .stride = stride}};
    w.rows = ba_take_row_lists(arena, &p->keys, shared->tile_tokens);
    w.operands.queries = ba_take(arena, heads * stride, sizeof(float));
    w.operands.weights = ba_take(arena, heads, sizeof(float));
    w.operands.keys = ba_take(arena, BA_INDEXER_BLOCK * stride, sizeof(float));
    w.operands.scores = ba_take(arena, tokens * BA_INDEXER_BLOCK, sizeof(float));
    w.scratch = ba_take(arena, 1, shared->kernel->scratch_bytes(p->keys.dim));
    w.lists = ba_take(arena, tokens, sizeof *w.lists);
    w.room = ba_take(arena, tokens * room_for_a_list(shared), sizeof *w.room);
    return w;
}

/* Element n of a token's row in one of the outputs. */
static char *output_at(const running_task *r, const ba_view *t, int token, int64_t n) {
    const ba_indexer_task *task = r->task;
    return ba_at(t, task->seq->index, task->head, task->seq->q_first + task->first_token + token,
                 n);
}

/* The task's share of the positions. Together, the splits have all, also those that none sees. */
static ba_range own_keys(const running_task *r) {
    const ba_indexer_task *t = r->task;
    const ba_range span =
        ba_indexer_span(&r->p->keys, t->seq, t->first_token, t->first_token + r->rows.tokens);
    const int64_t size = ba_round_up(ba_ceil_div(ba_range_size(span), t->splits), BA_INDEXER_BLOCK);
    return (ba_range){t->split ? span.lo + t->split * size : 0,
                      t->split + 1 < t->splits ? span.lo + (t->split + 1) * size : BA_UNBOUNDED};
}

/* ---- Scores ---- */

static void load_queries(const running_task *r) {
    const ba_indexer *p = r->p;
    const ba_indexer_operands *o = &r->w->operands;
    const int64_t b = r->task->seq->index, first = r->task->seq->q_first + r->task->first_token;
    for (int64_t n = 0; n < r->rows.tokens * p->group; n++) {
        const int64_t token = first + n / p->group, h = r->task->head * p->group + n % p->group;
        r->shared->convert->widen(&p->keys.q, ba_at(&p->keys.q, b, token, h, 0), p->keys.dim,
                                  o->queries + n * o->stride);
        o->weights[n] = (float)ba_load_real(ba_at(&p->weights, b, token, h, 0), p->weights.dtype);
    }
}

static void hide_scores(const running_task *r, ba_range keys) {
    const ba_view *out = &r->p->keys.out;
    const int64_t origin = r->task->seq->kv_origin;
    const int64_t end = ba_min(keys.hi - origin, r->p->score_keys);
    float hidden[BA_INDEXER_BLOCK];
    for (int n = 0; n < BA_INDEXER_BLOCK; n++)
        hidden[n] = -INFINITY;
    for (int token = 0; token < r->rows.tokens; token++)
        for (int64_t n = ba_max(keys.lo - origin, 0); n < end; n += BA_INDEXER_BLOCK)
            r->shared->convert->narrow(out, output_at(r, out, token, n),
                                       (int)ba_min(end - n, BA_INDEXER_BLOCK), hidden);
}

static void use_scores(const running_task *r, const ba_block *b) {
    const ba_view *out = &r->p->keys.out;
    const int64_t first = b->start + b->begin;
    const int count = b->end - b->begin;
    for (int token = 0; token < r->rows.tokens; token++) {
        const float *scores =
            r->w->operands.scores + (ptrdiff_t)token * BA_INDEXER_BLOCK + b->begin;
        if (r->shared->top) ba_offer_scores(&r->w->lists[token], scores, first, count);
        if (out->dtype)
            r->shared->convert->narrow(
                out, output_at(r, out, token, first - r->task->seq->kv_origin), count, scores);
    }
}

static void score_keys(const running_task *r, ba_range keys) {
    const ba_indexer_operands *o = &r->w->operands;
    ba_step step = ba_first_step(&r->rows);
    step.scratch = r->w->scratch;
    for (int part = 0; part < BA_PARTS; part++) {
        ba_block_iterator it;
        ba_begin_blocks(&it, &r->rows, part, keys);
        while (ba_next_block(&it, &step) && !ba_is_interrupted(&r->w->interrupt, NULL)) {
            r->shared->convert->dequantize(&step.k, step.begin, step.end, r->p->keys.dim, o->keys,
                                           o->stride);
            r->shared->kernel->score(&r->rows.tile, &step, o);
            use_scores(r, it.block);
        }
    }
}

/* ---- Lists ---- */

static void clear_lists(const running_task *r) {
    for (int token = 0; token < r->rows.tokens; token++)
        r->w->lists[token] =
            ba_no_keys(r->w->room + token * room_for_a_list(r->shared), r->shared->top);
}

/* Leaves the task's lists for the last split of its tile, which merges them all and returns true.
 */
static bool merge_splits(const running_task *r) {
    const ba_indexer_shared *shared = r->shared;
    const ba_indexer_task *t = r->task;
    const int64_t first = t->first_partial * shared->tile_tokens;
    for (int token = 0; token < r->rows.tokens; token++) {
        const int64_t n = first + t->split * shared->tile_tokens + token;
        ba_top_keys *own = &r->w->lists[token], *partial = &shared->partial_lists[n];
        ba_keep_top(own);
        *partial = *own;
        partial->kept = memcpy(shared->partial_room + n * shared->top, own->kept,
                               sizeof *own->kept * (size_t)own->count);
    }
    if (++shared->arrived[t->first_partial] < t->splits) return false;
    clear_lists(r);
    for (int64_t split = 0; split < t->splits; split++) {
        const ba_top_keys *partials = shared->partial_lists + first + split * shared->tile_tokens;
        for (int token = 0; token < r->rows.tokens; token++)
            ba_offer_candidates(&r->w->lists[token], partials[token].kept, partials[token].count);
    }
    return true;
}

static void store_lists(const running_task *r) {
    const ba_view *out = &r->p->key_blocks;
    for (int token = 0; token < r->rows.tokens; token++) {
        ba_top_keys *list = &r->w->lists[token];
        ba_keep_top(list);
        for (int64_t n = 0; n < r->p->top; n++)
            ba_store_index(output_at(r, out, token, n), out->dtype,
                           n < list->count ? (int64_t)list->kept[n].position : -1);
    }
}

void ba_run_indexer_task(const ba_indexer_shared *shared, const ba_indexer_worker *w,
                         const ba_indexer_task *task) {
    const int tokens = (int)ba_min(shared->tile_tokens, task->seq->q_size - task->first_token);
    running_task r = {shared,
                      &shared->problem,
                      w,
                      task,
                      {.p = &shared->problem.keys,
                       .seq = task->seq,
                       .lists = &w->rows,
                       .mask_summaries = &shared->mask_summaries,
                       .first_head = task->head,
                       .heads = 1,
                       .place = {.first_row = task->first_token, .rows = tokens},
                       .row_multiple = 1,
                       .block_keys = BA_INDEXER_BLOCK}};
    ba_list_rows(&r.rows, &(ba_scoring){.dot_scale = 1, .bias_scale = 1});
    const ba_range keys = own_keys(&r);
    clear_lists(&r);
    if (r.p->score_keys) hide_scores(&r, keys);
    if (task->first_token < task->seq->q_len) {
        load_queries(&r);
        score_keys(&r, keys);
    }
    if (shared->top && (task->splits == 1 || merge_splits(&r))) store_lists(&r);
}
