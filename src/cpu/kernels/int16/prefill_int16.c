/* The prefill kernel with int16 products, which x86 does at up to twice the rate of FMAs. It has
 * the layout of prefill_fma.c, and takes what fixed point cannot hold through that kernel's
 * products. fixed_point.h has the formats and the rules.
 *
 * The choice between the two is made for each score and each weight. A strip computes whichever
 * products any of its rows needs, and each row keeps its own. */
#ifdef BA_VEC_AVX512
#define STRIP_VECS 3
#endif
#include "cpu/kernels/common/gemm.h"
#include "cpu/kernels/int16/gemm_words.h"
#include "cpu/kernels/int16/round_weights.h"
#include "cpu/kernels/prefill/prefill_template.h"
#include "runtime/arena.h"

/* Keys or values in f32, which are packed only once a strip needs them. */
typedef struct float_panel {
    ba_rows cache;
    int channels;
    bool is_packed;
    float *rows;
} float_panel;

typedef struct scratch {
    float scores[BLOCK_KEYS * STRIP_ROWS];
    float bias[BIAS_LINES(BLOCK_KEYS) * STRIP_ROWS];
    float in_f32[BLOCK_KEYS * STRIP_ROWS]; /* scores, and then weights */
    block_scales block;
    float shortest_key, longest_key;
    float *keys, *values, *bundle;
    float_panel float_keys, float_values;
} scratch;

/* round_keys may load a vector past a row's end. */
INLINE ptrdiff_t bundle_stride(int dim, int v_dim) {
    return panel_stride(max_int(dim, v_dim) + VEC);
}

INLINE void lay_out(scratch *s, ba_arena *arena, int dim, int v_dim) {
    s->bundle = ba_take(arena, BUNDLE_KEYS * bundle_stride(dim, v_dim), sizeof(float));
    s->keys = ba_take(arena, BLOCK_KEYS * panel_stride(words_of(dim)), sizeof(float));
    s->values = ba_take(arena, BLOCK_KEYS / 2 * panel_stride(v_dim), sizeof(float));
    s->float_keys.rows = ba_take(arena, BLOCK_KEYS * panel_stride(dim), sizeof(float));
    s->float_values.rows = ba_take(arena, BLOCK_KEYS * panel_stride(v_dim), sizeof(float));
}

static size_t with_isa(scratch_bytes)(int rows, int dim, int v_dim) {
    (void)rows;
    scratch s;
    ba_arena arena = {0};
    ba_take(&arena, 1, sizeof s);
    lay_out(&s, &arena, dim, v_dim);
    return arena.used;
}

INLINE float *bias_of(const ba_step *step) { return ((scratch *)step->scratch)->bias; }

INLINE float least_of(vec x) { return -vec_reduce_max(vec_sub(vec_splat(0), x)); }

INLINE void pack_kv(const ba_tile *tile, const ba_step *step, const ba_rows *k, const ba_rows *v) {
    ba_arena arena = {step->scratch, 0};
    scratch *s = ba_take(&arena, 1, sizeof *s);
    lay_out(s, &arena, tile->dim, tile->v_dim);
    s->float_keys = (float_panel){*k, tile->dim, false, s->float_keys.rows};
    s->float_values = (float_panel){*v, tile->v_dim, false, s->float_values.rows};
    s->block.has_value_in_f32 = false;
    const index_range all = round_out((index_range){step->begin, step->end}, BUNDLE_KEYS);
    for (int first = all.begin; first < all.end; first += BUNDLE_KEYS) {
        const bundle b = {s->bundle, bundle_stride(tile->dim, tile->v_dim), first};
        widen_bundle(step, *k, tile->dim, b);
        with_isa(round_keys)(b, tile->dim, &s->block, s->keys, panel_stride(words_of(tile->dim)));
        if (!tile->v_in_k || tile->v_dim % VEC) widen_bundle(step, *v, tile->v_dim, b);
        with_isa(round_values)(b, tile->v_dim, &s->block, s->values, panel_stride(tile->v_dim));
    }
    vec shortest = vec_splat(INFINITY), longest = vec_splat(0);
    for (int j = all.begin; j < all.end; j += VEC) {
        const vec length = vec_load(s->block.key_lengths + j), key = vec_count_from((float)j);
        const vec inside = vec_if_less(key, vec_splat((float)step->end), length, shortest);
        shortest =
            vec_min(shortest, vec_if_less(key, vec_splat((float)step->begin), shortest, inside));
        longest = vec_max(longest, length);
    }
    s->shortest_key = least_of(shortest);
    s->longest_key = vec_reduce_max(longest);
}

