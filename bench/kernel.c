/* Times one shape from C, alternating with the hardware's ceilings, for tuning a kernel. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#define BA_ROWS_WITHOUT_KERNELS
#include "api/context.h"
#include "ceiling.h"
#include "core/kv_format.h"
#include "cpu/kernel_table.h"

enum { MAX_ROUNDS = 999 };

typedef struct settings {
    long b, h, hk, d, dv, sq, sk;
    long causal, window, sinks, softcap, alibi, padding, key_range, heads_first, mla, rounds;
    long backward, dropout;     /* dropout in percent */
    long against_f32, outliers; /* outliers that send both products of int16 through f32 */
    int32_t dtype, cache;       /* `cache` is a quantised format, to be timed against `dtype` */
    const char *against;        /* another build of the library */
    const ba_kernel_row *row;   /* the last of the table to use */
} settings;

static const ba_kernel_row *row_named(const char *name) {
    for (int n = 0; n < BA_KERNEL_ROWS; n++)
        if (strcmp(name, ba_kernel_table[n].name) == 0) return &ba_kernel_table[n];
    return NULL;
}

static int32_t cache_named(const char *name) {
#define BY_NAME(its_name, id, ...) \
    if (ba_is_quantized(id) && strcmp(name, #its_name) == 0) return id;
    BA_KV_FORMATS(BY_NAME)
    return 0;
}

static bool parse(int argc, char **argv, settings *s) {
    *s = (settings){.b = 1,
                    .h = 32,
                    .hk = 8,
                    .d = 128,
                    .sq = 2048,
                    .causal = 1,
                    .rounds = 9,
                    .dtype = BANDATTN_F32};
#define OPTION(name) \
    { #name "=", &s->name }
    const struct {
        const char *name;
        long *value;
    } options[] = {OPTION(b),        OPTION(h),         OPTION(hk),          OPTION(d),
                   OPTION(dv),       OPTION(sq),        OPTION(sk),          OPTION(causal),
                   OPTION(window),   OPTION(sinks),     OPTION(softcap),     OPTION(alibi),
                   OPTION(padding),  OPTION(key_range), OPTION(heads_first), OPTION(mla),
                   OPTION(backward), OPTION(dropout),   OPTION(rounds),      OPTION(against_f32),
                   OPTION(outliers)};
    const size_t count = sizeof options / sizeof *options;
    for (int i = 1; i < argc; i++) {
        if (strstr(argv[i], ".so")) {
            s->against = argv[i];
            continue;
        }
        if (row_named(argv[i])) {
            s->row = row_named(argv[i]);
            continue;
        }
        if (cache_named(argv[i])) {
            s->cache = cache_named(argv[i]);
            continue;
        }
        size_t n = 0;
        while (n < count && strncmp(argv[i], options[n].name, strlen(options[n].name)) != 0)
            n++;
        char *end = argv[i];
        if (n < count) *options[n].value = strtol(argv[i] + strlen(options[n].name), &end, 10);
        if (n < count && !*end && *options[n].value >= 0) continue;
        s->dtype = !strcmp(argv[i], "f32")    ? BANDATTN_F32
                   : !strcmp(argv[i], "f16")  ? BANDATTN_F16
                   : !strcmp(argv[i], "bf16") ? BANDATTN_BF16
                                              : 0;
        if (s->dtype) continue;
        printf("%s is not understood. Give f32, f16 or bf16, a quantised cache such as q8_0 or i8, "
               "the path of a libbandattn.so to compare "
               "with, one of these kernels, and whole numbers for any of these options:\n",
               argv[i]);
        for (int row = 0; row < BA_KERNEL_ROWS; row++)
            printf("  %s\n", ba_kernel_table[row].name);
        for (n = 0; n < count; n++)
            printf("  %s%ld\n", options[n].name, *options[n].value);
        return false;
    }
    if (s->against && s->row) {
        puts("A kernel's name cannot be given to another build. BANDATTN_ISA caps both builds.");
        return false;
    }
    s->sk = s->sk ? s->sk : s->sq;
    s->dv = s->dv && !(s->mla && s->dv > s->d) ? s->dv : s->d;
    s->rounds = (long)ba_clamp(s->rounds, 1, MAX_ROUNDS);
    return true;
}

static void *random_buffer(int32_t dtype, long count, double low, double high) {
    static uint32_t state = 1;
    const size_t size = (size_t)ba_dtype_size(dtype);
    char *data = aligned_alloc(64, ((size_t)count * size / 64 + 1) * 64);
    if (!data) {
        puts("out of memory");
        exit(1);
    }
    for (size_t n = 0; dtype != BANDATTN_BOOL && n < (size_t)count; n++) {
        state = state * 1664525 + 1013904223;
        ba_store_real(data + n * size, dtype, low + (high - low) * (state >> 8) * 0x1p-24);
    }
    return data;
}

static bandattn_tensor activations(const settings *s, long tokens, long heads, long dim) {
    bandattn_tensor t =
        bandattn_tensor4(random_buffer(s->dtype, s->b * tokens * heads * dim, -1.7, 1.7), s->dtype,
                         s->b, tokens, heads, dim);
    if (s->heads_first) {
        t.stride[1] = dim;
        t.stride[2] = tokens * dim;
    }
    return t;
}

/* The mask and the ranges hide nothing, so that they show the cost of having the option on. */
static void describe(const settings *s, bandattn_args *args, bandattn_band *band) {
    args->q = activations(s, s->sq, s->h, s->d);
    args->k = activations(s, s->sk, s->hk, s->d);
    args->v = activations(s, s->sk, s->hk, s->dv);
    if (s->mla)
        args->v = (bandattn_tensor){args->k.data,
                                    s->dtype,
                                    4,
                                    {s->b, s->sk, s->hk, s->dv},
                                    {args->k.stride[0], args->k.stride[1], args->k.stride[2], 1}};
    args->out = activations(s, s->sq, s->h, s->dv);
    args->band = band;
    args->dropout = (double)s->dropout / 100;
    for (long key = 0; s->outliers && key < s->b * s->sk * s->hk; key++) {
        const long size = ba_dtype_size(s->dtype);
        ba_store_real((char *)args->k.data + key * s->d * size, s->dtype, 1000);
        ba_store_real((char *)args->v.data + key * (s->mla ? s->d : s->dv) * size, s->dtype, 1000);
    }
    args->softcap = (double)s->softcap;
    band->causal = s->causal != 0;
    band->window = s->window;
    band->align = BANDATTN_BOTTOM_RIGHT;
    const bandattn_tensor per_head =
        bandattn_tensor1(random_buffer(BANDATTN_F32, s->h, 0, 0.5), BANDATTN_F32, s->h);
    if (s->sinks) args->sinks = per_head;
    if (s->alibi) args->alibi_slopes = per_head;
    if (s->padding)
        args->mask =
            bandattn_tensor1(memset(random_buffer(BANDATTN_BOOL, s->sk, 0, 0), 1, (size_t)s->sk),
                             BANDATTN_BOOL, s->sk);
    static const int32_t everything[] = {0, INT32_MAX};
    if (s->key_range)
        band->key_range =
            (bandattn_tensor){(void *)everything, BANDATTN_I32, 3, {s->b, s->sq, 2}, {0, 0, 1}};
}

/* int8 and fp8 get a scale for each token and head. */
static void quantize(const settings *s, bandattn_tensor *t, int32_t *format,
                     bandattn_tensor *scale) {
    const long bytes = ba_row_bytes(s->cache, (int)t->shape[3]), rows = s->b * s->sk * s->hk;
    bandattn_append_args a = BANDATTN_APPEND_ARGS_INIT;
    a.k = *t;
    a.k_cache = bandattn_tensor4(random_buffer(BANDATTN_BOOL, rows * bytes, 0, 0),
                                 ba_format_of(s->cache).tensor_type, s->b, s->sk, s->hk, bytes);
    if (s->heads_first) a.k_cache.stride[1] = bytes, a.k_cache.stride[2] = s->sk * bytes;
    a.at = bandattn_all(0);
    a.k_format = ba_has_blocks(s->cache) ? s->cache : 0;
    a.compute_k_scale = !a.k_format;
    if (a.compute_k_scale)
        a.k_scale = bandattn_tensor4(random_buffer(BANDATTN_F32, rows, 0, 0), BANDATTN_F32, s->b,
                                     s->sk, s->hk, 1);
    bandattn_error error;
    if (bandattn_append(NULL, &a, &error)) {
        puts(error.message);
        exit(1);
    }
    *t = a.k_cache, *format = a.k_format, *scale = a.k_scale;
}

static void describe_gradients(const settings *s, bandattn_args *args, bandattn_gradients *d) {
    args->lse = bandattn_tensor3(random_buffer(BANDATTN_F32, s->b * s->h * s->sq, 0, 0),
                                 BANDATTN_F32, s->b, s->h, s->sq);
    d->d_out = activations(s, s->sq, s->h, s->dv);
    d->d_q = activations(s, s->sq, s->h, s->d);
    d->d_k = activations(s, s->sk, s->hk, s->d);
    d->d_v = activations(s, s->sk, s->hk, s->dv);
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values, long count) {
    qsort(values, (size_t)count, sizeof *values, by_value);
    return values[count / 2];
}

/* A call on one build of the library: the backward pass if it has gradients. */
typedef struct runner {
    bandattn_status (*attention)(const bandattn_context *, const bandattn_args *, bandattn_error *);
    bandattn_status (*backward)(const bandattn_context *, const bandattn_args *,
                                const bandattn_gradients *, bandattn_error *);
    const bandattn_context *context;
    const bandattn_args *args;
    const bandattn_gradients *gradients;
} runner;

static bandattn_status run(const runner *r, bandattn_error *error) {
    return r->gradients ? r->backward(r->context, r->args, r->gradients, error)
                        : r->attention(r->context, r->args, error);
}

static double seconds_per_call(const runner *r) {
    const double start = bench_seconds();
    int calls = 0;
    for (; !calls || bench_seconds() - start < 0.02; calls++)
        run(r, NULL);
    return (bench_seconds() - start) / calls;
}

/* Against another build, the same call in f32, or the same call before its cache was quantised. */
static int compare(const settings *s, const runner *own, bandattn_args baseline) {
    runner other = *own;
    if (s->against) {
        void *library = dlopen(s->against, RTLD_NOW);
        if (library) {
            *(void **)&other.attention = dlsym(library, "bandattn_attention");
            *(void **)&other.backward = dlsym(library, "bandattn_backward");
        }
        if (!library || !other.attention || !other.backward) {
            printf("%s is not a bandattn library: %s\n", s->against, dlerror());
            return 1;
        }
    } else {
        if (s->against_f32) baseline = *own->args, baseline.compute = BANDATTN_F32;
        other.args = &baseline;
    }
    double ratios[MAX_ROUNDS], times[MAX_ROUNDS];
    for (long round = 0; round < s->rounds; round++) {
        const double before = round % 2 ? seconds_per_call(&other) : 0;
        times[round] = seconds_per_call(own);
        ratios[round] = (round % 2 ? before : seconds_per_call(&other)) / times[round];
    }
    printf("%9.3f ms, %.3fx the speed of %s\n", median(times, s->rounds) * 1e3,
           median(ratios, s->rounds),
           s->against       ? "the other build"
           : s->against_f32 ? "f32 compute"
                            : "the cache in floats");
    return 0;
}

int main(int argc, char **argv) {
    settings s;
    if (!parse(argc, argv, &s)) return 2;
    bandattn_args args = BANDATTN_ARGS_INIT;
    bandattn_band band = BANDATTN_BAND_INIT;
    bandattn_info info = BANDATTN_INFO_INIT;
    bandattn_error error;
    bandattn_gradients gradients = BANDATTN_GRADIENTS_INIT;
    describe(&s, &args, &band);
    const bandattn_args in_floats = args;
    if (s.cache) {
        args.compute = s.dtype;
        quantize(&s, &args.k, &args.k_format, &args.k_scale);
        quantize(&s, &args.v, &args.v_format, &args.v_scale);
    }
    if (s.backward) describe_gradients(&s, &args, &gradients);
    if (bandattn_get_info(NULL, &info, &error)) {
        puts(error.message);
        return 1;
    }
    const bandattn_context on_row = {.threads.count = info.num_threads,
                                     .features = s.row ? s.row->needs : 0};
    const runner own = {bandattn_attention, bandattn_backward, s.row ? &on_row : NULL, &args,
                        s.backward ? &gradients : NULL};
    if (bandattn_get_info(own.context, &info, &error) ||
        bandattn_attention(own.context, &args, &error) || run(&own, &error)) {
        puts(error.message);
        return 1;
    }

    const char *kernels = info.kernels[s.dtype - BANDATTN_F32];
    if (s.row && strcmp(kernels, s.row->name) != 0) {
        printf("%s does not run this type on this CPU: %s would\n", s.row->name, kernels);
        return 1;
    }
    if (s.against || s.against_f32 || s.cache) return compare(&s, &own, in_floats);

    double pairs = 0;
    for (long i = 0; i < s.sq; i++)
        pairs += (double)ba_clamp(s.causal || s.window ? s.sk - s.sq + i + 1 : s.sk, 0,
                                  s.window ? s.window : s.sk);
    const long channels = s.backward ? 3 * s.d + 2 * s.dv : s.d + s.dv;
    const double flop = 2 * pairs * (double)(s.b * s.h * channels);
    const long keys = s.window ? (long)ba_min(s.sk, s.window + s.sq - 1) : s.sk;
    const double bytes = (double)(s.b * keys * s.hk * (s.d + s.dv) * ba_dtype_size(s.dtype));
    const bool memory_bound = s.sq <= 16;
    const int isa = (int)info.isa;

    double times[MAX_ROUNDS], of_compute[MAX_ROUNDS], of_reads[MAX_ROUNDS];
    for (long round = 0; round < s.rounds; round++) {
        const double compute = bench_compute_ceiling(kernels, info.num_threads);
        const double reads = memory_bound ? bench_read_ceiling(isa, info.num_threads) : INFINITY;
        times[round] = seconds_per_call(&own);
        of_compute[round] = flop / times[round] / compute;
        of_reads[round] = bytes / times[round] / reads;
    }
    const double time = median(times, s.rounds);
    printf("%s, %d threads: %9.3f ms, %6.1f GFLOP/s (%.1f%% of the ceiling)", kernels,
           info.num_threads, time * 1e3, flop / time * 1e-9, 100 * median(of_compute, s.rounds));
    if (memory_bound)
        printf(", %.1f GB/s (%.1f%%)", bytes / time * 1e-9, 100 * median(of_reads, s.rounds));
    printf("\n");
    return 0;
}
