/* The forward loop nest: one tile over the parts of the band, block by block. */
#include "cpu/task.h"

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
    int64_t first_token;
    int tokens;
    ba_rows out, next_q;
    int next_rows;
    ba_fold_tree tree;
} run;

/* ---- Rows ---- */

/* Names each row of the tile, and finds its output. Padding repeats a head's last row. */
static void list_rows(run *r) {
    const ba_problem *p = r->p;
    const ba_task *task = r->task;
    const int64_t first = r->seq->q_first + r->first_token;
    for (int head = 0, n = 0; head < task->heads; head++) {
        const int64_t group = (task->first_head + head) * p->group;
        ba_row row = {0, (int32_t)(group + task->first_row % p->group)};
        for (int i = 0; i < r->tile.head_rows; i++, n++) {
            r->w->rows[n] = row;
            r->w->out_at[n] = i < task->rows
                                  ? ba_at(&p->out, r->seq->index, first + row.token, row.head, 0)
                                  : NULL;
            if (i + 1 < task->rows && ++row.head == group + p->group)
                row = (ba_row){row.token + 1, (int32_t)group};
        }
    }
    r->out = (ba_rows){.at = r->w->out_at, .step = p->out.stride[3], .dtype = p->out.dtype};
}

static void list_next_queries(run *r, const ba_task *next) {
    const ba_problem *p = r->p;
    const ba_sequence *seq = &next->plan->seq;
    int64_t token = seq->q_first + next->first_row / p->group, member = next->first_row % p->group;
    for (int n = 0; n < next->rows; n++) {
        r->w->next_at[n] = ba_at(&p->q, seq->index, token, next->first_head * p->group + member, 0);
        token += ++member == p->group;
        if (member == p->group) member = 0;
    }
    r->next_q = (ba_rows){.at = r->w->next_at, .step = p->q.stride[3], .dtype = p->q.dtype};
    r->next_rows = next->rows;
}

static ba_rows input_rows(const run *r, const ba_view *t, int64_t token_step, int64_t head_step) {
    char *base = ba_at(t, r->seq->index, 0, 0, 0) + (r->seq->q_first + r->first_token) * token_step;
    for (int n = 0; n < r->tile.rows; n++)
        r->w->in_at[n] = base + (r->w->rows[n].token * token_step + r->w->rows[n].head * head_step);
    return (ba_rows){.at = r->w->in_at, .step = t->stride[3], .dtype = t->dtype};
}

/* Fills in what all steps of the task share. */
static ba_step load_rows(const run *r) {
    const ba_problem *p = r->p;
    const ba_worker *w = r->w;
    ba_step step = {.queries = w->queries, .scratch = w->scratch};
    const ba_rows q = input_rows(r, &p->q, p->q.stride[1], p->q.stride[2]);
    r->kernel->pack_queries(&r->tile, &q, w->queries);
    if (p->mask.dtype) {
        step.mask = input_rows(r, &p->mask, p->mask.stride[2], p->mask.stride[1]);
        step.mask_is_shared = (r->tokens == 1 || !p->mask.stride[2]) &&
                              (p->group * r->tile.heads == 1 || !p->mask.stride[1]);
    }
    if (p->slopes.dtype) {
        for (int n = 0; n < r->tile.rows; n++)
            w->slopes[n] = (float)(ba_real_at(&p->slopes, r->seq->index, w->rows[n].head) *
                                   r->tile.scoring.bias_scale);
        step.slopes = w->slopes;
        step.position = w->position;
    }
    return step;
}

/* ---- States ---- */

static int64_t lanes_of(const run *r) { return ba_round_up(r->tile.rows, BA_ROW_PAD); }

static size_t state_bytes(const run *r) {
    const int64_t out = r->tile.rows * ba_round_up(r->tile.v_dim, BA_CHANNEL_PAD);
    return sizeof(float) * (size_t)(2 * lanes_of(r) + out);
}

static ba_state state_at(const run *r, float *memory) {
    return (ba_state){memory, memory + lanes_of(r), memory + 2 * lanes_of(r)};
}

