#include "cpu/rowwise/parallel_rows.h"

#include "cpu/dispatch.h"
#include "runtime/float_mode.h"

enum { ELEMENTS_PER_THREAD = 1 << 16 };

typedef struct job {
    ba_rows_body body;
    const void *problem;
    const ba_converter *convert;
    int64_t items, share;
} job;

static void work(void *data, int32_t index) {
    const job *j = data;
    const ba_float_mode mode = ba_swap_float_mode(BA_KERNEL_FLOAT_MODE);
    j->body(j->problem, j->convert,
            (ba_range){index * j->share, ba_min((index + 1) * j->share, j->items)});
    ba_swap_float_mode(mode);
}

void ba_parallel_rows(ba_rows_body body, const void *problem, int64_t items, double elements,
                      ba_features allowed, const ba_threads *threads) {
    if (elements == 0) return;
    const int64_t workers =
        (int64_t)fmin(elements / (double)ELEMENTS_PER_THREAD + 1, threads->count);
    job j = {body, problem, ba_choose_kernels(allowed, BANDATTN_F32).convert, items,
             ba_ceil_div(items, workers)};
    ba_parallel_for(threads, (int32_t)ba_ceil_div(items, j.share), work, &j);
}
