/* should_stop ends a call, and leaves the library fit for the next. */
#include "support/backward.h"

typedef struct countdown {
    int left, asked;
} countdown;

static _Thread_local bool is_the_caller;

static int32_t count_down(void *user) {
    volatile float tiny = 0x1p-126f;
    CHECK(is_the_caller, "it was asked on another thread");
    CHECK(tiny / 2 > 0, "it was asked with subnormals flushed");
    countdown *c = user;
    return ++c->asked > c->left;
}

typedef enum function { FORWARD, BACKWARD, REFERENCE, FUNCTIONS } function;

static bandattn_status run(function f, const bandattn_context *context, call *c,
                           const bandattn_gradients *d, countdown *count) {
    is_the_caller = true;
    c->args.should_stop = count_down;
    c->args.user = count;
    if (f == REFERENCE) return bandattn_reference(args_of(c), NULL);
    return f == FORWARD ? bandattn_attention(context, args_of(c), NULL)
                        : bandattn_backward(context, args_of(c), d, NULL);
}

static call long_call(void) {
    return random_call(
        (sizes){.sq = 300, .sk = 700, .batch = 2, .heads = 2, .dim = 8, .dtype = BF16});
}

static void one_thread_stops_at_once(void) {
    bandattn_context *context = context_with(1);
    for (function f = FORWARD; f < FUNCTIONS; f++) {
        call c = long_call();
        const bandattn_gradients d = all_gradients(&c);
        attend(&c);
        countdown count = {.left = 4};
        CHECK(run(f, context, &c, &d, &count) == BANDATTN_INTERRUPTED && count.asked == 5,
              "function %d asked %d times", (int)f, count.asked);
    }
    bandattn_context_destroy(context);
}

/* The other threads may finish before the caller's is asked so often. */
static void several_threads_all_return(void) {
    call whole = long_call();
    const bandattn_gradients d = all_gradients(&whole), other_d = with_new_gradients(&d, 0);
    attend(&whole);
    differentiate(&whole, &d);
    call c = with_new_outputs(&whole);
    for (int left = 0; left < 12; left++) {
        for (function f = FORWARD; f <= BACKWARD; f++) {
            countdown count = {.left = left}, never = {.left = INT32_MAX};
            const bandattn_status status = run(f, test_context, &c, &other_d, &count);
            CHECK(status == (count.asked > left ? BANDATTN_INTERRUPTED : BANDATTN_OK), "status %d",
                  status);
            CHECK(!run(f, test_context, &c, &other_d, &never), "the next call failed");
        }
        CHECK(same_results(&whole, &c) && same_gradients(&d, &other_d), "the next call differs");
    }
}

int main(void) {
    const test tests[] = {TEST(one_thread_stops_at_once), TEST(several_threads_all_return)};
    return run_on_every_kernel(tests, COUNT(tests));
}
