/* The tile layer on CUDA: all that the kernels know of lanes and fragments.
 *
 * A warp multiplies 16 x 16 tiles. Each lane holds ELEMENTS of a tile of sums, on SLOTS of its
 * rows, and shares each row with ROW_LANES - 1 others. Elements 2n and 2n + 1 lie side by side. */
#ifndef BA_GPU_TILE_H
#define BA_GPU_TILE_H

#include <instructions.h> /* by the include path, so that an emulator can stand in */

namespace ba {

constexpr int LANES = 32, ELEMENTS = 8, SLOTS = 2, ROW_LANES = 4;

GPU_FN int lane_index() { return thread_index() % LANES; }
GPU_FN int warp_index() { return thread_index() / LANES; }

struct sums {
    float x[ELEMENTS];
};

struct operand {
    uint32_t pairs[ELEMENTS / 2];
};

GPU_FN constexpr int slot_of(int element) { return element % 4 / 2; }
GPU_FN int row_of(int slot) { return lane_index() / ROW_LANES + 8 * slot; }
GPU_FN int place_in_row() { return lane_index() % ROW_LANES; }
GPU_FN int column_of(int element) { return element / 4 * 8 + 2 * place_in_row() + element % 2; }

/* Joins a word across the lanes of a row, or of the warp. Every lane gets the same result. */
template <class Join> GPU_FN uint32_t across_row(uint32_t x, Join join) {
    x = join(x, shuffle_xor(x, 1));
    return join(x, shuffle_xor(x, 2));
}

template <class Join> GPU_FN uint32_t across_warp(uint32_t x, Join join) {
    UNROLL
    for (int lanes = 1; lanes < LANES; lanes *= 2)
        x = join(x, shuffle_xor(x, lanes));
    return x;
}

/* Rows of WIDTH 16-bit numbers in shared memory. The 16-byte chunks of each row are permuted, so
 * that a column of them meets no bank twice. */
template <int WIDTH> struct panel {
    static_assert(WIDTH % 64 == 0, "the permutation needs whole runs of 8 chunks");
    char *at;
    GPU_FN char *chunk(int row, int n) const {
        return at + (row * WIDTH * 2 + (n ^ (row & 7)) * 16);
    }
};

/* Each takes the tile whose corner is (row, column). In the first two, the sum runs along the
 * panel's rows; in the last, down its columns. */
template <int WIDTH> GPU_FN operand load_left(panel<WIDTH> from, int row, int column) {
    operand a;
    ldmatrix_x4<false>(a.pairs,
                       from.chunk(row + lane_index() % 16, column / 8 + lane_index() / 16));
    return a;
}

template <int WIDTH> GPU_FN operand load_right(panel<WIDTH> from, int row, int column) {
    const int lane = lane_index();
    operand b;
    ldmatrix_x4<false>(b.pairs,
                       from.chunk(row + lane % 8 + lane / 16 * 8, column / 8 + lane / 8 % 2));
    return b;
}

template <int WIDTH> GPU_FN operand load_right_down(panel<WIDTH> from, int row, int column) {
    operand b;
    ldmatrix_x4<true>(b.pairs, from.chunk(row + lane_index() % 16, column / 8 + lane_index() / 16));
    return b;
}

/* Sums become the left operand of the next product without leaving their lanes. */
template <int32_t T> GPU_FN operand as_left(const sums &c) {
    operand a;
    UNROLL
    for (int n = 0; n < ELEMENTS / 2; n++)
        a.pairs[n] = round_pair<T>(c.x[2 * n], c.x[2 * n + 1]);
    return a;
}

template <int32_t T> GPU_FN void multiply_add(sums &c, const operand &left, const operand &right) {
    mma_m16n8k16<T>(c.x, left.pairs, right.pairs);
    mma_m16n8k16<T>(c.x + 4, left.pairs, right.pairs + 2);
}

} // namespace ba

#endif
