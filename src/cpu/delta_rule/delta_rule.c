/* The delta rule's loop nest. A task takes some strips of one head's state through all tokens of a
 * sequence, a chunk at a time. */
#include "cpu/delta_rule/delta_rule.h"

#include "cpu/dispatch.h"

enum { CHUNK_TOKENS = 32, FEW_TOKENS = 4 };

typedef struct job {
    ba_job base;
    ba_delta_rule problem;
    const ba_delta_kernel *kernel;
    int task_channels; /* of the values */
    int64_t tasks_on_head;
} job;

typedef struct worker {
    const ba_delta_rule *p;
    const ba_delta_kernel *kernel;
    ba_interrupt interrupt;
    ba_delta_chunk chunk;
    float *values, *state; /* the state is one strip after another */
    ptrdiff_t value_stride, strip_floats;
} worker;

typedef struct task {
    int64_t sequence, head;
    int first_channel, channels;
} task;

static worker lay_out_worker(const ba_delta_rule *p, const ba_delta_kernel *kernel,
                             ba_arena *arena) {
    const int64_t dim = ba_round_up(p->dim, BA_MATRIX_PAD);
    const int64_t strips = ba_ceil_div(p->v_dim, BA_STRIP_CHANNELS);
    worker w = {.p = p,
                .kernel = kernel,
                .chunk.stride = dim,
                .value_stride = strips * BA_STRIP_CHANNELS,
                .strip_floats = dim * BA_STRIP_CHANNELS};
    float **const rows[] = {&w.chunk.q, &w.chunk.k, &w.chunk.decay, &w.chunk.decayed_k};
    for (size_t n = 0; n < sizeof rows / sizeof *rows; n++)
        *rows[n] = ba_take(arena, CHUNK_TOKENS * dim, sizeof(float));
    w.chunk.beta = ba_take(arena, CHUNK_TOKENS, sizeof(float));
    w.chunk.head_gates = ba_take(arena, CHUNK_TOKENS, sizeof(float));
    w.values = ba_take(arena, CHUNK_TOKENS * w.value_stride, sizeof(float));
    w.state = ba_take(arena, strips * w.strip_floats, sizeof(float));
    return w;
}

static job *lay_out(job *j, const ba_delta_rule *p, ba_features allowed, int32_t threads,
                    ba_arena *arena) {
    ba_arena one = {0};
    j->kernel = ba_choose_kernels(allowed, BANDATTN_F32).delta_rule;
    lay_out_worker(p, j->kernel, &one);
    ba_take_worker_memory(&j->base, arena, threads, one);
    return j;
}

/* ---- The caller's tensors ---- */

/* A row for each token of the chunk. */
static ba_matrix rows_of(const worker *w, const ba_view *t, int64_t sequence, int64_t token,
                         int64_t head, int first_channel, int channels) {
    return (ba_matrix){ba_at(t, sequence, token, head, first_channel),
                       t->dtype,
                       w->chunk.tokens,
                       channels,
                       t->stride[1],
                       t->stride[3],
                       CHUNK_TOKENS * t->stride[1]};
}

/* Loads a number for each token, as one row. */
static void load_numbers(const worker *w, const ba_view *t, const task *own, int64_t token,
                         float *to) {
    const ba_matrix row = {ba_at(t, own->sequence, token, own->head, 0),
                           t->dtype,
                           1,
                           w->chunk.tokens,
                           0,
                           t->stride[1],
                           0};
    w->kernel->load(&row, to, 0);
}

static void load_chunk(const worker *w, const task *t, int64_t token) {
    const ba_delta_rule *p = w->p;
    const ba_delta_chunk *c = &w->chunk;
    const int64_t b = t->sequence, key_head = ba_key_head_of(p, t->head);
    const ba_matrix q = rows_of(w, &p->q, b, token, key_head, 0, p->dim);
    const ba_matrix k = rows_of(w, &p->k, b, token, key_head, 0, p->dim);
    const ba_matrix gates = rows_of(w, &p->gate, b, token, t->head, 0, p->dim);
    const ba_matrix v = rows_of(w, &p->v, b, token, t->head, t->first_channel, t->channels);
    w->kernel->load(&q, c->q, c->stride);
    w->kernel->load(&k, c->k, c->stride);
    w->kernel->load(&v, w->values, w->value_stride);
    if (p->gate.stride[3])
        w->kernel->load(&gates, c->decay, c->stride);
    else
        load_numbers(w, &p->gate, t, token, c->head_gates);
    load_numbers(w, &p->beta, t, token, c->beta);
    w->kernel->prepare(p, c);
}

