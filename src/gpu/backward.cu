/* The backward pass's launches: dQ first, because that kernel also writes the row statistics, then
 * dK and dV, then the gradients of the sinks and of the mask. */
#include "gpu/kernels/backward_dkdv.h"
#include "gpu/kernels/backward_dq.h"
#include "gpu/kernels/generic_backward.h"
#include "gpu/launcher.h"

namespace ba {

static bool wants_dk_or_dv(const kernel_params &params) {
    return params.g.d_k.dtype || params.g.d_v.dtype;
}

template <class T, int WIDTH, bool PLAIN>
static void launch_both(launcher &gpu, kernel_params params) {
    using dq = dq_traits<WIDTH>;
    using dkdv = dkdv_traits<WIDTH, PLAIN>;
    const ba_problem &p = params.p;
    params.tiles = count_tiles(p, p.queries, p.group, dq::ROWS);
    gpu.launch(attention_backward_dq<T, WIDTH, PLAIN>, p.kv_heads * params.tiles, THREADS,
               sizeof(typename dq::memory), params);
    if (!wants_dk_or_dv(params)) return;
    params.tiles = count_tiles(p, p.cache.slots, 1, dkdv::KEYS);
    gpu.launch(attention_backward_dkdv<T, WIDTH, PLAIN>, p.kv_heads * params.tiles * dkdv::SLICES,
               THREADS, sizeof(typename dkdv::memory), params);
}

template <class T, int WIDTH> static void launch_width(launcher &gpu, const kernel_params &params) {
    if constexpr (WIDTH <= 128)
        if (is_plain(params)) return launch_both<T, WIDTH, true>(gpu, params);
    launch_both<T, WIDTH, false>(gpu, params);
}

template <class T>
static void launch_mma(launcher &gpu, const kernel_params &params, int64_t width) {
    if (width <= 64) return launch_width<T, 64>(gpu, params);
    return width <= 128 ? launch_width<T, 128>(gpu, params) : launch_width<T, 256>(gpu, params);
}

static void launch_generic(launcher &gpu, const kernel_params &params) {
    const ba_problem &p = params.p;
    gpu.launch(attention_backward_dq_generic, count_tiles(p, p.queries, p.heads, WARPS), THREADS,
               WARPS * sizeof(warp_accumulator), params);
    if (wants_dk_or_dv(params))
        gpu.launch(attention_backward_dkdv_generic,
                   count_tiles(p, p.cache.slots, p.kv_heads, WARPS), THREADS,
                   2 * WARPS * sizeof(warp_accumulator), params);
}

static void backward(launcher &gpu, const kernel_params &params) {
    const ba_problem &p = params.p;
    if (p.dropout.on) gpu.refuse_capture();
    const int64_t width = ba_max(p.dim, p.v_dim);
    const bool uses_mma =
        is_16_bit(p.compute) && width <= 256 && gpu.has_mma(attention_backward_dmask);
    if (uses_mma && p.compute == BANDATTN_F16)
        launch_mma<f16>(gpu, params, width);
    else if (uses_mma && p.compute == BANDATTN_BF16)
        launch_mma<bf16>(gpu, params, width);
    else
        launch_generic(gpu, params);
    if (uses_mma && needs_redo(p)) launch_generic(gpu, for_redo(params));
    if (params.g.d_sinks.dtype)
        gpu.launch(attention_backward_dsinks, p.heads, THREADS, THREADS * sizeof(double), params);
    gpu.launch(attention_backward_dmask,
               ba_ceil_div(ba_mask_rows(&p, &params.g) * p.mask_keys, THREADS), THREADS, 0, params);
}

} // namespace ba

size_t ba_gpu_backward_workspace(const ba_problem *p) {
    const int64_t rows = (p->packed_queries ? 1 : p->batch) * p->heads * p->queries.size;
    return sizeof(ba::row_stats) * (size_t)rows + ba::WORKSPACE_ALIGNMENT;
}

bandattn_status ba_gpu_backward(const ba_device *device, const ba_problem *p, const ba_gradients *g,
                                void *workspace, bandattn_error *error) {
    if (const bandattn_status status = ba::check_compute(*p, error)) return status;
    ba::launcher gpu(device, error);
    ba::kernel_params params = ba::make_params(*p);
    params.g = *g;
    params.d_out_load = ba::choose_load_method(g->d_out, p->v_dim, p->compute);
    params.stats = (ba::row_stats *)ba::align_workspace(
        gpu.workspace(workspace, ba_gpu_backward_workspace(p)));
    ba::backward(gpu, params);
    return gpu.finish();
}