INLINE const float *floats_from(const ba_step *step, float_panel *panel, int key) {
    if (!panel->is_packed)
        with_vec(ba_pack_cache_rows)(&panel->cache, step->begin, step->end, 0, panel->channels,
                                     panel->rows, panel_stride(panel->channels));
    panel->is_packed = true;
    return panel->rows + key * panel_stride(panel->channels);
}

/* ---- Q K^T ---- */

INLINE void dots_in_f32(const ba_tile *tile, const ba_step *step, const strip_queries *q,
                        ptrdiff_t width, index_range keys, float *to, prefetcher *ahead) {
    scratch *s = step->scratch;
    gemm_f32(width)->nn(to + keys.begin * width, floats_from(step, &s->float_keys, keys.begin),
                        panel_stride(tile->dim), keys.end - keys.begin, tile->dim, q->floats, false,
                        ahead);
}

/* Replaces each dot product whose |q| |k| reaches the limit. A run of keys goes on over short gaps,
 * since the micro-kernel is slow on a line or two. */
static __attribute__((noinline)) void
with_isa(redo_coarse_dots)(const ba_tile *tile, const ba_step *step, const strip_queries *q,
                           ptrdiff_t width, index_range keys, float longest_query, float limit,
                           prefetcher *ahead) {
    scratch *s = step->scratch;
    const float *lengths = s->block.key_lengths;
    for (int j = keys.begin; j < keys.end; j++) {
        if (longest_query * lengths[j] < limit) continue;
        index_range run = {j, j + 1};
        for (j++; j < min_int(run.end + 2, keys.end); j++)
            if (longest_query * lengths[j] >= limit) run.end = j + 1;
        j--;
        dots_in_f32(tile, step, q, width, run, s->in_f32, ahead);
        for (int key = run.begin; key < run.end; key++)
            for (ptrdiff_t lane = 0, at = key * width; lane < width; lane += VEC, at += VEC)
                vec_store(s->scores + at,
                          vec_if_less(vec_mul(vec_load(q->lengths + lane), vec_splat(lengths[key])),
                                      vec_splat(limit), vec_load(s->scores + at),
                                      vec_load(s->in_f32 + at)));
    }
}

INLINE void find_dots(const ba_tile *tile, const ba_step *step, column strip, index_range keys,
                      prefetcher *ahead) {
    scratch *s = step->scratch;
    const strip_queries q = queries_at(tile, step->queries, strip);
    const float limit =
        ba_normal_float(SCORE_LIMIT / (tile->scoring.unit * tile->scoring.dot_scale));
    vec shortest = vec_load(q.lengths), longest = shortest;
    for (int lane = VEC; lane < strip.width; lane += VEC) {
        shortest = vec_min(shortest, vec_load(q.lengths + lane));
        longest = vec_max(longest, vec_load(q.lengths + lane));
    }
    if (least_of(shortest) * s->shortest_key >= limit) {
        dots_in_f32(tile, step, &q, strip.width, keys, s->scores, ahead);
        return;
    }
    const index_range all = round_out(keys, LINE_MULTIPLE);
    const ptrdiff_t stride = panel_stride(words_of(tile->dim));
    with_isa(gemm_nn_words)(s->scores + all.begin * strip.width, s->keys + all.begin * stride,
                            stride, s->block.key_scales + all.begin, all.end - all.begin,
                            words_of(tile->dim), q.words, q.scales, strip.width, ahead);
    const float longest_query = vec_reduce_max(longest);
    if (longest_query * s->longest_key >= limit)
        with_isa(redo_coarse_dots)(tile, step, &q, strip.width, keys, longest_query, limit, ahead);
}

/* ---- P V ---- */

