#include "cpu/walk.h"

ba_row_lists ba_take_row_lists(ba_arena *arena, int rows) {
    ba_row_lists lists;
    lists.rows = ba_take(arena, rows, sizeof *lists.rows);
    lists.keys = ba_take(arena, rows, sizeof *lists.keys);
    lists.mask_at = ba_take(arena, rows, sizeof *lists.mask_at);
    lists.lo = ba_take(arena, rows, sizeof *lists.lo);
    lists.hi = ba_take(arena, rows, sizeof *lists.hi);
    lists.slopes = ba_take(arena, rows, sizeof *lists.slopes);
    lists.position = ba_take(arena, rows, sizeof *lists.position);
    lists.draw_head = ba_take(arena, rows, sizeof *lists.draw_head);
    lists.draw_position = ba_take(arena, rows, sizeof *lists.draw_position);
    return lists;
}

/* ---- Rows ---- */

static bool values_are_in_keys(const ba_problem *p) {
    return p->v.data == p->k.data && p->v.dtype == p->k.dtype && p->v_dim <= p->dim &&
           memcmp(p->v.stride, p->k.stride, sizeof p->k.stride) == 0;
}

void ba_start_walk(ba_walk *w, const ba_scoring *scoring) {
    const ba_problem *p = w->p;
    const int head_rows = (int)ba_round_up(w->rows, w->row_step);
    w->tile = (ba_tile){w->heads,   head_rows,  w->heads * head_rows,  p->dim,  p->v_dim,
                        p->k.dtype, p->v.dtype, values_are_in_keys(p), *scoring};
    w->first_token = w->first_row / p->group;
    w->tokens = (int)((w->first_row + w->rows - 1) / p->group - w->first_token + 1);
    for (int head = 0, n = 0; head < w->heads; head++) {
        const int64_t group = (w->first_head + head) * p->group;
        ba_row row = {0, (int32_t)(group + w->first_row % p->group)};
        for (int i = 0; i < head_rows; i++, n++) {
            w->lists->rows[n] = row;
            if (i + 1 < w->rows && ++row.head == group + p->group)
                row = (ba_row){row.token + 1, (int32_t)group};
        }
    }
}

static ba_rows rows_by_steps(const ba_walk *w, const ba_view *t, int64_t token_step,
                             int64_t head_step, char **at) {
    char *base = ba_at(t, w->seq->index, 0, 0, 0) + (w->seq->q_first + w->first_token) * token_step;
    const ba_row *rows = w->lists->rows;
    for (int n = 0, count = w->tile.rows; n < count; n++)
        at[n] = base + (rows[n].token * token_step + rows[n].head * head_step);
    return (ba_rows){.at = at, .step = t->stride[3], .dtype = t->dtype};
}

ba_rows ba_rows_in(const ba_walk *w, const ba_view *t, char **at) {
    return rows_by_steps(w, t, t->stride[1], t->stride[2], at);
}

ba_rows ba_rows_in_matrix(const ba_walk *w, const ba_view *t, char **at) {
    return rows_by_steps(w, t, t->stride[2], t->stride[1], at);
}

void ba_drop_padding(const ba_walk *w, char **at) {
    for (int head = 0; head < w->heads; head++, at += w->tile.head_rows)
        for (int n = w->rows; n < w->tile.head_rows; n++)
            at[n] = NULL;
}

ba_step ba_first_step(const ba_walk *w) {
    const ba_problem *p = w->p;
    const ba_row_lists *lists = w->lists;
    ba_step step = {0};
    if (p->mask.dtype) {
        step.mask = ba_rows_in_matrix(w, &p->mask, lists->mask_at);
        step.mask_is_shared = (w->tokens == 1 || !p->mask.stride[2]) &&
                              (p->group * w->heads == 1 || !p->mask.stride[1]);
    }
    if (p->slopes.dtype) {
        for (int n = 0; n < w->tile.rows; n++)
            lists->slopes[n] = (float)(ba_real_at(&p->slopes, w->seq->index, lists->rows[n].head) *
                                       w->tile.scoring.bias_scale);
        step.slopes = lists->slopes;
        step.position = lists->position;
    }
    if (p->dropout.on) {
        for (int n = 0; n < w->tile.rows; n++) {
            lists->draw_head[n] = (uint32_t)lists->rows[n].head;
            lists->draw_position[n] =
                (uint32_t)(w->seq->q_offset + w->first_token + lists->rows[n].token);
        }
        step.draws = (ba_draws){&p->dropout, lists->draw_head, lists->draw_position,
                                (uint32_t)w->seq->index, 0};
    }
    return step;
}

/* ---- Keys ---- */

