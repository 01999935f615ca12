#include "cpu/backward/backward_task.h"

#include "core/row_weights.h"
#include "runtime/threads.h"

typedef struct running_tile {
    const ba_backward_worker *w;
    const ba_chain *chain;
    int64_t tile; /* its place in the chain */
    bool recomputes;
    bool d_q_is_spoiled; /* some of what it stored is not finite */
    bool is_part;        /* of a tile with spoiled rows: see differentiate_in_parts */
    ba_tile_rows rows;
    ba_step step;
    ba_backward_step back;
} running_tile;

/* ---- The chain ---- */

/* Publishes that this tile is done with the keys before `done`, and waits until the earlier tiles
 * are done with those before `needed`. */
static void sync_with_chain(const running_tile *r, int64_t done, int64_t needed) {
    for (int64_t attempt = 0, published = -1;; attempt++) {
        const int64_t reached = r->tile ? r->chain->progress[r->tile - 1] : BA_FINISHED;
        if (ba_min(done, reached) != published)
            r->chain->progress[r->tile] = published = ba_min(done, reached);
        if (reached >= needed) return;
        ba_wait_a_little(attempt);
    }
}

/* The accumulator of dK or dV, from position j on. */
static ba_kv_accumulator kv_acc_at(const running_tile *r, const ba_view *gradient, int64_t j) {
    const ba_sequence *seq = r->chain->seq;
    const int64_t keys = ba_acc_keys(seq->kv_size);
    const int64_t skipped =
        gradient == &r->w->g->d_v ? ba_round_up(r->w->p->dim, BA_CHANNEL_PAD) : 0;
    return (ba_kv_accumulator){gradient->dtype ? r->chain->kv_acc + skipped * keys : NULL, keys,
                               j - seq->kv_origin + BA_KEY_PAD};
}

static void store_keys(const running_tile *r, const ba_view *gradient, int channels, double scale) {
    const ba_sequence *seq = r->chain->seq;
    char *at[BA_MAX_BLOCK];
    const ba_rows to = {.at = at,
                        .offset = r->chain->head * gradient->stride[2],
                        .stride = gradient->stride[3],
                        .dtype = gradient->dtype};
    for (int64_t slot = 0; gradient->dtype && slot < seq->kv_size; slot += BA_MAX_BLOCK) {
        const int count = (int)ba_min(BA_MAX_BLOCK, seq->kv_size - slot);
        const ba_kv_accumulator acc = kv_acc_at(r, gradient, seq->kv_origin + slot);
        ba_kv_rows(&r->w->p->cache, gradient, seq, seq->kv_origin + slot, count, at);
        r->w->kernel->store_keys(&acc, count, channels, (float)scale, &to);
    }
}

/* ---- Keys ---- */

/* Covers the positions whose accumulators a step may add to. */
static ba_range span_of(const running_tile *r, const ba_block *b) {
    if (!b->positions) return (ba_range){b->start, b->start + r->rows.block_keys};
    return (ba_range){ba_position_of(b, b->begin), ba_position_of(b, b->end - 1) + 1};
}

static void run_step(running_tile *r, const ba_block *b) {
    const ba_gradients *g = r->w->g;
    const int64_t origin = r->step.key_positions ? 0 : b->start;
    r->back.d_k = kv_acc_at(r, &g->d_k, origin);
    r->back.d_v = kv_acc_at(r, &g->d_v, origin);
    r->back.d_mask.offset = (origin - r->chain->seq->kv_origin) * g->d_mask.stride[3];
    r->w->kernel->step(&r->rows.tile, &r->step, &r->back);
}

static void add_block(running_tile *r, const ba_block *b, const ba_block *next) {
    const ba_gradients *g = r->w->g;
    const ba_range span = span_of(r, b);
    /* Without a key axis, every block adds to the same elements of d_mask. */
    sync_with_chain(r, span.lo, g->d_mask.dtype && !g->d_mask.stride[3] ? BA_FINISHED : span.hi);
    run_step(r, b);
    if (next->begin < next->end) sync_with_chain(r, span_of(r, next).lo, 0);
}

/* A spoiled row adds NaN, and not 0, to the keys that it does not see. So this has the kernel
 * scatter by position, and gives each such key the position of a visible one. */
static void add_to_visible_keys(running_tile *r, const ba_block *b) {
    uint32_t positions[BA_MAX_BLOCK];
    for (int key = 0; key < r->rows.block_keys; key++) {
        const bool visible = key >= b->begin && key < b->end && ba_is_visible(b, key);
        positions[key] = (uint32_t)ba_position_of(b, visible ? key : b->begin);
    }
    r->step.key_positions = positions;
    run_step(r, b);
    r->step.key_positions = NULL;
}

