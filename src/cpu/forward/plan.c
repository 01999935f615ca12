/* The kernel and the size of a split follow from the sequence alone. The size of prefill's tiles,
 * and how heads and splits are bundled into tasks, depend on the threads and the batch, and that
 * changes no arithmetic. */
#include "cpu/forward/plan.h"

#include "cpu/forward/merge_tree.h"
#include "cpu/job.h"

enum {
    TASKS_PER_WORKER = 8,
    PARTIALS_PER_THREAD = 2 * TASKS_PER_WORKER,
    MIN_TILE_ROWS = 128, /* under this, packing K and V costs too large a share */
    MANY_ROWS = 512,     /* on a KV head: its tiles are work for many threads, with few splits */
    LOAD_ROWS = 4,       /* reading a key costs about as much as this many rows' arithmetic */
    FEW_TOKENS = 64      /* in a call with no more, the planner reads the mask */
};

static int max_tile_rows(const ba_problem *p, const ba_kernel *kernel) {
    const int64_t fitting = (int64_t)kernel->tile_rows * 128 / ba_max(ba_max(p->dim, p->v_dim), 64);
    return (int)ba_round_up(ba_max(fitting, MIN_TILE_ROWS), kernel->strip_rows);
}

ba_plan_limits ba_limits_of(const ba_problem *p, const ba_kernels *kernels, int32_t threads) {
    const int for_int16 = kernels->int16_prefill ? max_tile_rows(p, kernels->int16_prefill) : 0;
    const int64_t most =
        ba_round_up(ba_max(max_tile_rows(p, kernels->prefill), for_int16), BA_ROW_PAD);
    const int64_t rows = ba_round_up(ba_min(p->queries.size * p->heads, most), BA_ROW_PAD);
    const bool splits = threads > 1 && p->cache.slots.size > BA_SPLIT_KEYS;
    return (ba_plan_limits){(int)rows, splits ? threads * PARTIALS_PER_THREAD : 0};
}

/* A decode step is divided along its keys, so the planner must know which of them a mask leaves.
 * Larger calls have enough tiles, and their tasks read the mask in parallel, as they do a mask for
 * each head. */
static void plan_mask(const ba_problem *p, const ba_mask_summaries *summaries,
                      ba_sequence_plan *plan) {
    plan->mask_span = (ba_range){0, BA_UNBOUNDED};
    plan->most_keys = BA_UNBOUNDED;
    if (p->key_blocks.given)
        plan->most_keys = ba_min(p->key_blocks.entries * p->key_blocks.block_keys, BA_UNBOUNDED);
    const int64_t tokens = p->queries.size * (p->packed_queries ? 1 : p->batch);
    if (!ba_summarises_mask(p) || p->mask.stride[1] || tokens > FEW_TOKENS) return;
    ba_range span = {0, 0};
    uint64_t segments = 0;
    for (int64_t i = 0; i < plan->seq.q_len; i++) {
        const ba_mask_summary row =
            ba_mask_summary_of(summaries, p, &plan->seq, i, (ba_range){0, 1});
        span = ba_range_union(span, row.keys);
        segments |= row.visible;
    }
    plan->mask_span = span;
    plan->most_keys = (int64_t)__builtin_popcountll(segments) << ba_segment_shift(&plan->seq);
}

/* Covers what the queries begin <= i < end see of a part. */
static ba_range visible_span(const ba_problem *p, const ba_sequence_plan *plan, int part,
                             int64_t begin, int64_t end) {
    return ba_intersect(plan->mask_span, ba_band_span(&p->band, &plan->seq, part, begin, end));
}

static double tile_cost(const ba_problem *p, const ba_sequence_plan *plan, int64_t tile) {
    const ba_tile_place place = ba_tile_at(p, plan->seq.q_len, plan->tile_rows, tile);
    const int64_t first = place.first_row, rows = place.rows, group = ba_tile_group(p);
    int64_t keys = 1;
    for (int part = 0; part < BA_PARTS; part++)
        keys += ba_range_size(
            visible_span(p, plan, part, first / group, ba_ceil_div(first + rows, group)));
    keys = ba_min(keys, plan->most_keys + 1);
    return (double)keys * (double)(rows + LOAD_ROWS) * (p->dim + p->v_dim);
}

/* Chooses the kernel and the tiles, and estimates the cost of a tile on one KV head. A small call
 * gets smaller tiles, of about `rows_per_task`, to have work for all threads. */
