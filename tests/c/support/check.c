#include "support/check.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define BA_ROWS_WITHOUT_KERNELS
#include "api/context.h"
#include "cpu/kernel_table.h"
#include "support/tensors.h"

const char *test_kernels = "";
ba_features test_features = UINT32_MAX;
static uint32_t int16_types;
bool test_rounds_to_bf16, test_on_gpu;
bandattn_context *test_context;

static _Atomic int failures;
static int passed, failed;
static uint64_t last_seed, random_state;

bool check_that(bool holds, const char *file, int line, const char *format, ...) {
    if (holds || ++failures > 10) return holds;
    printf("  %s:%d (seed %" PRIu64 "): ", strrchr(file, '/') + 1, line, last_seed);
    va_list values;
    va_start(values, format);
    vprintf(format, values); // NOLINT(clang-analyzer-valist.Uninitialized): a false alarm
    va_end(values);
    printf("\n");
    return false;
}

static void run_tests(const test *tests, int count, const char *kernel) {
    (void)setvbuf(stdout, NULL, _IONBF, 0);
    for (int i = 0; i < count; i++) {
        if (test_on_gpu && tests[i].cpu_only) continue;
        failures = 0;
        seed_random(0);
        tests[i].run();
        free_tensors();
        printf("%s %s %s\n", failures ? "FAILED" : "ok", tests[i].name, kernel);
        *(failures ? &failed : &passed) += 1;
    }
}

int run_once(const test *tests, int count) {
    run_tests(tests, count, "");
    return failed || !passed;
}

int32_t test_gpu(void) {
    bandattn_info info = BANDATTN_INFO_INIT;
    return bandattn_get_info(NULL, &info, NULL) ? 0 : (int32_t)info.gpu;
}

/* No option of the API can choose between two rows of one instruction set. */
bandattn_context *host_context(int32_t threads, bandattn_parallel_for parallel_for, void *user) {
    const bandattn_options options = {sizeof options, threads, .parallel_for = parallel_for,
                                      .user = user};
    bandattn_context *context = NULL;
    if (bandattn_context_create(&options, &context, NULL)) abort();
    context->features = test_features;
    return context;
}

bool test_uses_int16(int32_t compute) { return int16_types >> compute & 1; }

#ifdef ON_GPU

int run_on_every_kernel(const test *tests, int count) {
    const bandattn_options options = {sizeof options, .device = test_gpu()};
    bandattn_error error;
    const bandattn_status status = bandattn_context_create(&options, &test_context, &error);
    if (status) {
        puts(error.message);
        return status == BANDATTN_DEVICE_ERROR ? SKIPPED : 1;
    }
    test_on_gpu = test_rounds_to_bf16 = true;
    run_tests(tests, count, "gpu");
    bandattn_context_destroy(test_context);
    return failed || !passed;
}

#else

static const ba_kernel_row *const end_of_table = ba_kernel_table + BA_KERNEL_ROWS;

static bool has_integers(const ba_kernel_row *row) { return row->rounds & BA_IN_F16; }
static bool is_int16(const ba_kernel_row *row) {
    return has_integers(row) && row->isa != BANDATTN_ISA_NEON;
}

/* Makes the row the one under test. Returns the name of its instruction set, or NULL if the library
 * does not run it here. */
static const char *choose_row(const ba_kernel_row *row) {
    test_kernels = row->name;
    test_features = row->needs;
    bandattn_context_destroy(test_context);
    test_context = context_with(3);
    bandattn_info info = BANDATTN_INFO_INIT;
    if (bandattn_get_info(test_context, &info, NULL)) abort();
    bool runs = false;
    int16_types = 0;
    for (const ba_kernel_row *used = ba_kernel_table; used < end_of_table; used++) {
        for (int32_t type = BANDATTN_F32; type <= BANDATTN_BF16; type++) {
            if (strcmp(info.kernels[type - BANDATTN_F32], used->name) != 0) continue;
            runs |= used == row;
            int16_types |= (uint32_t)is_int16(used) << type;
            if (type == BANDATTN_BF16) test_rounds_to_bf16 = used->rounds == BA_IN_BF16;
        }
    }
    return runs ? info.isa_name : NULL;
}

/* The next row may leave a compute type to this one, which then needs no run of its own. */
static bool runs_with_the_next(const ba_kernel_row *row) {
    const ba_kernel_row *next = row + 1;
    const uint32_t types = row->rounds ? row->rounds : UINT32_MAX;
    return next < end_of_table && next->rounds && types & ~next->rounds && next->isa == row->isa &&
           !(row->needs & ~next->needs) && choose_row(next);
}

static void run_on(const ba_kernel_row *row, const test *tests, int count) {
    const char *only = getenv("BANDATTN_TEST_ISA"), *isa = choose_row(row);
    if (isa && (!only || !*only || strcmp(only, isa) == 0)) run_tests(tests, count, row->name);
}

/* AVX-VNNI differs from the row before it in its products alone, and test_int16.c holds the two to
 * the same bits. */
int run_on_every_kernel(const test *tests, int count) {
    for (const ba_kernel_row *row = ba_kernel_table; row < end_of_table; row++)
        if (row->isa >= FIRST_ISA && !(row->needs & BA_CPU_AVX_VNNI) && !runs_with_the_next(row))
            run_on(row, tests, count);
    bandattn_context_destroy(test_context);
    return failed || !passed;
}

int run_on_integer_kernels(const test *tests, int count) {
    for (const ba_kernel_row *row = ba_kernel_table; row < end_of_table; row++)
        if (has_integers(row) && (row->isa >= FIRST_ISA || row->needs & BA_CPU_AVX_VNNI))
            run_on(row, tests, count);
    bandattn_context_destroy(test_context);
    return passed || failed ? failed > 0 : SKIPPED;
}

#endif

void seed_random(uint64_t seed) { random_state = last_seed = seed; }

/* SplitMix64. */
static uint64_t random_bits(void) {
    uint64_t z = random_state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

int64_t random_int(int64_t lo, int64_t hi) {
    return lo + (int64_t)(random_bits() % (uint64_t)(hi - lo + 1));
}

/* A sum of four uniform numbers: near enough, and fast. */
double random_normal(void) {
    uint64_t bits = random_bits(), sum = 0;
    for (int i = 0; i < 4; i++, bits >>= 16)
        sum += bits & 0xffff;
    return ((double)sum / 65535 - 2) * sqrt(3);
}

int64_t pick_from(const int64_t *values, int count) { return values[random_int(0, count - 1)]; }

int trials(int usual) {
    const char *scale = getenv("BANDATTN_TEST_SCALE");
    return (int)ceil(usual * (scale ? strtod(scale, NULL) : 1));
}