static void visit_blocks(running_tile *r, bool softmax_only) {
    for (int part = r->w->p->band.sink_tokens ? 0 : BA_MAIN_PART; part < BA_PARTS; part++) {
        ba_block_iterator it;
        ba_begin_blocks(&it, &r->rows, part, (ba_range){0, BA_UNBOUNDED});
        while (ba_next_block(&it, &r->step) &&
               !ba_is_interrupted(&r->w->interrupt, r->w->kernel->enter)) {
            if (softmax_only)
                r->w->kernel->recompute_softmax(&r->rows.tile, &r->step);
            else if (r->is_part)
                add_to_visible_keys(r, it.block);
            else
                add_block(r, it.block, it.next);
        }
    }
}

/* ---- Rows ---- */

static double per_row(const running_tile *r, const ba_view *t, int n) {
    const ba_row row = r->w->lists.rows[n];
    const int64_t token = r->rows.seq->q_first + r->rows.first_token + row.token;
    return t->dtype ? ba_load_real(ba_at(t, r->rows.seq->index, row.head, token, 0), t->dtype) : 0;
}

static double sink_of(const running_tile *r, int n) {
    return ba_sink_logit(&r->w->p->sinks, r->w->lists.rows[n].head);
}

/* A row that sees no key loses its addresses, so that its query and dO, which may hold NaN, are not
 * read. */
static void set_weights(const ba_backward_worker *w, int n, ba_row_weights weights) {
    w->max[n] = weights.max;
    w->shift[n] = weights.shift;
    w->sink_share[n] = weights.sink_share;
    if (weights.shift == -INFINITY) w->q_at[n] = w->d_out_at[n] = NULL;
}

static void empty_rows_outside_band(const running_tile *r) {
    const ba_sequence *seq = r->rows.seq;
    const ba_band *band = &r->w->p->band;
    bool sees = false;
    for (int n = 0, token = -1; n < r->rows.tile.rows; n++) {
        if (r->w->lists.rows[n].token != token) {
            const int64_t i = r->rows.first_token + (token = r->w->lists.rows[n].token);
            sees = i < seq->q_len && (ba_range_size(ba_band_keys(band, seq, BA_MAIN_PART, i)) ||
                                      ba_range_size(ba_band_keys(band, seq, BA_SINK_PART, i)));
        }
        if (!sees || n >= r->rows.place.rows) set_weights(r->w, n, ba_no_weights(0));
    }
}

/* The decode kernel may round the scores of a few rows differently from the backward kernel. With
 * its LSE and the delta of its output, a row of dS would not sum to zero, and dQ would be off by a
 * multiple of the mean key. So the softmax and delta of such rows are recomputed. */
static bool must_recompute(const running_tile *r) {
    const ba_problem *p = r->w->p;
    const int64_t tokens = r->rows.seq->q_len - ba_first_of_list(p, r->rows.first_token);
    return !r->w->g->merged && !p->invariant && !p->dropout.on &&
           ba_rows_per_list(p, tokens) < BA_FEW_ROWS;
}

static bool trusts_lse(const running_tile *r, int n) {
    return r->w->g->merged || (!r->recomputes && ba_trusts_lse(per_row(r, &r->w->p->lse, n)));
}

/* Sets each row's weights from its LSE, and says whether all of those can be trusted. */
static bool weights_from_lse(const running_tile *r) {
    const ba_backward_worker *w = r->w;
    bool trusted = true;
    for (int n = 0; n < r->rows.tile.rows; n++) {
        const double lse = per_row(r, &w->p->lse, n);
        ba_row_weights weights = ba_weights_of_lse(&w->scoring, lse, sink_of(r, n));
        if (!w->q_at[n]) weights = ba_no_weights(weights.sink_share);
        if (!w->q_at[n] || trusts_lse(r, n))
            set_weights(w, n, weights);
        else
            trusted = false;
    }
    return trusted;
}

static void recompute_weights(running_tile *r) {
    const ba_backward_worker *w = r->w;
    float *deltas = r->recomputes ? w->delta : NULL;
    for (int n = 0; n < r->rows.tile.rows; n++) {
        w->running_max[n] = -INFINITY;
        w->running_sum[n] = 0;
        if (deltas) deltas[n] = 0;
    }
    r->step.state = (ba_state){w->running_max, w->running_sum, deltas};
    visit_blocks(r, true);
    for (int n = 0; n < r->rows.place.rows; n++) {
        if (!w->q_at[n] || trusts_lse(r, n)) continue;
        set_weights(
            w, n,
            ba_weights_of_sum(&w->scoring, w->running_max[n], w->running_sum[n], sink_of(r, n)));
        if (deltas) deltas[n] = (float)(deltas[n] * exp2((double)w->shift[n]));
    }
}

