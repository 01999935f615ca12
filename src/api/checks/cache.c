/* A key is missing if it has no page, or if a ring has overwritten it. Most calls have none in
 * their span, and one walk along the block table shows that. In the others, each missing key must
 * be hidden. They are listed as bits, so that a query is tested against many of them at once. */
#include "api/checks/cache.h"

#include "cpu/blocks/mask_bits.h"

static int64_t page_of(const ba_cache *cache, const ba_sequence *seq, int64_t entry) {
    return ba_index_at(&cache->table, seq->index, entry, 0);
}

/* The first run of the positions that lies in one page which is not in the pool. It is empty if
 * there is none. */
static ba_range first_without_page(const ba_cache *cache, const ba_sequence *seq,
                                   ba_range positions) {
    if (!cache->table.dtype || !ba_range_size(positions)) return (ba_range){0, 0};
    const int64_t slot = ba_slot_of(cache, seq, positions.lo), size = cache->page_size;
    int64_t entry = slot / size;
    for (int64_t j = positions.lo - slot % size; j < positions.hi; j += size) {
        const int64_t page = page_of(cache, seq, entry);
        if (page < 0 || page >= cache->pages)
            return ba_intersect(positions, (ba_range){j, j + size});
        if (++entry * size >= seq->kv_size) entry = 0;
    }
    return (ba_range){0, 0};
}

static bandattn_status refuse_page(const ba_cache *cache, const ba_sequence *seq, int64_t j,
                                   bandattn_error *error) {
    const int64_t entry = ba_slot_of(cache, seq, j) / cache->page_size;
    return BA_BAD_VALUE("block_table[" I64 "][" I64 "] is " I64 ": it holds position " I64
                        ", so it must be one of the pool's " I64 " pages",
                        seq->index, entry, page_of(cache, seq, entry), j, cache->pages);
}

bandattn_status ba_check_pages(const ba_cache *cache, const ba_sequence *seq, ba_range positions,
                               bandattn_error *error) {
    const ba_range run = first_without_page(cache, seq, positions);
    return ba_range_size(run) ? refuse_page(cache, seq, run.lo, error) : BANDATTN_OK;
}

/* The first run of missing keys among `keys`, or an empty range. */
static ba_range first_missing(const ba_problem *p, const ba_sequence *seq, ba_range keys) {
    const ba_range overwritten = {keys.lo, ba_min(keys.hi, ba_oldest_key(&p->cache, seq))};
    if (ba_range_size(overwritten) || p->on_device) return overwritten;
    return first_without_page(&p->cache, seq, keys);
}

static bandattn_status refuse_missing(const ba_problem *p, const ba_sequence *seq, int64_t i,
                                      int64_t j, bandattn_error *error) {
    const int64_t oldest = ba_oldest_key(&p->cache, seq);
    if (j >= oldest) return refuse_page(&p->cache, seq, j, error);
    return BA_BAD_VALUE("the ring is too small: query " I64 " of sequence " I64
                        " sees position " I64 ", but " I64 " slots hold only " I64 " to " I64
                        ". A window of W keys and n new tokens need W + n - 1 slots",
                        i, seq->index, j, seq->kv_size, oldest, seq->kv_len - 1);
}

/* Some queries and query heads of a sequence: all of them, or those that share a list. */
typedef struct readers {
    const ba_problem *p;
    ba_range queries, heads;
} readers;

enum { WINDOW_WORDS = 1024 };

/* The missing keys in a window of positions. The window bounds the memory of the check. */
typedef struct window {
    ba_range keys;
    uint64_t missing[WINDOW_WORDS];
    uint16_t next_word[WINDOW_WORDS + 1]; /* the first from each on that is not 0 */
} window;

static ba_range keys_of_word(const window *w, int64_t word) {
    const int64_t lo = w->keys.lo + word * BA_WORD_BITS;
    return (ba_range){lo, ba_min(lo + BA_WORD_BITS, w->keys.hi)};
}

static int64_t word_of(const window *w, int64_t j) { return (j - w->keys.lo) / BA_WORD_BITS; }

/* The bits of a word for those of its keys that are in `keys`, of which there must be one. */
static uint64_t bits_of(const window *w, int64_t word, ba_range keys) {
    const ba_range all = keys_of_word(w, word), own = ba_intersect(all, keys);
    return ba_bit_range(own.lo - all.lo, own.hi - all.lo);
}

/* The keys of a word that the mask lets query i see on any of the readers' heads. */
static uint64_t kept_by_mask(const readers *r, const ba_sequence *seq, int64_t i, ba_range keys) {
    const ba_view *mask = &r->p->mask;
    uint64_t kept = 0;
    for (int64_t h = r->heads.lo; h < (mask->stride[1] ? r->heads.hi : r->heads.lo + 1); h++)
        kept |=
            ba_read_mask_bits(mask, ba_mask_at(mask, seq, i, h, keys.lo), (int)(keys.hi - keys.lo))
                .visible;
    return kept;
}

