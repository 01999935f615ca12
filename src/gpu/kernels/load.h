/* Loads rows of a tensor as 16-bit MMA operands: into a panel, or into registers. */
#ifndef BA_GPU_LOAD_H
#define BA_GPU_LOAD_H

#include "gpu/kernels/elements.h"

namespace ba {

/* The channels begin <= e < end of a tensor's rows. Channels past `end`, and rows whose address is
 * NULL, read as zeros. */
struct row_source {
    const ba_view &view;
    load_method method;
    int begin, end;
    const ba_view *scale = nullptr; /* set wherever the method may be LOAD_BY_SCALING */

    /* Starts to copy the n-th vec8 of a row. Only for LOAD_BY_COPY. */
    GPU_FN void start(async_copy &copy, char *to, const char *row, int n) const {
        const int e = begin + 8 * n;
        const bool valid = row && e < end;
        copy.start(to, valid ? row + 2 * e : view.data, valid);
    }

    /* Loads the n-th vec8 of a row, rounded to T. */
    template <class T> GPU_FN vec8 convert(const char *row, int n) const {
        const int e = begin + 8 * n, count = row ? end - e : 0;
        struct alignas(16) floats {
            float x[8];
        } wide = {};
        if (method == LOAD_BY_F32_VECTOR && count > 0) {
            wide = *(const floats *)(row + 4 * e);
        } else if (count > 0) {
            load_channels(view, row, e, count, wide.x);
        }
        vec8 narrow;
        UNROLL
        for (int i = 0; i < 4; i++)
            narrow.pairs[i] = round_pair<T>(wide.x[2 * i], wide.x[2 * i + 1]);
        return narrow;
    }
};

/* The rows of a panel that is reloaded at every step: as many as fit in PANEL_BYTES, from 16 to
 * MAX_ROWS. */
template <int WIDTH, int MAX_ROWS>
constexpr int PANEL_ROWS = PANEL_BYTES / 2 / WIDTH >= MAX_ROWS ? MAX_ROWS
                           : PANEL_BYTES / 2 / WIDTH >= 32     ? 32
                                                               : 16;

/* Loads a panel with all threads of the thread block. Call `start`, do other work, call `finish`,
 * and pass a barrier before reading the panel. Only LOAD_BY_COPY overlaps with that work: a
 * conversion is complete when `start` returns. */
template <class T, int ROWS, int WIDTH> struct panel_loader {
    static constexpr int VECTORS_PER_ROW = WIDTH / 8, COUNT = ROWS * VECTORS_PER_ROW;
    static constexpr int COPIES_PER_THREAD = (COUNT + THREADS - 1) / THREADS;

    panel<WIDTH> to;
    bool copying = false;
    async_copy copies[COPIES_PER_THREAD];

    GPU_FN explicit panel_loader(panel<WIDTH> target) : to(target) {}

    template <class Visit> GPU_FN void for_each_copy(Visit visit) {
        UNROLL
        for (int i = 0; i < COPIES_PER_THREAD; i++) {
            const int n = i * THREADS + thread_index();
            if (COUNT % THREADS == 0 || n < COUNT)
                visit(copies[i], n / VECTORS_PER_ROW, n % VECTORS_PER_ROW);
        }
    }

    /* at(row) is the address of a row in global memory, or NULL. */
    template <class Address> GPU_FN void start(const row_source &from, Address at) {
        copying = from.method == LOAD_BY_COPY;
        if (copying)
            return for_each_copy([&](async_copy &copy, int row, int n) {
                from.start(copy, to.at(row, n), at(row), n);
            });
        NO_UNROLL
        for (int n = optimisation_barrier(thread_index()); n < COUNT; n += THREADS)
            *(vec8 *)to.at(n / VECTORS_PER_ROW, n % VECTORS_PER_ROW) =
                from.convert<T>(at(n / VECTORS_PER_ROW), n % VECTORS_PER_ROW);
    }

    /* A thread's place in a run of rows. Its copies take the same channels, of rows that are
     * ROWS_APART apart, which must be `step` bytes. */
    static constexpr int ROWS_APART = THREADS / VECTORS_PER_ROW;
    struct cursor {
        const char *at;
        bool valid;
    };

    /* at(row) is the address of one of the first ROWS_APART rows. */
    template <class Address> static GPU_FN cursor cursor_at(const row_source &from, Address at) {
        static_assert(THREADS % VECTORS_PER_ROW == 0 && COUNT % THREADS == 0 && ROWS_APART % 8 == 0,
                      "ragged copies");
        const int e = from.begin + 8 * (thread_index() % VECTORS_PER_ROW);
        const char *row = at(thread_index() / VECTORS_PER_ROW);
        return {e < from.end ? row + 2 * e : row, e < from.end};
    }

    /* In place of `start`, for LOAD_BY_COPY where every row exists. It moves the cursor past them.
     */
    GPU_FN void start_by_stride(cursor &next, int64_t step) {
        copying = true;
        const int row = thread_index() / VECTORS_PER_ROW, n = thread_index() % VECTORS_PER_ROW;
        UNROLL
        for (int i = 0; i < COPIES_PER_THREAD; i++) {
            copies[i].start(to.sub_panel(i * ROWS_APART, 0).at(row, n), next.at, next.valid);
            next.at = optimisation_barrier(next.at + step);
        }
    }

    /* In place of `start`, for LOAD_BY_SCALING. at(row) is a scaled_row, whose address may be NULL.
     */
    template <class Address> GPU_FN void dequantize(const row_source &from, Address at) {
        NO_UNROLL
        for (int n = optimisation_barrier(thread_index()); n < ROWS * WIDTH / 2; n += THREADS) {
            const int row = n / (WIDTH / 2), pair = n % (WIDTH / 2), e = from.begin + 2 * pair;
            const scaled_row source = at(row);
            float even = 0, odd = 0;
            NO_UNROLL
            for (int i = 0; source.at && i < 2 && e + i < from.end; i++) {
                const float x = load_channel(from.view, *from.scale, source, e + i);
                even = i ? even : x;
                odd = i ? x : odd;
            }
            ((vec8 *)to.at(row, pair / 4))->pairs[pair % 4] = round_pair<T>(even, odd);
        }
    }

    GPU_FN void finish() {
        if (copying)
            for_each_copy([&](async_copy &copy, int row, int n) { copy.finish(to.at(row, n)); });
        copying = false;
        wait_for_copies();
    }
};

/* The A operand that a thread block loads once and keeps for its whole loop, such as Q in the
 * forward pass. Each of ROW_WARPS warps has its own M fragments of 16 rows, and further warps have
 * the same again. It is ready after the next `finish` of any panel_loader and the barrier that
 * follows. */
template <int M, int WIDTH, int ROW_WARPS = WARPS, bool IN_REGISTERS = RESIDENT_IN_REGISTERS>
struct resident_operand;

/* In shared memory, from where each use loads a fragment with ldmatrix. */
template <int M, int WIDTH, int ROW_WARPS> struct resident_operand<M, WIDTH, ROW_WARPS, false> {
    static constexpr int ROWS = ROW_WARPS * M * 16;
    struct memory {
        vec8 vectors[ROWS * WIDTH / 8];
    };
    panel<WIDTH> rows;

    template <class T, class Address>
    GPU_FN void load(memory &shared, const row_source &from, Address at) {
        rows = {shared.vectors};
        /* This runs once, so it is not worth a copy of the address arithmetic for each vector. */
        NO_UNROLL
        for (int n = thread_index(); n < ROWS * WIDTH / 8; n += THREADS) {
            const int row = n / (WIDTH / 8), vector = n % (WIDTH / 8);
            const char *source = at(row);
            async_copy copy;
            if (from.method == LOAD_BY_COPY)
                from.start(copy, rows.at(row, vector), source, vector);
            else
                *(vec8 *)rows.at(row, vector) = from.convert<T>(source, vector);
        }
    }

    GPU_FN vec8 operand(int m, int channel) const {
        return load_a(rows, (warp_index() % ROW_WARPS * M + m) * 16, channel);
    }
};

/* In registers. A lane's part of a fragment is one vec8 of its own row, which it loads itself. */
template <int M, int WIDTH, int ROW_WARPS> struct resident_operand<M, WIDTH, ROW_WARPS, true> {
    static constexpr int FRAGMENTS = WIDTH / NT_DEPTH;
    struct memory {};
    vec8 held[M][FRAGMENTS] = {};

    template <class T, class Address>
    GPU_FN void load(memory & /*shared*/, const row_source &from, Address at) {
        UNROLL
        for (int m = 0; m < M; m++) {
            const char *row = at((warp_index() % ROW_WARPS * M + m) * 16 + fragment_row(0));
            const auto vector_index = [](int f) { return f * NT_DEPTH / 8 + lane_in_row(); };
            if (from.method == LOAD_BY_COPY) {
                UNROLL
                for (int f = 0; f < FRAGMENTS; f++)
                    if (row && 8 * vector_index(f) < from.end)
                        held[m][f] = *(const vec8 *)(row + 16 * vector_index(f));
                /* This makes the compiler wait for the loads here. A wait inside the main loop
                 * would also wait for that loop's asynchronous copies. */
                UNROLL
                for (int n = 0; n < 4 * FRAGMENTS; n++)
                    held[m][n / 4].pairs[n % 4] = optimisation_barrier(held[m][n / 4].pairs[n % 4]);
                continue;
            }
            NO_UNROLL
            for (int f = 0; f < FRAGMENTS; f++) {
                const vec8 converted = from.convert<T>(row, vector_index(f));
                UNROLL /* indexing by `f` would move the array out of registers */
                for (int n = 0; n < 4 * FRAGMENTS; n++) {
                    uint32_t &pair = held[m][n / 4].pairs[n % 4];
                    pair = n / 4 == f ? uint32_t{converted.pairs[n % 4]} : pair;
                }
            }
        }
    }

    GPU_FN vec8 operand(int m, int channel) const { return held[m][channel / NT_DEPTH]; }
};

} // namespace ba

#endif
