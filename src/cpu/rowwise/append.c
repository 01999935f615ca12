/* Writes new keys and values to a KV cache. Threads take heads, not tokens, so that two writes to
 * one slot always land in the order of the batch. */
#include "cpu/rowwise/parallel_rows.h"
#include "cpu/rowwise/rowwise.h"
#include "runtime/float_mode.h"

enum { TOKENS_AT_ONCE = 64 };

static void copy_row(const ba_converter *convert, const ba_view *to_view, char *to,
                     const ba_view *from_view, const char *from, int dim) {
    const int size = ba_dtype_size(to_view->dtype);
    if (to_view->dtype != from_view->dtype) {
        float row[BA_MAX_DIM];
        convert->widen(from_view, from, dim, row);
        convert->narrow(to_view, to, dim, row);
    } else if (to_view->stride[3] == size && from_view->stride[3] == size) {
        memcpy(to, from, (size_t)dim * (size_t)size);
    } else {
        for (int e = 0; e < dim; e++)
            memcpy(to + e * to_view->stride[3], from + e * from_view->stride[3], (size_t)size);
    }
}

/* Divides a row by its scales. One that is computed here is first rounded to its tensor's type. */
static void apply_scale(const ba_append *p, const ba_converter *convert, int tensor, char *scale_at,
                        float *row) {
    const ba_view *scale = &p->scale[tensor];
    const int dim = p->dim[tensor];
    if (p->computes_scale[tensor])
        ba_store_real(scale_at, scale->dtype,
                      ba_row_scale(p->to[tensor].dtype, scale->dtype,
                                   ba_float_of_bits(ba_largest_magnitude(row, dim))));
    if (scale->stride[3]) {
        float scales[BA_MAX_DIM];
        convert->widen(scale, scale_at, dim, scales);
        for (int e = 0; e < dim; e++)
            row[e] = ba_unscaled(row[e], scales[e]);
    } else {
        const float shared = (float)ba_load_real(scale_at, scale->dtype);
        for (int e = 0; e < dim; e++)
            row[e] = ba_unscaled(row[e], shared);
    }
}

/* `slot` and `scale_slot` are the token's addresses on head 0. */
static void store_row(const ba_append *p, const ba_converter *convert, int tensor, const char *from,
                      char *slot, char *scale_slot, int64_t head) {
    const ba_view *to = &p->to[tensor];
    slot += head * to->stride[2];
    if (!ba_is_quantized(to->dtype)) {
        copy_row(convert, to, slot, &p->from[tensor], from, p->dim[tensor]);
        return;
    }
    float row[BA_MAX_DIM];
    convert->widen(&p->from[tensor], from, p->dim[tensor], row);
    if (scale_slot)
        apply_scale(p, convert, tensor, scale_slot + head * p->scale[tensor].stride[2], row);
    ba_store_channels(to->dtype, slot, to->stride[3], p->dim[tensor], row);
}

static void append_heads(const ba_append *p, const ba_converter *convert, int tensor,
                         ba_range heads) {
    const ba_view *from = &p->from[tensor], *scale = &p->scale[tensor];
    for (int64_t b = 0; b < p->added.batch; b++) {
        const ba_sequence seq = ba_append_sequence(p, b);
        for (int64_t first = 0; first < seq.q_len; first += TOKENS_AT_ONCE) {
            char *slots[TOKENS_AT_ONCE], *scales[TOKENS_AT_ONCE] = {0};
            const int count = (int)ba_min(TOKENS_AT_ONCE, seq.q_len - first);
            ba_kv_rows(&p->cache, &p->to[tensor], &seq, seq.q_offset + first, count, slots);
            if (scale->dtype)
                ba_kv_rows(&p->cache, scale, &seq, seq.q_offset + first, count, scales);
            for (int i = 0; i < count; i++)
                for (int64_t h = heads.lo; h < heads.hi; h++)
                    // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): `count` slots were listed
                    store_row(p, convert, tensor, ba_at(from, b, seq.q_first + first + i, h, 0),
                              slots[i], scales[i], h);
        }
    }
}

/* The items are the heads of k, then those of v. */
static void append_items(const void *problem, const ba_converter *convert, ba_range items) {
    const ba_append *p = problem;
    for (int tensor = 0; tensor < p->tensors; tensor++) {
        const int64_t first = tensor * p->added.heads;
        const ba_range heads = {ba_max(items.lo - first, 0),
                                ba_min(items.hi - first, p->added.heads)};
        if (!ba_range_size(heads)) continue;
        const bool quantizes = ba_is_quantized(p->to[tensor].dtype); /* as ggml does, unflushed */
        const ba_float_mode mode =
            ba_swap_float_mode(quantizes ? BA_IEEE_FLOAT_MODE : BA_KERNEL_FLOAT_MODE);
        append_heads(p, convert, tensor, heads);
        ba_swap_float_mode(mode);
    }
}

void ba_cpu_append(const ba_append *p, ba_features allowed, const ba_threads *threads) {
    const double rows = (double)ba_token_count(&p->added) * (double)p->added.heads;
    ba_parallel_rows(append_items, p, p->tensors * p->added.heads, rows * (p->dim[0] + p->dim[1]),
                     allowed, threads);
}
