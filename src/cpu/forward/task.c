/* The forward loop nest. A task takes one tile through its blocks of keys with an online softmax,
 * merges the states of its splits, and stores the normalized rows. */
#include "cpu/forward/task.h"

#include "core/row_weights.h"
#include "cpu/forward/merge_tree.h"

typedef struct running_task {
    const ba_problem *p;
    const ba_shared *shared;
    const ba_worker *w;
    const ba_task *task;
    const ba_sequence *seq;
    const ba_kernel *kernel;
    ba_tile_rows rows;
    ba_rows out, next_q;
    int next_rows;
    ba_merge_tree tree;
} running_task;

static void list_next_queries(running_task *r, const ba_task *next) {
    const ba_problem *p = r->p;
    const ba_sequence *seq = &next->plan->seq;
    const ba_tile_place place = next->place;
    const int64_t group = ba_tile_group(p), head = next->first_head * p->group + place.first_member;
    int64_t token = seq->q_first + place.first_row / group, member = place.first_row % group;
    for (int n = 0; n < place.rows; n++) {
        r->w->next_at[n] = ba_at(&p->q, seq->index, token, head + member, 0);
        token += ++member == group;
        if (member == group) member = 0;
    }
    r->next_q = (ba_rows){.at = r->w->next_at, .stride = p->q.stride[3], .dtype = p->q.dtype};
    r->next_rows = place.rows;
}

/* ---- Online softmax states ---- */

static int64_t padded_rows(const running_task *r) {
    return ba_round_up(r->rows.tile.rows, BA_ROW_PAD);
}

static size_t state_bytes(const running_task *r) {
    const int64_t acc = r->rows.tile.rows * ba_round_up(r->rows.tile.v_dim, BA_CHANNEL_PAD);
    return sizeof(float) * (size_t)(2 * padded_rows(r) + acc);
}

static ba_state state_at(const running_task *r, float *memory) {
    return (ba_state){memory, memory + padded_rows(r), memory + 2 * padded_rows(r)};
}

static void merge_before(running_task *r, int64_t leaf) {
    for (ba_merge_tree *tree = &r->tree; ba_merges_before(tree, leaf); tree->depth--) {
        const ba_state into = state_at(r, tree->states[tree->depth - 2]);
        const ba_state from = state_at(r, tree->states[tree->depth - 1]);
        r->kernel->merge(&r->rows.tile, &into, &from);
    }
}

/* Starts a split with an empty state. The accumulator may be left for the kernel to set. */
static void open_split(running_task *r, int64_t leaf, bool leaves_acc) {
    ba_merge_tree *tree = &r->tree;
    merge_before(r, leaf);
    float *memory = r->w->states + tree->depth * r->shared->state_floats;
    memset(memory, 0, leaves_acc ? 2 * sizeof(float) * (size_t)padded_rows(r) : state_bytes(r));
    for (int64_t n = 0; n < padded_rows(r); n++)
        state_at(r, memory).max[n] = -INFINITY;
    tree->leaf[tree->depth] = leaf;
    tree->states[tree->depth++] = memory;
}

static void give_state(running_task *r, int64_t leaf, ba_step *step) {
    const ba_merge_tree *tree = &r->tree;
    const bool opens = !tree->depth || tree->leaf[tree->depth - 1] != leaf;
    step->acc_is_unset = opens && r->kernel->sets_acc;
    if (opens) open_split(r, leaf, step->acc_is_unset);
    step->state = state_at(r, tree->states[tree->depth - 1]);
}

/* How high in the merge tree a run meets the one before it. */
static int64_t meeting_height(const ba_sequence_plan *plan, int run) {
    if (run == 0 || run == plan->run_count) return BA_NO_MORE_LEAVES;
    return ba_run_leaf(plan, run - 1) ^ ba_run_leaf(plan, run);
}

/* Stores the task's partial result, and climbs the merge tree with it. At each node the first task
 * to arrive stops, and the second merges both results and climbs on. So no task does more merges
 * than the tree has levels. Returns true for the task that reaches the root.
 *
 * A subtree is the runs begin <= n < end, and its result is kept in the partial of its first run.
 */
