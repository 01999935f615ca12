#include "cpu/blocks/block_iterator.h"

enum { BLOCK_WORDS = BA_MAX_BLOCK / BA_WORD_BITS };

/* ---- The tile's visible keys ---- */

static ba_range query_heads(const ba_tile_rows *t) {
    return (ba_range){t->first_head * t->p->group, (t->first_head + t->heads) * t->p->group};
}

/* Finds each token's visible range, and from those the tile's. */
static void find_visible_ranges(ba_block_iterator *it, int part, ba_range allowed) {
    const ba_tile_rows *t = it->rows;
    const ba_problem *p = t->p;
    ba_mask_summary mask = {.keys = allowed};
    it->any = (ba_range){0, 0};
    it->all = allowed;
    it->gaps = false;
    it->visible = it->irregular = 0;
    for (int token = 0; token < t->tokens; token++) {
        const int64_t i = t->first_token + token;
        ba_range keys = {0, 0};
        if (i < t->seq->q_len) {
            if (ba_summarises_mask(p) && (!token || p->mask.stride[2]))
                mask = ba_mask_summary_of(t->mask_summaries, p, t->seq, i, query_heads(t));
            keys = ba_band_keys(&p->band, t->seq, part, i);
            if (p->key_blocks.given) keys = ba_indices_in(&t->selection, keys);
            keys = ba_intersect(ba_intersect(allowed, mask.keys), keys);
        }
        t->lists->keys[token] = keys;
        it->all = ba_intersect(it->all, keys);
        if (!ba_range_size(keys)) continue;
        it->gaps |= ba_range_size(it->any) && (keys.lo > it->any.hi || keys.hi < it->any.lo);
        it->any = ba_range_union(it->any, keys);
        it->visible |= mask.visible;
        it->irregular |= mask.irregular;
    }
}

/* The first index from j on that the ranges and the summaries do not rule out. If there is none,
 * the result is at least any.hi. */
static int64_t next_candidate(const ba_block_iterator *it, int64_t j) {
    const ba_tile_rows *t = it->rows;
    j = ba_max(j, it->any.lo);
    if (j >= it->any.hi) return j;
    if (ba_summarises_mask(t->p)) {
        const uint64_t later = it->visible & ba_segments_of(t->seq, (ba_range){j, it->any.hi});
        if (!later) return it->any.hi;
        j = ba_max(j,
                   t->seq->kv_origin + ((int64_t)ba_lowest_bit(later) << ba_segment_shift(t->seq)));
    }
    if (!it->gaps) return j;

    int64_t first = it->any.hi;
    for (int token = 0; token < t->tokens; token++) {
        const ba_range keys = ba_intersect(t->lists->keys[token], (ba_range){j, first});
        if (ba_range_size(keys)) first = keys.lo;
    }
    return first;
}

/* Where the tile's tokens share the rows of the mask, passes the keys from j on that those rows all
 * hide. That is many times faster than classifying their blocks. */
static int64_t skip_hidden_keys(const ba_block_iterator *it, int64_t j) {
    const ba_tile_rows *t = it->rows;
    const ba_view *mask = &t->p->mask;
    if (!mask->dtype || (mask->stride[2] && t->tokens > 1) || t->p->key_blocks.given) return j;
    /* A summary knows the later segments better. Without one, this bounds what is read in vain. */
    const int64_t segment = INT64_C(1) << ba_segment_shift(t->seq);
    const int64_t end =
        ba_min(t->seq->kv_origin + ba_round_up(j + 1 - t->seq->kv_origin, segment), it->any.hi);
    int64_t count = ba_max(end - j, 0);
    const ba_range heads = query_heads(t);
    for (int64_t h = heads.lo; count > 0 && h < (mask->stride[1] ? heads.hi : heads.lo + 1); h++)
        count = ba_hidden_run(mask, ba_mask_at(mask, t->seq, t->first_token, h, j), count);
    return j + count;
}

/* ---- Classifying a block ---- */

/* Adds what one row sees of a block to its `visible`. Without a mask's row, it sees all of `keys`.
 */
static void add_row(const ba_tile_rows *t, const char *mask_row, ba_range keys, ba_block *b) {
    const ba_view *mask = &t->p->mask;
    const int end = (int)(keys.hi - b->start);
    for (int key = (int)(keys.lo - b->start), count; key < end; key += count) {
        count = (int)ba_min(BA_WORD_BITS - key % BA_WORD_BITS, end - key);
        if (mask_row) count = ba_run_end(b->positions, key, key + count) - key;
        const uint64_t all = ba_bit_range(0, count);
        ba_mask_bits bits = {all, all};
        if (mask_row)
            bits = ba_read_mask_bits(
                mask, mask_row + (ba_position_of(b, key) - t->seq->kv_origin) * mask->stride[3],
                count);
        b->visible[key / BA_WORD_BITS] |= bits.visible << key % BA_WORD_BITS;
        b->masked |= bits.neutral != all;
    }
}

