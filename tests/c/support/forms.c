#include "support/forms.h"

#include "support/generate.h"

bandattn_tensor without_batch(bandattn_tensor t) {
    t.rank--;
    memmove(t.shape, t.shape + 1, sizeof *t.shape * 3);
    memmove(t.stride, t.stride + 1, sizeof *t.stride * 3);
    return t;
}

bandattn_tensor tokens_of(const bandattn_tensor *t, int64_t b, int64_t begin, int64_t count) {
    return slice(t->rank == 4 ? without_batch(slice(*t, 0, b, 1)) : *t, 0, begin, count);
}

static void copy_tokens(bandattn_tensor to, bandattn_tensor from) { copy_into(&to, &from); }

static int64_t origin_of(const call *c, int64_t b) {
    return per_seq_value(&c->band.kv_origin, b, 0);
}

/* Gives lengths outright, since their defaults change with the form. */
static call with_lengths(const call *c) {
    call own = with_new_outputs(c);
    const int64_t batch = c->args.k.shape[0];
    own.band.kv_len = (bandattn_per_seq){.each = TENSOR(I64, PLAIN, batch)};
    for (int64_t b = 0; b < batch; b++)
        put(&own.band.kv_len.each, b,
            (double)per_seq_value(&c->band.kv_len, b, origin_of(c, b) + c->args.k.shape[1]));
    return own;
}

/* The lists of padding tokens are never read, so they get an index that would be refused. */
static void pack_key_blocks(call *packed, const call *c) {
    const bandattn_tensor *lists = &c->args.key_blocks;
    bandattn_args *a = &packed->args;
    a->key_blocks = TENSOR(I64, generate_layout(), lists->shape[1], a->q.shape[0], lists->shape[3]);
    fill(&a->key_blocks, -2);
    for (int64_t b = 0; b < c->args.q.shape[0]; b++) {
        const int64_t count = per_seq_value(&packed->band.q_len, b, 0);
        copy_tokens(slice(a->key_blocks, 1, (int64_t)get(&a->cu_seqlens_q, b), count),
                    slice(slice(*lists, 0, b % lists->shape[0], 1), 2, 0, count));
    }
}

/* The mask with all four axes. Its last stays 1 if it broadcasts. */
static bandattn_tensor whole_mask(const call *c) {
    const int64_t *q = c->args.q.shape;
    const bandattn_tensor *mask = &c->args.mask;
    bandattn_tensor whole = {mask->data, mask->dtype, 4, {q[0], q[2], q[1], 1}, {0}};
    for (int axis = 0; axis < mask->rank; axis++) {
        if (mask->shape[axis] == 1) continue;
        whole.shape[4 - mask->rank + axis] = mask->shape[axis];
        whole.stride[4 - mask->rank + axis] = mask->stride[axis];
    }
    return whole;
}

/* The rows of padding tokens are never read. */
static void pack_mask(call *packed, const call *c) {
    bandattn_tensor whole = whole_mask(c);
    if (!whole.stride[1]) whole.shape[1] = 1;
    bandattn_args *a = &packed->args;
    a->mask = TENSOR(whole.dtype, generate_layout(), whole.shape[1], a->q.shape[0], whole.shape[3]);
    for (int64_t b = 0; b < whole.shape[0]; b++) {
        const int64_t count = per_seq_value(&packed->band.q_len, b, 0);
        copy_tokens(slice(a->mask, 1, (int64_t)get(&a->cu_seqlens_q, b), count),
                    slice(slice(whole, 0, b, 1), 2, 0, count));
    }
}

call with_packed_queries(const call *c) {
    const int64_t batch = c->args.q.shape[0], sq = c->args.q.shape[1], heads = c->args.q.shape[2];
    call packed = *c;
    bandattn_args *a = &packed.args;
    a->cu_seqlens_q = TENSOR((int32_t)PICK(I32, I64), generate_layout(), batch + 1);
    packed.band.q_len = (bandattn_per_seq){.each = TENSOR(I32, PLAIN, batch)};
    int64_t total = 0;
    put(&a->cu_seqlens_q, 0, 0);
    for (int64_t b = 0; b < batch; b++) {
        put(&packed.band.q_len.each, b, (double)per_seq_value(&c->band.q_len, b, sq));
        total += per_seq_value(&c->band.q_len, b, sq) + PICK(0, 0, 2);
        put(&a->cu_seqlens_q, b + 1, (double)total);
    }
    total += PICK(0, 3);
    a->q = TENSOR(a->q.dtype, generate_layout(), total, heads, a->q.shape[3]);
    a->out = TENSOR(a->out.dtype, generate_layout(), total, heads, a->out.shape[3]);
    a->lse = TENSOR(F32, generate_layout(), heads, total);
    if (c->band.key_range.dtype) packed.band.key_range = TENSOR(I64, generate_layout(), total, 2);
    for (int64_t b = 0; b < batch; b++) {
        const int64_t begin = (int64_t)get(&a->cu_seqlens_q, b),
                      count = per_seq_value(&c->band.q_len, b, sq);
        copy_tokens(tokens_of(&a->q, 0, begin, count), tokens_of(&c->args.q, b, 0, count));
        if (c->band.key_range.dtype)
            copy_tokens(slice(packed.band.key_range, 0, begin, count),
                        slice(slice(c->band.key_range, 0, b, 1), 1, 0, count));
    }
    if (c->args.key_blocks.dtype) pack_key_blocks(&packed, c);
    if (c->args.mask.dtype) pack_mask(&packed, c);
    return packed;
}