static void fold_before(run *r, int64_t leaf) {
    for (ba_fold_tree *tree = &r->tree; ba_folds_before(tree, leaf); tree->depth--) {
        const ba_state into = state_at(r, tree->states[tree->depth - 2]);
        const ba_state from = state_at(r, tree->states[tree->depth - 1]);
        r->kernel->fold(&r->tile, &into, &from);
    }
}

static void push_leaf(ba_fold_tree *tree, int64_t leaf, float *state) {
    tree->leaf[tree->depth] = leaf;
    tree->states[tree->depth++] = state;
}

/* The state of a split, which starts empty. */
static ba_state open_split(run *r, int64_t leaf) {
    ba_fold_tree *tree = &r->tree;
    if (!tree->depth || tree->leaf[tree->depth - 1] != leaf) {
        fold_before(r, leaf);
        float *memory = r->w->states + tree->depth * r->shared->state_floats;
        memset(memory, 0, state_bytes(r));
        for (int64_t n = 0; n < lanes_of(r); n++)
            state_at(r, memory).max[n] = -INFINITY;
        push_leaf(tree, leaf, memory);
    }
    return state_at(r, tree->states[tree->depth - 1]);
}

/* Leaves the task's result in its slot. The last piece of a tile to arrive folds them all into the
 * root of its tree, and returns true. */
static bool join_pieces(run *r) {
    const ba_task *task = r->task;
    const int count = task->plan->piece_count;
    const int64_t size = r->shared->state_floats;
    float *slots = r->shared->slots + task->first_slot * size;
    memcpy(slots + task->piece * size, r->tree.states[0], state_bytes(r));
    if (++r->shared->arrived[task->first_slot] < count) return false;

    r->tree.depth = 0;
    for (int piece = 0; piece < count; piece++) {
        const int64_t leaf = ba_piece_leaf(task->plan, piece);
        fold_before(r, leaf);
        push_leaf(&r->tree, leaf, slots + piece * size);
    }
    fold_before(r, BA_NO_MORE_LEAVES);
    return true;
}

/* ---- Keys ---- */

/* What the tile sees of one part of the band. Each token's own range is in the worker's `keys`. */
typedef struct sight {
    ba_range any, all; /* seen by some token, and by every one */
} sight;

static sight look_at(const run *r, int part) {
    const ba_range allowed = r->task->keys[part];
    sight s = {{BA_UNBOUNDED, 0}, allowed};
    for (int token = 0; token < r->tokens; token++) {
        const ba_range keys =
            ba_intersect(allowed, ba_band_keys(&r->p->band, r->seq, part, r->first_token + token));
        r->w->keys[token] = keys;
        s.all = ba_intersect(s.all, keys);
        if (ba_range_size(keys))
            s.any = (ba_range){ba_min(s.any.lo, keys.lo), ba_max(s.any.hi, keys.hi)};
    }
    return s;
}

typedef struct block {
    int64_t start;
    int first, last; /* equal if there is no block */
    char *k[BA_MAX_BLOCK], *v[BA_MAX_BLOCK];
} block;

/* Finds the first block with a key from position j on that some token sees. */
static void find_block(const run *r, const sight *s, int64_t j, block *b) {
    if (j < s->all.lo || j >= s->all.hi) {
        const ba_range rest = {j, BA_UNBOUNDED};
        j = BA_UNBOUNDED;
        for (int token = 0; token < r->tokens; token++) {
            const ba_range keys = ba_intersect(r->w->keys[token], rest);
            if (ba_range_size(keys)) j = ba_min(j, keys.lo);
        }
    }
    b->first = b->last = 0;
    if (j >= s->any.hi) return;
    b->first = (int)((j - r->seq->kv_start) & (r->kernel->block_keys - 1));
    b->start = j - b->first;
    b->last = (int)ba_min(r->kernel->block_keys, s->any.hi - b->start);
    ba_kv_rows(&r->p->cache, &r->p->k, r->seq, j, b->last - b->first, b->k + b->first);
    ba_kv_rows(&r->p->cache, &r->p->v, r->seq, j, b->last - b->first, b->v + b->first);
}

