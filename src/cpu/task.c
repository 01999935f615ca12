/* The forward loop nest: parts of the band, blocks of keys, KV heads. */
#include "cpu/task.h"

#include "core/kv.h"
#include "cpu/fold_tree.h"

/* A task as it runs. */
typedef struct run {
    const ba_problem *p;
    const ba_shared *shared;
    const ba_worker *w;
    const ba_task *task;
    const ba_sequence *seq;
    const ba_kernel *kernel;
    ba_tile tile;
    int lanes;          /* the tile's rows, padded */
    int64_t out_floats; /* in one head's state */
    int64_t first_token;
    int tokens;
    ba_fold_tree tree;
} run;

/* ---- Rows ---- */

/* Walks the rows of the tile and its padding, which repeats the last row. */
typedef struct row_cursor {
    int row, token; /* counted from the tile's first */
    int64_t member; /* of the query group */
} row_cursor;

static row_cursor first_row(const run *r) {
    return (row_cursor){0, 0, r->task->first_row - r->first_token * r->p->group};
}

static void next_row(const run *r, row_cursor *c) {
    if (++c->row >= r->tile.rows || ++c->member < r->p->group) return;
    c->member = 0;
    c->token++;
}

static int64_t query_head(const run *r, int head, const row_cursor *c) {
    return (r->task->first_head + head) * r->p->group + c->member;
}

/* Points the worker's row table into a tensor with these strides, for the task's first head. */
static ba_rows rows_of(const run *r, const ba_view *t, int64_t token_stride, int64_t head_stride) {
    char *base = ba_at(t, r->seq->index, 0, 0, 0) + r->first_token * token_stride;
    for (row_cursor c = first_row(r); c.row < r->lanes; next_row(r, &c))
        r->w->row_at[c.row] = base + (c.token * token_stride + query_head(r, 0, &c) * head_stride);
    return (ba_rows){r->w->row_at, 0, t->stride[3], t->dtype};
}

static float *queries_of(const run *r, int head) {
    return r->w->queries + ba_round_up(r->tile.rows, r->kernel->row_step) *
                               ba_round_up(r->tile.dim, BA_CHANNEL_PAD) * head;
}

static void load_rows(const run *r) {
    const ba_problem *p = r->p;
    ba_rows q = rows_of(r, &p->q, p->q.stride[1], p->q.stride[2]);
    for (int head = 0; head < r->task->heads; head++, q.offset += p->group * p->q.stride[2]) {
        r->kernel->pack_queries(&r->tile, &q, queries_of(r, head));
        for (row_cursor c = first_row(r); p->slopes.dtype && c.row < r->lanes; next_row(r, &c))
            r->w->slopes[head * r->lanes + c.row] =
                (float)(ba_real_at(&p->slopes, r->seq->index, query_head(r, head, &c)) /
                        r->tile.scoring.unit);
    }
}

/* ---- States ---- */

static int64_t head_floats(const run *r) { return (int64_t)2 * r->lanes + r->out_floats; }

static ba_state state_of(const run *r, float *states, int head) {
    float *max = states + head * head_floats(r), *sum = max + r->lanes;
    return (ba_state){max, sum, sum + r->lanes};
}

static void clear_states(const run *r, float *states) {
    memset(states, 0, sizeof(float) * (size_t)(r->task->heads * head_floats(r)));
    for (int head = 0; head < r->task->heads; head++)
        for (int row = 0; row < r->lanes; row++)
            state_of(r, states, head).max[row] = -INFINITY;
}

static void fold_before(run *r, int64_t leaf) {
    ba_fold_tree *tree = &r->tree;
    for (; ba_folds_before(tree, leaf); tree->depth--) {
        for (int head = 0; head < r->task->heads; head++) {
            const ba_state into = state_of(r, tree->states[tree->depth - 2], head);
            const ba_state from = state_of(r, tree->states[tree->depth - 1], head);
            r->kernel->fold(&r->tile, &into, &from);
        }
    }
}

static void push_leaf(ba_fold_tree *tree, int64_t leaf, float *states) {
    tree->leaf[tree->depth] = leaf;
    tree->states[tree->depth++] = states;
}

/* The states of a split, which start empty. */
static float *open_split(run *r, int64_t leaf) {
    ba_fold_tree *tree = &r->tree;
    if (!tree->depth || tree->leaf[tree->depth - 1] != leaf) {
        fold_before(r, leaf);
        push_leaf(tree, leaf, r->w->states + tree->depth * r->shared->state_floats);
        clear_states(r, tree->states[tree->depth - 1]);
    }
    return tree->states[tree->depth - 1];
}

/* Leaves the task's result in its slot. The last piece of a tile to arrive folds them all, and
 * gets the total; the others get NULL. */
