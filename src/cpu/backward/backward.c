/* The backward pass: lays out the workspace and shares the chains among the workers. Each worker
 * takes whole chains while there are any, and then helps with those that are still running.
 *
 * A tile waits only for tiles that were taken before it, and a tile that is taken is running. So
 * the work ends even on a host that runs the workers one after another. */
#include "cpu/backward/backward.h"

#include "cpu/backward/backward_task.h"
#include "cpu/dispatch.h"
#include "cpu/rowwise/parallel_rows.h"
#include "runtime/float_mode.h"

enum { MIN_COST = 128 * 1024 }; /* multiply-adds of one product that are worth a thread */

typedef struct job {
    const ba_problem *p;
    const ba_gradients *g;
    const ba_backward_kernel *kernel;
    ba_mask_summaries mask_summaries;
    ba_sequence *sequences;
    ba_chain *chains;
    int64_t chain_count;
    _Atomic int64_t opened;
    _Atomic bool stopped;
    ba_progress *progress;
    double *sink_acc;
    float *kv_acc;
    int64_t
        worker_acc_floats; /* floats of kv_acc for each worker, or 0 if each chain has its own */
    char *workers;
    size_t worker_bytes;
} job;

static ba_backward_worker lay_out_worker(const job *j, ba_arena *arena) {
    const int rows = j->kernel->tile_rows;
    ba_backward_worker w = {
        .p = j->p, .g = j->g, .kernel = j->kernel, .mask_summaries = &j->mask_summaries};
    w.lists = ba_take_row_lists(arena, j->p, rows);
    w.q_at = ba_take(arena, rows, sizeof *w.q_at);
    w.d_out_at = ba_take(arena, rows, sizeof *w.d_out_at);
    w.other_at = ba_take(arena, rows, sizeof *w.other_at);
    w.max = ba_take(arena, rows, sizeof *w.max);
    w.shift = ba_take(arena, rows, sizeof *w.shift);
    w.delta = ba_take(arena, rows, sizeof *w.delta);
    w.running_max = ba_take(arena, rows, sizeof *w.running_max);
    w.running_sum = ba_take(arena, rows, sizeof *w.running_sum);
    w.sink_share = ba_take(arena, rows, sizeof *w.sink_share);
    w.spoiled = ba_take(arena, rows, sizeof *w.spoiled);
    w.scratch = ba_take(arena, 1, j->kernel->scratch_bytes(j->p->dim, j->p->v_dim));
    return w;
}

static void lay_out(job *j, ba_features allowed, int32_t threads, ba_arena *arena) {
    const ba_problem *p = j->p;
    j->kernel = ba_choose_kernels(allowed, p->compute).backward;
    ba_arena one = {0};
    lay_out_worker(j, &one);
    j->worker_bytes = one.used;

    const int64_t count = p->batch + 1, slots = p->cache.slots.size;
    const int64_t tokens = p->queries.size * (p->packed_queries ? 1 : p->batch);
    /* The rows of each list of key_blocks may end in a short tile. */
    const int64_t lists = count + (p->key_blocks.given ? tokens / p->key_blocks.queries : 0);
    const int64_t tiles =
        tokens * p->group / j->kernel->tile_rows + lists * (p->group / ba_tile_group(p));
    j->sequences = ba_take(arena, count, sizeof *j->sequences);
    j->chains = ba_take(arena, count * p->kv_heads, sizeof *j->chains);
    j->progress = ba_take(arena, ba_size_product(tiles, p->kv_heads), sizeof *j->progress);
    j->sink_acc = ba_take(arena, count * p->heads, sizeof *j->sink_acc);
    j->mask_summaries = ba_take_mask_summaries(arena, p);
    j->workers = ba_take(arena, threads, j->worker_bytes);

    /* Either each worker or each chain has accumulators for dK and dV, whichever needs less memory.
     */
    const int64_t by_worker = threads * ba_acc_keys(slots);
    const int64_t by_chain = ba_size_product(p->kv_heads, slots * (p->packed_keys ? 1 : p->batch) +
                                                              count * ba_acc_keys(0));
    j->worker_acc_floats = by_worker < by_chain ? ba_acc_keys(slots) * ba_acc_channels(p) : 0;
    j->kv_acc = ba_take(arena, ba_min(by_worker, by_chain) * ba_acc_channels(p), sizeof(float));
}

