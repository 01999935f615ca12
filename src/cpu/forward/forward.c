/* The forward pass: lays out the workspace, and has each worker take tasks until none is left. */
#include "cpu/forward/forward.h"

#include "cpu/forward/merge_tree.h"
#include "cpu/forward/task.h"

typedef struct job {
    ba_job base;
    ba_problem problem;
    ba_shared shared;
    ba_kernels kernels;
    ba_plan_limits limits;
    ba_plan plan;
} job;

static ba_worker lay_out_worker(const job *j, ba_arena *arena) {
    const ba_problem *p = j->shared.problem;
    const int rows = j->limits.rows;
    const ba_kernel *kernels[] = {j->kernels.prefill, j->kernels.decode, j->kernels.int16_prefill,
                                  j->kernels.integer_decode};
    size_t scratch = 0;
    for (size_t n = 0; n < sizeof kernels / sizeof(void *); n++) {
        const size_t own = kernels[n] ? kernels[n]->scratch_bytes(rows, p->dim, p->v_dim) : 0;
        scratch = own > scratch ? own : scratch;
    }
    ba_worker w = {0};
    w.lists = ba_take_row_lists(arena, p, rows);
    w.q_at = ba_take(arena, rows, sizeof *w.q_at);
    w.out_at = ba_take(arena, rows, sizeof *w.out_at);
    w.next_at = ba_take(arena, rows, sizeof *w.next_at);
    w.spoiled = ba_take(arena, rows, sizeof *w.spoiled);
    w.scratch = ba_take(arena, 1, scratch);
    w.queries = ba_take(arena, ba_query_floats(rows, p->dim), sizeof(float));
    w.states =
        ba_take(arena, ba_merge_depth(p->cache.slots.size) * j->shared.state_floats, sizeof(float));
    return w;
}

static void lay_out(job *j, const ba_problem *p, ba_features allowed, int32_t threads,
                    ba_arena *arena) {
    j->kernels = ba_choose_forward_kernels(allowed, p);
    j->limits = ba_limits_of(p, &j->kernels, threads);
    j->shared.problem = p;
    j->shared.state_floats = j->limits.rows * (2 + ba_round_up(p->v_dim, BA_CHANNEL_PAD));

    ba_arena one = {0};
    lay_out_worker(j, &one);
    j->plan.sequences = ba_take(arena, p->batch + 1, sizeof *j->plan.sequences);
    j->shared.arrived = ba_take(arena, j->limits.partials, sizeof *j->shared.arrived);
    j->shared.mask_summaries = ba_take_mask_summaries(arena, p);
    ba_take_worker_memory(&j->base, arena, threads, one);
    j->shared.partials = ba_take(arena, j->limits.partials * j->shared.state_floats, sizeof(float));
}

/* Returns how many tasks are left after this one, or -1 if there is none. */
static int64_t take_task(job *j, ba_task *task) {
    const int64_t index = ba_take_task(&j->base);
    if (index < 0) return -1;
    const ba_sequence_plan *plan = task->plan;
    while (index >= plan->first_task + plan->tasks)
        plan++;
    *task = ba_task_of(j->shared.problem, plan, index - plan->first_task);
    return j->base.end_task - index - 1;
}

static void work(ba_job *base, ba_arena own_memory, ba_interrupt interrupt) {
    job *j = (job *)base;
    ba_worker worker = lay_out_worker(j, &own_memory);
    worker.scoring = ba_scoring_of(j->shared.problem);
    worker.interrupt = interrupt;
    ba_task next = {.plan = j->plan.sequences};
    for (int64_t left = take_task(j, &next); left >= 0 && !base->stopped;) {
        /* Taking the next task early allows a prefetch of its queries. Near the end of the list it
         * would leave other workers idle. */
        const ba_task task = next;
        const bool early = left > (int64_t)8 * j->plan.workers;
        if (early) left = take_task(j, &next);
        ba_run_task(&j->shared, &worker, &task, early && left >= 0 ? &next : NULL);
        if (!early) left = take_task(j, &next);
    }
}

size_t ba_forward_workspace(const ba_problem *p, ba_features allowed, int32_t threads) {
    job j;
    ba_arena arena = {0};
    ba_take(&arena, 1, sizeof j);
    lay_out(&j, p, allowed, threads, &arena);
    return arena.used + BA_LINE;
}

ba_job *ba_plan_forward(const void *problem, ba_features allowed, int32_t threads,
                        void *workspace) {
    const ba_problem *p = problem;
    ba_arena arena = ba_arena_on(workspace);
    job *j = ba_take(&arena, 1, sizeof *j);
    j->problem = *p;
    j->base.work = work;
    j->base.should_stop = p->should_stop;
    j->base.user = p->user;
    lay_out(j, &j->problem, allowed, threads, &arena);
    ba_clear_mask_summaries(&j->shared.mask_summaries, p);
    j->plan = ba_make_plan(p, &j->kernels, threads, &j->shared.mask_summaries, j->plan.sequences);
    for (int partial = 0; partial < j->plan.partials; partial++)
        atomic_init(&j->shared.arrived[partial], BA_NOT_ARRIVED);
    ba_open_job(&j->base, j->plan.tasks, j->plan.workers);
    return &j->base;
}

bool ba_select_task(ba_job *base, int64_t index) {
    const int64_t tasks = ((job *)base)->plan.tasks;
    base->next_task = index;
    base->end_task = ba_min(index + 1, tasks);
    return index < tasks;
}
