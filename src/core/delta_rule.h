/* One checked call of the gated delta rule. */
#ifndef BA_CORE_DELTA_RULE_H
#define BA_CORE_DELTA_RULE_H

#include "core/kv.h"

#define BA_NORM_EPSILON 1e-6 /* added to the sum of squares that `normalize` divides by */

typedef struct ba_delta_rule {
    int64_t batch, heads, key_heads;
    int32_t dim, v_dim;
    bool normalize, heads_by_remainder;
    double scale;
    ba_tokens tokens;
    ba_view q, k, v, out; /* (B, token, head, channel) */
    ba_view gate, beta;   /* the same; a gate for each head has a channel stride of 0 */
    ba_view state, state_out, earlier_states; /* (B, H, D, Dv), each optional */
    int64_t earlier;                          /* how many earlier states each sequence has */

    int32_t (*should_stop)(void *user);
    void *user;
} ba_delta_rule;

BA_INLINE int64_t ba_key_head_of(const ba_delta_rule *p, int64_t head) {
    return p->heads_by_remainder ? head % p->key_heads : head / (p->heads / p->key_heads);
}

/* Packed tokens past the last sequence, whose output is 0. */
BA_INLINE ba_range ba_unused_tokens(const ba_delta_rule *p) {
    const ba_range rest = {p->tokens.starts.dtype ? ba_index_at(&p->tokens.starts, p->batch, 0, 0)
                                                  : p->tokens.size,
                           p->tokens.size};
    return rest;
}

#endif
