/* The TensorScatter operator of opset 24. */
#include "operators/kernels.h"

typedef struct kernel {
    node_kernel base;
    int64_t axis;
    bool circular;
} kernel;

static OrtStatus *check_shapes(const kernel *k, const value *cache, const value *update,
                               const value *starts, size_t *axis) {
    const int64_t rank = (int64_t)cache->rank, given = k->axis < 0 ? k->axis + rank : k->axis;
    if (given < 1 || given >= rank)
        return invalid("axis is " I64 ": it must be one of past_cache's " I64 ", and not the batch",
                       k->axis, rank);
    *axis = (size_t)given;
    if (update->rank != cache->rank)
        return invalid("update has rank %zu, and past_cache has rank %zu", update->rank,
                       cache->rank);
    for (size_t n = 0; n < cache->rank; n++)
        if (n == *axis ? update->shape[n] > cache->shape[n] : update->shape[n] != cache->shape[n])
            return invalid("update has " I64 " on axis %zu, and past_cache has " I64
                           ": they may differ only on `axis`, where the cache must be no shorter",
                           update->shape[n], n, cache->shape[n]);
    if (starts->given && starts->bytes != (size_t)cache->shape[0] * sizeof(int64_t))
        return invalid("write_indices has %zu elements: it needs one for each of " I64 " sequences",
                       starts->bytes / sizeof(int64_t), cache->shape[0]);
    return NULL;
}

static OrtStatus *scatter(node_run *run, const void *own) {
    const kernel *k = own;
    OrtKernelContext *context = run->context;
    value cache, update, indices, present;
    size_t axis = 0;
    TRY(get_input(context, 0, &cache));
    TRY(get_input(context, 1, &update));
    TRY(get_input(context, 2, &indices));
    TRY(check_shapes(k, &cache, &update, &indices, &axis));
    const int64_t batch = cache.shape[0], slots = cache.shape[axis], tokens = update.shape[axis];
    const int64_t *starts = (const int64_t *)indices.data;
    for (int64_t b = 0; starts && b < batch; b++)
        if (starts[b] < 0 || (!k->circular && starts[b] > slots - tokens))
            return invalid("write_indices is " I64 " for sequence " I64 ": " I64
                           " tokens do not fit there in a cache of " I64,
                           starts[b], b, tokens, slots);

    /* If the caller binds the output to the input's memory, only the new tokens are written. */
    TRY(make_output(context, 0, cache.shape, cache.rank, &present));
    if (cache.bytes && present.data != cache.data) memcpy(present.data, cache.data, cache.bytes);
    if (!update.bytes) return NULL;

    /* A row is the contiguous memory from `axis` on, such as all slots of one head. */
    size_t rows_per_sequence = 1;
    for (size_t n = 1; n < axis; n++)
        rows_per_sequence *= (size_t)cache.shape[n];
    const size_t rows = rows_per_sequence * (size_t)batch;
    const size_t row_bytes = cache.bytes / rows, update_bytes = update.bytes / rows;
    const size_t token_bytes = update_bytes / (size_t)tokens;
    for (size_t n = 0; n < rows; n++) {
        const size_t at =
            starts ? (size_t)(starts[n / rows_per_sequence] % slots) * token_bytes : 0;
        const size_t before_wrap = update_bytes < row_bytes - at ? update_bytes : row_bytes - at;
        memcpy(present.data + n * row_bytes + at, update.data + n * update_bytes, before_wrap);
        memcpy(present.data + n * row_bytes, update.data + n * update_bytes + before_wrap,
               update_bytes - before_wrap);
    }
    return NULL;
}

OrtStatus *create_scatter(const OrtKernelInfo *info, node_kernel **result) {
    char mode[64] = "";
    size_t size = sizeof mode;
    TRY(ort->KernelInfoGetAttribute_string(info, "mode", mode, &size));
    const kernel k = {
        {.function = scatter}, int_attribute(info, "axis", -2), !strcmp(mode, "circular")};
    if (!k.circular && strcmp(mode, "linear") != 0)
        return invalid("mode is \"%s\": it must be \"linear\" or \"circular\"", mode);
    return copy_kernel_to_heap(&k, sizeof k, result);
}
