/* bandattn_plan_attention and bandattn_run_plan, and the order in which a plan's tasks run. */
#include <pthread.h>

#include "cpu/forward/forward.h"
#include "support/generate.h"

enum { THREADS = 5 };

/* Long enough for several splits, and most have so few rows that the keys must be divided. */
static call generate_long_call(int seed) {
    seed_random((uint64_t)seed);
    if (seed % 3 == 0) return generate_call(generate_sizes(3000000));
    const int64_t kv_heads = PICK(1, 2, 3);
    return generate_call((sizes){.sq = PICK(1, 1, 3, 10),
                                 .sk = random_int(2000, 6000),
                                 .batch = PICK(1, 2),
                                 .heads = kv_heads * PICK(1, 4),
                                 .kv_heads = kv_heads,
                                 .dim = 16,
                                 .v_dim = 16,
                                 .dtype = (int32_t)PICK(F32, BF16)});
}

/* The plan must outlive its context and its structs, so they are gone when this returns. */
static bandattn_plan *plan_for(const call *given, int32_t threads) {
    bandattn_context *context = context_with(threads);
    bandattn_plan *plan = NULL;
    bandattn_error error = {""};
    call c = *given;
    CHECK(!bandattn_workspace_size(context, &c.args, &c.args.workspace_size, NULL), "refused");
    c.args.workspace = TENSOR(BOOL, PLAIN, (int64_t)c.args.workspace_size).data;
    CHECK(!bandattn_plan_attention(context, args_of(&c), &plan, &error), "%s", error.message);
    CHECK(untouched(&c.args.out), "planning wrote to the output");
    bandattn_context_destroy(context);
    return plan;
}

typedef struct host_thread {
    pthread_t id;
    bandattn_plan *plan;
    int32_t index;
    bandattn_status status;
} host_thread;

static void *enter_operator(void *data) {
    host_thread *t = data;
    t->status = bandattn_run_plan(t->plan, t->index, NULL);
    return NULL;
}

static void any_threads_of_a_host_give_the_same_bits(void) {
    for (int seed = 0; seed < trials(30); seed++, free_tensors()) {
        call c = generate_long_call(seed), other = with_new_outputs(&c);
        attend(&c);
        bandattn_plan *plan = plan_for(&other, THREADS);
        host_thread threads[THREADS];
        const int first = (int)PICK(0, 0, 3, THREADS - 1); /* those before it never come */
        for (int i = first; i < THREADS; i++) {
            threads[i] = (host_thread){.plan = plan, .index = i};
            CHECK(!pthread_create(&threads[i].id, NULL, enter_operator, &threads[i]), "no thread");
        }
        for (int i = first; i < THREADS; i++)
            CHECK(!pthread_join(threads[i].id, NULL) && !threads[i].status, "refused");
        CHECK(same_results(&c, &other), "the bits differ from bandattn_attention's");
    }
}

/* Runs the tasks one at a time, shuffled, each with the memory of a random thread. So any of a
 * tile's split-KV tasks may be the one that merges. */
static void any_order_of_tasks_gives_the_same_bits(void) {
    int64_t moved = 0;
    for (int seed = 0; seed < trials(60); seed++, free_tensors()) {
        call c = generate_long_call(seed), other = with_new_outputs(&c);
        attend(&c);
        const int32_t threads = (int32_t)PICK(2, 7, 16);
        bandattn_plan *plan = plan_for(&other, threads);
        int64_t count = 0;
        while (ba_select_task(plan, count))
            count++;
        int64_t *order = TENSOR(I64, PLAIN, count).data;
        for (int64_t n = 0; n < count; n++) {
            const int64_t swapped = random_int(0, n);
            order[n] = order[swapped];
            order[swapped] = n;
        }
        for (int64_t n = 0; n < count; n++) {
            ba_select_task(plan, order[n]);
            bandattn_run_plan(plan, (int32_t)random_int(0, threads - 1), NULL);
            moved += order[n] != n;
        }
        CHECK(same_results(&c, &other), "the order changed the bits");
    }
    CHECK(moved > 0, "no task ran out of order");
}

/* The mask changes after the first task, which only a task that reads it again would notice. */
static void a_shared_mask_is_read_once_for_all_heads(void) {
    call c = random_call((sizes){.sq = 100, .sk = 300, .heads = 4, .kv_heads = 4, .dim = 16});
    c.args.k = copy_of(&c.args.k, F32, SWAPPED); /* so that each head is a task */
    c.args.mask = TENSOR(F16, PLAIN, 100, 300);
    for (int64_t n = 0; n < count_of(&c.args.mask); n++)
        put(&c.args.mask, n, n % 300 >= n / 300 && n % 300 < n / 300 + 150 ? 0 : -INFINITY);
    call other = with_new_outputs(&c);
    attend(&c);
    bandattn_plan *plan = plan_for(&other, 1);
    int64_t tasks = 0;
    for (; ba_select_task(plan, tasks); tasks++) {
        bandattn_run_plan(plan, 0, NULL);
        fill(&c.args.mask, NAN);
    }
    CHECK(tasks == 4 && same_results(&c, &other), "a later head read the mask");
}

static void mistakes_are_refused(void) {
    call c = random_call((sizes){.sq = 2, .sk = 2});
    bandattn_plan *plan = NULL;
    bandattn_error error;
    CHECK(bandattn_plan_attention(test_context, args_of(&c), &plan, &error) &&
              strstr(error.message, "workspace is NULL"),
          "no workspace");
    c.args.workspace = new_sparse(c.args.workspace_size = 100);
    CHECK(bandattn_plan_attention(test_context, args_of(&c), &plan, &error) &&
              strstr(error.message, "workspace_size is 100"),
          "a small workspace");
    CHECK(bandattn_plan_attention(test_context, args_of(&c), NULL, &error) &&
              strstr(error.message, "plan is NULL"),
          "nowhere to put the plan");
    CHECK(!plan && bandattn_run_plan(plan, 0, &error) && strstr(error.message, "plan is NULL"),
          "no plan");
    plan = plan_for(&c, 2);
    CHECK(bandattn_run_plan(plan, 2, &error) && strstr(error.message, "thread is 2") &&
              bandattn_run_plan(plan, -1, NULL),
          "a thread out of range");
    CHECK(untouched(&c.args.out), "a refused call wrote to the output");
}

int main(void) {
    const test tests[] = {TEST(any_threads_of_a_host_give_the_same_bits),
                          TEST(any_order_of_tasks_gives_the_same_bits),
                          TEST(a_shared_mask_is_read_once_for_all_heads),
                          TEST(mistakes_are_refused)};
    return run_on_every_kernel(tests, COUNT(tests));
}
