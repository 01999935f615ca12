/* One query by the definition. Each key is tested against the rules as the header states them, with
 * none of the band's range arithmetic, so that each checks the other. */
#ifndef BA_REFERENCE_ROW_H
#define BA_REFERENCE_ROW_H

#include "core/problem.h"

/* Query i of a sequence, on head h. */
typedef struct ba_query {
    const ba_problem *p;
    const ba_sequence *seq;
    int64_t i, h;
    double channels[BA_MAX_DIM];
} ba_query;

/* The n channels of a row of `t`, before any scale. An absent tensor gives zeros. */
void ba_read_row(const ba_view *t, int64_t i0, int64_t i1, int64_t i2, int n, double *to);

void ba_read_query(const ba_problem *p, const ba_sequence *seq, int64_t i, int64_t h, ba_query *to);

/* The key and the value at position j, on the query's KV head. */
void ba_read_key(const ba_query *query, int64_t j, double *to);
void ba_read_value(const ba_query *query, int64_t j, double *to);

/* What the masks add to the score of the key at position j: -inf if it is hidden. */
double ba_mask_bias(const ba_query *query, int64_t j);

double ba_scaled_dot(const ba_query *query, int64_t j);

/* The score for the key at position j: -inf if it is hidden. */
double ba_score(const ba_query *query, int64_t j);

/* What dropout multiplies the weight by. */
double ba_dropout_factor(const ba_query *query, int64_t j);

/* Turns n scores into probabilities in place and returns the LSE. */
double ba_softmax(double *x, int64_t n, double sink);

static inline bool goes_on(const ba_problem *p, bool *stopped) {
    *stopped = *stopped || (p->should_stop && p->should_stop(p->user));
    return !*stopped;
}

#endif