static void plan_tiles(const ba_problem *p, const ba_kernels *kernels, int64_t rows_per_task,
                       ba_sequence_plan *plan) {
    const int64_t rows = ba_rows_per_list(p, plan->seq.q_len);
    plan->kernel = ba_kernel_for(p, kernels, &plan->seq);
    const bool long_splits = plan->kernel->long_split_keys && rows >= MANY_ROWS && !p->invariant;
    plan->split_keys = long_splits ? plan->kernel->long_split_keys : BA_SPLIT_KEYS;
    if (!rows) return;
    const ba_kernel *sizing =
        plan->kernel == kernels->int16_prefill ? plan->kernel : kernels->prefill;
    const int64_t size = ba_max(rows_per_task, MIN_TILE_ROWS);
    const int64_t tiles = ba_ceil_div(rows, ba_min(size, max_tile_rows(p, sizing)));
    plan->tile_rows =
        (int)ba_min(ba_round_up(ba_ceil_div(rows, tiles), plan->kernel->strip_rows), rows);
    plan->tiles = ba_tile_count(p, plan->seq.q_len, plan->tile_rows);

    plan->task_cost = tile_cost(p, plan, plan->tiles / 2);
    plan->cost = plan->task_cost * (double)plan->tiles * (double)p->kv_heads;
    if (plan->tiles > 1)
        plan->task_cost = fmax(plan->task_cost, tile_cost(p, plan, plan->tiles - 2));
}

/* Divides the keys into at most `most` runs of splits, each as short as that allows. */
static void plan_split_runs(const ba_problem *p, ba_sequence_plan *plan, int64_t most) {
    const ba_sequence *seq = &plan->seq;
    plan->run_count = 1;
    if (most < 2) return;
    ba_range keys[BA_PARTS];
    for (int part = 0; part < BA_PARTS; part++) {
        keys[part] = visible_span(p, plan, part, 0, seq->q_len);
        /* Tasks read the lists, so all that is known here is that no index exceeds its position. */
        if (p->key_blocks.given && ba_range_size(keys[part]))
            keys[part] = (ba_range){0, ba_min(keys[part].hi, plan->most_keys)};
    }
    for (plan->level = 0;; plan->level++) {
        int64_t total = 0;
        for (int part = 0; part < BA_PARTS; part++) {
            if (!ba_range_size(keys[part])) continue;
            const int64_t first = ba_split_of(p, plan, keys[part].lo) >> plan->level;
            const int64_t last = ba_split_of(p, plan, keys[part].hi - 1) >> plan->level;
            plan->runs[part] = (ba_split_runs){first, (int)(last - first + 1)};
            total += last - first + 1;
        }
        if (total > most) continue;
        plan->run_count = (int)ba_max(total, 1);
        return;
    }
}

/* Chooses the heads and splits of a task so that its cost is near `target`. Returns how many
 * partial results the sequence needs. */
static int plan_tasks(const ba_problem *p, const ba_plan_limits *limits, ba_sequence_plan *plan,
                      double target, int free_partials) {
    /* Where the heads of a token lie together, one task takes them all, to read memory in order. */
    const bool few_rows = plan->tiles == 1 || plan->tile_rows < BA_FEW_ROWS;
    const bool same_keys = !p->key_blocks.given || p->key_blocks.heads == p->heads;
    const bool together =
        few_rows && same_keys && p->k.stride[2] <= p->k.stride[p->cache.page_size == 1 ? 0 : 1];
    const int64_t fitting = limits->rows / ba_round_up(plan->tile_rows, plan->kernel->row_multiple);
    int64_t heads = together && fitting > 1 ? ba_min(p->kv_heads, fitting) : 1;

    const int64_t units = plan->tiles * ba_ceil_div(p->kv_heads, heads);
    const double wanted = ceil(plan->task_cost * (double)heads / target);
    plan_split_runs(p, plan, (int64_t)fmin(wanted, floor(free_partials / (double)units)));
    plan->task_cost /= plan->run_count;
    /* Runs come in powers of two, so they may cost twice the target. Single splits get no such
     * allowance, since only their heads are left to divide. */
    const double limit = plan->run_count > 1 && plan->level == 0 ? target : 2 * target;
    while (heads > 1 && plan->task_cost * (double)heads > limit) {
        const int64_t fewer = ba_ceil_div(heads, 2);
        if (plan->run_count > 1 &&
            ba_ceil_div(p->kv_heads, fewer) * plan->run_count > free_partials)
            break;
        heads = fewer;
    }

    plan->head_sets = ba_ceil_div(p->kv_heads, heads);
    plan->task_heads = (int)ba_ceil_div(p->kv_heads, plan->head_sets);
    plan->task_cost *= plan->task_heads;
    plan->tasks = plan->head_sets * plan->tiles * plan->run_count;
    return plan->run_count > 1 ? (int)plan->tasks : 0;
}

