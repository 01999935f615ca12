/* The two kinds of product. Their results are runs of tiles: a lane's n-th number of one is
 * element n % ELEMENTS of tile n / ELEMENTS. */
#ifndef BA_GPU_PRODUCTS_H
#define BA_GPU_PRODUCTS_H

#include "gpu/kernels/loading.h"

/* For a kernel that keeps the sums of so many channels. Up to 128 leave room for a second block. */
#define TILE_KERNEL(channels) GPU_KERNEL_WITH(THREADS, (channels) <= 128 ? 2 : 1)

namespace ba {

/* c[m][n] = the dot products of the warp's resident rows with the panel's rows. */
template <int32_t T, int M, int N, int WIDTH>
GPU_FN void dot_rows(sums (&c)[M][N], const resident<M, WIDTH> &left, panel<WIDTH> right,
                     int channels) {
    UNROLL
    for (int n = 0; n < M * N; n++)
        c[n / N][n % N] = {};
    /* Up to 128 channels go without a branch, so that loads can run ahead of the products. */
    constexpr int RUN = WIDTH <= 128 || RESIDENT_IN_REGISTERS ? WIDTH : 64;
    ROLLED
    for (int first = 0; first < (WIDTH == RUN ? RUN : channels); first += RUN) {
        UNROLL
        for (int e = 0; e < RUN; e += DEPTH) {
            chunk a[M];
            UNROLL
            for (int m = 0; m < M; m++)
                a[m] = left.operand(m, first + e);
            UNROLL
            for (int n = 0; n < N; n++) {
                const chunk b = load_right(right, 16 * n, first + e);
                UNROLL
                for (int m = 0; m < M; m++)
                    add_dots<T>(c[m][n], a[m], b);
            }
        }
    }
}

/* Adds the panel's rows, from channel `first` on, times the weights, which stay in their lanes. */
template <int32_t T, int M, int N, int COLUMNS, int WIDTH>
GPU_FN void add_weighted(sums (&c)[M][COLUMNS], const sums (&weights)[M][N], panel<WIDTH> rows,
                         int first = 0) {
    UNROLL
    for (int n = 0; n < N; n++) {
        alignas(8) uint32_t rounded[M][ELEMENTS / 2];
        UNROLL
        for (int i = 0; i < M * ELEMENTS; i += 2) {
            const float *x = weights[i / ELEMENTS][n].x + i % ELEMENTS;
            rounded[i / ELEMENTS][i % ELEMENTS / 2] = round_pair<T>(x[0], x[1]);
        }
        UNROLL
        for (int e = 0; e < 16 * COLUMNS; e += SPAN) {
            const strip b = load_strip(rows, 16 * n, first + e);
            UNROLL
            for (int m = 0; m < M; m++)
                add_strip<T>(c[m] + e / 16, rounded[m], b);
        }
    }
}

/* Calls visit(sum, n) for this lane's numbers on one of its rows. */
template <class Sums, int N, class Visit> GPU_FN void for_row(Sums (&c)[N], int slot, Visit visit) {
    UNROLL
    for (int n = 0; n < N * ELEMENTS; n++)
        if (slot_of(n % ELEMENTS) == slot) visit(c[n / ELEMENTS].x[n % ELEMENTS], n);
}

/* Calls visit(dot product, column). */
template <int N, class Visit> GPU_FN void for_columns(sums (&c)[N], int slot, Visit visit) {
    const int place = afresh(place_in_row());
    for_row(c, slot, [&](float &x, int n) { visit(x, column_of(n, place)); });
}

/* Calls visit(weighted sum, n, channel) for the channels first..last. */
template <int N, class Visit>
GPU_FN void for_channels(const sums (&c)[N], int slot, int first, int last, Visit visit) {
    for_row(c, slot, [&](float x, int n) {
        const int e = first + channel_of(n, place_in_row());
        if (e < last) visit(x, n, e);
    });
}

template <int N> GPU_FN void scale_row(sums (&c)[N], int slot, float factor) {
    for_row(c, slot, [&](float &x, int) { x *= factor; });
}

/* Writes this lane's share of a row of weighted sums, times a factor, as the channels first..last.
 * Adding 0 clears the sign of a zero. */
template <int32_t T, int N>
GPU_FN void store_row(const sums (&c)[N], int slot, float factor, const ba_view &t, char *row,
                      int first, int last) {
    const int64_t step = t.stride[3];
    const auto scaled = [&](int n) { return fmaf(c[n / ELEMENTS].x[n % ELEMENTS], factor, 0); };
    if (t.dtype == T && step == 2 && !(((uintptr_t)row & 3) | (last & 1)))
        for_channels(c, slot, first, last, [&](float, int n, int e) {
            if (channel_of(n, 0) % 2 == 0)
                *(uint32_t *)(row + 2 * e) = round_pair<T>(scaled(n), scaled(n + NEXT_CHANNEL));
        });
    else
        for_channels(c, slot, first, last,
                     [&](float, int n, int e) { store_float(row + e * step, t.dtype, scaled(n)); });
}

} // namespace ba

#endif
