/* The kernels and launches of append, dequantize, rotary and merge. Unless it says otherwise, a
 * thread block takes one token, with all its heads. */
#include <stdio.h>

#include "gpu/kernels/sequence.h"
#include "gpu/launcher.h"

namespace ba {

/* A thread block's token: its sequence, its index on the token axis, and its position, which is -1
 * if it has none. */
struct new_token {
    int64_t b, index, position;
};

GPU_FN new_token find_token(const ba_new_tokens &added) {
    const ba_tokens &tokens = added.tokens;
    new_token t = {thread_block_index() / tokens.size, thread_block_index() % tokens.size, -1};
    if (tokens.starts.dtype)
        t.b = find_last(added.batch + 1,
                        [&](int64_t b) { return ba_index_at(&tokens.starts, b, 0, 0) <= t.index; });
    if (t.b == added.batch) return t;
    const int64_t at = ba_clamp(ba_per_seq_at(&added.at, t.b, 0), -BA_UNBOUNDED, BA_UNBOUNDED);
    t.position = ba_max(at + t.index - ba_clamp(ba_tokens_of(&tokens, t.b).lo, 0, t.index), -1);
    return t;
}

/* A warp encodes one row of an int8 or fp8 cache, and first finds its scale if that is asked for.
 */
GPU_FN void quantize_row(const ba_append &p, int n, const char *x, cache_index index,
                         int64_t head) {
    const ba_view &from = p.from[n], &to = p.to[n], &scale = p.scale[n];
    char *scale_at = kv_address(scale, index, head);
    if (p.computes_scale[n]) {
        const auto larger = [](uint32_t a, uint32_t b) { return a > b ? a : b; };
        uint32_t largest = 0;
        for (int e = lane_index(); e < p.dim[n]; e += LANES)
            largest = larger(largest, ba_magnitude_bits(load_channel(from, x, e)));
        const float computed =
            ba_row_scale(to.dtype, scale.dtype, ba_float_of_bits(reduce_warp(largest, larger)));
        if (!lane_index()) store_float(scale_at, scale.dtype, computed);
        warp_barrier();
    }
    for (int e = lane_index(); e < p.dim[n]; e += LANES) {
        const float code = ba_unscaled(load_channel(from, x, e), load_channel(scale, scale_at, e));
        ba_store_channels(to.dtype, kv_address(to, index, head) + e * to.stride[3], 0, 1, &code);
    }
}

/* A token that has no slot or no page is dropped, and overwrites nothing. */
static GPU_KERNEL(THREADS) void append_kv(GPU_ARGUMENT(ba_append) p) {
    const new_token t = find_token(p.added);
    const ba_cache &cache = p.cache;
    if (t.position < 0 || !cache.slots.size ||
        t.position > (cache.ring ? BA_MAX_POSITION : cache.slots.size - 1))
        return;
    cache_index index = {t.b, t.position % cache.slots.size};
    if (cache.table.dtype) {
        index = {ba_index_at(&cache.table, t.b, index.inner / cache.page_size, 0),
                 index.inner % cache.page_size};
        if (index.outer < 0 || index.outer >= cache.pages) return;
    }
    for (int n = 0; n < p.tensors; n++) {
        const ba_view &from = p.from[n], &to = p.to[n];
        if (p.scale[n].dtype) {
            for (int64_t head = warp_index(); head < p.added.heads; head += WARPS)
                quantize_row(p, n, ba_at(&from, t.b, t.index, head, 0), index, head);
            continue;
        }
        for (int64_t at = thread_index(); at < p.added.heads * p.dim[n]; at += THREADS) {
            const int64_t head = at / p.dim[n], e = at % p.dim[n];
            const char *x = ba_at(&from, t.b, t.index, head, e);
            char *y = ba_at(&to, index.outer, index.inner, head, e);
            if (from.dtype == to.dtype && is_16_bit(to.dtype))
                *(uint16_t *)y = *(const uint16_t *)x;
            else
                store_float(y, to.dtype, load_float(x, from.dtype));
        }
    }
}

/* A warp takes one row. */
static GPU_KERNEL(THREADS) void dequantize_rows(GPU_ARGUMENT(ba_dequantize) p) {
    const int64_t n = thread_block_index() * WARPS + warp_index();
    if (n >= ba_dequantize_rows(&p)) return;
    const scaled_row row = {ba_dequantize_row(&p, &p.cache, n),
                            p.scale.dtype ? ba_dequantize_row(&p, &p.scale, n) : nullptr};
    char *out = ba_dequantize_row(&p, &p.out, n);
    for (int e = lane_index(); e < p.dim; e += LANES)
        store_float(out + e * p.out.stride[3], p.out.dtype, load_channel(p.cache, p.scale, row, e));
}

/* A thread rotates one pair, or copies one of the channels after the pairs. A token whose position
 * is outside the cos and sin tables is copied unchanged. */
static GPU_KERNEL(THREADS) void apply_rotary(GPU_ARGUMENT(ba_rotary) p) {
    const new_token t = find_token(p.added);
    const int pairs = t.position >= 0 && t.position < p.positions ? p.pairs : 0,
              count = p.dim - pairs;
    for (int64_t at = thread_index(); at < p.added.heads * count; at += THREADS) {
        const int m = (int)(at % count);
        const char *x = ba_at(&p.x, t.b, t.index, at / count, 0);
        char *out = ba_at(&p.out, t.b, t.index, at / count, 0);
        const auto store = [&](int e, float y) {
            store_float(out + e * p.out.stride[3], p.out.dtype, y);
        };
        if (m >= pairs) {
            store(m + pairs, load_channel(p.x, x, m + pairs));
            continue;
        }
        const int e0 = p.interleaved ? 2 * m : m, e1 = e0 + (p.interleaved ? 1 : pairs);
        const float a = load_channel(p.x, x, e0), b = load_channel(p.x, x, e1);
        const float cos = load_float(ba_at(&p.cos, t.position, m, 0, 0), p.cos.dtype);
        const float sin = load_float(ba_at(&p.sin, t.position, m, 0, 0), p.sin.dtype);
        store(e0, a * cos - b * sin);
        store(e1, a * sin + b * cos);
    }
}

/* The views of the partials are passed in the kernel's argument, whose size the runtime limits. A
 * second instantiation keeps the argument small in the usual case of few partials. */
constexpr int FEW_PARTIALS = 8, MAX_PARTIALS = ARGUMENT_BYTES > 4096 ? 256 : 32;

template <int PARTIALS> struct merge_params {
    ba_merge p;
    ba_view outs[PARTIALS], lses[PARTIALS];
};

/* Merges outputs over disjoint keys, each weighted by exp(its LSE). A warp takes one head. */
template <int PARTIALS>
GPU_KERNEL(THREADS)
void merge_partials(GPU_ARGUMENT(merge_params<PARTIALS>) argument) {
    const merge_params<PARTIALS> &params = argument_in_place(argument);
    const ba_merge &p = params.p;
    const int64_t b = thread_block_index() / p.tokens, token = thread_block_index() % p.tokens;
    for (int64_t head = warp_index(); head < p.heads; head += WARPS) {
        const auto lse_of = [&](int n) {
            return load_lse(ba_at(&params.lses[n], b, head, token, 0), params.lses[n].dtype);
        };
        const double sink = ba_sink_logit(&p.sinks, head);
        double max_lse = sink;
        for (int n = 0; n < p.count; n++)
            max_lse = fmax(max_lse, lse_of(n));
        const auto weight = [&](double lse) {
            return lse == -INFINITY ? 0 : expf((float)(lse - max_lse));
        };
        float z = weight(sink);
        for (int n = 0; n < p.count; n++)
            z += weight(lse_of(n));
        for (int e = lane_index(); e < p.dim; e += LANES) {
            float acc = 0;
            for (int n = 0; n < p.count; n++)
                if (lse_of(n) != -INFINITY)
                    acc = fmaf(
                        weight(lse_of(n)),
                        load_float(ba_at(&params.outs[n], b, token, head, e), params.outs[n].dtype),
                        acc);
            store_float(ba_at(&p.out, b, token, head, e), p.out.dtype, z == 0 ? 0 : acc / z);
        }
        if (p.lse.dtype && !lane_index())
            store_lse(ba_at(&p.lse, b, head, token, 0), p.lse.dtype, max_lse + log((double)z));
    }
}

template <int PARTIALS> static void launch_merge(launcher &gpu, const ba_merge &p) {
    merge_params<PARTIALS> params = {p, {}, {}};
    for (int n = 0; n < p.count; n++) {
        params.outs[n] = ba_view_of(&p.outs[n], 4);
        params.lses[n] = ba_view_of(&p.lses[n], 3);
    }
    gpu.launch(merge_partials<PARTIALS>, p.batch * p.tokens, THREADS, 0, params);
}

} // namespace ba