static bool merge_runs(running_task *r) {
    const ba_task *task = r->task;
    const int64_t size = r->shared->state_floats;
    float *partials = r->shared->partials + task->first_partial * size;
    memcpy(partials + task->run * size, r->tree.states[0], state_bytes(r));
    for (int begin = task->run, end = begin + 1; end - begin < task->plan->run_count;) {
        const bool is_left = meeting_height(task->plan, end) < meeting_height(task->plan, begin);
        const int middle = is_left ? end : begin;
        const int far_end = atomic_exchange(&r->shared->arrived[task->first_partial + middle],
                                            is_left ? begin : end);
        if (far_end == BA_NOT_ARRIVED) return false;
        *(is_left ? &end : &begin) = far_end;
        const ba_state into = state_at(r, partials + begin * size),
                       from = state_at(r, partials + middle * size);
        r->kernel->merge(&r->rows.tile, &into, &from);
    }
    r->tree.states[0] = partials;
    return true;
}

/* ---- Keys ---- */

/* `count` rows are prefetched during the last BA_MAX_BLOCK keys of a part. Returns the share of
 * them that falls to the current block. */
static ba_prefetch_list prefetch_near_end(const ba_block_iterator *it, const ba_rows *rows,
                                          int count, int channels) {
    const ba_block *b = it->block;
    const int64_t span = ba_clamp(ba_range_size(it->any), 1, BA_MAX_BLOCK);
    const int64_t start = it->any.hi - span - b->start;
    return ba_prefetch_list_of(rows, (int)(ba_max(b->begin - start, 0) * count / span),
                               (int)(ba_max(b->end - start, 0) * count / span), channels);
}

static void attend_part(running_task *r, int part, ba_step step) {
    ba_block_iterator it;
    ba_begin_blocks(&it, &r->rows, part, r->task->keys[part]);
    while (ba_next_block(&it, &step) && !ba_is_interrupted(&r->w->interrupt, r->kernel->enter)) {
        give_state(r, ba_leaf(part, ba_split_of(r->p, r->task->plan, it.block->start)), &step);
        step.prefetch[BA_OUTPUTS] =
            prefetch_near_end(&it, &r->out, r->task->place.rows, r->p->v_dim);
        step.prefetch[BA_NEXT_QUERIES] =
            prefetch_near_end(&it, &r->next_q, r->next_rows, r->p->dim);
        r->kernel->step(&r->rows.tile, &step);
    }
}

/* Leaves the state over all of the task's keys at the root of its tree. */
static void attend(running_task *r) {
    const ba_rows q = ba_rows_in(&r->rows, &r->p->q, r->w->q_at);
    r->kernel->pack_queries(&r->rows.tile, &q, r->w->queries);
    ba_step step = ba_first_step(&r->rows);
    step.queries = r->w->queries;
    step.scratch = r->w->scratch;
    ba_host_state host;
    if (r->kernel->enter) r->kernel->enter(&host);
    if (r->p->band.sink_tokens) attend_part(r, BA_SINK_PART, step);
    attend_part(r, BA_MAIN_PART, step);
    if (r->kernel->leave) r->kernel->leave(&host);
    if (!r->tree.depth) open_split(r, 0, false);
    merge_before(r, BA_NO_MORE_LEAVES);
}

/* ---- Results ---- */

static void store_lse(const ba_problem *p, const ba_sequence *seq, int64_t token, int64_t head,
                      double lse) {
    ba_store_real(ba_at(&p->lse, seq->index, head, seq->q_first + token, 0), p->lse.dtype, lse);
}

/* Returns whether all rows are finite. */
static bool store_rows(const running_task *r) {
    const ba_problem *p = r->p;
    const ba_state state = state_at(r, r->tree.states[0]);
    for (int n = 0; n < r->rows.tile.rows; n++) {
        if (!r->out.at[n]) continue;
        const ba_row row = r->w->lists.rows[n];
        const ba_final_row final =
            ba_finalize_row(&r->rows.tile.scoring, state.max[n], state.sum[n],
                            ba_sink_logit(&p->sinks, row.head), p->lse.dtype != 0);
        state.sum[n] = final.denominator;
        if (p->lse.dtype)
            store_lse(p, r->seq, r->rows.first_token + row.token, row.head, final.lse);
    }
    return r->kernel->store(&r->rows.tile, &state, &r->out);
}

