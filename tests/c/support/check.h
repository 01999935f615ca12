/* The test harness: a test is a function, and a program runs its tests on every kernel. */
#ifndef TEST_CHECK_H
#define TEST_CHECK_H

#include <inttypes.h>

#include "core/dtype.h"
#include "runtime/cpu.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* Write the condition so that NaN makes it false. */
#define CHECK(condition, ...) check_that(condition, __FILE__, __LINE__, __VA_ARGS__)
__attribute__((format(printf, 4, 5))) bool check_that(bool holds, const char *file, int line,
                                                      const char *format, ...);

typedef struct test {
    const char *name;
    void (*run)(void);
    bool cpu_only;
} test;

#define TEST(function) \
    { #function, function, false }

/* For a test of threads, or of checks that read a tensor. */
#define CPU_TEST(function) \
    { #function, function, true }

/* Both return the program's exit status. The first runs the tests once for each row of the table of
 * kernels that this binary can run here, or in a GPU's harness, once on the GPU. BANDATTN_TEST_ISA
 * may name the only instruction set to run. */
int run_on_every_kernel(const test *tests, int count);
int run_once(const test *tests, int count);

/* The same for the rows with integer kernels alone, without leaving any to a row like it. */
int run_on_integer_kernels(const test *tests, int count);

/* The row under test: its name and its features. */
extern const char *test_kernels;
extern ba_features test_features;

/* Whether a compute type may run on an int16 kernel there. */
bool test_uses_int16(int32_t compute);

/* A context on that row with three threads. */
extern bandattn_context *test_context;

/* Another, which may have a host's threads. The caller destroys it. */
bandattn_context *host_context(int32_t threads, bandattn_parallel_for parallel_for, void *user);

static inline bandattn_context *context_with(int32_t threads) {
    return host_context(threads, NULL, NULL);
}

/* Whether the prefill kernel rounds its operands when the compute type is bf16. */
extern bool test_rounds_to_bf16;

/* A GPU rounds to f16 too. */
extern bool test_on_gpu;

/* The kind of GPU that the library was built for. */
int32_t test_gpu(void);

/* Seeded random numbers. A failure prints the last seed. */
void seed_random(uint64_t seed);
int64_t random_int(int64_t lo, int64_t hi); /* both included */
double random_normal(void);
#define ONE_IN(n) (random_int(1, n) == 1)

int64_t pick_from(const int64_t *values, int count);
#define PICK(...) pick_from((const int64_t[]){__VA_ARGS__}, COUNT(((const int64_t[]){__VA_ARGS__})))

/* How many random problems to try: `usual`, times BANDATTN_TEST_SCALE if that is set. */
int trials(int usual);

#endif