/* Each row's sum of squares, which is finite only if the row is. Rows without an address give 0. */
static const float *squared_norms(const running_tile *r, const ba_rows *rows) {
    ba_tile tile = r->rows.tile;
    tile.v_dim = tile.dim;
    r->w->kernel->dot_rows(&tile, rows, rows, r->w->running_sum);
    return r->w->running_sum;
}

/* A row is spoiled if it sees a key, and has a NaN for its LSE, or a delta or a query that is not
 * finite. Marks those in the worker's `spoiled`, and says whether there is any. */
static bool find_spoiled_rows(const running_tile *r, const ba_rows *q) {
    const ba_backward_worker *w = r->w;
    const float *q_norms = squared_norms(r, q);
    bool any = false;
    for (int n = 0; n < r->rows.place.rows; n++) {
        const double lse = per_row(r, &w->p->lse, n),
                     delta = w->delta[n] - per_row(r, &w->g->d_lse, n);
        w->spoiled[n] = w->q_at[n] && lse != -INFINITY &&
                        (isnan(lse) || !isfinite(delta) || !isfinite(q_norms[n]));
        any |= w->spoiled[n];
    }
    return any;
}

/* Packs Q and dO, and finds each row's softmax constants and its delta, which is dO . O - dLSE.
 * Afterwards `sink_share` holds the row's contribution to d_sinks. It gives up, and returns false,
 * on a whole tile that has spoiled rows. */
static bool load_rows(running_tile *r) {
    const ba_backward_worker *w = r->w;
    const ba_gradients *g = w->g;
    const ba_tile *tile = &r->rows.tile;
    const ba_rows q = ba_rows_in(&r->rows, &w->p->q, w->q_at);
    const ba_rows out = ba_rows_in(&r->rows, &w->p->out, w->other_at);
    ba_rows d_out = {.at = w->d_out_at, .dtype = BANDATTN_F32};
    if (g->d_out.dtype)
        d_out = ba_rows_in(&r->rows, &g->d_out, w->d_out_at);
    else
        memset(w->d_out_at, 0, sizeof *w->d_out_at * (size_t)tile->rows);
    w->kernel->dot_rows(tile, &out, &d_out, w->delta);

    empty_rows_outside_band(r);
    const bool trusted = weights_from_lse(r);
    if (!r->is_part && find_spoiled_rows(r, &q)) return false;
    if (!trusted) {
        w->kernel->pack_tile(tile, &q, &d_out, w->scratch);
        recompute_weights(r);
    }
    w->kernel->pack_tile(tile, &q, &d_out, w->scratch);

    for (int n = 0; n < tile->rows; n++) {
        const bool has_output =
            w->q_at[n] ||
            (g->merged && r->rows.first_token + w->lists.rows[n].token < r->rows.seq->q_len);
        const double delta = (has_output ? w->delta[n] : 0) - per_row(r, &g->d_lse, n);
        if (!has_output) w->sink_share[n] = sink_of(r, n) != -INFINITY;
        if (w->sink_share[n] != 0) w->sink_share[n] *= -delta;
        w->delta[n] = w->q_at[n] ? (float)delta : 0;
    }
    return true;
}

static void store_queries(running_tile *r) {
    const ba_backward_worker *w = r->w;
    const ba_rows d_q = ba_rows_in(&r->rows, &w->g->d_q, w->other_at);
    ba_drop_padding(&r->rows, w->other_at);
    r->d_q_is_spoiled =
        !w->kernel->store_queries(&r->rows.tile, w->scratch, (float)w->p->scale, &d_q);
}

/* Waits for the earlier tiles of the chain, and then adds the rows' share of d_sinks. */
static void add_to_sinks(const running_tile *r) {
    const ba_backward_worker *w = r->w;
    if (!r->is_part) sync_with_chain(r, BA_FINISHED - 1, BA_FINISHED);
    for (int n = 0; w->g->d_sinks.dtype && n < r->rows.place.rows; n++)
        r->chain->sink_acc[w->lists.rows[n].head - r->chain->head * w->p->group] +=
            w->sink_share[n];
}

