/* The planner alone: for any thread count, its tasks cover each row's keys once, and fit the
 * workspace. */
#include "api/checks/args.h"
#include "cpu/forward/plan.h"
#undef I64 /* a format in the API, and a type in the tests */
#include "support/generate.h"

/* What the tasks so far have given one row on one KV head. */
typedef struct coverage {
    int64_t tasks;
    int64_t keys[BA_PARTS], end[BA_PARTS];
} coverage;

static void *zeroed(int64_t count, size_t size) {
    const bandattn_tensor bytes = TENSOR(BOOL, AT_START, (count + 1) * (int64_t)size);
    return memset(bytes.data, 0, (size_t)(count + 1) * size);
}

static ba_range visible(const ba_problem *p, const ba_sequence *seq, int part, int64_t row) {
    return ba_band_keys(&p->band, seq, part, row / p->group);
}

static void cover(const ba_problem *p, const ba_task *task, int64_t row, coverage *c) {
    c->tasks++;
    for (int part = 0; part < BA_PARTS; part++) {
        const ba_range keys =
            ba_intersect(task->keys[part], visible(p, &task->plan->seq, part, row));
        if (!ba_range_size(keys)) continue;
        CHECK(keys.lo >= c->end[part], "two tasks take key %" PRId64, keys.lo);
        c->keys[part] += ba_range_size(keys);
        c->end[part] = keys.hi;
    }
}

static void check_sequence(const ba_problem *p, const ba_sequence_plan *plan,
                           const ba_plan_limits *limits, int *partial_users) {
    const int64_t rows = plan->seq.q_len * p->group;
    coverage *covered = zeroed(p->kv_heads * rows, sizeof *covered);
    int padding_tasks = 0;
    for (int64_t index = 0; index < plan->tasks; index++) {
        const ba_task task = ba_task_of(p, plan, index);
        padding_tasks += task.padding;
        if (task.padding) continue;
        if (!CHECK(task.place.first_row + task.place.rows <= rows &&
                       task.first_head + task.heads <= p->kv_heads,
                   "a task has rows or heads that do not exist"))
            return;
        CHECK(task.heads * ba_round_up(task.place.rows, plan->kernel->row_multiple) <= limits->rows,
              "a tile does not fit the workspace");
        const int partial = task.first_partial + task.run;
        if (plan->run_count > 1)
            CHECK(partial < limits->partials && !partial_users[partial]++,
                  "partial %d is not its own", partial);
        for (int64_t head = task.first_head; head < task.first_head + task.heads; head++)
            for (int64_t row = task.place.first_row; row < task.place.first_row + task.place.rows;
                 row++)
                cover(p, &task, row, &covered[head * rows + row]);
    }
    CHECK(padding_tasks == (plan->seq.q_len < plan->seq.q_size), "padding is not cleared once");
    for (int64_t n = 0; n < p->kv_heads * rows; n++) {
        CHECK(covered[n].tasks == plan->run_count, "a row is in %" PRId64 " tasks",
              covered[n].tasks);
        for (int part = 0; part < BA_PARTS; part++)
            CHECK(covered[n].keys[part] == ba_range_size(visible(p, &plan->seq, part, n % rows)),
                  "a row lacks keys");
    }
}

static bool check_call(call *c, ba_call *checked) {
    bandattn_error error;
    return CHECK(!ba_check_sizes(args_of(c), BA_FOR_KERNELS, checked, &error) &&
                     !ba_check_contents(checked, &error),
                 "%s", error.message);
}

/* Returns how many sequences are split along their keys. */
static int check_plan(const ba_problem *p, int32_t threads) {
    const ba_kernels kernels = ba_choose_kernels(test_features, p->compute);
    const ba_plan_limits limits = ba_limits_of(p, &kernels, threads);
    const int64_t count = ba_sequence_count(p);
    const ba_plan plan = ba_make_plan(p, &kernels, threads, &(ba_mask_summaries){0},
                                      zeroed(count, sizeof(ba_sequence_plan)));
    int *partial_users = zeroed(limits.partials, sizeof *partial_users), split = 0;
    int64_t tasks = 0, sequences = 0;
    for (const ba_sequence_plan *s = plan.sequences; s < plan.sequences + count; s++) {
        CHECK(s->first_task == tasks, "the tasks are not numbered consecutively");
        tasks += s->tasks;
        sequences |= INT64_C(1) << s->seq.index;
        split += s->run_count > 1;
        check_sequence(p, s, &limits, partial_users);
    }
    CHECK(tasks == plan.tasks && sequences == (INT64_C(1) << count) - 1, "a sequence is lost");
    CHECK(plan.workers <= threads && (plan.workers > 0 || !tasks), "%d workers", plan.workers);
    return split;
}

static void every_row_and_key_is_covered_once(void) {
    const int32_t threads[] = {1, 2, 3, 16, 64, 128};
    int split = 0;
    for (int seed = 0; seed < trials(200); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        const int64_t batch = PICK(1, 2, 5), kv_heads = PICK(1, 2, 7);
        const int64_t sq = PICK(0, 1, 1, 3, 17, 150), sk = PICK(0, 40, 513, 5000, 300000);
        call c = random_call((sizes){.sq = sq,
                                     .sk = 1,
                                     .batch = batch,
                                     .heads = kv_heads * PICK(1, 3, 4),
                                     .kv_heads = kv_heads,
                                     .dim = PICK(16, 32),
                                     .dtype = (int32_t)PICK(F32, BF16)});
        /* The planner reads no key, so one stands for all. */
        c.args.k.shape[1] = c.args.v.shape[1] = sk;
        c.args.k.stride[1] = c.args.v.stride[1] = 0;
        if (seed % 2) c.args.k.stride[2] = 0; /* as if the heads of a token lay together */
        c.band = generate_band(batch, sq, sk);
        ba_call checked;
        if (!check_call(&c, &checked)) return;
        split += check_plan(&checked.problem, threads[seed / 2 % COUNT(threads)]);
    }
    CHECK(split > 0, "no sequence was split");
}

/* Other tests reach a kernel by their count of rows. If the planner's choice moved, they would all
 * still pass, on the other kernel. */
static void the_tests_reach_both_kernels(void) {
    const int64_t lengths[] = {1, 600, 1000000};
    for (int n = 0; n < 4 * COUNT(lengths); n++) {
        const bool prefill = n & 1;
        call c = random_call(
            (sizes){.sq = prefill ? PREFILL_ROWS : 3, .sk = 1, .dtype = n & 2 ? BF16 : F32});
        c.args.k.shape[1] = c.args.v.shape[1] = lengths[n / 4];
        c.args.k.stride[1] = c.args.v.stride[1] = 0;
        ba_call checked;
        if (!check_call(&c, &checked)) return;
        const ba_kernels kernels = ba_choose_kernels(test_features, checked.problem.compute);
        ba_sequence_plan plan;
        ba_make_plan(&checked.problem, &kernels, 3, &(ba_mask_summaries){0}, &plan);
        CHECK(plan.kernel == (!prefill                          ? kernels.decode
                              : kernels.int16_prefill && n >= 4 ? kernels.int16_prefill
                                                                : kernels.prefill),
              "%" PRId64 " rows over %" PRId64 " keys run on the other kernel", plan.seq.q_len,
              lengths[n / 4]);
    }
}

int main(void) {
    const test tests[] = {TEST(every_row_and_key_is_covered_once),
                          TEST(the_tests_reach_both_kernels)};
    return run_on_every_kernel(tests, COUNT(tests));
}
