/* Bad input gets a status and a message with the argument and the rule, and nothing is written. */
#include "support/calls.h"

static call good;

static void start(void) {
    good = random_call((sizes){.sq = 3, .sk = 5, .batch = 2, .heads = 4, .kv_heads = 2, .dim = 8});
}

/* Makes one change to a good call, where `a` is its arguments and `b` its band. */
#define REFUSES(status, words, ...)                                                             \
    do {                                                                                        \
        call c = good;                                                                          \
        __attribute__((unused)) bandattn_args *a = &c.args;                                     \
        __attribute__((unused)) bandattn_band *b = &c.band;                                     \
        __VA_ARGS__;                                                                            \
        CHECK_REFUSED(&c, status, words);                                                       \
        CHECK(untouched(&good.args.out) && untouched(&good.args.lse), "an output was written"); \
    } while (0)
#define BAD_VALUE(...) REFUSES(BANDATTN_BAD_VALUE, __VA_ARGS__)
#define BAD_TYPE(...) REFUSES(BANDATTN_BAD_TYPE, __VA_ARGS__)

static void shapes(void) {
    start();
    BAD_VALUE("q has rank 2: it must have rank 4", a->q.rank = 2);
    BAD_VALUE("k has rank 9", a->k.rank = 9);
    BAD_VALUE("k has shape (2, 5, 2, 7): it must be (B, Sk, Hk, D) = (2, any, any, 8)",
              a->k.shape[3] = 7);
    BAD_VALUE("v has shape (2, 4, 2, 8)", a->v.shape[1] = 4);
    BAD_VALUE("out has shape (1, 3, 4, 8)", a->out.shape[0] = 1);
    BAD_VALUE("lse has shape (2, 3, 4)", a->lse = bandattn_tensor3(a->lse.data, F32, 2, 3, 4));
    BAD_VALUE("q has 3 heads and k has 2: H must be a positive multiple", a->q.shape[2] = 3);
    BAD_VALUE("k has 0", a->k.shape[2] = 0);
    BAD_VALUE("q has head size 1025: it must be 1 to 1024", a->q.shape[3] = 1025);
    BAD_VALUE("v has head size 0", a->v.shape[3] = 0);
    BAD_VALUE("q has shape (2, -3, 4, 8)", a->q.shape[1] = -3);
    BAD_VALUE("each size must be 0 to 2^31 - 1", a->k.shape[1] = INT64_C(1) << 31);
    BAD_VALUE("k has stride", a->k.stride[1] = INT64_MIN);
    BAD_VALUE("mask has shape (4): it must broadcast to (B, H, Sq, Sk) = (2, 4, 3, 5)",
              a->mask = LIST(BOOL, 1, 1, 1, 1));
    BAD_VALUE("sinks has shape (2): it must be (H) = (4)", a->sinks = LIST(F32, 0, 0));
    BAD_VALUE("alibi_slopes has shape (2)", a->alibi_slopes = LIST(F32, 0, 0));
    BAD_VALUE("kv_len has shape (3): it must be (B) = (2)", b->kv_len.each = LIST(I32, 1, 1, 1));
    BAD_VALUE("key_range has rank 1", b->key_range = LIST(I32, 0, 1));
}

static void types(void) {
    start();
    BAD_TYPE("q has type f64: it must be f32, f16 or bf16", a->q.dtype = F64);
    BAD_TYPE("v has the unknown type 99", a->v.dtype = 99);
    BAD_TYPE("k has the unknown type 0", a->k.dtype = 0);
    BAD_TYPE("lse has type f16: it must be f32", a->lse.dtype = F16);
    BAD_TYPE("mask has type i32", a->mask = LIST(I32, 1));
    BAD_TYPE("q_len has type f32: it must be i32 or i64", b->q_len.each = LIST(F32, 1, 1));
    BAD_TYPE("compute is type 4", a->compute = F64);
}

static void values(void) {
    start();
    BAD_VALUE("kv_len[1] is 6: it must be 0 to 5", b->kv_len.each = LIST(I64, 5, 6));
    BAD_VALUE("kv_len is 16: it must be 0 to 15", b->kv_origin = bandattn_all(10),
              b->kv_len = bandattn_all(16));
    BAD_VALUE("q_len is 4: it must be 0 to 3", b->q_len = bandattn_all(4));
    BAD_VALUE("kv_start is -1", b->kv_start = bandattn_all(-1));
    BAD_VALUE("kv_start is 6", b->kv_start = bandattn_all(6));
    BAD_VALUE("kv_origin is -1", b->kv_origin = bandattn_all(-1));
    BAD_VALUE("positions end at 2^31 - 1", b->kv_origin = bandattn_all(BA_MAX_POSITION - 3));
    BAD_VALUE("q_offset is 2147483646", b->q_offset = bandattn_all(BA_MAX_POSITION - 1));
    BAD_VALUE("q_offset is -9223372036854775808", b->q_offset = bandattn_all(INT64_MIN));
    BAD_VALUE("left is -1: a bound must be at least 0", b->left = bandattn_int_of(-1));
    BAD_VALUE("right is -1", b->right = bandattn_int_of(-1));
    BAD_VALUE("window is -1: it must be at least 1", b->window = -1);
    BAD_VALUE("chunk is -2", b->chunk = -2);
    BAD_VALUE("sink_tokens is -1", b->sink_tokens = -1);
    BAD_VALUE("align is 3", b->align = 3);
    BAD_VALUE("scale is nan", a->scale = bandattn_real_of(NAN));
    BAD_VALUE("softcap is -1", a->softcap = -1);
    BAD_VALUE("softcap is inf", a->softcap = INFINITY);
    BAD_VALUE("sinks[2] is inf", a->sinks = LIST(F32, 0, 0, INFINITY, 0));
    BAD_VALUE("alibi_slopes is nan for head 1", a->alibi_slopes = LIST(F32, 0, NAN, 0, 0));
    BAD_VALUE("left has the value 7 but `given` is 0", b->left.value = 7);
    BAD_VALUE("kv_len has the value 2 but `given` is 0", b->kv_len.all.value = 2);
    BAD_VALUE("scale has the value 0.5 but `given` is 0", a->scale.value = 0.5);
}

