#include "support/calls.h"

const bandattn_args *args_of(call *c) {
    c->args.band = &c->band;
    return &c->args;
}

call random_call(sizes s) {
    const int64_t batch = s.batch ? s.batch : 1, heads = s.heads ? s.heads : 1;
    const int64_t kv_heads = s.kv_heads ? s.kv_heads : 1, dim = s.dim ? s.dim : 64;
    const int64_t v_dim = s.v_dim ? s.v_dim : dim;
    const int32_t dtype = s.dtype ? s.dtype : F32;
    call c = {BANDATTN_ARGS_INIT, BANDATTN_BAND_INIT};
    c.args.q = TENSOR(dtype, PLAIN, batch, s.sq, heads, dim);
    c.args.k = TENSOR(dtype, PLAIN, batch, s.sk, kv_heads, dim);
    c.args.v = TENSOR(dtype, PLAIN, batch, s.sk, kv_heads, v_dim);
    c.args.out = TENSOR(F32, PLAIN, batch, s.sq, heads, v_dim);
    c.args.lse = TENSOR(F32, PLAIN, batch, heads, s.sq);
    fill_normal(&c.args.q, 1);
    fill_normal(&c.args.k, 1);
    fill_normal(&c.args.v, 1);
    return c;
}

call ramp_call(sizes s) {
    call c = random_call(s);
    fill(&c.args.q, 0);
    for (int64_t j = 0; j < s.sk; j++) {
        const bandattn_tensor value = slice(c.args.v, 1, j, 1);
        fill(&value, (double)j + 1);
    }
    return c;
}

void attend(call *c) {
    bandattn_error error = {""};
    const bandattn_status status = bandattn_attention(test_context, args_of(c), &error);
    CHECK(status == BANDATTN_OK, "refused: %s", error.message);
}

call with_new_outputs(const call *c) {
    call copy = *c;
    const bandattn_tensor *out = &c->args.out, *lse = &c->args.lse;
    copy.args.out = new_tensor(out->dtype, PLAIN, out->rank, out->shape);
    copy.args.lse = new_tensor(lse->dtype, PLAIN, lse->rank, lse->shape);
    return copy;
}

bool same_results(const call *a, const call *b) {
    return same_bits(&a->args.out, &b->args.out) && same_bits(&a->args.lse, &b->args.lse);
}

int64_t per_seq_value(const bandattn_per_seq *values, int64_t b, int64_t fallback) {
    if (values->each.dtype) return (int64_t)get(&values->each, b);
    return values->all.given ? values->all.value : fallback;
}

void poison_unused(call *c) {
    const int64_t batch = c->args.q.shape[0], sq = c->args.q.shape[1], sk = c->args.k.shape[1];
    call bare = {BANDATTN_ARGS_INIT, c->band};
    bare.band.key_range = (bandattn_tensor){0};
    bare.args.key_blocks = c->args.key_blocks;
    memcpy(bare.args.block_size, c->args.block_size, sizeof bare.args.block_size);
    const int64_t heads = c->args.key_blocks.dtype ? c->args.key_blocks.shape[1] : 1;
    bare.args.q = TENSOR(F32, PLAIN, batch, sq, heads, 1);
    bare.args.k = TENSOR(F32, PLAIN, batch, sk, 1, 1);
    fill(&bare.args.q, 0);
    fill(&bare.args.k, 0);
    const bandattn_tensor scores = TENSOR(F32, PLAIN, batch, heads, sq, sk);
    bandattn_error error = {""};
    CHECK(!bandattn_weights(args_of(&bare), BANDATTN_SCORES, &scores, &error), "%s", error.message);

    for (int64_t b = 0; b < batch; b++) {
        const int64_t q_len = per_seq_value(&c->band.q_len, b, sq);
        const bandattn_tensor padding = slice(slice(c->args.q, 0, b, 1), 1, q_len, sq - q_len);
        fill(&padding, NAN);
        for (int64_t slot = 0; slot < sk; slot++) {
            bool used = false;
            for (int64_t i = 0; i < heads * sq; i++)
                used |= get(&scores, (b * heads * sq + i) * sk + slot) == 0;
            if (used) continue;
            const bandattn_tensor key = slice(slice(c->args.k, 0, b, 1), 1, slot, 1);
            const bandattn_tensor value = slice(slice(c->args.v, 0, b, 1), 1, slot, 1);
            fill(&key, NAN);
            fill(&value, NAN);
        }
    }
}

void check_refused(call *c, bandattn_status status, const char *words, const char *file, int line) {
    bandattn_error error = {""};
    const bandattn_status got = bandattn_attention(test_context, args_of(c), &error);
    check_that(got == status, file, line, "status %d, not %d: %s", got, status, error.message);
    check_that(strstr(error.message, words), file, line, "\"%s\" lacks \"%s\"", error.message,
               words);
}

void check_other_thread_counts(const call *c, bandattn_context *(*new_context)(int32_t threads)) {
    for (int32_t threads = 1; threads < 9; threads += 7) {
        bandattn_context *context = new_context(threads);
        call other = with_new_outputs(c);
        CHECK(!bandattn_attention(context, args_of(&other), NULL) && same_results(c, &other),
              "%d threads differ from 3", threads);
        bandattn_context_destroy(context);
    }
}
