#include "api/checks/band.h"

#include "api/checks/form.h"
#include "api/checks/number.h"
#include "api/growable.h"

static bandattn_status check_bound(const char *name, bandattn_int bound, int64_t window,
                                   int64_t *result, bandattn_error *error) {
    BA_TRY(ba_check_int(name, bound, error));
    if (bound.value < 0)
        return BA_BAD_VALUE("%s is " I64 ": a bound must be at least 0; for no bound, leave it out",
                            name, bound.value);
    if (bound.given && window)
        return BA_BAD_VALUE("window is " I64 " and %s is " I64 ": give only one, since window=W "
                            "already means left=W-1 and right=0",
                            window, name, bound.value);
    *result = bound.given ? ba_min(bound.value, BA_UNBOUNDED) : BA_UNBOUNDED;
    return BANDATTN_OK;
}

static bandattn_status check_bounds(const bandattn_band *b, ba_band *band, bandattn_error *error) {
    if (b->window < 0) return BA_BAD_VALUE("window is " I64 ": it must be at least 1", b->window);
    if (b->chunk < 0) return BA_BAD_VALUE("chunk is " I64 ": it must be at least 1", b->chunk);
    if (b->sink_tokens < 0)
        return BA_BAD_VALUE("sink_tokens is " I64 ": it must be at least 0", b->sink_tokens);
    BA_TRY(check_bound("left", b->left, b->window, &band->left, error));
    BA_TRY(check_bound("right", b->right, b->window, &band->right, error));
    if (b->causal && b->right.value)
        return BA_BAD_VALUE("right is " I64 " and causal is set: causal means right=0",
                            b->right.value);
    if (b->window) band->left = ba_min(b->window - 1, BA_UNBOUNDED);
    if (b->window || b->causal) band->right = 0;
    band->sink_tokens = band->left < BA_UNBOUNDED ? ba_min(b->sink_tokens, BA_UNBOUNDED) : 0;
    band->chunk = ba_min(b->chunk, BA_UNBOUNDED);
    return BANDATTN_OK;
}

bool ba_band_is_readable(const ba_problem *p) {
    return !p->on_device ||
           !(p->queries.starts.dtype || p->cache.slots.starts.dtype || p->band.key_range.dtype ||
             p->q_offset.each.dtype || p->q_len.each.dtype || p->kv_start.each.dtype ||
             p->kv_len.each.dtype || p->kv_origin.each.dtype);
}

/* A copy of the problem that the host can check. Each value that lies on a device is replaced by
 * the one that refuses the fewest calls. */
static ba_problem readable_part(const ba_problem *p) {
    ba_problem known = *p;
    ba_per_seq *lengths[] = {&known.q_offset, &known.q_len, &known.kv_start, &known.kv_len,
                             &known.kv_origin};
    for (size_t n = 0; n < sizeof lengths / sizeof(ba_per_seq *); n++)
        if (lengths[n]->each.dtype) *lengths[n] = (ba_per_seq){.given = true};
    known.cache.ring |= p->kv_origin.each.dtype != 0;
    known.queries.starts = known.cache.slots.starts = (ba_view){0};
    return known;
}

static bandattn_status check_sequence(const ba_problem *p, int64_t b, bandattn_error *error) {
    const int64_t positions = BA_MAX_POSITION + 1,
                  queries = ba_range_size(ba_tokens_of(&p->queries, b));
    const int64_t slots = ba_range_size(ba_tokens_of(&p->cache.slots, b));
    BA_TRY(ba_check_value("q_len", &p->q_len, b, 0, queries, "which is Sq", error));
    BA_TRY(ba_check_value("q_offset", &p->q_offset, b, -BA_MAX_POSITION,
                          positions - ba_per_seq_at(&p->q_len, b, queries), BA_POSITION_LIMIT,
                          error));
    BA_TRY(ba_check_value("kv_origin", &p->kv_origin, b, 0,
                          positions - (p->kv_len.given ? 0 : slots), BA_POSITION_LIMIT, error));

    const int64_t end =
        p->cache.ring ? positions : ba_min(ba_per_seq_at(&p->kv_origin, b, 0) + slots, positions);
    const char *why = end == positions       ? BA_POSITION_LIMIT
                      : p->cache.table.dtype ? "where the block table ends"
                      : p->kv_origin.given   ? "which is kv_origin + Sk"
                                             : "which is Sk";
    BA_TRY(ba_check_value("kv_len", &p->kv_len, b, 0, end, why, error));
    return ba_check_value("kv_start", &p->kv_start, b, 0, end, why, error);
}

