/* The library in unusual processes: after a fork, on new threads, with AMX refused, and with its
 * environment variables set. Each test runs in a child of its own, because the library sets itself
 * up once. Given an instruction set's name, the program also requires that the library chooses it,
 * for runs on an emulated CPU. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/calls.h"

static const char *expected_isa;

static call causal_ramp(int32_t dtype) {
    call c = RAMP(.sq = 256, .sk = 256, .dtype = dtype);
    c.band.causal = 1;
    return c;
}

static bool ramp_is_right(call *c) {
    if (bandattn_attention(NULL, args_of(c), NULL)) return false;
    for (int64_t n = 0; n < count_of(&c->args.out); n++) {
        const int64_t row = n / 64;
        const double wanted = (double)row / 2 + 1, allowed = c->args.q.dtype == F32 ? 0 : 0x1p-11;
        if (!(fabs(get(&c->args.out, n) - wanted) <= allowed * wanted)) return false;
    }
    return true;
}

static bool succeeds_in_a_child(bool (*body)(void)) {
    const pid_t child = fork();
    if (child == 0) _exit(!body());
    int status;
    return waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 0;
}

static bandattn_info default_info(void) {
    bandattn_info info = BANDATTN_INFO_INIT;
    bandattn_get_info(NULL, &info, NULL);
    return info;
}

static bool both_types(void) {
    call wide = causal_ramp(F32), narrow = causal_ramp(BF16);
    return !bandattn_set_num_threads(4, NULL) && ramp_is_right(&wide) && ramp_is_right(&narrow);
}

static bool before_and_after_a_fork(void) {
    return both_types() && succeeds_in_a_child(both_types) && both_types();
}

static void *ramp_on_a_thread(void *c) { return ramp_is_right(c) ? c : NULL; }

static bool from_new_threads_at_once(void) {
    call calls[4];
    pthread_t threads[COUNT(calls)];
    for (int i = 0; i < COUNT(calls); i++)
        calls[i] = causal_ramp(BF16);
    for (int i = 0; i < COUNT(calls); i++)
        if (pthread_create(&threads[i], NULL, ramp_on_a_thread, &calls[i])) return false;
    bool right = true;
    for (int i = 0; i < COUNT(calls); i++) {
        void *result = NULL;
        right &= !pthread_join(threads[i], &result) && result;
    }
    return right;
}

/* Linux refuses AMX while a thread has a signal stack too small for the tiles. */
static bool with_amx_refused(void) {
    static char memory[8192];
    const stack_t stack = {.ss_sp = memory, .ss_size = sizeof memory};
    return !sigaltstack(&stack, NULL) && both_types() && default_info().isa != BANDATTN_ISA_AMX;
}

static bool capped_by_the_environment(void) {
    setenv("BANDATTN_ISA", " Portable\r", 1);
    setenv("BANDATTN_NUM_THREADS", "5", 1);
    const bandattn_info info = default_info();
    return info.isa == BANDATTN_ISA_PORTABLE && info.num_threads == 5 && both_types() &&
           default_info().num_threads == 4 && !bandattn_set_num_threads(0, NULL) &&
           default_info().num_threads == 5;
}

static bool refuses_variable(const char *name, const char *value) {
    call c = causal_ramp(F32);
    bandattn_error error;
    setenv(name, value, 1);
    return bandattn_attention(NULL, args_of(&c), &error) == BANDATTN_BAD_VALUE &&
           strstr(error.message, name) && strstr(error.message, value);
}

static bool bad_isa_variable(void) { return refuses_variable("BANDATTN_ISA", "avx 2"); }
static bool bad_thread_variable(void) { return refuses_variable("BANDATTN_NUM_THREADS", "four"); }

static bool names_its_kernels(void) {
    if (expected_isa && strcmp(default_info().kernels[0], expected_isa) != 0) return false;
    return both_types() && (!expected_isa || strcmp(default_info().isa_name, expected_isa) == 0);
}

static void other_processes(void) {
    CHECK(succeeds_in_a_child(names_its_kernels), "wrong kernels, or they failed");
    CHECK(succeeds_in_a_child(from_new_threads_at_once), "failed on new threads");
    CHECK(succeeds_in_a_child(with_amx_refused), "failed without AMX");
    CHECK(succeeds_in_a_child(capped_by_the_environment), "the environment was not obeyed");
    CHECK(succeeds_in_a_child(bad_isa_variable), "a bad BANDATTN_ISA was not named");
    CHECK(succeeds_in_a_child(bad_thread_variable), "a bad BANDATTN_NUM_THREADS was not named");
}

/* Last, and in this process, since only the first process runs on OpenMP. */
static void a_fork_after_threads(void) { CHECK(before_and_after_a_fork(), "failed around a fork"); }

int main(int argc, char **argv) {
    expected_isa = argc > 1 ? argv[1] : NULL;
    unsetenv("BANDATTN_ISA");
    const test tests[] = {TEST(other_processes), TEST(a_fork_after_threads)};
    /* qemu 7.2 aborts when a child of a threaded process starts a thread. */
    return run_once(tests, expected_isa || getenv("QEMU_CPU") ? 1 : COUNT(tests));
}
