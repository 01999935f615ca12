/* The table of functions through which the backward loop nest calls a kernel. Here a tile has one
 * KV head.
 *
 * A step recomputes the weights P of a tile over a block of keys. With dP = dO V^T and
 * dS = P (dP - delta), it accumulates dQ += dS K, dV += P^T dO and dK += dS^T Q. The scale is
 * applied when the accumulators are stored. A row without an address is all zeros. */
#ifndef BA_CPU_BACKWARD_KERNEL_H
#define BA_CPU_BACKWARD_KERNEL_H

#include "cpu/kernels/kernel.h"

#define BA_KEY_PAD \
    32 /* a step may add zeros to the accumulators of keys out to multiples of this */

/* The f32 accumulator for dK or dV of a sequence, in the kernel's own layout. Channels are padded
 * to a multiple of BA_CHANNEL_PAD. */
typedef struct ba_kv_accumulator {
    float *data;       /* NULL: not wanted */
    int64_t keys;      /* with padding */
    int64_t first_key; /* the index of a step's key 0, or of the first key to store */
} ba_kv_accumulator;

/* If the step has key_positions, d_k, d_v and d_mask count from position 0, and not from key 0. */
typedef struct ba_backward_step {
    /* Per row. The weight of a score x is 2^((x - max) * to_log2 + shift). */
    const float *max, *shift, *delta;
    bool wants_d_q;
    ba_kv_accumulator d_k, d_v;
    ba_rows d_mask; /* f32, like the step's mask; added to, row after row */
} ba_backward_step;

typedef struct ba_backward_kernel {
    int block_keys, row_multiple;
    int tile_rows; /* at most; a multiple of BA_ROW_PAD */

    size_t (*scratch_bytes)(int dim, int v_dim);
    /* The dot product of each of the tile's rows in a and b. */
    void (*dot_rows)(const ba_tile *tile, const ba_rows *a, const ba_rows *b, float *dots);
    /* Packs the tile's rows into the scratch memory, and clears its accumulator for dQ. */
    void (*pack_tile)(const ba_tile *tile, const ba_rows *q, const ba_rows *d_out, void *scratch);
    /* A forward step with dP in place of the values. If the state has an `acc`, that is one
     * accumulator per row, which ends as delta times the softmax's denominator. No dropout. */
    void (*recompute_softmax)(const ba_tile *tile, const ba_step *step);
    void (*step)(const ba_tile *tile, const ba_step *step, const ba_backward_step *back);
    /* It returns whether all of dQ was finite. */
    bool (*store_queries)(const ba_tile *tile, void *scratch, float scale, const ba_rows *d_q);
    void (*store_keys)(const ba_kv_accumulator *acc, int count, int channels, float scale,
                       const ba_rows *to);
    void (*enter)(ba_host_state *host), (*leave)(const ba_host_state *host);
} ba_backward_kernel;

extern const ba_backward_kernel ba_backward_portable, ba_backward_avx2, ba_backward_avx512;
extern const ba_backward_kernel ba_backward_neon;
extern const ba_backward_kernel ba_backward_amx, ba_backward_avx512_bf16, ba_backward_neon_bf16;

#endif