static float *join_pieces(run *r, const float *states) {
    const ba_task *task = r->task;
    const int count = task->plan->piece_count;
    const int64_t size = r->shared->state_floats;
    float *slots = r->shared->slots + task->first_slot * size;
    memcpy(slots + task->piece * size, states, sizeof(float) * (size_t)(task->heads * head_floats(r)));
    if (++r->shared->arrived[task->first_slot] < count) return NULL;

    r->tree.depth = 0;
    for (int piece = 0; piece < count; piece++) {
        const int64_t leaf = ba_piece_leaf(task->plan, piece);
        fold_before(r, leaf);
        push_leaf(&r->tree, leaf, slots + piece * size);
    }
    fold_before(r, BA_NO_MORE_LEAVES);
    return slots;
}

/* ---- Keys ---- */

/* What the tile sees of one part of the band. Each token's own range is in the worker's `keys`. */
typedef struct view_of_keys {
    ba_range any, all; /* seen by some token, and by every one */
} view_of_keys;

static view_of_keys look_at(const run *r, int part) {
    const ba_range allowed = r->task->keys[part];
    view_of_keys view = {{BA_UNBOUNDED, 0}, allowed};
    for (int token = 0; token < r->tokens; token++) {
        const ba_range keys =
            ba_intersect(allowed, ba_band_keys(&r->p->band, r->seq, part, r->first_token + token));
        r->w->keys[token] = keys;
        view.all = ba_intersect(view.all, keys);
        if (ba_range_size(keys))
            view.any = (ba_range){ba_min(view.any.lo, keys.lo), ba_max(view.any.hi, keys.hi)};
    }
    return view;
}

typedef struct block {
    int64_t start;
    int first, last; /* equal if there is no block */
    char *k[BA_MAX_BLOCK], *v[BA_MAX_BLOCK];
} block;

/* Finds the first block with a key from position j on that some token sees. */
static void find_block(const run *r, const view_of_keys *view, int64_t j, block *b) {
    if (j < view->all.lo || j >= view->all.hi) {
        const ba_range rest = {j, BA_UNBOUNDED};
        j = BA_UNBOUNDED;
        for (int token = 0; token < r->tokens; token++) {
            const ba_range keys = ba_intersect(r->w->keys[token], rest);
            if (ba_range_size(keys)) j = ba_min(j, keys.lo);
        }
    }
    b->first = b->last = 0;
    if (j >= view->any.hi) return;
    b->first = (int)((j - r->seq->kv_start) & (r->kernel->block_keys - 1));
    b->start = j - b->first;
    b->last = (int)ba_min(r->kernel->block_keys, view->any.hi - b->start);
    for (int key = b->first; key < b->last; key++) {
        b->k[key] = ba_kv_at(&r->p->k, r->seq, b->start + key);
        b->v[key] = ba_kv_at(&r->p->v, r->seq, b->start + key);
    }
}

/* Gives the step each row's own range, unless every row sees the whole block, and position. */
static void place_rows(const run *r, const view_of_keys *view, const block *b, ba_step *step) {
    const ba_worker *w = r->w;
    const ba_range keys = {b->start + b->first, b->start + b->last};
    const bool edge = keys.lo < view->all.lo || keys.hi > view->all.hi;
    step->lo = edge ? w->lo : NULL;
    step->hi = edge ? w->hi : NULL;
    for (row_cursor c = first_row(r); edge && c.row < r->lanes; next_row(r, &c)) {
        const ba_range own = ba_intersect(keys, w->keys[c.token]);
        w->lo[c.row] = own.lo < own.hi ? (float)(own.lo - b->start) : BA_MAX_BLOCK;
        w->hi[c.row] = own.lo < own.hi ? (float)(own.hi - b->start) : 0;
    }
    for (row_cursor c = first_row(r); r->p->slopes.dtype && c.row < r->lanes; next_row(r, &c))
        w->position[c.row] = (float)(r->seq->q_offset + r->first_token + c.token - b->start);
}

static ba_rows cache_rows(const run *r, const ba_view *cache, char *const *at, int head) {
    return (ba_rows){at, (r->task->first_head + head) * cache->stride[2], cache->stride[3],
                     cache->dtype};
}

static void attend_part(run *r, int part, ba_step *step) {
    const ba_problem *p = r->p;
    const view_of_keys view = look_at(r, part);
    block blocks[2], *b = &blocks[0], *next = &blocks[1];
    find_block(r, &view, 0, b);
    while (b->first < b->last) {
        find_block(r, &view, b->start + r->kernel->block_keys, next);
        float *states = open_split(r, ba_leaf(part, ba_split_of(r->seq, b->start)));
        place_rows(r, &view, b, step);
        step->first = b->first;
        step->last = b->last;
        for (int head = 0; head < r->task->heads; head++) {
            step->queries = queries_of(r, head);
            step->state = state_of(r, states, head);
            step->k = cache_rows(r, &p->k, b->k, head);
            step->v = cache_rows(r, &p->v, b->v, head);
            step->mask.offset = head * p->group * p->mask.stride[1] +
                                (b->start - r->seq->kv_origin) * p->mask.stride[3];
            if (p->slopes.dtype) step->slopes = r->w->slopes + (ptrdiff_t)head * r->lanes;

            const int following = (head + 1) % r->task->heads;
            const block *ahead = following ? b : next;
            step->next_k = cache_rows(r, &p->k, ahead->k + ahead->first, following);
            step->next_keys = ahead->last - ahead->first;
            r->kernel->step(&r->tile, step);
        }
        block *done = b;
        b = next;
        next = done;
    }
}

