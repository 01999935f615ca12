/* Plans the forward pass's launches from sizes alone, since lengths may lie on the device. */
#include "gpu/kernels/forward.h"
#include "gpu/kernels/generic_forward.h"
#include "gpu/queue.h"

namespace ba {

constexpr int WIDEST = 576;

static bool fits_tiles(const ba_problem &p) {
    return is_16_bit(p.compute) && p.dim <= WIDEST && p.v_dim <= WIDEST;
}

/* Each part of the band may start and end within a block. */
static int most_splits(const ba_problem &p) {
    return (int)ba_min(MAX_SPLITS, ba_ceil_div(p.cache.slots.size + 4 * 64, SPLIT_KEYS));
}

static int64_t most_decoded_rows(const ba_problem &p) {
    return ba_min(p.queries.size * p.group, ba_max(p.group, DECODE_ROWS));
}

template <int32_t T, int WIDTH> static void launch_width(queue &device, job j) {
    using shape = forward_shape<WIDTH>;
    const ba_problem &p = j.p;
    j.slices = (int)ba_ceil_div(p.v_dim, shape::SLICE);
    j.tiles = j.splits ? p.batch * j.splits * ba_ceil_div(j.split_rows, shape::ROWS)
                       : count_tiles(p, p.queries, p.group, shape::ROWS);
    device.launch(attend<T, WIDTH>, p.kv_heads * j.tiles * j.slices, THREADS,
                  sizeof(typename shape::memory), j);
}

template <int32_t T> static void launch_tiles(queue &device, const job &j) {
    const int64_t width = ba_max(j.p.dim, j.p.v_dim);
    if (width <= 128)
        return width <= 64 ? launch_width<T, 64>(device, j) : launch_width<T, 128>(device, j);
    return width <= 256 ? launch_width<T, 256>(device, j) : launch_width<T, WIDEST>(device, j);
}

static void forward(queue &device, job j, void *workspace) {
    const ba_problem &p = j.p;
    if (!fits_tiles(p) || !device.has_tiles(attend_generic))
        return device.launch(attend_generic, count_tiles(p, p.queries, p.heads, WARPS), THREADS,
                             WARPS * sizeof(weighted_sums), j);

    const auto launch =
        p.compute == BANDATTN_F16 ? launch_tiles<BANDATTN_F16> : launch_tiles<BANDATTN_BF16>;
    const bool known = !p.packed_queries && !p.q_len.given, decoded = is_decoded(p, p.queries.size);
    if (!known || !decoded) launch(device, j);
    if (known ? !decoded : p.invariant) return;
    j.splits = most_splits(p);
    j.split_rows = most_decoded_rows(p);
    j.partials = (float *)aligned(device.workspace(workspace, ba_gpu_forward_workspace(&p)));
    launch(device, j);
    device.launch(join_splits, p.batch * p.kv_heads * j.split_rows, THREADS, 0, j);
}

} // namespace ba

size_t ba_gpu_forward_workspace(const ba_problem *p) {
    const int64_t rows = ba_size_product(p->batch * p->kv_heads, ba::most_decoded_rows(*p));
    const int64_t row_bytes = (int64_t)sizeof(float) * ba::most_splits(*p) * (p->v_dim + 2);
    return (size_t)ba_size_product(rows, ba::fits_tiles(*p) ? row_bytes : 0) +
           ba::WORKSPACE_ALIGNMENT;
}

bandattn_status ba_gpu_forward(const ba_device *device, const ba_problem *p, void *workspace,
                               bandattn_error *error) {
    ba::queue queue(device, error);
    ba::forward(queue, ba::job_of(*p), workspace);
    return queue.finish();
}

bandattn_status ba_gpu_check(const ba_device *device, bandattn_error *error) {
    return ba::queue(device, error).finish();
}

int32_t ba_gpu_kind(void) { return ba::DEVICE; }