static void new_caches(call *to, int rank, int64_t pages, int64_t slots) {
    bandattn_tensor *caches[] = {&to->args.k, &to->args.v};
    for (int i = 0; i < 2; i++) {
        const int64_t shape[] = {pages, slots, caches[i]->shape[2], caches[i]->shape[3]};
        *caches[i] = new_tensor(caches[i]->dtype, generate_layout(), rank, shape + 4 - rank);
    }
}

static void move_keys(const call *to, int64_t row, int64_t at, const call *from, int64_t b,
                      int64_t slot, int64_t count) {
    copy_tokens(tokens_of(&to->args.k, row, at, count), tokens_of(&from->args.k, b, slot, count));
    copy_tokens(tokens_of(&to->args.v, row, at, count), tokens_of(&from->args.v, b, slot, count));
}

static bool in_use(const call *c, int64_t b, int64_t slot) {
    const bandattn_tensor key = tokens_of(&c->args.k, b, slot, 1);
    return !isnan(get(&key, 0));
}

call with_packed_keys(const call *c) {
    const int64_t batch = c->args.k.shape[0], sk = c->args.k.shape[1];
    call packed = with_lengths(c);
    packed.args.cu_seqlens_k = TENSOR(I32, generate_layout(), batch + 1);
    new_caches(&packed, 3, 1, batch * (sk + 2));
    for (int64_t b = 0, begin = 0; b <= batch; b++, begin += sk + PICK(0, 2)) {
        put(&packed.args.cu_seqlens_k, b, (double)begin);
        if (b < batch) move_keys(&packed, 0, begin, c, b, 0, sk);
    }
    return packed;
}

call with_pages(const call *c, int64_t page_size) {
    const int64_t batch = c->args.k.shape[0], sk = c->args.k.shape[1];
    const int64_t width = ba_ceil_div(sk, page_size) + (c->args.ring ? 0 : PICK(0, 2));
    const int64_t pages = batch * width + 1;
    call paged = with_lengths(c);
    paged.args.block_table = TENSOR((int32_t)PICK(I32, I64), generate_layout(), batch, width);
    new_caches(&paged, 4, pages, page_size);

    int64_t *order = TENSOR(I64, PLAIN, pages).data;
    for (int64_t n = 0; n < pages; n++) {
        const int64_t other = random_int(0, n);
        order[n] = order[other];
        order[other] = n;
    }
    fill(&paged.args.block_table, -1);
    for (int64_t n = 0; n < batch * sk; n++) {
        const int64_t b = n / sk, slot = n % sk, entry = b * width + slot / page_size;
        if (!in_use(c, b, slot)) continue;
        put(&paged.args.block_table, entry, (double)order[entry]);
        move_keys(&paged, order[entry], slot % page_size, c, b, slot, 1);
    }
    return paged;
}

call with_ring(const call *c, int64_t spare) {
    const int64_t batch = c->args.k.shape[0], sk = c->args.k.shape[1];
    call ring = with_lengths(c);
    int64_t size = 1;
    for (int64_t n = 0; n < batch * sk; n++)
        if (in_use(c, n / sk, n % sk))
            size = ba_max(size, per_seq_value(&ring.band.kv_len, n / sk, 0) - origin_of(c, n / sk) -
                                    n % sk);
    size += spare;
    ring.args.ring = 1;
    new_caches(&ring, 4, batch, size);
    for (int64_t n = 0; n < batch * sk; n++)
        if (in_use(c, n / sk, n % sk))
            move_keys(&ring, n / sk, (origin_of(c, n / sk) + n % sk) % size, c, n / sk, n % sk, 1);
    return ring;
}

call generate_form(const call *dense) {
    call c = with_new_outputs(dense);
    const int64_t page = PICK(1, 3, 16, 48, 256);
    switch (random_int(0, 4)) {
    case 0: c = with_packed_keys(dense); break;
    case 1: c = with_pages(dense, page); break;
    case 2: c = with_ring(dense, PICK(0, 0, 1, 50)); break;
    case 3:
        c = with_ring(dense, 0);
        c = with_ring(dense, -c.args.k.shape[1] % page + page);
        c = with_pages(&c, page);
        break;
    default: break;
    }
    return dense->args.block_size[0] <= 1 && ONE_IN(2) ? with_packed_queries(&c) : c;
}

bool same_rows(const call *dense, const call *other) {
    const bandattn_args *a = &other->args;
    if (!a->cu_seqlens_q.dtype) return same_results(dense, other);
    const int64_t batch = dense->args.q.shape[0], total = a->q.shape[0];
    bool same = true;
    for (int64_t b = 0; b <= batch; b++) {
        const int64_t begin = (int64_t)get(&a->cu_seqlens_q, b);
        const int64_t end = b < batch ? (int64_t)get(&a->cu_seqlens_q, b + 1) : total;
        const int64_t count = b < batch ? per_seq_value(&other->band.q_len, b, 0) : 0;
        if (count) {
            const bandattn_tensor out[] = {tokens_of(&a->out, 0, begin, count),
                                           tokens_of(&dense->args.out, b, 0, count)};
            const bandattn_tensor lse[] = {slice(a->lse, 1, begin, count),
                                           slice(slice(dense->args.lse, 0, b, 1), 2, 0, count)};
            same &= same_bits(&out[0], &out[1]) && same_bits(&lse[0], &lse[1]);
        }
        const bandattn_tensor out = tokens_of(&a->out, 0, begin + count, end - begin - count);
        const bandattn_tensor lse = slice(a->lse, 1, begin + count, end - begin - count);
        for (int64_t n = 0; n < count_of(&out); n++)
            same &= get(&out, n) == 0;
        for (int64_t n = 0; n < count_of(&lse); n++)
            same &= get(&lse, n) == (a->sinks.dtype ? get(&a->sinks, n / lse.shape[1]) : -INFINITY);
    }
    return same;
}