/* Returns the states over all of the task's keys. */
static float *attend(run *r) {
    const ba_problem *p = r->p;
    ba_step step = {.scratch = r->w->scratch, .position = r->w->position};
    load_rows(r);
    if (p->mask.dtype) {
        step.mask = rows_of(r, &p->mask, p->mask.stride[2], p->mask.stride[1]);
        step.mask_is_shared = (r->tokens == 1 || !p->mask.stride[2]) &&
                              (p->group == 1 || !p->mask.stride[1]);
    }
    if (r->kernel->enter) r->kernel->enter();
    for (int part = p->band.sink_tokens ? BA_SINK_PART : BA_MAIN_PART; part < BA_PARTS; part++)
        attend_part(r, part, &step);
    if (r->kernel->leave) r->kernel->leave();
    if (!r->tree.depth) open_split(r, 0);
    fold_before(r, BA_NO_MORE_LEAVES);
    return r->tree.states[0];
}

/* ---- Results ---- */

static void store_lse(const ba_problem *p, const ba_sequence *seq, int64_t token, int64_t head,
                      double lse) {
    *(float *)ba_at(&p->lse, seq->index, head, token, 0) = (float)lse;
}

/* Writes the row's LSE, and returns Z relative to its largest score. The sink joins only here, so
 * it counts once. */
static float close_row(const run *r, int64_t token, int64_t head, float max, float sum) {
    const double sink = ba_sink_logit(r->p, head), top = max * r->tile.scoring.unit;
    if (sum == 0) {
        if (r->p->lse.dtype) store_lse(r->p, r->seq, token, head, sink);
        return 1;
    }
    const double z = sink == -INFINITY ? sum : sum + exp(sink - top);
    if (r->p->lse.dtype) store_lse(r->p, r->seq, token, head, z == INFINITY ? sink : top + log(z));
    return (float)z;
}

static void store_rows(const run *r, float *states) {
    const ba_problem *p = r->p;
    ba_rows out = rows_of(r, &p->out, p->out.stride[1], p->out.stride[2]);
    for (int head = 0; head < r->task->heads; head++, out.offset += p->group * p->out.stride[2]) {
        const ba_state state = state_of(r, states, head);
        for (row_cursor c = first_row(r); c.row < r->tile.rows; next_row(r, &c))
            state.sum[c.row] = close_row(r, r->first_token + c.token, query_head(r, head, &c),
                                         state.max[c.row], state.sum[c.row]);
        r->kernel->store(&r->tile, &state, &out);
    }
}

static void clear_padding(const ba_problem *p, const ba_sequence *seq) {
    const int size = ba_dtype_size(p->out.dtype);
    const int together = p->out.stride[3] == size ? p->v_dim : 1;
    for (int64_t token = seq->q_len; token < p->q_size; token++) {
        for (int64_t head = 0; head < p->heads; head++) {
            for (int e = 0; e < p->v_dim; e += together)
                memset(ba_at(&p->out, seq->index, token, head, e), 0, (size_t)together * (size_t)size);
            if (p->lse.dtype) store_lse(p, seq, token, head, ba_sink_logit(p, head));
        }
    }
}

void ba_run_task(const ba_shared *shared, const ba_worker *worker, const ba_task *task) {
    const ba_problem *p = shared->problem;
    if (task->padding) {
        clear_padding(p, &task->plan->seq);
        return;
    }
    run r = {.p = p,
             .shared = shared,
             .w = worker,
             .task = task,
             .seq = &task->plan->seq,
             .kernel = task->plan->kernel,
             .tile = {task->rows, p->dim, p->v_dim, shared->scoring},
             .lanes = (int)ba_round_up(task->rows, BA_ROW_PAD),
             .first_token = task->first_row / p->group};
    r.tokens = (int)((task->first_row + task->rows - 1) / p->group - r.first_token + 1);
    r.out_floats = ba_round_up(task->rows, r.kernel->row_step) * ba_round_up(p->v_dim, BA_CHANNEL_PAD);

    float *states = attend(&r);
    if (task->plan->piece_count > 1) states = join_pieces(&r, states);
    if (states) store_rows(&r, states);
}
