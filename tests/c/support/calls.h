/* Making attention calls and checking their results. */
#ifndef TEST_CALLS_H
#define TEST_CALLS_H

#include "support/check.h"
#include "support/tensors.h"

enum { F32 = BANDATTN_F32, F16 = BANDATTN_F16, BF16 = BANDATTN_BF16, F64 = BANDATTN_F64 };
enum { BOOL = BANDATTN_BOOL, I32 = BANDATTN_I32, I64 = BANDATTN_I64 };

/* So many rows on a KV head run on the prefill kernel with any count of keys. The decode kernel may
 * take fewer, so a test of prefill uses this name. test_plan.c checks it. */
enum { PREFILL_ROWS = 65 };

typedef struct call {
    bandattn_args args;
    bandattn_band band;
} call;

/* The arguments, pointing at this copy's band. */
const bandattn_args *args_of(call *c);

/* Zero means B = H = Hk = 1, D = Dv = 64 and f32. */
typedef struct sizes {
    int64_t sq, sk, batch, heads, kv_heads, dim, v_dim;
    int32_t dtype;
} sizes;

/* Normal random q, k and v, with an f32 output and an LSE. */
call random_call(sizes s);

/* Q = 0 and V[j] = j + 1, so a row that sees keys a..b gives (a + b) / 2 + 1. */
call ramp_call(sizes s);
#define RAMP(...) ramp_call((sizes){__VA_ARGS__})

/* Runs on the test's context, and requires success. */
void attend(call *c);

/* A copy with outputs of its own. */
call with_new_outputs(const call *c);
bool same_results(const call *a, const call *b);

/* Requires the bits of a finished call on 1 and on 8 threads, in contexts that `new_context` makes.
 */
void check_other_thread_counts(const call *c, bandattn_context *(*new_context)(int32_t threads));

/* Sets to NaN every slot that key_blocks and the band, without its key_range, hide from all
 * queries, and every query past q_len. */
void poison_unused(call *c);

/* For sequence b. */
int64_t per_seq_value(const bandattn_per_seq *values, int64_t b, int64_t fallback);

/* Requires that the call fails with this status and a message with these words, and writes
 * nothing. */
#define CHECK_REFUSED(c, status, words) check_refused(c, status, words, __FILE__, __LINE__)
void check_refused(call *c, bandattn_status status, const char *words, const char *file, int line);

#endif
