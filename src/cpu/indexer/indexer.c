/* Plans the indexer's tasks. A score does not depend on its tile, and the choice of keys is exact,
 * so no plan changes the result. */
#include "cpu/indexer/indexer.h"

#include "cpu/dispatch.h"
#include "cpu/indexer/indexer_task.h"

enum {
    TILE_FLOATS = 64 * 1024, /* of a tile's queries, which stay in L2 */
    MAX_TILE_TOKENS = 64,
    TASKS_PER_WORKER = 4,
    PARTIALS_PER_THREAD = 2 * TASKS_PER_WORKER,
    MIN_SPLIT_KEYS = 512
};

/* The tasks of a sequence: one for each KV head, tile and split. */
typedef struct sequence_plan {
    ba_sequence seq;
    int64_t tiles, splits;
    int64_t first_task, end_task, first_partial;
} sequence_plan;

typedef struct job {
    ba_job base;
    ba_indexer_shared shared;
    sequence_plan *sequences;
    int64_t most_partials;
} job;

static job *lay_out(job *j, const ba_indexer *p, ba_features allowed, int32_t threads,
                    ba_arena *arena) {
    const ba_kernels kernels = ba_choose_kernels(allowed, BANDATTN_F32);
    const int64_t fitting = TILE_FLOATS / (p->group * p->keys.dim);
    ba_indexer_shared *s = &j->shared;
    s->problem = *p;
    s->kernel = kernels.indexer;
    s->convert = kernels.convert;
    s->tile_tokens = (int)ba_clamp(ba_min(fitting, p->keys.queries.size), 1, MAX_TILE_TOKENS);
    s->top = ba_min(p->top, ba_max(p->keys.cache.slots.size, 1));
    j->most_partials = threads > 1 ? (int64_t)threads * PARTIALS_PER_THREAD : 0;

    const int64_t lists = j->most_partials * s->tile_tokens;
    ba_arena one = {0};
    ba_take_indexer_worker(s, &one);
    ba_take_worker_memory(&j->base, arena, threads, one);
    j->sequences = ba_take(arena, p->keys.batch + 1, sizeof *j->sequences);
    s->mask_summaries = ba_take_mask_summaries(arena, &p->keys);
    s->arrived = ba_take(arena, j->most_partials, sizeof *s->arrived);
    s->partial_lists = ba_take(arena, lists, sizeof *s->partial_lists);
    s->partial_room = ba_take(arena, lists * s->top, sizeof *s->partial_room);
    return j;
}

static void work(ba_job *base, ba_arena own_memory, ba_interrupt interrupt) {
    const job *j = (const job *)base;
    ba_indexer_worker w = ba_take_indexer_worker(&j->shared, &own_memory);
    w.interrupt = interrupt;
    const sequence_plan *plan = j->sequences;
    for (int64_t n; (n = ba_take_task(base)) >= 0;) {
        while (n >= plan->end_task)
            plan++;
        /* The last tile goes first, because under a causal mask it is the most expensive. */
        const int64_t own = n - plan->first_task, tile = own / plan->splits;
        const ba_indexer_task task = {.seq = &plan->seq,
                                      .head = tile / plan->tiles,
                                      .first_token = (plan->tiles - 1 - tile % plan->tiles) *
                                                     j->shared.tile_tokens,
                                      .split = own % plan->splits,
                                      .splits = plan->splits,
                                      .first_partial = plan->first_partial + tile * plan->splits};
        ba_run_indexer_task(&j->shared, &w, &task);
    }
}

size_t ba_indexer_workspace(const ba_indexer *p, ba_features allowed, int32_t threads) {
    job j;
    ba_arena arena = {0};
    ba_take(&arena, 1, sizeof j);
    lay_out(&j, p, allowed, threads, &arena);
    return arena.used + BA_LINE;
}

static int64_t keys_of(const ba_indexer *p, const ba_sequence *seq) {
    return ba_range_size(ba_indexer_span(&p->keys, seq, 0, seq->q_len));
}

static double cost_of(const ba_indexer *p, const ba_sequence *seq) {
    return (double)keys_of(p, seq) * (double)seq->q_len * (double)(p->keys.heads * p->group) *
           p->keys.dim;
}

/* Splits the keys of tiles that cost more than `target`, as a decode step's do. */
static int64_t count_splits(const ba_indexer *p, const sequence_plan *plan, double target,
                            int64_t free_partials) {
    const int64_t tiles = plan->tiles * p->keys.heads;
    if (!tiles) return 1;
    const int64_t most = ba_min(keys_of(p, &plan->seq) / MIN_SPLIT_KEYS, free_partials / tiles);
    return (int64_t)fmax(fmin(ceil(cost_of(p, &plan->seq) / (double)tiles / target), (double)most),
                         1);
}

ba_job *ba_plan_indexer(const void *problem, ba_features allowed, int32_t threads,
                        void *workspace) {
    const ba_indexer *p = problem;
    ba_arena arena = ba_arena_on(workspace);
    job *j = lay_out(ba_take(&arena, 1, sizeof *j), p, allowed, threads, &arena);
    j->base.work = work;
    j->base.should_stop = p->keys.should_stop;
    j->base.user = p->keys.user;
    ba_clear_mask_summaries(&j->shared.mask_summaries, &p->keys);

    const int64_t count = ba_sequence_count(&p->keys);
    double cost = 0;
    for (int64_t b = 0; b < count; b++) {
        j->sequences[b].seq = ba_sequence_at(&p->keys, b);
        cost += cost_of(p, &j->sequences[b].seq);
    }
    const int32_t workers = ba_workers_for(cost, threads);
    const double target = workers > 1 ? cost / (workers * TASKS_PER_WORKER) : INFINITY;
    int64_t tasks = 0, partials = 0;
    for (sequence_plan *plan = j->sequences; plan < j->sequences + count; plan++) {
        plan->tiles = ba_ceil_div(plan->seq.q_size, j->shared.tile_tokens);
        plan->splits = count_splits(p, plan, target, j->most_partials - partials);
        plan->first_task = tasks;
        plan->first_partial = partials;
        plan->end_task = tasks += plan->tiles * p->keys.heads * plan->splits;
        if (plan->splits > 1) partials += plan->end_task - plan->first_task;
    }
    for (int64_t n = 0; n < partials; n++)
        atomic_init(&j->shared.arrived[n], 0);
    ba_open_job(&j->base, tasks, workers);
    return &j->base;
}