static void contradictions(void) {
    start();
    BAD_VALUE("window is 4 and left is 0", b->window = 4, b->left = bandattn_int_of(0));
    BAD_VALUE("window is 4 and right is 0", b->window = 4, b->right = bandattn_int_of(0));
    BAD_VALUE("right is 2 and causal is set", b->causal = 1, b->right = bandattn_int_of(2));
    BAD_VALUE("align and q_offset", b->align = BANDATTN_TOP_LEFT, b->q_offset = bandattn_all(0));
    BAD_VALUE("kv_len has both", b->kv_len = bandattn_all(1), b->kv_len.each = LIST(I32, 1, 1));
}

static void positions_are_never_guessed(void) {
    start();
    BAD_VALUE("causal depends on where the queries are", b->causal = 1);
    BAD_VALUE("the first at position 2", b->window = 2);
    BAD_VALUE("left depends", b->left = bandattn_int_of(100));
    BAD_VALUE("right depends", b->right = bandattn_int_of(100));
    BAD_VALUE("chunk depends", b->chunk = 4);
    BAD_VALUE("alibi_slopes depends", a->alibi_slopes = LIST(F32, 1, 1, 1, 1));
    good.args.k.shape[1] = good.args.v.shape[1] = 3;
    good.band.causal = 1;
    BAD_VALUE("does not guess", b->q_len = bandattn_all(3));
    BAD_VALUE("does not guess", b->kv_len = bandattn_all(3));
    BAD_VALUE("does not guess", b->kv_origin = bandattn_all(0));
    good.band.kv_start = bandattn_all(1);
    attend(&good);
}

static void pointers_and_workspaces(void) {
    start();
    BAD_VALUE("k.data is NULL", a->k.data = NULL);
    BAD_VALUE("out is not given", a->out = (bandattn_tensor){0});
    BAD_VALUE("v is not given", a->v = (bandattn_tensor){0});
    BAD_VALUE("aligned to its 4-byte elements", a->q.data = (char *)a->q.data + 2);
    BAD_VALUE("workspace is NULL but workspace_size is 8", a->workspace_size = 8);
    uint64_t size = 0;
    CHECK(!bandattn_workspace_size(NULL, &good.args, &size, NULL), "refused");
    good.args.workspace = TENSOR(BOOL, PLAIN, (int64_t)size).data;
    BAD_VALUE("as bandattn_workspace_size reports", a->workspace_size = size - 1);

    bandattn_error error;
    CHECK(bandattn_attention(NULL, NULL, &error) && strstr(error.message, "args is NULL"),
          "no message");
    CHECK(bandattn_reference(NULL, NULL) && bandattn_get_info(NULL, NULL, NULL) &&
              bandattn_workspace_size(NULL, &good.args, NULL, NULL) &&
              bandattn_weights(&good.args, BANDATTN_SCORES, NULL, NULL) &&
              bandattn_key_ranges(NULL, 4, NULL, NULL) &&
              bandattn_context_create(NULL, NULL, NULL) && bandattn_set_num_threads(-1, NULL),
          "NULL was accepted");
}

static void overlaps(void) {
    start();
    BAD_VALUE("out overlaps q", a->out = a->q);
    BAD_VALUE("out overlaps lse", a->lse.data = (float *)a->out.data + 5);
    BAD_VALUE("out overlaps sinks", a->sinks = bandattn_tensor1(a->out.data, F32, 4),
              fill(&a->sinks, 0), good.args.out = with_new_outputs(&good).args.out);
    BAD_VALUE("out has strides that overlap", a->out.stride[1] = 0);
    BAD_VALUE("out has strides that overlap", a->out.stride[2] = 7);
    BAD_VALUE("workspace overlaps k", a->workspace = a->k.data, a->workspace_size = 16);

    /* Slices of one buffer interleave without overlapping. */
    const bandattn_tensor fused = TENSOR(F32, PLAIN, 2, 3, 8, 8);
    fill(&fused, 1);
    BAD_VALUE("out overlaps q", a->q = slice(fused, 2, 0, 4), a->out = slice(fused, 2, 3, 4));
    good.args.q = slice(fused, 2, 0, 4);
    good.args.out = slice(fused, 2, 4, 4);
    attend(&good);
}

static void other_versions_of_a_struct(void) {
    start();
    BAD_VALUE("args.struct_size is 0: start the struct from its _INIT macro", a->struct_size = 0);
    BAD_VALUE("band.struct_size is 8", b->struct_size = 8);
    struct {
        bandattn_args known;
        int64_t newer;
    } future = {good.args, 1};
    future.known.struct_size = sizeof future;
    CHECK(bandattn_attention(NULL, &future.known, NULL) == BANDATTN_UNSUPPORTED,
          "an option was ignored");
    future.newer = 0;
    CHECK(bandattn_attention(NULL, &future.known, NULL) == BANDATTN_OK, "a zero field was refused");
}

int main(void) {
    const test tests[] = {TEST(shapes),
                          TEST(types),
                          TEST(values),
                          TEST(contradictions),
                          TEST(positions_are_never_guessed),
                          TEST(pointers_and_workspaces),
                          TEST(overlaps),
                          TEST(other_versions_of_a_struct)};
    return run_once(tests, COUNT(tests));
}