/* Shell sort, because qsort may allocate. */
static void sort_by_task_cost(ba_sequence_plan *plans, int64_t count) {
    for (int64_t gap = count / 3 + 1;; gap = gap / 3 + (gap < 3)) {
        for (int64_t i = gap; i < count; i++) {
            const ba_sequence_plan moved = plans[i];
            int64_t at = i;
            for (; at >= gap && plans[at - gap].task_cost < moved.task_cost; at -= gap)
                plans[at] = plans[at - gap];
            plans[at] = moved;
        }
        if (gap == 1) return;
    }
}

ba_plan ba_make_plan(const ba_problem *p, const ba_kernels *kernels, int32_t threads,
                     const ba_mask_summaries *mask_summaries, ba_sequence_plan *sequences) {
    const ba_plan_limits limits = ba_limits_of(p, kernels, threads);
    const int64_t count = ba_sequence_count(p);
    int64_t rows = 0;
    for (int64_t b = 0; b < count; b++) {
        sequences[b] = (ba_sequence_plan){.seq = ba_sequence_at(p, b)};
        rows += sequences[b].seq.q_len * p->heads;
    }
    double cost = 0;
    for (int64_t b = 0; b < count; b++) {
        plan_mask(p, mask_summaries, &sequences[b]);
        plan_tiles(p, kernels, rows / ((int64_t)threads * TASKS_PER_WORKER), &sequences[b]);
        cost += sequences[b].cost;
    }

    ba_plan plan = {.sequences = sequences, .workers = ba_workers_for(cost, threads)};
    const double target =
        plan.workers > 1 ? fmax(cost / (plan.workers * TASKS_PER_WORKER), BA_MIN_COST) : INFINITY;
    for (int64_t b = 0; b < count; b++) {
        ba_sequence_plan *s = &sequences[b];
        s->first_partial = plan.partials;
        if (s->tiles)
            plan.partials += plan_tasks(p, &limits, s, target, limits.partials - plan.partials);
        s->tasks += s->seq.q_len < s->seq.q_size;
    }

    sort_by_task_cost(sequences, count);
    for (int64_t b = 0; b < count; b++) {
        sequences[b].first_task = plan.tasks;
        plan.tasks += sequences[b].tasks;
    }
    plan.workers = (int32_t)ba_min(plan.workers, plan.tasks);
    return plan;
}

int64_t ba_run_leaf(const ba_sequence_plan *plan, int run) {
    const int part = run < plan->runs[BA_SINK_PART].count ? BA_SINK_PART : BA_MAIN_PART;
    if (part == BA_MAIN_PART) run -= plan->runs[BA_SINK_PART].count;
    return ba_leaf(part, (plan->runs[part].first + run) << plan->level);
}

ba_task ba_task_of(const ba_problem *p, const ba_sequence_plan *plan, int64_t index) {
    ba_task task = {.plan = plan};
    task.padding = index == plan->head_sets * plan->tiles * plan->run_count;
    if (task.padding) return task;

    /* The tiles of a head run together, so that its keys stay in cache. The last tile goes first,
     * because under a causal mask it is the most expensive. */
    const int64_t unit = index / plan->run_count;
    task.run = (int)(index % plan->run_count);
    task.first_head = unit / plan->tiles * plan->task_heads;
    task.heads = (int)ba_min(plan->task_heads, p->kv_heads - task.first_head);
    task.place =
        ba_tile_at(p, plan->seq.q_len, plan->tile_rows, plan->tiles - 1 - unit % plan->tiles);

    if (plan->run_count == 1) {
        task.keys[BA_SINK_PART] = task.keys[BA_MAIN_PART] = (ba_range){0, BA_UNBOUNDED};
        return task;
    }
    const int64_t leaf = ba_run_leaf(plan, task.run), part = leaf >> BA_PART_SHIFT;
    const int64_t lo =
        ba_first_index(p, &plan->seq) + (leaf - ba_leaf((int)part, 0)) * plan->split_keys;
    task.keys[part] = (ba_range){lo, lo + ((int64_t)plan->split_keys << plan->level)};
    task.first_partial = plan->first_partial + (int)index - task.run;
    return task;
}