static void clear_padding(const ba_problem *p, const ba_sequence *seq) {
    const int size = ba_dtype_size(p->out.dtype);
    const int contiguous = p->out.stride[3] == size ? p->v_dim : 1;
    for (int64_t token = seq->q_len; token < seq->q_size; token++) {
        for (int64_t head = 0; head < p->heads; head++) {
            for (int e = 0; e < p->v_dim; e += contiguous)
                memset(ba_at(&p->out, seq->index, seq->q_first + token, head, e), 0,
                       (size_t)contiguous * (size_t)size);
            if (p->lse.dtype) store_lse(p, seq, token, head, ba_sink_logit(&p->sinks, head));
        }
    }
}

/* ---- Tasks ---- */

static void start_task(running_task *r, const ba_shared *shared, const ba_worker *worker,
                       const ba_task *task, int row_multiple) {
    const ba_problem *p = shared->problem;
    const ba_kernel *kernel = task->plan->kernel;
    *r = (running_task){.p = p,
                        .shared = shared,
                        .w = worker,
                        .task = task,
                        .seq = &task->plan->seq,
                        .kernel = kernel,
                        .rows = {.p = p,
                                 .seq = &task->plan->seq,
                                 .lists = &worker->lists,
                                 .mask_summaries = &shared->mask_summaries,
                                 .first_head = task->first_head,
                                 .heads = task->heads,
                                 .place = task->place,
                                 .row_multiple = row_multiple,
                                 .block_keys = kernel->block_keys},
                        .next_q.at = worker->next_at};
    ba_list_rows(&r->rows, &worker->scoring);
    r->out = ba_rows_in(&r->rows, &p->out, worker->out_at);
    ba_drop_padding(&r->rows, worker->out_at);
}

static bool is_finite_row(const ba_rows *rows, int n, int channels) {
    for (int e = 0; e < channels; e++)
        if (!isfinite(ba_load_real(rows->at[n] + e * rows->stride, rows->dtype))) return false;
    return true;
}

/* A weight of 0 does not cancel a value that is not finite, so a key that one row of a tile sees
 * can spoil the others. A tile of one row reads only that row's keys. So each row that came out
 * not finite is done again alone, unless its own scores are the cause, as its sum then shows. */
static __attribute__((noinline)) void redo_spoiled_rows(const running_task *r) {
    const ba_tile *tile = &r->rows.tile;
    const float *sum = state_at(r, r->tree.states[0]).sum;
    for (int n = 0; n < tile->rows; n++)
        r->w->spoiled[n] =
            r->out.at[n] && !isnan(sum[n]) && !is_finite_row(&r->out, n, tile->v_dim);

    /* Few rows may have their own order of sums, so the row is repeated until it has its tile's. */
    const int repeats =
        (int)ba_round_up(ba_min(tile->head_rows, BA_FEW_ROWS), r->kernel->row_multiple);
    for (int n = 0; n < tile->rows && !*r->w->interrupt.stopped; n++) {
        if (!r->w->spoiled[n]) continue;
        const ba_task task = {.plan = r->task->plan,
                              .first_head = r->task->first_head + n / tile->head_rows,
                              .heads = 1,
                              .place = ba_part_of_tile(r->task->place, n % tile->head_rows, 1),
                              .keys = {{0, BA_UNBOUNDED}, {0, BA_UNBOUNDED}}};
        running_task alone;
        start_task(&alone, r->shared, r->w, &task, repeats);
        attend(&alone);
        store_rows(&alone);
    }
}

void ba_run_task(const ba_shared *shared, const ba_worker *worker, const ba_task *task,
                 const ba_task *next) {
    if (task->padding) {
        clear_padding(shared->problem, &task->plan->seq);
        return;
    }
    running_task r;
    start_task(&r, shared, worker, task, task->plan->kernel->row_multiple);
    if (next && !next->padding) list_next_queries(&r, next);
    attend(&r);
    if (task->plan->run_count > 1 && !merge_runs(&r)) return;
    if (!store_rows(&r) && task->heads * task->place.rows > 1) redo_spoiled_rows(&r);
}