ba_sight ba_look_at(const ba_walk *w, int part, ba_range allowed) {
    ba_sight s = {{BA_UNBOUNDED, 0}, allowed};
    for (int token = 0; token < w->tokens; token++) {
        const int64_t i = w->first_token + token;
        const ba_range keys =
            i < w->seq->q_len ? ba_intersect(allowed, ba_band_keys(&w->p->band, w->seq, part, i))
                              : (ba_range){0, 0};
        w->lists->keys[token] = keys;
        s.all = ba_intersect(s.all, keys);
        if (ba_range_size(keys))
            s.any = (ba_range){ba_min(s.any.lo, keys.lo), ba_max(s.any.hi, keys.hi)};
    }
    return s;
}

void ba_find_block(const ba_walk *w, const ba_sight *s, int64_t j, ba_block *b) {
    if (j < s->all.lo || j >= s->all.hi) {
        const ba_range rest = {j, BA_UNBOUNDED};
        j = BA_UNBOUNDED;
        for (int token = 0; token < w->tokens; token++) {
            const ba_range keys = ba_intersect(w->lists->keys[token], rest);
            if (ba_range_size(keys)) j = ba_min(j, keys.lo);
        }
    }
    b->first = b->last = 0;
    if (j >= s->any.hi) return;
    b->first = (int)((j - w->seq->kv_start) & (w->block_keys - 1));
    b->start = j - b->first;
    b->last = (int)ba_min(w->block_keys, s->any.hi - b->start);
    ba_kv_rows(&w->p->cache, &w->p->k, w->seq, j, b->last - b->first, b->k + b->first);
    ba_kv_rows(&w->p->cache, &w->p->v, w->seq, j, b->last - b->first, b->v + b->first);
}

/* Gives the step each row's position, and its own range unless every row sees the whole block. */
static void place_rows(const ba_walk *w, const ba_sight *s, const ba_block *b, ba_step *step) {
    const ba_row_lists *lists = w->lists;
    const ba_range keys = {b->start + b->first, b->start + b->last};
    const bool edge = keys.lo < s->all.lo || keys.hi > s->all.hi;
    step->lo = edge ? lists->lo : NULL;
    step->hi = edge ? lists->hi : NULL;
    for (int n = 0; edge && n < w->tile.rows; n++) {
        const ba_range own = ba_intersect(keys, lists->keys[lists->rows[n].token]);
        lists->lo[n] = own.lo < own.hi ? (float)(own.lo - b->start) : BA_MAX_BLOCK;
        lists->hi[n] = own.lo < own.hi ? (float)(own.hi - b->start) : 0;
    }
    for (int n = 0; step->slopes && n < w->tile.rows; n++)
        lists->position[n] =
            (float)(w->seq->q_offset + w->first_token + lists->rows[n].token - b->start);
}

/* A bool mask is mostly true, for padding or a tree of tokens. Such blocks run without it. */
static void place_mask(const ba_walk *w, const ba_block *b, ba_step *step) {
    const ba_view *mask = &w->p->mask;
    step->mask.offset = (b->start - w->seq->kv_origin) * mask->stride[3];
    char *const *rows = w->lists->mask_at;
    bool hides = mask->dtype != BANDATTN_BOOL || mask->stride[3] != 1;
    for (int n = 0; !hides && n < w->tile.rows; n++)
        if (!n || rows[n] != rows[n - 1])
            hides =
                memchr(rows[n] + (step->mask.offset + b->first), 0, (size_t)(b->last - b->first));
    step->mask.at = hides ? rows : NULL;
}

static ba_rows cache_rows(const ba_walk *w, const ba_view *cache, char *const *at) {
    return (ba_rows){.at = at,
                     .offset = w->first_head * cache->stride[2],
                     .step = cache->stride[3],
                     .dtype = cache->dtype,
                     .head_step = cache->stride[2]};
}

void ba_place_step(const ba_walk *w, const ba_sight *s, const ba_block *b, const ba_block *next,
                   ba_step *step) {
    const ba_problem *p = w->p;
    step->first = b->first;
    step->last = b->last;
    step->k = cache_rows(w, &p->k, b->k);
    step->v = cache_rows(w, &p->v, b->v);
    step->draws.start = (uint32_t)b->start;
    place_rows(w, s, b, step);
    if (p->mask.dtype) place_mask(w, b, step);

    const ba_rows k = cache_rows(w, &p->k, next->k), v = cache_rows(w, &p->v, next->v);
    step->ahead[BA_NEXT_KEYS] = ba_ahead_of(&k, next->first, next->last, p->dim);
    step->ahead[BA_NEXT_VALUES] =
        ba_ahead_of(&v, next->first, w->tile.v_in_k ? next->first : next->last, p->v_dim);
}
