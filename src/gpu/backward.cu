/* Plans the backward pass's launches. */
#include "gpu/kernels/generic_backward.h"
#include "gpu/kernels/key_gradients.h"
#include "gpu/kernels/query_gradients.h"
#include "gpu/queue.h"

namespace ba {

static bool wants_keys(const job &j) { return j.g.d_k.dtype || j.g.d_v.dtype; }

template <int32_t T, int WIDTH> static void launch_width(queue &device, job j) {
    using rows = query_shape<WIDTH>;
    using keys = key_shape<WIDTH>;
    const ba_problem &p = j.p;
    j.tiles = count_tiles(p, p.queries, p.group, rows::ROWS);
    device.launch(query_gradients<T, WIDTH>, p.kv_heads * j.tiles, THREADS,
                  sizeof(typename rows::memory), j);
    if (!wants_keys(j)) return;
    j.tiles = count_tiles(p, p.cache.slots, 1, keys::KEYS);
    device.launch(key_gradients<T, WIDTH>, p.kv_heads * j.tiles * keys::SLICES, THREADS,
                  sizeof(typename keys::memory), j);
}

template <int32_t T> static void launch_tiles(queue &device, const job &j, int64_t width) {
    if (width <= 64) return launch_width<T, 64>(device, j);
    return width <= 128 ? launch_width<T, 128>(device, j) : launch_width<T, 256>(device, j);
}

static void launch_generic(queue &device, const job &j) {
    const ba_problem &p = j.p;
    device.launch(query_gradients_generic, count_tiles(p, p.queries, p.heads, WARPS), THREADS,
                  WARPS * sizeof(weighted_sums), j);
    if (wants_keys(j))
        device.launch(key_gradients_generic, count_tiles(p, p.cache.slots, p.kv_heads, WARPS),
                      THREADS, 2 * WARPS * sizeof(weighted_sums), j);
}

static void backward(queue &device, const job &j) {
    const ba_problem &p = j.p;
    const int64_t width = ba_max(p.dim, p.v_dim);
    if (!is_16_bit(p.compute) || width > 256 || !device.has_tiles(mask_gradients))
        launch_generic(device, j);
    else if (p.compute == BANDATTN_F16)
        launch_tiles<BANDATTN_F16>(device, j, width);
    else
        launch_tiles<BANDATTN_BF16>(device, j, width);
    if (j.g.d_sinks.dtype)
        device.launch(sum_sink_gradients, p.heads, THREADS, THREADS * sizeof(double), j);
    device.launch(mask_gradients, ba_ceil_div(ba_mask_rows(&p, &j.g) * p.mask_keys, THREADS),
                  THREADS, 0, j);
}

} // namespace ba

size_t ba_gpu_backward_workspace(const ba_problem *p) {
    const int64_t rows = (p->packed_queries ? 1 : p->batch) * p->heads * p->queries.size;
    return sizeof(ba::row_terms) * (size_t)rows + ba::WORKSPACE_ALIGNMENT;
}

bandattn_status ba_gpu_backward(const ba_device *device, const ba_problem *p, const ba_gradients *g,
                                void *workspace, bandattn_error *error) {
    ba::queue queue(device, error);
    ba::job j = ba::job_of(*p);
    j.g = *g;
    j.d_out_loading = ba::loading_of(g->d_out, p->v_dim, p->compute);
    j.terms =
        (ba::row_terms *)ba::aligned(queue.workspace(workspace, ba_gpu_backward_workspace(p)));
    ba::backward(queue, j);
    return queue.finish();
}