/* Returns false, having added nothing, where load_rows does. */
static bool differentiate_rows(running_tile *r) {
    const ba_backward_worker *w = r->w;
    const ba_gradients *g = w->g;
    ba_list_rows(&r->rows, &w->scoring);
    r->recomputes = must_recompute(r);
    if (r->rows.first_token < r->rows.seq->q_len) r->step = ba_first_step(&r->rows);
    r->step.scratch = w->scratch;
    ba_host_state host;
    if (w->kernel->enter) w->kernel->enter(&host);
    const bool loaded = load_rows(r);
    r->back = (ba_backward_step){
        .max = w->max, .shift = w->shift, .delta = w->delta, .wants_d_q = g->d_q.dtype != 0};
    if (g->d_mask.dtype) {
        r->back.d_mask = ba_rows_in_matrix(&r->rows, &g->d_mask, w->other_at);
        ba_drop_padding(&r->rows, w->other_at);
    }
    if (loaded) visit_blocks(r, false);
    if (w->kernel->leave) w->kernel->leave(&host);
    if (!loaded) return false;

    if (!r->is_part) sync_with_chain(r, BA_FINISHED - 1, 0);
    if (g->d_q.dtype) store_queries(r);
    add_to_sinks(r);
    return true;
}

/* A weight of 0 does not cancel NaN, so a spoiled row, or the key that spoiled it, would reach all
 * rows of its tile and all their keys. Such a tile is taken in parts: each run of spoiled rows, and
 * each other row alone. The parts go over the same keys, so they run outside the chain's pipeline.
 */
static void differentiate_in_parts(running_tile *r) {
    const ba_tile_place tile = r->rows.place;
    const bool *spoiled = r->w->spoiled;
    sync_with_chain(r, 0, BA_FINISHED);
    r->is_part = true;
    for (int begin = 0, end; begin < tile.rows; begin = end) {
        for (end = begin + 1; end < tile.rows && spoiled[begin] && spoiled[end];)
            end++;
        r->rows.place = ba_part_of_tile(tile, begin, end - begin);
        differentiate_rows(r);
    }
}

/* A key or value that is not finite may leave every output finite, as under a softcap. It then
 * shows only as NaN in dQ, in all rows of the tile. So each such row's dQ is done again alone. */
static void redo_spoiled_queries(const running_tile *whole) {
    const ba_backward_worker *w = whole->w;
    const ba_rows d_q = ba_rows_in(&whole->rows, &w->g->d_q, w->other_at);
    ba_drop_padding(&whole->rows, w->other_at);
    const float *norms = squared_norms(whole, &d_q);
    bool any = false;
    for (int n = 0; n < whole->rows.place.rows; n++)
        any |= w->spoiled[n] = isnan(norms[n]);
    if (!any) return;

    ba_gradients only_d_q = *w->g;
    only_d_q.d_k = only_d_q.d_v = only_d_q.d_mask = only_d_q.d_sinks = (ba_view){0};
    ba_backward_worker worker = *w;
    worker.g = &only_d_q;
    running_tile r = *whole;
    r.w = &worker;
    r.is_part = true;
    for (int n = 0; n < whole->rows.place.rows; n++) {
        r.rows.place = ba_part_of_tile(whole->rows.place, n, 1);
        if (w->spoiled[n]) differentiate_rows(&r);
    }
}

void ba_run_backward_tile(const ba_backward_worker *w, const ba_chain *chain, int64_t tile) {
    const ba_problem *p = w->p;
    const ba_sequence *seq = chain->seq;
    ba_tile_place place = {0};
    if (seq->q_size)
        place = ba_tile_at(p, seq->q_size, w->kernel->tile_rows, chain->tiles - 1 - tile);
    running_tile r = {.w = w,
                      .chain = chain,
                      .tile = tile,
                      .rows = {.p = p,
                               .seq = seq,
                               .lists = &w->lists,
                               .mask_summaries = w->mask_summaries,
                               .first_head = chain->head,
                               .heads = 1,
                               .place = place,
                               .row_multiple = w->kernel->row_multiple,
                               .block_keys = w->kernel->block_keys}};
    /* Other tiles may wait for this one, so even after an interrupt it keeps its place in the
     * chain. */
    if (*w->interrupt.stopped) {
        sync_with_chain(&r, BA_FINISHED, BA_FINISHED);
        return;
    }
    if (!tile) {
        memset(chain->kv_acc, 0,
               sizeof(float) * (size_t)(ba_acc_keys(seq->kv_size) * ba_acc_channels(p)));
        memset(chain->sink_acc, 0, sizeof *chain->sink_acc * (size_t)p->group);
    }
    if (place.rows && !differentiate_rows(&r))
        differentiate_in_parts(&r);
    else if (r.d_q_is_spoiled)
        redo_spoiled_queries(&r);
    if (tile == chain->tiles - 1) {
        store_keys(&r, &w->g->d_k, p->dim, p->scale);
        store_keys(&r, &w->g->d_v, p->v_dim, 1);
    }
    chain->progress[tile] = BA_FINISHED;
}
