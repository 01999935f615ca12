/* What the judges of accuracy share: the reference's results for a dense call, and the scores of
 * plain attention in the type that the kernel may round to. */
#ifndef TEST_PLAIN_H
#define TEST_PLAIN_H

#include "support/calls.h"

double rounded(double x, int32_t dtype);
double roundoff(int32_t dtype);

typedef struct judge {
    const call *c;
    int32_t type;  /* of plain attention */
    bool narrowed; /* q or k came in a wider type */
    int64_t batch, sq, sk, heads, kv_heads, dim, v_dim;
    double scale;
    const float *q, *k, *v;           /* contiguous, and rounded to `type` */
    const double *out, *lse, *scores; /* the reference's */
    const double *weights;            /* the reference's, with dropout; else NULL */
} judge;

judge judge_of(const call *c);

/* A contiguous copy, rounded to the type. */
const float *operand(const bandattn_tensor *t, int32_t type);

/* The place of an element in a tensor that broadcasts from the right. */
int64_t broadcast_index(const bandattn_tensor *t, int rank, const int64_t *index);

/* Plain attention's score. `terms` gets the size of what was summed for it. */
float plain_score(const judge *j, int64_t b, int64_t i, int64_t h, int64_t slot, double *terms);

/* For element n of the (B, H, Sq, Sk) matrix. */
double dropout_factor(const judge *j, int64_t n);

/* Allows each element an error of `shared` + its slack. Where there is no slack, nothing was summed
 * and the result must be exact. */
void compare(const char *name, const bandattn_tensor *got, const double *wanted,
             const double *slack, double shared);

#endif