/* The first option that makes the result depend on where the queries are, or NULL. */
static const char *needs_position(const bandattn_band *b, const ba_problem *p) {
    if (b->window) return "window";
    if (b->causal) return "causal";
    if (b->left.given) return "left";
    if (b->right.given) return "right";
    if (b->chunk) return "chunk";
    return p->slopes.dtype ? "alibi_slopes" : NULL;
}

static bandattn_status check_position(const bandattn_band *b, bool same_tokens, const ba_problem *p,
                                      bandattn_error *error) {
    if (b->align < 0 || b->align > BANDATTN_BOTTOM_RIGHT)
        return BA_BAD_VALUE(
            "align is " I64 ": it must be BANDATTN_TOP_LEFT or BANDATTN_BOTTOM_RIGHT", b->align);
    if (b->align && p->q_offset.given)
        return BA_BAD_VALUE("align and q_offset are both set: give only one, since each says "
                            "where the queries are");
    const char *option = needs_position(b, p);
    const bool self_attention =
        same_tokens && !p->q_len.given && !p->kv_len.given && !p->kv_origin.given;
    if (!option || b->align || p->q_offset.given || self_attention) return BANDATTN_OK;

    ba_sequence seq = {.q_len = p->queries.size, .kv_len = p->cache.slots.size};
    if (p->batch && ba_band_is_readable(p)) seq = ba_sequence_at(p, 0);
    return BA_BAD_VALUE("%s depends on where the queries are, and bandattn does not guess "
                        "(q_len " I64 ", kv_len " I64 "). Give align=\"bottom_right\" if they are "
                        "the newest tokens, as in decode (the first at position " I64 "), "
                        "align=\"top_left\" if the first is at position 0, or q_offset",
                        option, seq.q_len, seq.kv_len, seq.kv_len - seq.q_len);
}

bandattn_status ba_check_band(const bandattn_band *given, bool same_tokens, bandattn_band *band,
                              ba_problem *p, bandattn_error *error) {
    static const bandattn_band everything = BANDATTN_BAND_INIT;
    BA_TRY(ba_read_struct("band", given ? given : &everything,
                          BA_SIZE_THROUGH(bandattn_band, key_range), band, sizeof *band, error));
    BA_TRY(check_bounds(band, &p->band, error));
    ba_role key_range =
        BA_ROLE("key_range", "(B, Sq, 2)", BA_INDICES, p->batch, p->queries.size, 2);
    if (p->queries.starts.dtype) key_range = ba_packed_role(key_range, "(T, 2)");
    BA_TRY(ba_check_optional(&band->key_range, &key_range, &p->band.key_range, error));
    BA_TRY(ba_check_per_seq("q_offset", &band->q_offset, p->batch, &p->q_offset, error));
    BA_TRY(ba_check_per_seq("q_len", &band->q_len, p->batch, &p->q_len, error));
    BA_TRY(ba_check_per_seq("kv_start", &band->kv_start, p->batch, &p->kv_start, error));
    BA_TRY(ba_check_per_seq("kv_len", &band->kv_len, p->batch, &p->kv_len, error));
    BA_TRY(ba_check_per_seq("kv_origin", &band->kv_origin, p->batch, &p->kv_origin, error));
    if ((p->cache.table.dtype || p->cache.ring) && !p->kv_len.given)
        return BA_BAD_VALUE(
            "kv_len is not given: %s needs it, since its size does not say how many keys it holds",
            p->cache.ring ? "a ring" : "a paged cache");
    if (p->on_device && p->batch) {
        const ba_problem known = readable_part(p);
        BA_TRY(check_sequence(&known, 0, error));
    }
    for (int64_t b = 0; !p->on_device && b < p->batch; b++)
        BA_TRY(check_sequence(p, b, error));
    p->bottom_right = band->align == BANDATTN_BOTTOM_RIGHT;
    return check_position(band, same_tokens, p, error);
}
