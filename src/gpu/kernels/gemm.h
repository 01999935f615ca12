/* The two matrix products of attention, on one warp, and access to their results by row.
 *
 * gemm_nt is A B^T, as in Q K^T, and gemm_nn is A B, as in P V. A result is an array of 16 x 16
 * fragments: a lane's n-th element is x[n % ACC_ELEMENTS] of fragment n / ACC_ELEMENTS. */
#ifndef BA_GPU_GEMM_H
#define BA_GPU_GEMM_H

#include "gpu/kernels/load.h"

/* Declares a kernel whose accumulators have this many channels. With up to 128, registers are
 * limited so that two thread blocks fit on an SM. */
#define MMA_KERNEL(channels) GPU_KERNEL_WITH_OCCUPANCY(THREADS, (channels) <= 128 ? 2 : 1)

namespace ba {

/* acc = left right^T: the dot products of the warp's resident rows with the panel's rows. */
template <class T, int M, int N, int WIDTH, int ROW_WARPS>
GPU_FN void gemm_nt(acc_fragment (&acc)[M][N], const resident_operand<M, WIDTH, ROW_WARPS> &left,
                    panel<WIDTH> right, int channels) {
    UNROLL
    for (int n = 0; n < M * N; n++)
        acc[n / N][n % N] = {};
    /* Up to 128 channels are unrolled without a branch, so that loads can run ahead of the MMAs. */
    constexpr int UNROLLED = WIDTH <= 128 || RESIDENT_IN_REGISTERS ? WIDTH : 64;
    NO_UNROLL
    for (int begin = 0; begin < (WIDTH == UNROLLED ? UNROLLED : channels); begin += UNROLLED) {
        UNROLL
        for (int e = 0; e < UNROLLED; e += NT_DEPTH) {
            vec8 a[M];
            UNROLL
            for (int m = 0; m < M; m++)
                a[m] = left.operand(m, begin + e);
            UNROLL
            for (int n = 0; n < N; n++) {
                const vec8 b = load_b_nt(right, 16 * n, begin + e);
                UNROLL
                for (int m = 0; m < M; m++)
                    mma_nt<T>(acc[m][n], a[m], b);
            }
        }
    }
}

/* acc += weights rows, over the panel's channels from `begin` on. The weights are the result of an
 * earlier gemm_nt, and are rounded to T in the registers that hold them. */
template <class T, int M, int N, int COLUMNS, int WIDTH>
GPU_FN void gemm_nn(acc_fragment (&acc)[M][COLUMNS], const acc_fragment (&weights)[M][N],
                    panel<WIDTH> rows, int begin = 0) {
    UNROLL
    for (int n = 0; n < N; n++) {
        alignas(8) uint32_t rounded[M][ACC_ELEMENTS / 2];
        UNROLL
        for (int i = 0; i < M * ACC_ELEMENTS; i += 2) {
            const float *x = weights[i / ACC_ELEMENTS][n].x + i % ACC_ELEMENTS;
            rounded[i / ACC_ELEMENTS][i % ACC_ELEMENTS / 2] = round_pair<T>(x[0], x[1]);
        }
        UNROLL
        for (int e = 0; e < 16 * COLUMNS; e += NN_WIDTH) {
            const b_fragment_nn b = load_b_nn(rows, 16 * n, begin + e);
            UNROLL
            for (int m = 0; m < M; m++)
                mma_nn<T>(acc[m] + e / 16, rounded[m], b);
        }
    }
}

template <int N> GPU_FN float element_of(const acc_fragment (&acc)[N], int n) {
    return acc[n / ACC_ELEMENTS].x[n % ACC_ELEMENTS];
}

/* Calls visit(element, n) for this lane's elements on one of its rows. */
template <class Fragment, int N, class Visit>
GPU_FN void for_each_in_row(Fragment (&acc)[N], int lane_row, Visit visit) {
    UNROLL
    for (int n = 0; n < N * ACC_ELEMENTS; n++)
        if (lane_row_of(n % ACC_ELEMENTS) == lane_row)
            visit(acc[n / ACC_ELEMENTS].x[n % ACC_ELEMENTS], n);
}

/* The same for a result of gemm_nt, as visit(element, column). */
template <int N, class Visit>
GPU_FN void for_each_column(acc_fragment (&acc)[N], int lane_row, Visit visit) {
    const int lane = optimisation_barrier(lane_in_row());
    for_each_in_row(acc, lane_row, [&](float &x, int n) { visit(x, column_of(n, lane)); });
}

/* The same for a result of gemm_nn that starts at channel `begin`, as visit(element, n, channel).
 * Channels from `end` on are skipped. */
template <int N, class Visit>
GPU_FN void for_each_channel(const acc_fragment (&acc)[N], int lane_row, int begin, int end,
                             Visit visit) {
    for_each_in_row(acc, lane_row, [&](float x, int n) {
        const int e = begin + channel_of(n, lane_in_row());
        if (e < end) visit(x, n, e);
    });
}

template <int N> GPU_FN void scale_row(acc_fragment (&acc)[N], int lane_row, float factor) {
    for_each_in_row(acc, lane_row, [&](float &x, int) { x *= factor; });
}

/* for_each_channel as visit(element, channel), in a loop, so that a long `visit` is not repeated
 * for each fragment. They move down in turn, since an index would take them out of registers. */
template <int N, class Visit>
GPU_FN void loop_over_channels(const acc_fragment (&acc)[N], int lane_row, int begin, int end,
                               Visit visit) {
    acc_fragment queue[N];
    for_each_in_row(queue, lane_row, [&](float &x, int n) { x = element_of(acc, n); });
    NO_UNROLL
    for (int first = 0; first < N * ACC_ELEMENTS; first += ACC_ELEMENTS) {
        for_each_in_row(queue, lane_row, [&](float &x, int n) {
            const int e = begin + channel_of(first + n, lane_in_row());
            if (n < ACC_ELEMENTS && e < end) visit(x, e);
            if (n < (N - 1) * ACC_ELEMENTS) x = element_of(queue, n + ACC_ELEMENTS);
        });
    }
}

/* Stores this lane's part of a row of a gemm_nn result, times a factor, to the channels
 * begin <= e < end. The FMA with 0 turns -0 into +0. Aligned rows of type T are stored in pairs. */
template <class T, int N>
GPU_FN void store_row(const acc_fragment (&acc)[N], int lane_row, float factor, const ba_view &t,
                      char *row, int begin, int end) {
    const int64_t stride = t.stride[3];
    const auto scaled = [&](float x) { return fmaf(x, factor, 0); };
    if (t.dtype == T::DTYPE && stride == 2 && !(((uintptr_t)row & 3) | (end & 1)))
        for_each_channel(acc, lane_row, begin, end, [&](float x, int n, int e) {
            if (channel_of(n, 0) % 2 == 0)
                *(uint32_t *)(row + 2 * e) =
                    round_pair<T>(scaled(x), scaled(element_of(acc, n + NEXT_CHANNEL_OFFSET)));
        });
    else
        loop_over_channels(acc, lane_row, begin, end, [&](float x, int e) {
            store_float(row + e * stride, t.dtype, scaled(x));
        });
}

} // namespace ba

#endif