static __attribute__((noinline)) void with_isa(add_dominant)(const ba_tile *tile, const scratch *s,
                                                             const strip_weights *w, float *acc,
                                                             ptrdiff_t width) {
    float *value = s->bundle;
    for (int n = 0; n < w->dominant_count; n++) {
        const int key = w->dominant[n].key;
        if (!n || key != w->dominant[n - 1].key)
            with_vec(ba_pack_cache_rows)(&s->float_values.cache, key, key + 1, 0, tile->v_dim,
                                         value, 0);
        float *to = acc + w->dominant[n].lane;
        for (int e = 0; e < tile->v_dim; e++)
            to[e * width] = fmaf(w->dominant[n].weight, value[e], to[e * width]);
    }
}

/* A row's weights of 0 add nothing in either product, so its bits do not depend on which run. */
INLINE void accumulate(const ba_tile *tile, const ba_step *step, column strip, index_range keys,
                       strip_weights *w, prefetcher *ahead) {
    scratch *s = step->scratch;
    float *acc = step->state.acc + column_offset(strip, tile->v_dim);
    const ptrdiff_t stride = panel_stride(tile->v_dim);
    index_range own = {keys.end, keys.begin};
    if (w->has_row_in_f32 || s->block.has_value_in_f32)
        own = with_isa(weights_in_f32)(s->scores, strip.width, keys, &s->block, w, s->in_f32);
    if (own.begin < own.end) {
        gemm_f32(strip.width)
            ->tn(acc, w->rescale, floats_from(step, &s->float_values, own.begin), stride,
                 tile->v_dim, s->in_f32 + own.begin * strip.width, own.end - own.begin, ahead);
        if (!w->has_codes) return;
        for (int lane = 0; lane < strip.width; lane += VEC)
            vec_store(w->rescale + lane, vec_splat(1));
    }
    const index_range pairs = {keys.begin / 2, (keys.end + 1) / 2};
    with_isa(round_weights)(s->scores, strip.width, pairs, &s->block, w);
    with_isa(gemm_tn_words)(acc, w->rescale, s->values + pairs.begin * stride, stride,
                            round_up(tile->v_dim, LINE_MULTIPLE),
                            s->scores + pairs.begin * strip.width, w->scale,
                            pairs.end - pairs.begin, strip.width, ahead);
    if (w->dominant_count) with_isa(add_dominant)(tile, s, w, acc, strip.width);
}

INLINE int prefetch_calls(const ba_tile *tile, index_range keys) {
    const int passes = (words_of(tile->dim) + BA_DEPTH - 1) / BA_DEPTH;
    return ((keys.end - keys.begin) * passes + tile->v_dim) / 9 + 1; /* a low estimate */
}

INLINE void attend(const ba_tile *tile, const ba_step *step, int row, index_range keys,
                   prefetcher *ahead) {
    scratch *s = step->scratch;
    const column strip = column_at(tile, row);
    find_dots(tile, step, strip, keys, ahead);
    strip_weights w;
    w.has_codes = w.has_row_in_f32 = false;
    w.dominant_count = 0;
    for (column c = strip; c.lane < c.width; c.row += VEC, c.lane += VEC)
        with_isa(softmax_column)(tile, step, c, keys, s->bias, &s->block, s->scores + c.lane, &w);
    accumulate(tile, step, strip, keys, &w, ahead);
}

static void with_isa(pack_queries)(const ba_tile *tile, const ba_rows *q, void *packed) {
    for (int row = 0; row < tile->rows; row += VEC) {
        pack_query_column(tile, q, column_at(tile, row), packed);
        round_queries(tile, packed, column_at(tile, row));
    }
}

const ba_kernel table_for_isa(ba_prefill) = {
    .block_keys = BLOCK_KEYS,
    .row_multiple = VEC,
    .strip_rows = STRIP_ROWS,
    .tile_rows = 512,
    .long_split_keys = 1024, /* more would unbalance a short prompt on many threads */
    .scratch_bytes = with_isa(scratch_bytes),
    .pack_queries = with_isa(pack_queries),
    .step = with_isa(prefill_step),
    .merge = with_isa(merge_strips),
    .store = with_isa(store_strips),
};