static void store_chunk(const worker *w, const task *t, int64_t token) {
    const ba_matrix out =
        rows_of(w, &w->p->out, t->sequence, token, t->head, t->first_channel, t->channels);
    w->kernel->store(&out, w->values, w->value_stride);
}

/* The strip that begins `column` channels into the task, of one entry of a tensor of states. */
static ba_matrix strip_of(const worker *w, const ba_view *states, int64_t entry, const task *t,
                          int column) {
    return (ba_matrix){ba_at(states, entry, t->head, 0, t->first_channel + column),
                       states->dtype,
                       (int)ba_min(BA_STRIP_CHANNELS, t->channels - column),
                       w->p->dim,
                       states->stride[3],
                       states->stride[2],
                       BA_STRIP_CHANNELS * states->stride[3]};
}

/* A few tokens' time goes into copying the state. So if the new state has the kernel's layout, they
 * work right there. A prompt gains more from the alignment of the worker's own memory. */
static float *home_of_strip(const worker *w, const task *t, int column, int64_t tokens) {
    const ba_view *out = &w->p->state_out;
    if (tokens <= FEW_TOKENS && out->dtype) {
        const ba_matrix strip = strip_of(w, out, t->sequence, t, column);
        if (strip.rows == BA_STRIP_CHANNELS && ba_is_one_block(&strip, w->chunk.stride))
            return (float *)strip.at;
    }
    /* With one chunk, a strip is done before the next begins, so all can share a place in L1. */
    return w->state + (w->chunk.tokens < tokens ? column * w->chunk.stride : 0);
}

static void load_strip(const worker *w, const task *t, int column, float *strip) {
    if (!w->p->state.dtype) {
        memset(strip, 0, sizeof *strip * (size_t)w->strip_floats);
        return;
    }
    const ba_matrix from = strip_of(w, &w->p->state, t->sequence, t, column);
    if (from.at != (char *)strip) w->kernel->load(&from, strip, w->chunk.stride);
}

/* Stores the state from before the last `left` tokens, if the caller wants it. */
static void store_strip(const worker *w, const task *t, int column, int64_t left,
                        const float *strip) {
    const ba_delta_rule *p = w->p;
    const ba_view *states = left ? &p->earlier_states : &p->state_out;
    if (!states->dtype || left > p->earlier) return;
    const ba_matrix to =
        strip_of(w, states, ba_max(left - 1, 0) * p->batch + t->sequence, t, column);
    if (to.at != (char *)strip) w->kernel->store(&to, strip, w->chunk.stride);
}

/* ---- Tasks ---- */

/* Each strip prefetches its share of the next chunk's rows. In the first chunk, it also prefetches
 * the next strip of the old state. */
static void advance_strip(const worker *w, const task *t, int64_t token, int column, float *strip) {
    const ba_delta_rule *p = w->p;
    const ba_view *const views[BA_PREFETCHED_ROWS] = {&p->q, &p->k, &p->v, &p->out};
    ba_delta_prefetch ahead = {.strip = 0};
    for (int n = 0; n < BA_PREFETCHED_ROWS; n++) {
        const char *row =
            n < 2 ? ba_at(views[n], t->sequence, token, ba_key_head_of(p, t->head), column % p->dim)
                  : ba_at(views[n], t->sequence, token, t->head, t->first_channel + column);
        ahead.strides[n] = (uintptr_t)views[n]->stride[1];
        ahead.rows[n] = (uintptr_t)row + CHUNK_TOKENS * ahead.strides[n];
    }
    const bool has_next = p->state.dtype && column + BA_STRIP_CHANNELS < t->channels;
    if (has_next && token == ba_tokens_of(&p->tokens, t->sequence).lo) {
        const ba_matrix next = strip_of(w, &p->state, t->sequence, t, column + BA_STRIP_CHANNELS);
        if (ba_is_one_block(&next, w->chunk.stride)) ahead.strip = (uintptr_t)next.at;
    }
    w->kernel->advance(&w->chunk, p->dim, strip, w->values + column, w->value_stride, &ahead);
}

