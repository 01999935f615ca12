/* The table of functions through which the indexer's loop nest calls a kernel. A row of the tile is
 * a token, and a step is the tile over one block of keys. */
#ifndef BA_CPU_INDEXER_KERNEL_H
#define BA_CPU_INDEXER_KERNEL_H

#include "cpu/kernels/kernel.h"

#define BA_INDEXER_BLOCK 128

/* The operands of a step, in f32. Queries and keys are rows that lie `stride` apart. */
typedef struct ba_indexer_operands {
    int group;
    ptrdiff_t stride;
    float *queries, *weights; /* [token][head of the group] */
    float *keys;              /* of the block */
    float *scores;            /* [token][BA_INDEXER_BLOCK] */
} ba_indexer_operands;

typedef struct ba_indexer_kernel {
    size_t (*scratch_bytes)(int dim);
    /* Writes the scores of the step's keys, and -inf for those that a row does not see. */
    void (*score)(const ba_tile *tile, const ba_step *step, const ba_indexer_operands *operands);
} ba_indexer_kernel;

extern const ba_indexer_kernel ba_indexer_portable, ba_indexer_avx2, ba_indexer_avx512,
    ba_indexer_neon;

#endif
