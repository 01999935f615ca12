/* The tile layer on CUDA. See docs/gpu.md for what a layer provides.
 *
 * A tile is two results of mma.m16n8k16 side by side. Lane 4 g + t holds columns 2 t and 2 t + 1 of
 * each, on rows g and g + 8, which is also the layout of the next product's left operand. */
#ifndef BA_GPU_TILE_H
#define BA_GPU_TILE_H

#include <instructions.h> /* by the include path, so that an emulator can stand in */

namespace ba {

constexpr int LANES = 32, ELEMENTS = 8, SLOTS = 2, ROW_LANES = 4;
constexpr int DEPTH = 16, SPAN = 16, NEXT_CHANNEL = 1;

/* Registers are scarce, and every GPU from sm_80 on gives a block 99 KiB. */
constexpr bool RESIDENT_IN_REGISTERS = false;
constexpr int SHARED_BYTES = 99 << 10, PANEL_BYTES = 16 << 10;

GPU_FN int lane_index() { return thread_index() % LANES; }
GPU_FN int warp_index() { return thread_index() / LANES; }

struct sums {
    float x[ELEMENTS];
};

GPU_FN constexpr int slot_of(int element) { return element % 4 / 2; }
GPU_FN int row_of(int slot) { return lane_index() / ROW_LANES + 8 * slot; }
GPU_FN int place_in_row() { return lane_index() % ROW_LANES; }
GPU_FN constexpr int column_of(int n, int place) { return n / 4 * 8 + 2 * place + n % 2; }
GPU_FN constexpr int channel_of(int n, int place) { return column_of(n, place); }

template <class Join> GPU_FN uint32_t across_row(uint32_t x, Join join) {
    x = join(x, shuffle_xor(x, 1));
    return join(x, shuffle_xor(x, 2));
}

/* ---- Copies go straight to shared memory ---- */

struct transfer {
    static GPU_FN void start(char *to, const char *from, bool there) {
        copy_async(to, from, there);
    }
    static GPU_FN void land(char * /*to*/) {}
};

/* ---- Dot products ---- */

template <int WIDTH> GPU_FN chunk load_left(panel<WIDTH> from, int row, int channel) {
    chunk a;
    ldmatrix_x4<false>(a.pairs, from.at(row + lane_index() % 16, channel / 8 + lane_index() / 16));
    return a;
}

template <int WIDTH> GPU_FN chunk load_right(panel<WIDTH> from, int row, int channel) {
    const int lane = lane_index();
    chunk b;
    ldmatrix_x4<false>(b.pairs,
                       from.at(row + lane % 8 + lane / 16 * 8, channel / 8 + lane / 8 % 2));
    return b;
}

template <int32_t T> GPU_FN void add_dots(sums &c, const chunk &left, const chunk &right) {
    mma_m16n8k16<T>(c.x, left.pairs, right.pairs);
    mma_m16n8k16<T>(c.x + 4, left.pairs, right.pairs + 2);
}

/* ---- Weighted sums ---- */

using strip = chunk;

template <int WIDTH> GPU_FN strip load_strip(panel<WIDTH> from, int row, int channel) {
    strip b;
    ldmatrix_x4<true>(b.pairs, from.at(row + lane_index() % 16, channel / 8 + lane_index() / 16));
    return b;
}

template <int32_t T> GPU_FN void add_strip(sums *c, const uint32_t *weights, const strip &rows) {
    mma_m16n8k16<T>(c->x, weights, rows.pairs);
    mma_m16n8k16<T>(c->x + 4, weights, rows.pairs + 2);
}

} // namespace ba

#endif