bandattn_status ba_gpu_append(const ba_device *device, const ba_append *p, bandattn_error *error) {
    ba::launcher gpu(device, error);
    gpu.launch(ba::append_kv, ba_token_count(&p->added), ba::THREADS, 0, *p);
    return gpu.finish();
}

bandattn_status ba_gpu_dequantize(const ba_device *device, const ba_dequantize *p,
                                  bandattn_error *error) {
    ba::launcher gpu(device, error);
    gpu.launch(ba::dequantize_rows, ba_ceil_div(ba_dequantize_rows(p), ba::WARPS), ba::THREADS, 0,
               *p);
    return gpu.finish();
}

bandattn_status ba_gpu_rotary(const ba_device *device, const ba_rotary *p, bandattn_error *error) {
    ba::launcher gpu(device, error);
    gpu.launch(ba::apply_rotary, ba_token_count(&p->added), ba::THREADS, 0, *p);
    return gpu.finish();
}

bandattn_status ba_gpu_merge(const ba_device *device, const ba_merge *p, bandattn_error *error) {
    if (p->count > ba::MAX_PARTIALS) {
        if (error)
            (void)snprintf(error->message, sizeof error->message,
                           "count is %d: a GPU merges at most %d parts at once, so merge in rounds",
                           (int)p->count, ba::MAX_PARTIALS);
        return BANDATTN_UNSUPPORTED;
    }
    ba::launcher gpu(device, error);
    (p->count <= ba::FEW_PARTIALS ? ba::launch_merge<ba::FEW_PARTIALS>
                                  : ba::launch_merge<ba::MAX_PARTIALS>)(gpu, *p);
    return gpu.finish();
}
