/* Replays a plan's tasks on many workers, with each task's true cost, to show that the work is
 * shared evenly. Nothing here is timed. */
#include "api/checks/args.h"
#include "cpu/forward/plan.h"
#undef I64 /* a format in the API, and a type in the tests */
#include "support/calls.h"

enum { MAX_WORKERS = 128, LOAD_ROWS = 4 };

typedef struct workload {
    const char *name;
    int64_t batch, heads, kv_heads, dim, sq, sk, window;
    bool heads_first;
} workload;

/* The keys that the tile visits, times its rows and a few more for the time that a load takes. */
static double cost_of(const ba_problem *p, const ba_task *task) {
    const int64_t begin = task->place.first_row / p->group;
    const int64_t end = ba_ceil_div(task->place.first_row + task->place.rows, p->group);
    const ba_range span = ba_band_span(&p->band, &task->plan->seq, BA_MAIN_PART, begin, end);
    return (double)ba_range_size(ba_intersect(span, task->keys[BA_MAIN_PART])) * task->heads *
           (task->place.rows + LOAD_ROWS);
}

/* Each task goes to the worker that is free first. Returns the share of the time that they work. */
static double replay(const ba_problem *p, int32_t workers) {
    const ba_kernels kernels = ba_choose_kernels(test_features, p->compute);
    ba_sequence_plan *sequences = new_sparse(sizeof *sequences * (size_t)ba_sequence_count(p));
    const ba_plan plan = ba_make_plan(p, &kernels, workers, &(ba_mask_summaries){0}, sequences);
    double free_at[MAX_WORKERS] = {0}, work = 0, finish = 0;
    for (const ba_sequence_plan *s = sequences; s < sequences + p->batch; s++) {
        for (int64_t index = 0; index < s->tasks; index++) {
            const ba_task task = ba_task_of(p, s, index);
            int first = 0;
            for (int w = 1; w < plan.workers; w++)
                if (free_at[w] < free_at[first]) first = w;
            free_at[first] += cost_of(p, &task);
            work += cost_of(p, &task);
            finish = fmax(finish, free_at[first]);
        }
    }
    return work / (finish * workers);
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
    int32_t lengths[64];
    for (int64_t b = 0; b < w.batch; b++)
        lengths[b] = (int32_t)(w.sq == 1 ? w.sk / (1 + b * b) : w.sk); /* one long, most short */
    c.band.kv_len = bandattn_each(lengths, w.batch);

    ba_call checked;
    bandattn_error error;
    if (!CHECK(!ba_check_sizes(args_of(&c), BA_FOR_KERNELS, &checked, &error) &&
                   !ba_check_contents(&checked, &error),
               "%s", error.message))
        return;
    const int32_t workers[] = {16, 64, 128};
    for (int i = 0; i < COUNT(workers); i++) {
        const double busy = replay(&checked.problem, workers[i]);
        CHECK(busy >= 0.85, "%s keeps %d workers busy for %.0f%% of the time", w.name, workers[i],
              100 * busy);
    }
}

static void many_workers_stay_busy(void) {
    const workload workloads[] = {
        {"prefill", 1, 32, 8, 128, 2048, 2048, 0, false},
        {"a chunk of prefill", 1, 32, 8, 128, 256, 8192, 0, false},
        {"prefill on one head", 1, 1, 1, 128, 16384, 16384, 0, false},
        {"prefill with a window", 1, 64, 8, 64, 2048, 2048, 128, false},
        {"decode", 1, 32, 8, 128, 1, 32768, 0, false},
        {"decode of an odd length", 1, 28, 4, 128, 1, 100001, 0, true},
        {"decode on one KV head", 1, 8, 1, 128, 1, 262144, 0, false},
        {"MLA decode", 1, 128, 1, 576, 1, 131072, 0, false},
        {"a ragged batch in decode", 32, 32, 8, 128, 1, 65536, 0, false},
        {"a speculative step", 1, 32, 8, 128, 8, 32768, 0, true},
    };
    for (int i = 0; i < COUNT(workloads); i++, free_tensors())
        check_balance(workloads[i]);
}

int main(void) {
    const test tests[] = {TEST(many_workers_stay_busy)};
    return run_on_every_kernel(tests, COUNT(tests));
}
