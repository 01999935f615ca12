/* Between tensors, panels in shared memory and tiles of sums. */
#ifndef BA_GPU_PANELS_H
#define BA_GPU_PANELS_H

#include "gpu/kernels/numbers.h"

namespace ba {

/* The channels first..last of a tensor's rows. */
struct source {
    const ba_view &view;
    loading how;
    int first, last;
};

template <class Element, int COUNT> struct alignas(16) chunk_of { Element x[COUNT]; };

/* The whole block starts to fill a panel, rounding to T. Past the source's channels, and for a row
 * whose address `at` gives as NULL, it gets zeros. wait_for_copies and a barrier complete it. */
template <int32_t T, int ROWS, int WIDTH, class Address>
GPU_FN void fill_panel(panel<WIDTH> to, const source &from, Address at) {
    constexpr int CHUNKS = WIDTH / 8;
    static_assert(ROWS * CHUNKS % THREADS == 0, "every thread takes as many chunks");
    if (from.how == BY_COPY) {
        UNROLL
        for (int turn = 0; turn < ROWS * CHUNKS / THREADS; turn++) {
            const int n = turn * THREADS + thread_index(), e = from.first + n % CHUNKS * 8;
            const char *row = at(n / CHUNKS);
            const bool there = row && e < from.last;
            copy_async(to.chunk(n / CHUNKS, n % CHUNKS), there ? row + 2 * e : from.view.data,
                       there);
        }
        return;
    }
    ROLLED
    for (int n = thread_index(); n < ROWS * CHUNKS; n += THREADS) {
        const char *row = at(n / CHUNKS);
        const int e = from.first + n % CHUNKS * 8, count = row ? from.last - e : 0;
        chunk_of<float, 8> wide = {};
        if (from.how == BY_F32_CHUNKS && count > 0) {
            wide = *(const chunk_of<float, 8> *)(row + 4 * e);
        } else {
            UNROLL
            for (int i = 0; i < 8; i++)
                if (i < count) wide.x[i] = channel(from.view, row, e + i);
        }
        chunk_of<uint32_t, 4> narrow;
        UNROLL
        for (int i = 0; i < 4; i++)
            narrow.x[i] = round_pair<T>(wide.x[2 * i], wide.x[2 * i + 1]);
        *(chunk_of<uint32_t, 4> *)to.chunk(n / CHUNKS, n % CHUNKS) = narrow;
    }
}

/* c[m][n] = the dot products of the left's rows from `row` on with the right's rows. */
template <int32_t T, int M, int N, int WIDTH>
GPU_FN void dot_panels(sums (&c)[M][N], panel<WIDTH> left, int row, panel<WIDTH> right,
                       int channels) {
    UNROLL
    for (int n = 0; n < M * N; n++)
        c[n / N][n % N] = {};
    /* Up to 128 channels go without a branch, so that loads can run ahead of the products. */
    constexpr int RUN = WIDTH <= 128 ? WIDTH : 64;
    ROLLED
    for (int first = 0; first < (WIDTH == RUN ? RUN : channels); first += RUN) {
        UNROLL
        for (int e = 0; e < RUN; e += 16) {
            operand a[M];
            UNROLL
            for (int m = 0; m < M; m++)
                a[m] = load_left(left, row + 16 * m, first + e);
            UNROLL
            for (int n = 0; n < N; n++) {
                const operand b = load_right(right, 16 * n, first + e);
                UNROLL
                for (int m = 0; m < M; m++)
                    multiply_add<T>(c[m][n], a[m], b);
            }
        }
    }
}

/* Adds the panel's rows, from channel `first` on, times the weights. */
template <int32_t T, int M, int N, int COLUMNS, int WIDTH>
GPU_FN void add_weighted(sums (&c)[M][COLUMNS], const sums (&weights)[M][N], panel<WIDTH> rows,
                         int first = 0) {
    UNROLL
    for (int n = 0; n < N; n++) {
        operand a[M];
        UNROLL
        for (int m = 0; m < M; m++)
            a[m] = as_left<T>(weights[m][n]);
        UNROLL
        for (int e = 0; e < COLUMNS; e++) {
            const operand b = load_right_down(rows, 16 * n, first + 16 * e);
            UNROLL
            for (int m = 0; m < M; m++)
                multiply_add<T>(c[m][e], a[m], b);
        }
    }
}

/* Calls visit(sum, column) for the elements that this lane holds of one row of a run of tiles. */
template <class Sums, int N, class Visit> GPU_FN void for_row(Sums (&c)[N], int slot, Visit visit) {
    UNROLL
    for (int n = 0; n < N * ELEMENTS; n++)
        if (slot_of(n % ELEMENTS) == slot)
            visit(c[n / ELEMENTS].x[n % ELEMENTS], n / ELEMENTS * 16 + column_of(n % ELEMENTS));
}

/* Writes this lane's share of a row, times a factor, as the channels first..last. Adding 0 clears
 * the sign of a zero. */
template <int32_t T, int N>
GPU_FN void store_row(const sums (&c)[N], int slot, float factor, char *row, int32_t dtype,
                      int64_t step, int first, int last) {
    const bool in_pairs = dtype == T && step == 2 && !(((uintptr_t)row & 3) | (last & 1));
    if (in_pairs) {
        UNROLL
        for (int n = 0; n < N * ELEMENTS; n += 2) {
            const float *x = c[n / ELEMENTS].x + n % ELEMENTS;
            const int e = first + n / ELEMENTS * 16 + column_of(n % ELEMENTS);
            if (slot_of(n % ELEMENTS) == slot && e < last)
                *(uint32_t *)(row + 2 * e) =
                    round_pair<T>(fmaf(x[0], factor, 0), fmaf(x[1], factor, 0));
        }
        return;
    }
    /* Indexing puts this copy in local memory, but keeps the rare case's code short. */
    float x[N * ELEMENTS / SLOTS];
    int columns = 0;
    for_row(c, slot, [&](float sum, int) { x[columns++] = sum; });
    ROLLED
    for (int n = 0, at = 0; n < N * ELEMENTS; n++) {
        if (slot_of(n % ELEMENTS) != slot) continue;
        const int e = first + n / ELEMENTS * 16 + column_of(n % ELEMENTS);
        if (e < last) store_float(row + e * step, dtype, fmaf(x[at], factor, 0));
        at++;
    }
}

} // namespace ba

#endif