/* A strip is loaded just before its first chunk, and stored just after its last. So a single token
 * passes over the state once, in L1. An empty sequence has one empty chunk. */
static void run_sequence(worker *w, const task *t) {
    const ba_range tokens = ba_tokens_of(&w->p->tokens, t->sequence);
    int64_t token = tokens.lo;
    do {
        /* A chunk ends wherever a state is to be stored. */
        const int64_t left = tokens.hi - token;
        const int count = (int)ba_min(ba_clamp(left - w->p->earlier, 1, CHUNK_TOKENS), left);
        w->chunk.tokens = count;
        if (count) load_chunk(w, t, token);
        for (int column = 0; column < t->channels; column += BA_STRIP_CHANNELS) {
            float *strip = home_of_strip(w, t, column, ba_range_size(tokens));
            if (token == tokens.lo) load_strip(w, t, column, strip);
            if (count) advance_strip(w, t, token, column, strip);
            store_strip(w, t, column, left - count, strip);
        }
        if (count) store_chunk(w, t, token);
        token += count;
    } while (token < tokens.hi && !ba_is_interrupted(&w->interrupt, NULL));
}

static void clear_unused_tokens(worker *w, const task *t) {
    memset(w->values, 0, sizeof(float) * CHUNK_TOKENS * (size_t)w->value_stride);
    for (ba_range rest = ba_unused_tokens(w->p); rest.lo < rest.hi; rest.lo += CHUNK_TOKENS) {
        w->chunk.tokens = (int)ba_min(rest.hi - rest.lo, CHUNK_TOKENS);
        store_chunk(w, t, rest.lo);
    }
}

static void work(ba_job *base, ba_arena own_memory, ba_interrupt interrupt) {
    const job *j = (const job *)base;
    const ba_delta_rule *p = &j->problem;
    worker w = lay_out_worker(p, j->kernel, &own_memory);
    w.interrupt = interrupt;
    for (int64_t n; (n = ba_take_task(base)) >= 0 && !ba_is_interrupted(&interrupt, NULL);) {
        const int64_t head = n / j->tasks_on_head;
        const int first = (int)(n % j->tasks_on_head) * j->task_channels;
        const task t = {head / p->heads, head % p->heads, first,
                        (int)ba_min(j->task_channels, p->v_dim - first)};
        if (t.sequence < p->batch)
            run_sequence(&w, &t);
        else
            clear_unused_tokens(&w, &t);
    }
}

size_t ba_delta_rule_workspace(const ba_delta_rule *p, ba_features allowed, int32_t threads) {
    job j;
    ba_arena arena = {0};
    ba_take(&arena, 1, sizeof j);
    lay_out(&j, p, allowed, threads, &arena);
    return arena.used + BA_LINE;
}

ba_job *ba_plan_delta_rule(const void *problem, ba_features allowed, int32_t threads,
                           void *workspace) {
    const ba_delta_rule *p = problem;
    ba_arena arena = ba_arena_on(workspace);
    job *j = lay_out(ba_take(&arena, 1, sizeof *j), p, allowed, threads, &arena);
    j->problem = *p;
    j->base.work = work;
    j->base.should_stop = p->should_stop;
    j->base.user = p->user;

    /* The strips of a head share the work on its queries and keys, so they are divided only where
     * there are too few heads to keep the threads busy. */
    const bool has_few_heads = threads > 1 && p->batch * p->heads < 4 * (int64_t)threads;
    j->task_channels = has_few_heads ? BA_STRIP_CHANNELS : p->v_dim;
    j->tasks_on_head = ba_ceil_div(p->v_dim, j->task_channels);

    const int64_t sequences = p->batch + (ba_range_size(ba_unused_tokens(p)) > 0);
    const double tokens = (double)p->tokens.size * (p->tokens.starts.dtype ? 1 : (double)p->batch);
    const double cost = 4 * (tokens + (double)p->batch) * (double)p->heads * p->dim * p->v_dim;
    ba_open_job(&j->base, sequences * p->heads * j->tasks_on_head, ba_workers_for(cost, threads));
    return &j->base;
}
