/* The forward pass's launches: prefill, split-KV decode, or the generic kernel. They are planned
 * from tensor shapes alone, because the sequence lengths may be in device memory. */
#include "gpu/kernels/decode_f32.h"
#include "gpu/kernels/forward.h"
#include "gpu/kernels/generic_forward.h"
#include "gpu/launcher.h"

namespace ba {

/* The largest head size of the MMA kernel, which is that of MLA. */
constexpr int MAX_WIDTH = 576;

static bool fits_mma(const ba_problem &p) {
    return is_16_bit(p.compute) && p.dim <= MAX_WIDTH && p.v_dim <= MAX_WIDTH;
}

static bool fits_decode_f32(const ba_problem &p) {
    return p.compute == BANDATTN_F32 && is_16_bit(p.k.dtype) && p.v.dtype == p.k.dtype &&
           ba_max(p.dim, p.v_dim) <= decode_f32_traits::WIDTH;
}

/* An upper bound on a sequence's splits. Each of the band's two parts may begin and end inside a
 * block of up to 64 keys, which adds up to four blocks. */
static int max_splits(const ba_problem &p) {
    return (int)ba_min(MAX_SPLITS, ba_ceil_div(p.cache.slots.size + 4 * 64, MIN_SPLIT_KEYS));
}

static int64_t max_decode_rows(const ba_problem &p) {
    return ba_min(p.queries.size * p.group, ba_max(p.group, DECODE_ROWS));
}

/* Whether decode runs on the FEW_ROWS instantiation, where each warp leaves its own partial. */
static bool warps_share_rows(const ba_problem &p) {
    return is_16_bit(p.compute) && p.group <= DECODE_ROWS && ba_max(p.dim, p.v_dim) <= 128;
}

static int64_t count_tiles(const kernel_params &params, int tile_size) {
    const ba_problem &p = params.p;
    return params.splits ? p.batch * params.splits * ba_ceil_div(params.split_rows, tile_size)
                         : count_tiles(p, p.queries, p.group, tile_size);
}

template <class T, int WIDTH, variant VARIANT>
static void launch_variant(launcher &gpu, kernel_params params) {
    using traits = forward_traits<WIDTH, VARIANT>;
    params.slices = (int)ba_ceil_div(params.p.v_dim, traits::SLICE);
    params.tiles = count_tiles(params, traits::ROWS);
    gpu.launch(attention_forward<T, WIDTH, VARIANT>,
               params.p.kv_heads * params.tiles * params.slices, THREADS,
               sizeof(typename traits::memory), params);
}

template <class T, int WIDTH> static void launch_width(launcher &gpu, const kernel_params &params) {
    const ba_problem &p = params.p;
    if constexpr (WIDTH <= 128) {
        if (params.splits && warps_share_rows(p))
            return launch_variant<T, WIDTH, FEW_ROWS>(gpu, params);
        if (!params.splits && is_plain(params) &&
            p.queries.size * p.group >= forward_traits<WIDTH, PLAIN>::ROWS)
            return launch_variant<T, WIDTH, PLAIN>(gpu, params);
    }
    launch_variant<T, WIDTH, GENERAL>(gpu, params);
}

template <class T> static void launch_mma(launcher &gpu, const kernel_params &params) {
    const int64_t width = ba_max(params.p.dim, params.p.v_dim);
    if (width <= 128)
        return width <= 64 ? launch_width<T, 64>(gpu, params) : launch_width<T, 128>(gpu, params);
    return width <= 256 ? launch_width<T, 256>(gpu, params)
                        : launch_width<T, MAX_WIDTH>(gpu, params);
}

static void launch_generic(launcher &gpu, const kernel_params &params) {
    const ba_problem &p = params.p;
    gpu.launch(attention_forward_generic, count_tiles(p, p.queries, p.heads, WARPS), THREADS,
               WARPS * sizeof(warp_accumulator), params);
}

/* Prefill in f32 runs on the generic kernel. */
template <class T> static void launch_f32(launcher &gpu, const kernel_params &given) {
    kernel_params params = given;
    params.leaves_decode = true;
    if (!params.splits) return launch_generic(gpu, params);
    params.k_load = choose_load_method(params.p.k, params.p.dim, T::DTYPE);
    params.v_load = choose_load_method(params.p.v, params.p.v_dim, T::DTYPE);
    params.tiles = count_tiles(params, decode_f32_traits::ROWS);
    gpu.launch(attention_decode_f32<T>, params.p.kv_heads * params.tiles, THREADS,
               sizeof(decode_f32_traits::memory), params);
}

static void launch_prefill_and_decode(launcher &gpu, kernel_params params, void *workspace,
                                      void (*launch)(launcher &, const kernel_params &)) {
    const ba_problem &p = params.p;
    /* If sequences have their own query lengths, both prefill and decode are launched, and each
     * skips the sequences that belong to the other. */
    const bool lengths_known = !p.packed_queries && !p.q_len.given,
               decode = is_decode(p, p.queries.size);
    if (!lengths_known || !decode) launch(gpu, params);
    if (lengths_known ? !decode : p.invariant) return;
    params.splits = max_splits(p);
    params.split_partials = warps_share_rows(p) ? WARPS : 1;
    params.split_rows = max_decode_rows(p);
    params.partials =
        (float *)align_workspace(gpu.workspace(workspace, ba_gpu_forward_workspace(&p)));
    launch(gpu, params);
    gpu.launch(merge_splits, p.batch * p.kv_heads * params.split_rows, THREADS, 0, params);
}

static void forward(launcher &gpu, const kernel_params &params, void *workspace) {
    const ba_problem &p = params.p;
    if (p.dropout.on) gpu.refuse_capture();
    if (!(fits_mma(p) || fits_decode_f32(p)) || !gpu.has_mma(attention_forward_generic))
        return launch_generic(gpu, params);
    const bool in_f16 = (fits_mma(p) ? p.compute : p.k.dtype) == BANDATTN_F16;
    launch_prefill_and_decode(gpu, params, workspace,
                              fits_mma(p) ? (in_f16 ? launch_mma<f16> : launch_mma<bf16>)
                                          : (in_f16 ? launch_f32<f16> : launch_f32<bf16>));
    if (needs_redo(p)) launch_generic(gpu, for_redo(params));
}

} // namespace ba

size_t ba_gpu_forward_workspace(const ba_problem *p) {
    const int64_t rows = ba_size_product(p->batch * p->kv_heads, ba::max_decode_rows(*p));
    const int64_t partials =
        (int64_t)ba::max_splits(*p) * (ba::warps_share_rows(*p) ? ba::WARPS : 1);
    const int64_t row_bytes = (int64_t)sizeof(float) * partials * (p->v_dim + 2);
    /* The cache's type is not known yet, so f32 gets room wherever its decode kernel might run. */
    const bool splits =
        ba::fits_mma(*p) || ba_max(p->dim, p->v_dim) <= ba::decode_f32_traits::WIDTH;
    return (size_t)ba_size_product(rows, splits ? row_bytes : 0) + ba::WORKSPACE_ALIGNMENT;
}

bandattn_status ba_gpu_forward(const ba_device *device, const ba_problem *p, void *workspace,
                               bandattn_error *error) {
    if (const bandattn_status status = ba::check_compute(*p, error)) return status;
    ba::launcher gpu(device, error);
    ba::forward(gpu, ba::make_params(*p), workspace);
    return gpu.finish();
}

bandattn_status ba_gpu_check(const ba_device *device, bandattn_error *error) {
    return ba::launcher(device, error).finish();
}

int32_t ba_gpu_kind(void) { return ba::DEVICE; }
