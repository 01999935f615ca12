/* Widens a cache to floats, with the loaders that attention uses. */
#include "cpu/rowwise/parallel_rows.h"
#include "cpu/rowwise/rowwise.h"

static void dequantize_rows(const void *problem, const ba_converter *convert, ba_range rows) {
    const ba_dequantize *p = problem;
    for (int64_t n = rows.lo; n < rows.hi; n++) {
        char *at = ba_dequantize_row(p, &p->cache, n);
        char *scale_at = p->scale.dtype ? ba_dequantize_row(p, &p->scale, n) : NULL;
        const ba_rows row = ba_cache_rows(&p->cache, &at, &p->scale, &scale_at, 0);
        float wide[BA_MAX_DIM];
        convert->dequantize(&row, 0, 1, p->dim, wide, 0);
        convert->narrow(&p->out, ba_dequantize_row(p, &p->out, n), p->dim, wide);
    }
}

void ba_cpu_dequantize(const ba_dequantize *p, ba_features allowed, const ba_threads *threads) {
    const int64_t rows = ba_dequantize_rows(p);
    ba_parallel_rows(dequantize_rows, p, rows, (double)rows * p->dim, allowed, threads);
}
