/* Gradients have the same bits in any order that the backward pass permits.
 *
 * The library's own workers run on real threads, but only one at a time. A seeded scheduler may
 * switch before each tile, around each kernel step and in each wait, so a run is repeatable, and a
 * worker can stall for as long as the others can go on. The linker's --wrap gives it those points.
 */
#include <pthread.h>
#include <stdlib.h>

#include "cpu/backward/backward_task.h"
#include "support/backward.h"

enum { MAX_WORKERS = 8 };

typedef struct worker {
    pthread_t thread;
    pthread_cond_t turn;
    int64_t priority;
    bool done, waits;
    const ba_chain *chain; /* of its tile, or NULL */
    int64_t tile;
    const ba_backward_kernel *kernel;
} worker;

/* What a run did. */
typedef struct trace {
    uint64_t order, placement; /* hashes of which tile took each step, and on which worker */
    int pipelined;             /* steps taken while an earlier tile of the chain was running */
    int overtaking;            /* steps taken while an earlier chain was running */
    int waits;
} trace;

/* The thread whose turn it is holds the lock. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    worker workers[MAX_WORKERS], *running;
    int32_t count;
    int64_t patience; /* a priority lasts for about this many turns */
    int idle_rounds;
    bandattn_task task;
    void *data;
    trace trace;
} scheduler;

/* ---- The scheduler ---- */

static worker *highest_that_can_run(void) {
    worker *best = NULL;
    for (worker *w = scheduler.workers; w < scheduler.workers + scheduler.count; w++)
        if (!w->done && !w->waits && (!best || w->priority > best->priority)) best = w;
    return best;
}

static void wake_all(void) {
    for (int i = 0; i < scheduler.count; i++)
        scheduler.workers[i].waits = false;
}

/* A waiting tile passes on the progress of the one before, so a round of waits may free another. */
static void pass_the_turn(bool progressed) {
    if (progressed) scheduler.idle_rounds = 0;
    if (progressed || !highest_that_can_run()) wake_all();
    if (!progressed && ++scheduler.idle_rounds > 4 * MAX_WORKERS * MAX_WORKERS) {
        CHECK(false, "every worker waits for another");
        abort();
    }
    scheduler.running = highest_that_can_run();
    if (scheduler.running) pthread_cond_signal(&scheduler.running->turn);
}

static void wait_for_turn(worker *self) {
    while (scheduler.running != self)
        pthread_cond_wait(&self->turn, &lock);
}

static void yield(bool waits) {
    worker *self = scheduler.running;
    if (!self) return; /* a call with one worker does not use the parallel-for */
    self->waits = waits;
    if (ONE_IN(scheduler.patience)) self->priority = random_int(0, INT32_MAX);
    pass_the_turn(!waits);
    wait_for_turn(self);
}

static void *run_worker(void *argument) {
    worker *self = argument;
    pthread_mutex_lock(&lock);
    wait_for_turn(self);
    scheduler.task(scheduler.data, (int32_t)(self - scheduler.workers));
    self->done = true;
    pass_the_turn(true);
    pthread_mutex_unlock(&lock);
    return NULL;
}

static void scheduled_parallel_for(void *user, int32_t count, bandattn_task task, void *data) {
    (void)user;
    pthread_mutex_lock(&lock);
    scheduler.count = count;
    scheduler.task = task;
    scheduler.data = data;
    for (worker *w = scheduler.workers; w < scheduler.workers + count; w++) {
        *w = (worker){.priority = random_int(0, INT32_MAX)};
        if (pthread_cond_init(&w->turn, NULL) || pthread_create(&w->thread, NULL, run_worker, w))
            abort();
    }
    pass_the_turn(true);
    pthread_mutex_unlock(&lock);
    for (int i = 0; i < count; i++)
        pthread_join(scheduler.workers[i].thread, NULL);
    for (int i = 0; i < count; i++)
        pthread_cond_destroy(&scheduler.workers[i].turn);
}

/* ---- Where it may switch ---- */

static worker *current(void) { return scheduler.running ? scheduler.running : scheduler.workers; }

static void mix(uint64_t *hash, int64_t value) { *hash = (*hash + (uint64_t)value + 1) * 1000003; }

static void record_step(const worker *self) {
    trace *t = &scheduler.trace;
    mix(&t->order, self->chain->seq->index);
    mix(&t->order, self->chain->head);
    mix(&t->order, self->tile);
    mix(&t->placement, self - scheduler.workers);
    for (const worker *w = scheduler.workers; w < scheduler.workers + MAX_WORKERS; w++) {
        t->pipelined += w->chain == self->chain && w->tile < self->tile;
        t->overtaking += w->chain && w->chain < self->chain;
    }
}

static void scheduled_step(const ba_tile *tile, const ba_step *step, const ba_backward_step *back) {
    yield(false);
    record_step(current());
    current()->kernel->step(tile, step, back);
    yield(false);
}

void run_tile(const ba_backward_worker *w, const ba_chain *chain,
              int64_t tile) __asm__("__real_ba_run_backward_tile");
void scheduled_tile(const ba_backward_worker *w, const ba_chain *chain,
                    int64_t tile) __asm__("__wrap_ba_run_backward_tile");
void scheduled_wait(int64_t attempt) __asm__("__wrap_ba_wait_a_little");

void scheduled_tile(const ba_backward_worker *w, const ba_chain *chain, int64_t tile) {
    worker *self = current();
    ba_backward_kernel kernel = *w->kernel;
    ba_backward_worker own = *w;
    kernel.step = scheduled_step;
    own.kernel = &kernel;
    self->kernel = w->kernel;
    self->chain = chain;
    self->tile = tile;
    yield(false);
    run_tile(&own, chain, tile);
    self->chain = NULL;
    yield(false);
}