/* Gives the step each row's position, and its own range unless every row sees the whole block. */
static void place_rows(const run *r, const sight *s, const block *b, ba_step *step) {
    const ba_worker *w = r->w;
    const ba_range keys = {b->start + b->first, b->start + b->last};
    const bool edge = keys.lo < s->all.lo || keys.hi > s->all.hi;
    step->lo = edge ? w->lo : NULL;
    step->hi = edge ? w->hi : NULL;
    for (int n = 0; edge && n < r->tile.rows; n++) {
        const ba_range own = ba_intersect(keys, w->keys[w->rows[n].token]);
        w->lo[n] = own.lo < own.hi ? (float)(own.lo - b->start) : BA_MAX_BLOCK;
        w->hi[n] = own.lo < own.hi ? (float)(own.hi - b->start) : 0;
    }
    for (int n = 0; step->slopes && n < r->tile.rows; n++)
        w->position[n] = (float)(r->seq->q_offset + r->first_token + w->rows[n].token - b->start);
}

/* A bool mask is mostly true, for padding or a tree of tokens. Such blocks run without it. */
static void place_mask(const run *r, const block *b, ba_step *step) {
    const ba_view *mask = &r->p->mask;
    step->mask.offset = (b->start - r->seq->kv_origin) * mask->stride[3];
    char *const *rows = r->w->in_at;
    bool hides = mask->dtype != BANDATTN_BOOL || mask->stride[3] != 1;
    for (int n = 0; !hides && n < r->tile.rows; n++)
        if (!n || rows[n] != rows[n - 1])
            hides =
                memchr(rows[n] + (step->mask.offset + b->first), 0, (size_t)(b->last - b->first));
    step->mask.at = hides ? rows : NULL;
}

static ba_rows cache_rows(const run *r, const ba_view *cache, char *const *at) {
    return (ba_rows){.at = at,
                     .offset = r->task->first_head * cache->stride[2],
                     .step = cache->stride[3],
                     .dtype = cache->dtype,
                     .head_step = cache->stride[2]};
}

/* The block's share of `count` rows that are spread over the last keys of the part. */
static ba_ahead closing_share(const sight *s, const block *b, const ba_rows *rows, int count,
                              int channels) {
    const int64_t span = ba_min(ba_range_size(s->any), BA_MAX_BLOCK),
                  start = s->any.hi - span - b->start;
    return ba_ahead_of(rows, (int)(ba_max(b->first - start, 0) * count / span),
                       (int)(ba_max(b->last - start, 0) * count / span), channels);
}

static void look_ahead(const run *r, const sight *s, const block *b, const block *next,
                       ba_step *step) {
    const ba_rows k = cache_rows(r, &r->p->k, next->k), v = cache_rows(r, &r->p->v, next->v);
    step->ahead[BA_OUTPUTS] = closing_share(s, b, &r->out, r->task->rows, r->tile.v_dim);
    step->ahead[BA_NEXT_QUERIES] = closing_share(s, b, &r->next_q, r->next_rows, r->tile.dim);
    step->ahead[BA_NEXT_KEYS] = ba_ahead_of(&k, next->first, next->last, r->tile.dim);
    step->ahead[BA_NEXT_VALUES] =
        ba_ahead_of(&v, next->first, r->tile.v_in_k ? next->first : next->last, r->tile.v_dim);
}

static void attend_part(run *r, int part, ba_step step) {
    const sight s = look_at(r, part);
    block blocks[2];
    find_block(r, &s, 0, &blocks[0]);
    for (int turn = 0; blocks[turn].first < blocks[turn].last; turn ^= 1) {
        const block *b = &blocks[turn];
        find_block(r, &s, b->start + r->kernel->block_keys, &blocks[turn ^ 1]);
        step.state = open_split(r, ba_leaf(part, ba_split_of(r->seq, b->start)));
        step.first = b->first;
        step.last = b->last;
        step.k = cache_rows(r, &r->p->k, b->k);
        step.v = cache_rows(r, &r->p->v, b->v);
        place_rows(r, &s, b, &step);
        if (r->p->mask.dtype) place_mask(r, b, &step);
        look_ahead(r, &s, b, &blocks[turn ^ 1], &step);
        r->kernel->step(&r->tile, &step);
    }
}

