/* The tile layer on CDNA. See docs/gpu.md for what a layer provides.
 *
 * In an MFMA, lane 16 g + i gives four numbers of A's row i and of B's column i, and gets rows 4 g
 * to 4 g + 3 of the result's column i. Every product is taken transposed, with the tile's rows as
 * B's columns. A lane then holds one row, and sums are already laid out as the next product's B. */
#ifndef BA_GPU_TILE_H
#define BA_GPU_TILE_H

#include <instructions.h> /* by the include path, so that an emulator can stand in */

namespace ba {

constexpr int LANES = 64, ELEMENTS = 4, SLOTS = 1, ROW_LANES = 4;
constexpr int DEPTH = 32, SPAN = 64, NEXT_CHANNEL = 4;

/* A compute unit has 512 KiB of registers, but only 64 KiB of LDS for all its blocks. */
constexpr bool RESIDENT_IN_REGISTERS = true;
constexpr int SHARED_BYTES = 64 << 10, PANEL_BYTES = 8 << 10;

GPU_FN int lane_index() { return thread_index() % LANES; }
GPU_FN int warp_index() { return uniform(thread_index() / LANES); }

struct alignas(16) sums {
    float x[ELEMENTS];
};

GPU_FN constexpr int slot_of(int /*element*/) { return 0; }
GPU_FN int row_of(int /*slot*/) { return lane_index() % 16; }
GPU_FN int place_in_row() { return lane_index() / 16; }
GPU_FN constexpr int column_of(int n, int place) { return n / 4 * 16 + 4 * place + n % 4; }
GPU_FN constexpr int channel_of(int n, int place) {
    return n / 16 * 64 + 16 * place + n % 4 * 4 + n % 16 / 4;
}

template <class Join> GPU_FN uint32_t across_row(uint32_t x, Join join) {
    x = join(x, shuffle_xor(x, 16));
    return join(x, shuffle_xor(x, 32));
}

/* ---- Copies go through registers, so that they are in flight during the products ---- */

struct transfer {
    chunk held;
    GPU_FN void start(char * /*to*/, const char *from, bool there) {
        held = {};
        if (there) held = load_global(from);
    }
    GPU_FN void land(char *to) const { *(chunk *)to = held; }
};

GPU_FN void wait_for_copies() {}

/* ---- Dot products. Terms may come in any order, so one 16-byte load serves two MFMAs ---- */

template <int WIDTH> GPU_FN chunk load_right(panel<WIDTH> rows, int row, int channel) {
    return *(const chunk *)rows.from(row, channel / 64 * 64)
                .at(row_of(0), channel % 64 / 8 + place_in_row());
}

template <int32_t T> GPU_FN void add_dots(sums &c, const chunk &left, const chunk &right) {
    mfma_16x16x16<T>(c.x, right.pairs, left.pairs);
    mfma_16x16x16<T>(c.x, right.pairs + 2, left.pairs + 2);
}

/* ---- Weighted sums. LDS has no transposing load, so a lane transposes 4 x 4 numbers itself.
 * Of the four MFMAs that they feed, number t then works on the channels 4 i + t. ---- */

struct alignas(8) strip {
    uint32_t pairs[4][2];
};

template <int WIDTH> GPU_FN strip load_strip(panel<WIDTH> rows, int row, int channel) {
    struct alignas(8) quartet {
        uint32_t pairs[2];
    } own[4];
    const int i = row_of(0);
    UNROLL
    for (int k = 0; k < 4; k++)
        own[k] =
            ((const quartet *)rows.from(row, channel).at(4 * place_in_row() + k, i / 2))[i % 2];
    strip s;
    UNROLL
    for (int n = 0; n < 8; n++) {
        const int t = n / 2, k = n % 2 * 2;
        s.pairs[t][k / 2] =
            permute(own[k + 1].pairs[t / 2], own[k].pairs[t / 2], t % 2 ? 0x07060302 : 0x05040100);
    }
    return s;
}

template <int32_t T> GPU_FN void add_strip(sums *c, const uint32_t *weights, const strip &rows) {
    UNROLL
    for (int t = 0; t < 4; t++)
        mfma_16x16x16<T>(c[t].x, rows.pairs[t], weights);
}

} // namespace ba

#endif
