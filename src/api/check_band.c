#include "api/check_band.h"

#include <stdio.h>

#include "api/growable.h"
#include "api/tensor.h"

static bandattn_status check_int(const char *name, bandattn_int number, bandattn_error *error) {
    if (number.value && !number.given)
        return BA_BAD_VALUE("%s has the value " I64 " but `given` is 0: set both", name,
                            number.value);
    return BANDATTN_OK;
}

static bandattn_status check_bound(const char *name, bandattn_int bound, int64_t window,
                                   int64_t *result, bandattn_error *error) {
    BA_TRY(check_int(name, bound, error));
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

static bandattn_status check_per_seq(const char *name, const bandattn_per_seq *given, int64_t batch,
                                     ba_per_seq *values, bandattn_error *error) {
    BA_TRY(check_int(name, given->all, error));
    const ba_role role = {name, "(B)", BA_INDICES, 1, {batch}, false};
    BA_TRY(ba_check_optional(&given->each, &role, &values->each, error));
    if (given->all.given && values->each.dtype)
        return BA_BAD_VALUE("%s has both `all` and `each`: give only one", name);
    values->given = given->all.given || values->each.dtype;
    values->all = given->all.value;
    return BANDATTN_OK;
}

static bandattn_status check_value(const char *name, const ba_per_seq *values, int64_t b,
                                   ba_range allowed, const char *why, bandattn_error *error) {
    const int64_t value = ba_per_seq_at(values, b, allowed.lo);
    if (value >= allowed.lo && value < allowed.hi) return BANDATTN_OK;
    char index[32] = "";
    if (values->each.dtype) (void)snprintf(index, sizeof index, "[" I64 "]", b);
    return BA_BAD_VALUE("%s%s is " I64 ": it must be " I64 " to " I64 ", %s", name, index, value,
                        allowed.lo, allowed.hi - 1, why);
}

static bandattn_status check_sequence(const ba_problem *p, int64_t b, bandattn_error *error) {
    const char *limit = "since positions end at 2^31 - 1";
    const int64_t positions = BA_MAX_POSITION + 1;
    BA_TRY(check_value("q_len", &p->q_len, b, (ba_range){0, p->q_size + 1}, "which is Sq", error));
    const ba_range origins = {0, positions - p->kv_size + 1};
    BA_TRY(check_value("kv_origin", &p->kv_origin, b, origins, limit, error));
    const ba_range offsets = {-BA_MAX_POSITION,
                              positions - ba_per_seq_at(&p->q_len, b, p->q_size) + 1};
    BA_TRY(check_value("q_offset", &p->q_offset, b, offsets, limit, error));
    const ba_range keys = {0, ba_per_seq_at(&p->kv_origin, b, 0) + p->kv_size + 1};
    const char *end = p->kv_origin.given ? "which is kv_origin + Sk" : "which is Sk";
    BA_TRY(check_value("kv_len", &p->kv_len, b, keys, end, error));
    return check_value("kv_start", &p->kv_start, b, keys, end, error);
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

static bandattn_status check_position(const bandattn_band *b, const ba_problem *p,
                                      bandattn_error *error) {
    if (b->align < 0 || b->align > BANDATTN_BOTTOM_RIGHT)
        return BA_BAD_VALUE(
            "align is " I64 ": it must be BANDATTN_TOP_LEFT or BANDATTN_BOTTOM_RIGHT", b->align);
    if (b->align && p->q_offset.given)
        return BA_BAD_VALUE("align and q_offset are both set: give only one, since each says "
                            "where the queries are");
    const char *option = needs_position(b, p);
    const bool self_attention =
        p->q_size == p->kv_size && !p->q_len.given && !p->kv_len.given && !p->kv_origin.given;
    if (!option || b->align || p->q_offset.given || self_attention) return BANDATTN_OK;

    ba_sequence seq = {.q_len = p->q_size, .kv_len = p->kv_size};
    if (p->batch) seq = ba_sequence_at(p, 0);
    return BA_BAD_VALUE("%s depends on where the queries are, and bandattn does not guess "
                        "(q_len " I64 ", kv_len " I64 "). Give align=\"bottom_right\" if they are "
                        "the newest tokens, as in decode (the first at position " I64 "), "
                        "align=\"top_left\" if the first is at position 0, or q_offset",
                        option, seq.q_len, seq.kv_len, seq.kv_len - seq.q_len);
}

bandattn_status ba_check_band(const bandattn_band *given, bandattn_band *band, ba_problem *p,
                              bandattn_error *error) {
    static const bandattn_band everything = BANDATTN_BAND_INIT;
    BA_TRY(ba_read_struct("band", given ? given : &everything,
                          BA_SIZE_THROUGH(bandattn_band, key_range), band, sizeof *band, error));
    BA_TRY(check_bounds(band, &p->band, error));
    const ba_role key_range = {"key_range", "(B, Sq, 2)", BA_INDICES, 3, {p->batch, p->q_size, 2},
                               false};
    BA_TRY(ba_check_optional(&band->key_range, &key_range, &p->band.key_range, error));
    BA_TRY(check_per_seq("q_offset", &band->q_offset, p->batch, &p->q_offset, error));
    BA_TRY(check_per_seq("q_len", &band->q_len, p->batch, &p->q_len, error));
    BA_TRY(check_per_seq("kv_start", &band->kv_start, p->batch, &p->kv_start, error));
    BA_TRY(check_per_seq("kv_len", &band->kv_len, p->batch, &p->kv_len, error));
    BA_TRY(check_per_seq("kv_origin", &band->kv_origin, p->batch, &p->kv_origin, error));
    for (int64_t b = 0; b < p->batch; b++)
        BA_TRY(check_sequence(p, b, error));
    p->bottom_right = band->align == BANDATTN_BOTTOM_RIGHT;
    return check_position(band, p, error);
}
