/* The row statistics of the backward pass: the constants that give a row's softmax weights again,
 * and delta = dO . O. The dQ kernel computes and stores them. */
#ifndef BA_GPU_ROW_STATS_H
#define BA_GPU_ROW_STATS_H

#include "gpu/kernels/scores.h"

namespace ba {

GPU_FN row_stats &stats_at(const kernel_params &params, const ba_sequence &seq, query q) {
    const int64_t b = params.p.packed_queries ? 0 : seq.index;
    return params.stats[(b * params.p.heads + q.head) * params.p.queries.size + seq.q_first + q.i];
}

GPU_FN bool sees_a_key(const kernel_params &params, const ba_sequence &seq, query q) {
    bool sees = false;
    NO_UNROLL
    for (int part = first_part(params.p); part < BA_PARTS; part++)
        sees |= ba_range_size(visible_keys(params.p, seq, part, q.i)) > 0;
    return sees;
}

/* Whether the row's maximum and sum must be recomputed from the keys, because its f32 LSE is too
 * large to give accurate weights. A merged LSE covers other keys too, so it is used as it is. */
GPU_FN bool needs_recomputing(const kernel_params &params, const ba_sequence &seq, query q) {
    return !params.g.merged && !ba_trusts_lse(lse_of(params.p.lse, seq, q)) &&
           sees_a_key(params, seq, q);
}

/* One worker's part of dO . O. */
GPU_FN float output_dot(const kernel_params &params, const ba_sequence &seq, query q, int worker,
                        int workers) {
    if (!params.g.d_out.dtype || q.i >= seq.q_len) return 0;
    return dot_product(params.p.out, query_row(params.p.out, seq, q), params.g.d_out,
                       query_row(params.g.d_out, seq, q), params.p.v_dim, worker, workers);
}

/* `dot` is dO . O. `row_max` and `row_sum` are used only if the row needs recomputing. */
GPU_FN row_stats compute_row_stats(const kernel_params &params, const ba_sequence &seq, query q,
                                   float dot, float row_max, float row_sum) {
    const double sink = ba_sink_logit(&params.p.sinks, q.head), lse = lse_of(params.p.lse, seq, q);
    const bool sees = sees_a_key(params, seq, q), merged = params.g.merged && q.i < seq.q_len;
    ba_row_weights w = merged || (sees && ba_trusts_lse(lse))
                           ? ba_weights_of_lse(&params.scoring, lse, sink)
                           : ba_weights_of_sum(&params.scoring, row_max, sees ? row_sum : 0, sink);
    if (!sees) w = ba_no_weights(w.sink_share);
    const float delta =
        (merged || w.shift != -INFINITY ? dot : 0) - (float)lse_of(params.g.d_lse, seq, q);
    return {w.max, w.shift, delta, w.sink_share == 0 ? 0 : (float)(-w.sink_share * delta)};
}

/* The sink logits' gradient. A thread block sums the rows of one head, in an order that depends
 * only on how many there are. */
static GPU_KERNEL(THREADS) void attention_backward_dsinks(GPU_ARGUMENT(kernel_params) params) {
    const ba_problem &p = params.p;
    const int64_t head = thread_block_index(), tokens = p.queries.size;
    double *thread_sums = (double *)shared_memory(), sum = 0;
    for (int64_t n = thread_index(); n < (p.packed_queries ? 1 : p.batch) * tokens; n += THREADS)
        sum += params.stats[(n / tokens * p.heads + head) * tokens + n % tokens].d_sink;
    thread_sums[thread_index()] = sum;
    barrier();
    if (thread_index()) return;
    for (int n = 1; n < THREADS; n++)
        sum += thread_sums[n];
    *(float *)ba_at(&params.g.d_sinks, head, 0, 0, 0) = (float)sum;
}

} // namespace ba

#endif
