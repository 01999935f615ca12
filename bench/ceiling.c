#include "ceiling.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#define UNROLL _Pragma("GCC unroll 32")
enum { ITERATIONS = 4000000, LINE = 64, STREAMS = 4 };

double bench_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* The body of a function that runs FMAs and returns the FLOP done. It needs enough independent
 * accumulators to hide the latency. */
#define FMA_LOOP(bytes, accumulators, in_register)         \
    typedef float vec __attribute__((vector_size(bytes))); \
    vec x = {0}, acc[accumulators] = {{0}};                \
    for (int n = 0; n < ITERATIONS; n++) {                 \
        UNROLL                                             \
        for (int i = 0; i < (accumulators); i++) {         \
            __asm__ volatile("" : in_register(x));         \
            acc[i] += x * x;                               \
            __asm__ volatile("" : in_register(acc[i]));    \
        }                                                  \
    }                                                      \
    return 2.0 * ITERATIONS * (accumulators) * (bytes) / sizeof(float)

/* The body of a function that reads every byte. Several streams keep more lines in flight. */
#define READ_LOOP(bytes)                                                       \
    typedef uint64_t vec __attribute__((vector_size(bytes)));                  \
    const size_t part = size / STREAMS / sizeof(vec);                          \
    vec all = {0};                                                             \
    for (size_t at = 0; at < part; at += LINE / sizeof(vec)) {                 \
        UNROLL                                                                 \
        for (size_t i = 0; i < STREAMS * (LINE / sizeof(vec)); i++)            \
            all |= ((const vec *)data)[i % STREAMS * part + at + i / STREAMS]; \
    }                                                                          \
    __asm__ volatile("" : : "m"(all))

#if defined(__x86_64__)

#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,fma")))
#define AVX512 __attribute__((target("avx512f")))

static double fma_portable(void) { FMA_LOOP(16, 12, "+x"); }
AVX2 static double fma_avx2(void) { FMA_LOOP(32, 12, "+x"); }
AVX512 static double fma_avx512(void) { FMA_LOOP(64, 24, "+v"); }
AVX2 static void read_avx2(const char *data, size_t size) { READ_LOOP(32); }
AVX512 static void read_avx512(const char *data, size_t size) { READ_LOOP(64); }

__attribute__((target("avx512f,avx512bf16"))) static double dpbf16_avx512(void) {
    enum { ACCUMULATORS = 24 };
    __m512 x = {0}, acc[ACCUMULATORS] = {{0}};
    for (int n = 0; n < ITERATIONS; n++) {
        UNROLL
        for (int i = 0; i < ACCUMULATORS; i++) {
            acc[i] = _mm512_dpbf16_ps(acc[i], __extension__(__m512bh) x, __extension__(__m512bh) x);
            __asm__ volatile("" : "+v"(acc[i]), "+v"(x));
        }
    }
    return 2.0 * ITERATIONS * ACCUMULATORS * 32;
}

/* The same for a product of int16 pairs, as text for the assembler with %0 += %1 . %1. */
// NOLINTBEGIN(bugprone-macro-parentheses): the assembler takes a bare string
#define WORD_LOOP(bytes, accumulators, in_register, instructions)           \
    typedef float vec __attribute__((vector_size(bytes)));                  \
    vec x = {0}, spare, acc[accumulators] = {{0}};                          \
    for (int n = 0; n < ITERATIONS; n++) {                                  \
        UNROLL                                                              \
        for (int i = 0; i < (accumulators); i++)                            \
            __asm__ volatile(instructions                                   \
                             : "+" in_register(acc[i]), "+" in_register(x), \
                               "=" in_register(spare));                     \
    }                                                                       \
    return 2.0 * ITERATIONS * (accumulators) * (bytes) / sizeof(int16_t)
// NOLINTEND(bugprone-macro-parentheses)

AVX2 static double maddwd_avx2(void) {
    WORD_LOOP(32, 12, "x", "vpmaddwd %1, %1, %2; vpaddd %2, %0, %0");
}
AVX2 static double dpwssd_avx(void) { WORD_LOOP(32, 12, "x", "%{vex%} vpdpwssd %1, %1, %0"); }
AVX512 static double dpwssd_avx512(void) { WORD_LOOP(64, 24, "v", "vpdpwssd %1, %1, %0"); }

__attribute__((target("amx-tile,amx-bf16"))) static double dpbf16_amx(void) {
    static const uint8_t config[64] = {
        [0] = 1,   [16] = 64, [18] = 64, [20] = 64, [22] = 64, [24] = 64,
        [26] = 64, [28] = 64, [30] = 64, [48] = 16, [49] = 16, [50] = 16,
        [51] = 16, [52] = 16, [53] = 16, [54] = 16, [55] = 16};
    enum { TILE_ITERATIONS = ITERATIONS / 8 };
    _tile_loadconfig(config);
    for (int n = 0; n < TILE_ITERATIONS; n++) {
        _tile_dpbf16ps(0, 4, 6);
        _tile_dpbf16ps(1, 4, 7);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    _tile_release();
    return 2.0 * TILE_ITERATIONS * 4 * 16 * 16 * 32;
}

#else

static double fma_portable(void) { FMA_LOOP(16, 24, "+w"); }

#endif

static void read_portable(const char *data, size_t size) { READ_LOOP(16); }

static void (*const reads[])(const char *data, size_t size) = {
    [BANDATTN_ISA_PORTABLE] = read_portable,
#if defined(__x86_64__)
    [BANDATTN_ISA_AVX2] = read_avx2,         [BANDATTN_ISA_AVX512] = read_avx512,
    [BANDATTN_ISA_AMX] = read_avx512,
#endif
    [BANDATTN_ISA_NEON] = read_portable,
};

static const struct {
    const char *kernels;
    double (*loop)(void);
} products[] = {
    {"portable", fma_portable},
#if defined(__x86_64__)
    {"avx2", fma_avx2},         {"avx2_int16", maddwd_avx2},    {"avx_vnni", dpwssd_avx},
    {"avx512", fma_avx512},     {"avx512_vnni", dpwssd_avx512}, {"avx512_bf16", dpbf16_avx512},
    {"amx", dpbf16_amx},
#endif
};

double bench_compute_ceiling(const char *kernels, int threads) {
    double (*compute)(void) = fma_portable;
    for (size_t n = 0; n < sizeof products / sizeof *products; n++)
        if (strcmp(kernels, products[n].kernels) == 0) compute = products[n].loop;
    const double start = bench_seconds();
    double flop = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : flop)
    for (int thread = 0; thread < threads; thread++)
        flop += compute();
    return flop / (bench_seconds() - start);
}

double bench_read_ceiling(int isa, int threads) {
    const size_t size = (size_t)1 << 30, per_thread = size / (size_t)threads / 4096 * 4096;
    static char *buffer;
    if (!buffer) {
        buffer = aligned_alloc(4096, size);
        if (!buffer) return 0;
        memset(buffer, 1, size);
    }
    const double start = bench_seconds();
#pragma omp parallel for num_threads(threads)
    for (int thread = 0; thread < threads; thread++)
        reads[isa](buffer + (size_t)thread * per_thread, per_thread);
    return (double)per_thread * threads / (bench_seconds() - start);
}
