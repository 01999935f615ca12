/* Gradients have the same bits for any threads and in any form. */
#include "support/backward.h"
#include "support/forms.h"
#include "support/generate.h"

/* The worker that runs first takes every tile, which shows that none waits for a worker that has
 * not started. test_gradient_order.c varies the order. */
static void serial_parallel_for(void *user, int32_t count, bandattn_task task, void *data) {
    (void)user;
    while (count--)
        task(data, count);
}

/* Few chains of several tiles and blocks, which threads must share; or many chains, which reuse
 * a worker's accumulators for dK and dV. */
static void same_bits_for_any_thread_count(void) {
    for (int seed = 0; seed < trials(24); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        const int64_t kv_heads = PICK(1, 2, 3), batch = PICK(1, 2, 3);
        const sizes s = {.sq = 900 / (batch + kv_heads),
                         .sk = random_int(200, 450),
                         .batch = batch,
                         .heads = 3 * kv_heads,
                         .kv_heads = kv_heads,
                         .dim = 4,
                         .v_dim = 4,
                         .dtype = (int32_t)PICK(F32, BF16)};
        call c = generate_call(s);
        if (seed % 2) {
            c.args.mask = TENSOR(F32, PLAIN, PICK(1, s.batch), PICK(1, s.heads), PICK(1, s.sq),
                                 PICK(1, s.sk, s.sk));
            fill_normal(&c.args.mask, 1);
        }
        const bandattn_gradients d = all_gradients(&c);
        attend(&c);
        differentiate(&c, &d);
        const int32_t counts[] = {1, 8, 64};
        for (int i = 0; i < COUNT(counts); i++) {
            bandattn_context *context =
                host_context(counts[i], counts[i] > 8 ? serial_parallel_for : NULL, NULL);
            const bandattn_gradients other = with_new_gradients(&d, 0);
            CHECK(!bandattn_backward(context, args_of(&c), &other, NULL), "refused");
            CHECK(same_gradients(&d, &other), "%d threads differ from 3", counts[i]);
            bandattn_context_destroy(context);
        }
    }
}

/* Each sequence's first tokens are those of the dense gradient, and all others are zero. */
static void check_packed(const char *name, const bandattn_tensor *packed,
                         const bandattn_tensor *starts, const bandattn_tensor *dense,
                         const bandattn_per_seq *lengths) {
    const int64_t batch = dense->shape[0];
    for (int64_t b = 0; b <= batch; b++) {
        const int64_t begin = (int64_t)get(starts, b),
                      end = b < batch ? (int64_t)get(starts, b + 1) : packed->shape[0];
        const int64_t count = b < batch ? per_seq_value(lengths, b, dense->shape[1]) : 0;
        const bandattn_tensor rest = tokens_of(packed, 0, begin + count, end - begin - count);
        for (int64_t n = 0; n < count_of(&rest); n++)
            if (!CHECK(get(&rest, n) == 0, "%s is not 0 past sequence %" PRId64, name, b)) return;
        if (!count) continue;
        const bandattn_tensor own = tokens_of(packed, 0, begin, count),
                              wanted = tokens_of(dense, b, 0, count);
        CHECK(same_bits(&own, &wanted), "%s of sequence %" PRId64 " differs", name, b);
    }
}

/* A mask with its tokens before its heads, as in q. */
static bandattn_tensor tokens_first(const bandattn_tensor mask) {
    bandattn_tensor t = mask;
    for (int axis = t.rank - 3, other = axis + 1; axis <= t.rank - 2; axis++, other--) {
        t.shape[axis] = mask.shape[other];
        t.stride[axis] = mask.stride[other];
    }
    return t;
}

static void packed_matches_dense(void) {
    for (int seed = 0; seed < trials(80); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        const sizes s = generate_sizes(1500000);
        call dense = generate_call(s);
        const bool own_rows = seed % 4 == 0; /* no two rows add to the same d_mask */
        if (own_rows) {
            dense.args.mask = TENSOR(F32, PLAIN, s.batch, s.heads, s.sq, s.sk);
            fill_normal(&dense.args.mask, 1);
        }
        const bandattn_gradients d = all_gradients(&dense);
        attend(&dense);
        differentiate(&dense, &d);

        call packed = seed % 3 ? with_packed_keys(&dense) : dense;
        if (seed % 3 != 1) packed = with_packed_queries(&packed);
        const bandattn_args *a = &packed.args;
        bandattn_gradients own = all_gradients(&packed);
        fill(&own.d_out, NAN);
        for (int64_t b = 0; a->cu_seqlens_q.dtype && b < d.d_q.shape[0]; b++) {
            const int64_t count = per_seq_value(&packed.band.q_len, b, 0);
            const bandattn_tensor to =
                tokens_of(&own.d_out, 0, (int64_t)get(&a->cu_seqlens_q, b), count);
            const bandattn_tensor from = tokens_of(&d.d_out, b, 0, count);
            copy_into(&to, &from);
        }
        if (!a->cu_seqlens_q.dtype) own.d_out = d.d_out;
        attend(&packed);
        differentiate(&packed, &own);

        if (a->cu_seqlens_q.dtype)
            check_packed("d_q", &own.d_q, &a->cu_seqlens_q, &d.d_q, &packed.band.q_len);
        else
            CHECK(same_bits(&own.d_q, &d.d_q), "d_q differs");
        if (a->cu_seqlens_k.dtype) {
            check_packed("d_k", &own.d_k, &a->cu_seqlens_k, &d.d_k, &(bandattn_per_seq){0});
            check_packed("d_v", &own.d_v, &a->cu_seqlens_k, &d.d_v, &(bandattn_per_seq){0});
        } else {
            CHECK(same_bits(&own.d_k, &d.d_k) && same_bits(&own.d_v, &d.d_v), "d_k or d_v differs");
        }
        CHECK(!d.d_sinks.dtype || same_bits(&own.d_sinks, &d.d_sinks), "d_sinks differs");
        if (own_rows && a->cu_seqlens_q.dtype) {
            const bandattn_tensor got = tokens_first(own.d_mask), wanted = tokens_first(d.d_mask);
            check_packed("d_mask", &got, &a->cu_seqlens_q, &wanted, &packed.band.q_len);
        }
    }
}

/* The reported size is enough to the byte, and nothing depends on what the workspace held. */
static void same_bits_in_any_workspace(void) {
    for (int seed = 0; seed < trials(30); seed++, free_tensors()) {
        seed_random((uint64_t)seed);
        call c = generate_call(generate_sizes(1500000));
        const bandattn_gradients d = all_gradients(&c), other = with_new_gradients(&d, 0);
        attend(&c);
        differentiate(&c, &d);
        CHECK(!bandattn_backward_workspace_size(test_context, args_of(&c), &c.args.workspace_size,
                                                NULL),
              "refused");
        c.args.workspace = TENSOR(BOOL, PLAIN, (int64_t)c.args.workspace_size).data;
        differentiate(&c, &other);
        CHECK(same_gradients(&d, &other), "a workspace changed the bits");
    }
}

int main(void) {
    const test tests[] = {CPU_TEST(same_bits_for_any_thread_count), TEST(packed_matches_dense),
                          TEST(same_bits_in_any_workspace)};
    return run_on_every_kernel(tests, COUNT(tests));
}