/* Sets a bit in `b->visible` for each key of the block that some row sees, and sets `b->masked`.
 * Returns how many such keys there are. */
static int classify(const ba_tile_rows *t, bool reads_mask, ba_block *b) {
    memset(b->visible, 0, sizeof b->visible);
    const ba_range block = {b->start + b->begin, b->start + b->end};
    const ba_row_lists *lists = t->lists;
    /* A row adds nothing to the next one that may share its row of the mask, if it does share it
     * and has no other keys. */
    const int ahead = reads_mask && t->p->mask.stride[1] ? (int)ba_tile_group(t->p) : 1;
    int count = 0;
    /* The last rows usually see the most, and often settle both answers by themselves. */
    for (int n = t->tile.rows - 1; n >= 0; n--) {
        const ba_range keys = ba_intersect(block, lists->keys[lists->rows[n].token]);
        const char *mask_row = reads_mask ? lists->mask_at[n] : NULL;
        if (!ba_range_size(keys)) continue;
        if (n + ahead < t->tile.rows && (!reads_mask || mask_row == lists->mask_at[n + ahead])) {
            const ba_range later = lists->keys[lists->rows[n + ahead].token];
            if (keys.lo >= later.lo && keys.hi <= later.hi) continue;
        }
        add_row(t, mask_row, keys, b);
        count = 0;
        for (int word = 0; word < BLOCK_WORDS; word++)
            count += b->visible[word] ? __builtin_popcountll(b->visible[word]) : 0;
        if (count == b->end - b->begin && (b->masked || !reads_mask)) break;
    }
    return count;
}

static void list_keys(const ba_tile_rows *t, ba_block *b, int begin, int end) {
    const ba_problem *p = t->p;
    const ba_view *const views[] = {&p->k, &p->v, &p->k_scale, &p->v_scale};
    char **const lists[] = {b->k, b->v, b->k_scale, b->v_scale};
    for (int key = begin, run_end; key < end; key = run_end) {
        run_end = ba_run_end(b->positions, key, end);
        for (int n = 0; n < 4; n++)
            if (views[n]->dtype)
                ba_kv_rows(&p->cache, views[n], t->seq, ba_position_of(b, key), run_end - key,
                           lists[n] + key);
    }
}

/* A key that no row sees may hold NaN, which a weight of 0 would not cancel, or may have no page.
 * So it gets the addresses of a visible key. */
static void list_visible_keys(const ba_tile_rows *t, ba_block *b) {
    int first = b->begin, last = b->end - 1;
    while (!ba_is_visible(b, first))
        first++;
    while (!ba_is_visible(b, last))
        last--;
    /* Kernels group keys from the block's start and not from `begin`, so this changes no bits. */
    b->begin = first;
    b->end = last + 1;
    for (int begin = first, end; begin <= last; begin = end + 1) {
        for (end = begin; end <= last && ba_is_visible(b, end);)
            end++;
        if (begin < end) list_keys(t, b, begin, end);
    }
    for (int key = b->begin; key < b->end; key++) {
        if (ba_is_visible(b, key)) continue;
        b->k[key] = b->k[first];
        b->v[key] = b->v[first];
        if (t->p->k_scale.dtype) b->k_scale[key] = b->k_scale[first];
        if (t->p->v_scale.dtype) b->v_scale[key] = b->v_scale[first];
    }
}

/* Kernels round a step's keys outwards, so those beside them get a position too. */
static void list_positions(const ba_tile_rows *t, ba_block *b) {
    b->positions = t->p->key_blocks.given ? b->listed : NULL;
    if (!b->positions) return;
    memset(b->listed, 0, sizeof *b->listed * (size_t)t->block_keys);
    ba_list_positions(&t->selection, (ba_range){b->start + b->begin, b->start + b->end},
                      b->listed + b->begin);
}

/* Finds the first block that has a visible key at index j or later. */
static void find_block(const ba_block_iterator *it, int64_t j, ba_block *b) {
    const ba_tile_rows *t = it->rows;
    for (; (j = next_candidate(it, j)) < it->any.hi;
         j = skip_hidden_keys(it, b->start + t->block_keys)) {
        b->begin = (int)((j - ba_first_index(t->p, t->seq)) & (t->block_keys - 1));
        b->start = j - b->begin;
        b->end = (int)ba_min(t->block_keys, it->any.hi - b->start);
        b->masked = false;
        list_positions(t, b);

        bool reads_mask = t->p->mask.dtype;
        if (ba_summarises_mask(t->p))
            reads_mask = it->irregular & ba_segments_of(t->seq, (ba_range){j, b->start + b->end});
        const int count = reads_mask || it->gaps ? classify(t, reads_mask, b) : b->end - b->begin;
        if (!count) continue;
        b->has_holes = count < b->end - b->begin;
        if (b->has_holes)
            list_visible_keys(t, b);
        else
            list_keys(t, b, b->begin, b->end);
        return;
    }
    b->begin = b->end = 0;
}