/* Lists the chains, and returns how many workers they are worth. */
static int64_t make_chains(job *j) {
    const ba_problem *p = j->p;
    const int64_t count = ba_backward_sequence_count(p);
    /* Chains that add to the same d_mask go in a fixed order, as far apart as they can be. */
    const ba_view *d_mask = &j->g->d_mask;
    const bool across_batch = d_mask->dtype && !d_mask->stride[p->packed_queries ? 2 : 0];
    const bool across_heads = d_mask->dtype && !d_mask->stride[1];
    const int64_t distance = across_heads ? (across_batch ? 1 : count) : across_batch * p->kv_heads;

    ba_progress *progress = j->progress;
    float *kv_acc = j->kv_acc;
    double cost = 0;
    for (int64_t b = 0; b < count; b++) {
        const ba_sequence *seq = &j->sequences[b];
        j->sequences[b] = ba_backward_sequence(p, b);
        cost += (double)(seq->q_size * p->group + 1) * (double)seq->kv_size;
        for (int64_t head = 0; head < p->kv_heads; head++) {
            const int64_t n = across_heads ? head * count + b : b * p->kv_heads + head;
            ba_chain *chain = &j->chains[n];
            *chain = (ba_chain){
                .seq = seq,
                .head = head,
                .tiles = seq->q_size ? ba_tile_count(p, seq->q_size, j->kernel->tile_rows) : 1,
                .progress = progress,
                .before = distance && n >= distance ? chain - distance : NULL,
                .kv_acc = kv_acc,
                .sink_acc = j->sink_acc + b * p->heads + head * p->group};
            for (int64_t tile = 0; tile < chain->tiles; tile++)
                atomic_init(progress++, 0);
            if (!j->worker_acc_floats) kv_acc += ba_acc_keys(seq->kv_size) * ba_acc_channels(p);
        }
    }
    j->chain_count = count * p->kv_heads;
    atomic_init(&j->opened, 0);
    return (int64_t)fmin(cost * (double)p->kv_heads * p->dim / (double)MIN_COST + 1,
                         (double)(progress - j->progress));
}

static int64_t tiles_left(const ba_chain *chain) { return chain ? chain->tiles - chain->taken : 0; }

static void wait_for(const ba_chain *chain) {
    for (int64_t attempt = 0; chain && chain->progress[chain->tiles - 1] != BA_FINISHED; attempt++)
        ba_wait_a_little(attempt);
}

/* A new chain, or else the one with the most tiles left, or NULL. */
static ba_chain *choose_chain(job *j) {
    const int64_t n = j->opened++;
    if (n < j->chain_count) return &j->chains[n];
    ba_chain *longest = NULL;
    int64_t most = 0;
    for (ba_chain *chain = j->chains; chain < j->chains + j->chain_count; chain++) {
        const int64_t left = tiles_left(chain);
        if (left > most) longest = chain;
        most = ba_max(most, left);
    }
    return longest;
}

static void work(void *data, int32_t index) {
    job *j = data;
    ba_arena arena = {j->workers + (size_t)index * j->worker_bytes, 0};
    ba_backward_worker worker = lay_out_worker(j, &arena);
    const ba_float_mode mode = ba_swap_float_mode(BA_KERNEL_FLOAT_MODE);
    worker.scoring = ba_scoring_of(j->p);
    worker.interrupt =
        (ba_interrupt){&j->stopped, index == 0 ? j->p->should_stop : NULL, j->p->user, mode};
    const ba_chain *borrower = NULL; /* the chain that is using this worker's accumulators */
    for (ba_chain *chosen; (chosen = choose_chain(j));) {
        while (tiles_left(chosen) > 0) {
            ba_chain *chain = chosen;
            while (tiles_left(chain->before) > 0)
                chain = chain->before;
            const int64_t tile = chain->taken++;
            if (tile >= chain->tiles) continue;
            if (!tile) wait_for(chain->before);
            if (!tile && j->worker_acc_floats) {
                wait_for(borrower);
                borrower = chain;
                chain->kv_acc = j->kv_acc + index * j->worker_acc_floats;
            }
            ba_run_backward_tile(&worker, chain, tile);
        }
    }
    ba_swap_float_mode(mode);
}

static void clear_mask_rows(const void *data, const ba_converter *convert, ba_range rows) {
    const job *j = data;
    const int64_t stride = j->g->d_mask.stride[3], keys = j->p->mask_keys;
    const int64_t together = stride == sizeof(float) ? keys : 1;
    (void)convert;
    for (int64_t n = rows.lo; n < rows.hi; n++)
        for (int64_t key = 0; key < keys; key += together)
            memset(ba_mask_row(j->p, j->g, n) + key * stride, 0, sizeof(float) * (size_t)together);
}

static void store_sinks(const job *j) {
    const ba_float_mode mode = ba_swap_float_mode(BA_KERNEL_FLOAT_MODE);
    for (int64_t head = 0; head < j->p->heads; head++) {
        double sum = 0;
        for (int64_t b = 0; b < ba_backward_sequence_count(j->p); b++)
            sum += j->sink_acc[b * j->p->heads + head];
        *(float *)ba_at(&j->g->d_sinks, head, 0, 0, 0) = (float)sum;
    }
    ba_swap_float_mode(mode);
}

size_t ba_backward_workspace(const ba_problem *p, ba_features allowed, int32_t threads) {
    job j = {.p = p};
    ba_arena arena = {0};
    lay_out(&j, allowed, threads, &arena);
    return arena.used + BA_LINE;
}

bool ba_backward(const ba_problem *p, const ba_gradients *g, ba_features allowed,
                 const ba_threads *threads, void *workspace) {
    job j = {.p = p, .g = g};
    ba_arena arena = ba_arena_on(workspace);
    lay_out(&j, allowed, threads->count, &arena);
    ba_clear_mask_summaries(&j.mask_summaries, p);
    const int64_t mask_rows = ba_mask_rows(p, g);
    ba_parallel_rows(clear_mask_rows, &j, mask_rows, (double)mask_rows * (double)p->mask_keys,
                     allowed, threads);
    ba_parallel_for(threads, (int32_t)ba_min(make_chains(&j), threads->count), work, &j);
    if (j.stopped) return false;
    if (g->d_sinks.dtype) store_sinks(&j);
    return true;
}