void scheduled_wait(int64_t attempt) {
    (void)attempt;
    scheduler.trace.waits++;
    yield(true);
}

/* ---- The test ---- */

static trace run_scheduled(call *c, const bandattn_gradients *d, int32_t threads, uint64_t seed) {
    bandattn_context *context = host_context(threads, scheduled_parallel_for, NULL);
    seed_random(seed);
    scheduler.patience = PICK(1, 5, 40);
    scheduler.trace = (trace){0};
    CHECK(!bandattn_backward(context, args_of(c), d, NULL), "refused");
    bandattn_context_destroy(context);
    return scheduler.trace;
}

/* Chains of three to five tiles over three blocks. With more chains than workers, the accumulators
 * belong to the workers. */
static call generate_chains(int seed) {
    const int64_t sq = 272, sk = random_int(260, 380);
    const int64_t batch = 2 - seed / 4 % 2, kv_heads = 2 - seed / 8 % 2, heads = 4 * kv_heads;
    call c = random_call(
        (sizes){sq, sk, batch, heads, kv_heads, .dim = 4, .dtype = (int32_t)PICK(F32, BF16)});
    c.args.sinks = TENSOR(F32, PLAIN, heads);
    fill_normal(&c.args.sinks, 1);
    c.band.align = BANDATTN_BOTTOM_RIGHT;
    switch (seed % 4) {
    case 0:
        c.band.window = PICK(100, 1000);
        c.band.sink_tokens = 4;
        break;
    case 1: /* a tile skips blocks that the tiles on either side of it share */
        c.band.key_range = TENSOR(I64, PLAIN, batch, sq, 2);
        for (int64_t n = 0; n < batch * sq; n++) {
            put(&c.band.key_range, 2 * n, n % sq / 128 == 1 ? 256 : 0);
            put(&c.band.key_range, 2 * n + 1, (double)sk);
        }
        break;
    case 2: /* chains share the mask's gradient */
        c.args.mask = TENSOR(F32, PLAIN, PICK(1, 1, batch), PICK(1, 1, heads), 1, sk);
        break;
    default: /* and so do blocks */
        c.args.mask = TENSOR(F32, PLAIN, PICK(1, batch), PICK(1, heads), 1, 1);
    }
    fill_normal(&c.args.mask, 1);
    return c;
}

static void same_bits_in_any_order(void) {
    trace total = {0};
    int runs = 0, reordered = 0, moved = 0;
    for (int seed = 0; seed < trials(16); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        call c = generate_chains(seed);
        const bandattn_gradients d = all_gradients(&c);
        attend(&c);
        const trace serial = run_scheduled(&c, &d, 1, 0);
        const int32_t counts[] = {2, 3, MAX_WORKERS};
        for (int i = 0; i < COUNT(counts); i++, runs++) {
            const bandattn_gradients other = with_new_gradients(&d, 0);
            const trace t = run_scheduled(&c, &other, counts[i], (uint64_t)runs);
            CHECK(same_gradients(&d, &other), "problem %d: %d workers differ from one", seed,
                  counts[i]);
            reordered += t.order != serial.order;
            moved += t.placement != serial.placement;
            total.pipelined += t.pipelined;
            total.overtaking += t.overtaking;
            total.waits += t.waits;
        }
    }
    /* A shared mask leaves some problems only one order of their steps. */
    CHECK(3 * reordered >= runs && 2 * moved >= runs,
          "of %d runs, only %d took another order and %d other workers", runs, reordered, moved);
    CHECK(total.pipelined && total.overtaking && total.waits,
          "tiles overlapped %d times, chains %d times, and workers waited %d times",
          total.pipelined, total.overtaking, total.waits);
}

/* A worker whose chain must follow another helps with that one first. So the worker that began it
 * may be free for a new chain while its accumulators are still in use. */
static void accumulators_outlast_their_first_worker(void) {
    call c =
        random_call((sizes){.sq = 130, .sk = 130, .batch = 4, .heads = 4, .kv_heads = 2, .dim = 4});
    c.args.mask = TENSOR(F32, PLAIN, 1, 4, 1, 130);
    fill_normal(&c.args.mask, 1);
    const bandattn_gradients d = all_gradients(&c);
    attend(&c);
    run_scheduled(&c, &d, 1, 0);
    for (int seed = 0; seed < 40; seed++) {
        const bandattn_gradients other = with_new_gradients(&d, 0);
        run_scheduled(&c, &other, 2 + seed % 3, (uint64_t)seed);
        CHECK(same_gradients(&d, &other), "the order changed the bits");
    }
}

static void a_seed_repeats_its_order(void) {
    call c = generate_chains(0);
    const bandattn_gradients d = all_gradients(&c);
    attend(&c);
    const trace a = run_scheduled(&c, &d, 3, 1), b = run_scheduled(&c, &d, 3, 1);
    const trace other = run_scheduled(&c, &d, 3, 2);
    CHECK(a.order == b.order && a.placement == b.placement, "the same seed gave another order");
    CHECK(a.order != other.order, "another seed gave the same order");
}

int main(void) {
    const test tests[] = {TEST(same_bits_in_any_order),
                          TEST(accumulators_outlast_their_first_worker),
                          TEST(a_seed_repeats_its_order)};
    return run_on_every_kernel(tests, COUNT(tests));
}
