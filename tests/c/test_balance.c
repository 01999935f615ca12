/* Replays a plan's tasks on many workers, to show that the work is shared evenly. Nothing is timed,
 * and none of the planner's estimates is used: a task's work is counted on the blocks that the
 * block iterator would give to its kernel. */
#include "api/checks/args.h"
#include "cpu/blocks/block_iterator.h"
#include "cpu/forward/plan.h"
#undef I64 /* a format in the API, and a type in the tests */
#include "support/calls.h"

enum { MAX_WORKERS = 128, MAX_BATCH = 64, LIST_BYTES = 1 << 20 };

typedef struct workload {
    const char *name;
    int64_t batch, heads, kv_heads, dim, sq, sk, window;
    bool heads_first;
    int32_t prompts; /* if not 0, only so many sequences have sq queries, and the others have one */
} workload;

typedef struct task_work {
    double scores, loads; /* a load is one key of one KV head */
} task_work;

static task_work count_work(const ba_problem *p, const ba_task *task, const ba_row_lists *lists) {
    task_work work = {0, 0};
    if (task->padding) return work;
    ba_tile_rows rows = {.p = p,
                         .seq = &task->plan->seq,
                         .lists = lists,
                         .mask_summaries = &(ba_mask_summaries){0},
                         .first_head = task->first_head,
                         .heads = task->heads,
                         .place = task->place,
                         .row_multiple = task->plan->kernel->row_multiple,
                         .block_keys = task->plan->kernel->block_keys};
    ba_list_rows(&rows, &(ba_scoring){0});
    ba_step step = ba_first_step(&rows);
    ba_block_iterator it;
    ba_begin_blocks(&it, &rows, BA_MAIN_PART, task->keys[BA_MAIN_PART]);
    while (ba_next_block(&it, &step)) {
        work.scores += (double)(step.end - step.begin) * rows.tile.rows;
        work.loads += (double)(step.end - step.begin) * task->heads;
    }
    return work;
}

/* Each task goes to the worker that is free first. Returns how many work on average, on a
 * machine where a load takes as long as `load_cost` scores. */
static double replay(const task_work *tasks, int64_t count, int32_t workers, double load_cost) {
    double free_at[MAX_WORKERS] = {0}, total = 0, finish = 0;
    for (const task_work *task = tasks; task < tasks + count; task++) {
        const double time = task->scores + load_cost * task->loads;
        int first = 0;
        for (int w = 1; w < workers; w++)
            if (free_at[w] < free_at[first]) first = w;
        free_at[first] += time;
        total += time;
        finish = fmax(finish, free_at[first]);
    }
    return total / finish;
}

static void check_plan(const char *name, const ba_problem *p, int32_t threads) {
    const ba_kernels kernels = ba_choose_kernels(test_features, p->compute);
    ba_sequence_plan *sequences = new_sparse(sizeof *sequences * (size_t)ba_sequence_count(p));
    const ba_plan plan = ba_make_plan(p, &kernels, threads, &(ba_mask_summaries){0}, sequences);
    ba_arena arena = ba_arena_on(new_sparse(LIST_BYTES));
    const ba_row_lists lists =
        ba_take_row_lists(&arena, p, ba_limits_of(p, &kernels, threads).rows);
    task_work *tasks = new_sparse(sizeof *tasks * (size_t)plan.tasks);
    for (const ba_sequence_plan *s = sequences; s < sequences + ba_sequence_count(p); s++) {
        for (int64_t index = 0; index < s->tasks; index++) {
            const ba_task task = ba_task_of(p, s, index);
            tasks[s->first_task + index] = count_work(p, &task, &lists);
        }
    }
    /* Machines differ in the speed of their memory, so the plan must suit both ends. */
    for (int load_cost = 2; load_cost <= 8; load_cost *= 4) {
        const double busy = replay(tasks, plan.tasks, plan.workers, load_cost) / threads;
        CHECK(busy >= 0.85, "%s keeps %d workers busy for %.0f%% of the time, with loads of %d",
              name, threads, 100 * busy, load_cost);
    }
}

static void check_balance(workload w) {
    /* The planner reads no tensor, so q, k and v may all lie in one range that is never touched. */
    call c = {BANDATTN_ARGS_INIT, BANDATTN_BAND_INIT};
    const int64_t q_bytes = 2 * w.batch * w.sq * w.heads * w.dim;
    char *memory = new_sparse((size_t)(2 * q_bytes + 2 * w.batch * w.sk * w.kv_heads * w.dim));
    c.args.out = bandattn_tensor4(memory, BF16, w.batch, w.sq, w.heads, w.dim);
    c.args.q = bandattn_tensor4(memory + q_bytes, BF16, w.batch, w.sq, w.heads, w.dim);
    c.args.k = bandattn_tensor4(memory + q_bytes, BF16, w.batch, w.sk, w.kv_heads, w.dim);
    if (w.heads_first) {
        c.args.k.stride[1] = w.dim;
        c.args.k.stride[2] = w.sk * w.dim;
    }
    c.args.v = c.args.k;
    c.band.causal = 1;
    c.band.window = w.window;
    c.band.align = BANDATTN_BOTTOM_RIGHT;
    int32_t q_len[MAX_BATCH], kv_len[MAX_BATCH];
    for (int64_t b = 0; b < w.batch; b++) {
        q_len[b] = (int32_t)(w.prompts && b < w.batch - w.prompts ? 1 : w.sq);
        kv_len[b] = (int32_t)(w.sq == 1 ? w.sk / (1 + b * b) : w.sk); /* one long, most short */
    }
    c.band.q_len = bandattn_each(q_len, w.batch);
    c.band.kv_len = bandattn_each(kv_len, w.batch);

    ba_call checked;
    bandattn_error error;
    if (!CHECK(!ba_check_sizes(args_of(&c), BA_FOR_KERNELS, &checked, &error) &&
                   !ba_check_contents(&checked, &error),
               "%s", error.message))
        return;
    const int32_t workers[] = {16, 64, 128};
    for (int i = 0; i < COUNT(workers); i++)
        check_plan(w.name, &checked.problem, workers[i]);
}

static void many_workers_stay_busy(void) {
    const workload workloads[] = {
        {"prefill", 1, 32, 8, 128, 2048, 2048, 0, false, 0},
        {"a chunk of prefill", 1, 32, 8, 128, 256, 8192, 0, false, 0},
        {"prefill on one head", 1, 1, 1, 128, 16384, 16384, 0, false, 0},
        {"prefill with a window", 1, 64, 8, 64, 2048, 2048, 128, false, 0},
        {"decode", 1, 32, 8, 128, 1, 32768, 0, false, 0},
        {"decode of an odd length", 1, 28, 4, 128, 1, 100001, 0, true, 0},
        {"decode on one KV head", 1, 8, 1, 128, 1, 262144, 0, false, 0},
        {"MLA decode", 1, 128, 1, 576, 1, 131072, 0, false, 0},
        {"a ragged batch in decode", 32, 32, 8, 128, 1, 65536, 0, false, 0},
        {"a speculative step", 1, 32, 8, 128, 8, 32768, 0, true, 0},
        {"a chunk of prefill among decodes", 32, 32, 8, 128, 64, 16384, 0, false, 1},
        {"decode with a window, far into a cache", 4, 32, 8, 128, 1, 1048576, 16384, false, 0},
    };
    for (int i = 0; i < COUNT(workloads); i++, free_tensors())
        check_balance(workloads[i]);
}

int main(void) {
    const test tests[] = {TEST(many_workers_stay_busy)};
    return run_on_every_kernel(tests, COUNT(tests));
}