/* Leaves out the keys that are hidden by a mask which all queries share. */
static void list_missing(const readers *r, const ba_sequence *seq, window *w) {
    const ba_problem *p = r->p;
    const int64_t words = word_of(w, w->keys.hi - 1) + 1;
    memset(w->missing, 0, sizeof *w->missing * (size_t)words);
    for (ba_range run = first_missing(p, seq, w->keys); ba_range_size(run);
         run = first_missing(p, seq, (ba_range){run.hi, w->keys.hi}))
        for (int64_t word = word_of(w, run.lo); word <= word_of(w, run.hi - 1); word++)
            w->missing[word] |= bits_of(w, word, run);

    w->next_word[words] = (uint16_t)words;
    for (int64_t word = words - 1; word >= 0; word--) {
        if (w->missing[word] && p->mask.dtype && !p->mask.stride[2])
            w->missing[word] &= kept_by_mask(r, seq, 0, keys_of_word(w, word));
        w->next_word[word] = w->missing[word] ? (uint16_t)word : w->next_word[word + 1];
    }
}

/* `keys` are those of the window that the band lets query i see. */
static bandattn_status check_query(const readers *r, const ba_sequence *seq, const window *w,
                                   int64_t i, ba_range keys, bandattn_error *error) {
    if (!ba_range_size(keys)) return BANDATTN_OK;
    for (int64_t word = w->next_word[word_of(w, keys.lo)]; word <= word_of(w, keys.hi - 1);
         word = w->next_word[word + 1]) {
        uint64_t seen = w->missing[word] & bits_of(w, word, keys);
        if (seen && r->p->mask.stride[2]) seen &= kept_by_mask(r, seq, i, keys_of_word(w, word));
        if (seen)
            return refuse_missing(r->p, seq, i, keys_of_word(w, word).lo + ba_lowest_bit(seen),
                                  error);
    }
    return BANDATTN_OK;
}

/* `keys` lie in the readers' span of a part of the band. */
static bandattn_status check_keys(const readers *r, const ba_sequence *seq, int part, ba_range keys,
                                  bandattn_error *error) {
    for (ba_range run; ba_range_size(run = first_missing(r->p, seq, keys));) {
        window w;
        w.keys = (ba_range){run.lo, ba_min(run.lo + (int64_t)WINDOW_WORDS * BA_WORD_BITS, keys.hi)};
        list_missing(r, seq, &w);
        const ba_range rest = {w.keys.hi, keys.hi};
        keys = (ba_range){0, 0}; /* it becomes what any query sees of the rest */
        for (int64_t i = r->queries.lo; i < r->queries.hi; i++) {
            const ba_range own = ba_band_keys(&r->p->band, seq, part, i);
            BA_TRY(check_query(r, seq, &w, i, ba_intersect(own, w.keys), error));
            keys = ba_range_union(keys, ba_intersect(own, rest));
        }
    }
    return BANDATTN_OK;
}

/* The same for those of `span` that the readers' list names. */
static bandattn_status check_listed_keys(const readers *r, const ba_sequence *seq, int part,
                                         ba_range span, bandattn_error *error) {
    const ba_key_blocks *k = &r->p->key_blocks;
    const ba_view list = ba_list_of(k, seq, r->queries.lo, r->heads.lo);
    for (int64_t n = 0; n < k->entries; n++) {
        const int64_t block = ba_min(ba_index_at(&list, n, 0, 0), BA_MAX_POSITION + 1);
        const ba_range keys = {block * k->block_keys, (block + 1) * k->block_keys};
        BA_TRY(check_keys(r, seq, part, ba_intersect(span, keys), error));
    }
    return BANDATTN_OK;
}

static bandattn_status check_readers(const readers *r, const ba_sequence *seq,
                                     bandattn_error *error) {
    for (int part = 0; part < BA_PARTS; part++) {
        const ba_range span = ba_band_span(&r->p->band, seq, part, r->queries.lo, r->queries.hi);
        if (!ba_range_size(span)) continue;
        BA_TRY(
            (r->p->key_blocks.given ? check_listed_keys : check_keys)(r, seq, part, span, error));
    }
    return BANDATTN_OK;
}

bandattn_status ba_check_visible_keys(const ba_problem *p, const ba_sequence *seq,
                                      bandattn_error *error) {
    const ba_key_blocks *k = &p->key_blocks;
    if ((!p->cache.table.dtype && !p->cache.ring) || (k->given && !k->entries)) return BANDATTN_OK;
    if (p->on_device && p->mask.dtype) return BANDATTN_OK; /* it may hide any key */
    const int64_t heads = k->given ? k->heads : p->heads,
                  queries = k->given ? k->queries : seq->q_len;
    for (int64_t h = 0; h < p->heads; h += heads) {
        for (int64_t i = 0; i < seq->q_len; i += queries) {
            const readers r = {p, {i, ba_min(i + queries, seq->q_len)}, {h, h + heads}};
            BA_TRY(check_readers(&r, seq, error));
        }
    }
    return BANDATTN_OK;
}
