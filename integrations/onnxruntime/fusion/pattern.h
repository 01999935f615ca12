/* Attention that an exporter wrote out as MatMul, Softmax and MatMul, with the nodes around them.
 */
#ifndef PLUGIN_PATTERN_H
#define PLUGIN_PATTERN_H

#include "common/masks.h"

enum {
    MAX_STEPS = MAX_MASK_STEPS,
    MAX_PATTERN_INPUTS = 4 * (MAX_STEPS + 1),
    MAX_PATTERN_NODES = 6 * MAX_STEPS
};

/* A node on the way to one of the products, or from the first to the softmax. */
typedef struct step {
    enum { MULTIPLY, DIVIDE, TRANSPOSE, RESHAPE, EXPAND, MASK } kind;
    int operand;      /* which of the pattern's inputs is its factor, shape or mask */
    bool allow_zero;  /* of a Reshape */
    dims permutation; /* of a Transpose */
    mask_step mask;
} step;

typedef struct path {
    int source; /* which of the pattern's inputs it starts from */
    int count;
    step steps[MAX_STEPS];
} path;

typedef struct pattern {
    path q, k, v; /* k ends as (..., channels, keys) */
    path scores;  /* has no source */
    int64_t softmax_axis;
    bool guards_nan;         /* weights that are NaN become 0 */
    dims output_permutation; /* of rank 0 if no Transpose follows */
    /* The names of its inputs and output, which it owns. */
    char *inputs[MAX_PATTERN_INPUTS], *output;
    int input_count;
} pattern;

#endif