/* ---- Steps ---- */

/* Gives the step each row's own range, unless every row sees the whole block. */
static void set_row_ranges(const ba_block_iterator *it, ba_step *step) {
    const ba_tile_rows *t = it->rows;
    const ba_block *b = it->block;
    const ba_row_lists *lists = t->lists;
    const ba_range keys = {b->start + b->begin, b->start + b->end};
    const bool edge = keys.lo < it->all.lo || keys.hi > it->all.hi;
    step->lo = edge ? lists->lo : NULL;
    step->hi = edge ? lists->hi : NULL;
    for (int n = 0; edge && n < t->tile.rows; n++) {
        const ba_range own = ba_intersect(keys, lists->keys[lists->rows[n].token]);
        lists->lo[n] = own.lo < own.hi ? (float)(own.lo - b->start) : BA_MAX_BLOCK;
        lists->hi[n] = own.lo < own.hi ? (float)(own.hi - b->start) : 0;
    }
}

/* For ALiBi. Floats are exact only near their origin, so that is the block's start, or for keys
 * that lie anywhere, the first query of their list. */
static void set_distances(const ba_tile_rows *t, const ba_block *b) {
    const ba_row_lists *lists = t->lists;
    const int64_t origin =
        b->positions ? t->seq->q_offset + ba_first_of_list(t->p, t->first_token) : b->start;
    for (int n = 0; n < t->tile.rows; n++)
        lists->position[n] =
            (float)(t->seq->q_offset + t->first_token + lists->rows[n].token - origin);
    for (int key = 0; b->positions && key < t->block_keys; key++)
        lists->key_offsets[key] = (float)(b->positions[key] - origin);
}

/* Copies the mask's elements for the selected keys of a block, once for rows that share them. */
static ba_rows gather_mask(const ba_tile_rows *t, const ba_block *b) {
    const ba_row_lists *lists = t->lists;
    const ba_view *mask = &t->p->mask;
    for (int n = 0; n < t->tile.rows; n++) {
        const bool repeats = n && lists->mask_at[n] == lists->mask_at[n - 1];
        float *to = lists->gathered_mask + (ptrdiff_t)n * BA_MAX_BLOCK;
        lists->gathered_at[n] = repeats ? lists->gathered_at[n - 1] : (char *)to;
        for (int key = b->begin; !repeats && key < b->end; key++)
            to[key] = (float)ba_load_real(
                lists->mask_at[n] + (b->positions[key] - t->seq->kv_origin) * mask->stride[3],
                mask->dtype);
    }
    return (ba_rows){.at = lists->gathered_at, .stride = sizeof(float), .dtype = BANDATTN_F32};
}

static void set_mask(const ba_tile_rows *t, const ba_block *b, ba_step *step) {
    step->mask.at = b->masked ? t->lists->mask_at : NULL;
    step->mask.offset = (b->start - t->seq->kv_origin) * t->p->mask.stride[3];
    if (b->masked && b->positions) step->mask = gather_mask(t, b);
}

static ba_rows keys_of(const ba_tile_rows *t, const ba_block *b) {
    return ba_cache_rows(&t->p->k, b->k, &t->p->k_scale, b->k_scale, t->first_head);
}

static ba_rows values_of(const ba_tile_rows *t, const ba_block *b) {
    return ba_cache_rows(&t->p->v, b->v, &t->p->v_scale, b->v_scale, t->first_head);
}

void ba_begin_blocks(ba_block_iterator *it, const ba_tile_rows *rows, int part, ba_range allowed) {
    it->rows = rows;
    it->block = &it->storage[0];
    it->next = &it->storage[1];
    find_visible_ranges(it, part, allowed);
    find_block(it, 0, it->next);
}

bool ba_next_block(ba_block_iterator *it, ba_step *step) {
    const ba_tile_rows *t = it->rows;
    ba_block *b = it->next, *next = it->block;
    if (b->begin == b->end) return false;
    find_block(it, b->start + t->block_keys, next);
    it->block = b;
    it->next = next;

    const ba_problem *p = t->p;
    step->begin = b->begin;
    step->end = b->end;
    step->k = keys_of(t, b);
    step->v = values_of(t, b);
    step->dropout.start = (uint32_t)b->start;
    step->key_positions = b->positions;
    set_row_ranges(it, step);
    if (step->slopes) set_distances(t, b);
    set_mask(t, b, step);

    const ba_rows k = keys_of(t, next), v = values_of(t, next);
    step->prefetch[BA_NEXT_KEYS] = ba_prefetch_list_of(&k, next->begin, next->end, p->dim);
    const bool has_values = p->v.dtype && !t->tile.v_in_k; /* the indexer has none */
    step->prefetch[BA_NEXT_VALUES] =
        ba_prefetch_list_of(&v, next->begin, has_values ? next->end : next->begin, p->v_dim);
    return true;
}