/* Leaves the state over all of the task's keys at the root of its tree. */
static void attend(run *r) {
    const ba_step step = load_rows(r);
    if (r->kernel->enter) r->kernel->enter();
    if (r->p->band.sink_tokens) attend_part(r, BA_SINK_PART, step);
    attend_part(r, BA_MAIN_PART, step);
    if (r->kernel->leave) r->kernel->leave();
    if (!r->tree.depth) open_split(r, 0);
    fold_before(r, BA_NO_MORE_LEAVES);
}

/* ---- Results ---- */

static void store_lse(const ba_problem *p, const ba_sequence *seq, int64_t token, int64_t head,
                      double lse) {
    *(float *)ba_at(&p->lse, seq->index, head, seq->q_first + token, 0) = (float)lse;
}

/* Writes the row's LSE, and returns Z relative to its largest score. The sink joins only here, so
 * it counts once. */
static float close_row(const run *r, ba_row row, float max, float sum) {
    const int64_t token = r->first_token + row.token;
    const double sink = ba_sink_logit(&r->p->sinks, row.head), top = max * r->tile.scoring.unit;
    if (sum == 0) {
        if (r->p->lse.dtype) store_lse(r->p, r->seq, token, row.head, sink);
        return 1;
    }
    const double z = sink == -INFINITY ? sum : sum + exp(sink - top);
    if (r->p->lse.dtype)
        store_lse(r->p, r->seq, token, row.head, z == INFINITY ? sink : top + log(z));
    return (float)z;
}

static void store_rows(const run *r) {
    const ba_state state = state_at(r, r->tree.states[0]);
    for (int n = 0; n < r->tile.rows; n++)
        if (r->out.at[n]) state.sum[n] = close_row(r, r->w->rows[n], state.max[n], state.sum[n]);
    r->kernel->store(&r->tile, &state, &r->out);
}

static void clear_padding(const ba_problem *p, const ba_sequence *seq) {
    const int size = ba_dtype_size(p->out.dtype);
    const int together = p->out.stride[3] == size ? p->v_dim : 1;
    for (int64_t token = seq->q_len; token < seq->q_size; token++) {
        for (int64_t head = 0; head < p->heads; head++) {
            for (int e = 0; e < p->v_dim; e += together)
                memset(ba_at(&p->out, seq->index, seq->q_first + token, head, e), 0,
                       (size_t)together * (size_t)size);
            if (p->lse.dtype) store_lse(p, seq, token, head, ba_sink_logit(&p->sinks, head));
        }
    }
}

static bool values_are_in_keys(const ba_problem *p) {
    return p->v.data == p->k.data && p->v.dtype == p->k.dtype && p->v_dim <= p->dim &&
           memcmp(p->v.stride, p->k.stride, sizeof p->k.stride) == 0;
}

void ba_run_task(const ba_shared *shared, const ba_worker *worker, const ba_task *task,
                 const ba_task *next) {
    const ba_problem *p = shared->problem;
    if (task->padding) {
        clear_padding(p, &task->plan->seq);
        return;
    }
    const int head_rows = (int)ba_round_up(task->rows, task->plan->kernel->row_step);
    run r = {.p = p,
             .shared = shared,
             .w = worker,
             .task = task,
             .seq = &task->plan->seq,
             .kernel = task->plan->kernel,
             .tile = {task->heads, head_rows, task->heads * head_rows, p->dim, p->v_dim, p->k.dtype,
                      p->v.dtype, values_are_in_keys(p), worker->scoring},
             .first_token = task->first_row / p->group,
             .next_q.at = worker->next_at};
    r.tokens = (int)((task->first_row + task->rows - 1) / p->group - r.first_token + 1);
    list_rows(&r);
    if (next && !next->padding) list_next_queries(&r, next);
    attend(&r);
    if (task->plan->piece_count == 1 || join_pieces(&r)) store_rows(&r);
}
