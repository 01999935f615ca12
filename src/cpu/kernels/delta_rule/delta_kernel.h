/* The table of functions through which the delta rule's loop nest calls a kernel.
 *
 * Each channel of the values has its own column of the state, and no column needs another. A strip
 * is so many columns that they stay in L1 while a chunk of tokens passes over them. A kernel keeps
 * each column as a row of floats, like those of q and k. That is ggml's layout too. */
#ifndef BA_CPU_DELTA_KERNEL_H
#define BA_CPU_DELTA_KERNEL_H

#include "core/delta_rule.h"

#define BA_STRIP_CHANNELS 32
#define BA_MATRIX_PAD 16 /* both axes of a kernel's own matrix are padded to a multiple of this */

/* Part of a caller's float tensor. The strides count bytes. */
typedef struct ba_matrix {
    char *at;
    int32_t dtype;
    int rows, columns;
    ptrdiff_t row_stride, column_stride;
    /* A copy that transposes prefetches so many bytes ahead, since the hardware does not. */
    ptrdiff_t ahead;
} ba_matrix;

static inline bool ba_has_dense_floats(const ba_matrix *m) {
    return m->dtype == BANDATTN_F32 && m->column_stride == sizeof(float);
}

/* Whether it is just like a kernel's own matrix with this stride. */
static inline bool ba_is_one_block(const ba_matrix *m, ptrdiff_t stride) {
    return ba_has_dense_floats(m) && m->columns == stride &&
           m->row_stride == stride * (ptrdiff_t)sizeof(float);
}

/* Some tokens of one head, in f32. Each matrix has a row for each token, `stride` floats apart. */
typedef struct ba_delta_chunk {
    int tokens;
    ptrdiff_t stride;
    float *q, *k;
    float *decay;     /* holds the gates at first; a gate for each head is in `head_gates` */
    float *decayed_k; /* k * decay, which predicts a value from the state before the token */
    float *beta, *head_gates;
} ba_delta_chunk;

/* What to prefetch while a strip advances: two lines of each of these rows for each token, and
 * with the first token a whole strip, unless that is 0. */
enum { BA_PREFETCHED_ROWS = 4 };
typedef struct ba_delta_prefetch {
    uintptr_t rows[BA_PREFETCHED_ROWS], strides[BA_PREFETCHED_ROWS];
    uintptr_t strip;
} ba_delta_prefetch;

typedef struct ba_delta_kernel {
    /* Copies to and from f32 rows that lie `stride` apart. Loading pads each row with zeros. */
    void (*load)(const ba_matrix *from, float *to, ptrdiff_t stride);
    void (*store)(const ba_matrix *to, const float *from, ptrdiff_t stride);
    /* Normalises and scales a chunk that has been loaded, and turns its gates into decays. */
    void (*prepare)(const ba_delta_rule *p, const ba_delta_chunk *chunk);
    /* Takes a strip of the state through a chunk. The strip's channels of the values, in rows
     * `stride` apart, become those of the output. */
    void (*advance)(const ba_delta_chunk *chunk, int dim, float *state, float *values,
                    ptrdiff_t stride, const ba_delta_prefetch *ahead);
} ba_delta_kernel;

extern const ba_delta_kernel ba_delta_rule_portable, ba_delta_rule_avx2, ba_delta_rule_avx512,
    ba_delta_rule_neon;

#endif
