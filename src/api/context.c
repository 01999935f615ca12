#include "api/context.h"

#include <ctype.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "api/growable.h"
#include "cpu/dispatch.h"
#include "runtime/os.h"

static const char *const isa_names[] = {"", "portable", "avx2", "avx512", "amx", "neon"};
enum { ISA_COUNT = sizeof isa_names / sizeof *isa_names };

static bandattn_context default_context;
static bandattn_error environment_error;
static _Atomic int32_t chosen_threads;

/* Reads a variable in lower case, without the blanks around it. A second word makes it match
 * nothing. */
static const char *read_word(const char *name, char word[32]) {
    const char *value = getenv(name);
    char extra;
    word[0] = '\0';
    if (value && sscanf(value, "%31s %c", word, &extra) == 2) word[0] = '?';
    for (char *c = word; *c; c++)
        *c = (char)tolower((unsigned char)*c);
    return value;
}

static void read_environment(void) {
    char word[32], *end;
    const char *value = read_word("BANDATTN_ISA", word);
    int isa = 0;
    while (isa < ISA_COUNT && strcmp(word, isa_names[isa]) != 0)
        isa++;
    default_context.features = ba_features_up_to(isa);
    if (isa == ISA_COUNT)
        ba_describe(&environment_error,
                    "BANDATTN_ISA is \"%s\": it must be portable, avx2, avx512, amx or neon",
                    value);

    value = read_word("BANDATTN_NUM_THREADS", word);
    const long count = strtol(word, &end, 10);
    default_context.threads.count = (int32_t)count;
    if (*end || count < 0 || count > BA_MAX_THREADS)
        ba_describe(&environment_error, "BANDATTN_NUM_THREADS is \"%s\": it must be 1 to %d", value,
                    BA_MAX_THREADS);
}

bandattn_status ba_resolve_context(const bandattn_context *given, bandattn_context *context,
                                   bandattn_error *error) {
    if (given) {
        *context = *given;
    } else {
        static ba_once once = BA_ONCE_INIT;
        ba_call_once(&once, read_environment);
        if (environment_error.message[0]) return BA_BAD_VALUE("%s", environment_error.message);
        *context = default_context;
        const int32_t chosen = chosen_threads;
        if (chosen) context->threads.count = chosen;
    }
    if (!context->threads.count) context->threads.count = ba_default_thread_count();
    return BANDATTN_OK;
}

static bandattn_status check_thread_count(int32_t count, bandattn_error *error) {
    if (count < 0 || count > BA_MAX_THREADS)
        return BA_BAD_VALUE("num_threads is %d: it must be 1 to %d, or 0 for the default", count,
                            BA_MAX_THREADS);
    return BANDATTN_OK;
}

bandattn_status bandattn_context_create(const bandattn_options *options, bandattn_context **context,
                                        bandattn_error *error) {
    bandattn_options o;
    BA_TRY(ba_read_struct("options", options, BA_SIZE_THROUGH(bandattn_options, stream), &o,
                          sizeof o, error));
    BA_TRY(check_thread_count(o.num_threads, error));
    if (o.max_isa < 0 || o.max_isa >= ISA_COUNT)
        return BA_BAD_VALUE("max_isa is " I64 ": it must be a BANDATTN_ISA_ constant", o.max_isa);
    if (o.device < BANDATTN_CPU || o.device > BANDATTN_HIP)
        return BA_BAD_VALUE("device is %d: it must be BANDATTN_CPU, BANDATTN_CUDA or BANDATTN_HIP",
                            o.device);
    if (o.device && o.device != ba_gpu_kind())
        return BA_FAIL(
            BANDATTN_UNSUPPORTED,
            "device is %s, but this bandattn was built without it: build with -DBANDATTN_%s=ON",
            ba_device_name(o.device), ba_device_name(o.device));
    if (!o.device && (o.device_index || o.stream))
        return BA_BAD_VALUE(
            "device_index or stream is set, but the device is the CPU: set `device`");
    const ba_device device = {o.device, o.device_index, o.stream};
    if (o.device) BA_TRY(ba_gpu_check(&device, error));
    if (!context) return BA_BAD_VALUE("context is NULL: it must point at where the result goes");
    bandattn_context *made = malloc(sizeof *made);
    if (!made) return BA_FAIL(BANDATTN_NO_MEMORY, "no memory for a context");
    *made = (bandattn_context){
        {o.num_threads, o.parallel_for, o.user}, ba_features_up_to(o.max_isa), device};
    *context = made;
    return BANDATTN_OK;
}

void bandattn_context_destroy(bandattn_context *context) { free(context); }

bandattn_status bandattn_set_num_threads(int32_t count, bandattn_error *error) {
    BA_TRY(check_thread_count(count, error));
    chosen_threads = count;
    return BANDATTN_OK;
}

bandattn_status bandattn_get_info(const bandattn_context *context, bandattn_info *info,
                                  bandattn_error *error) {
    size_t size;
    bandattn_context c;
    BA_TRY(ba_check_struct_size("info", info, BA_SIZE_THROUGH(bandattn_info, gpu), &size, error));
    BA_TRY(ba_resolve_context(context, &c, error));
    bandattn_info own = {info->struct_size, c.threads.count,
                         .threading = ba_threading_name(&c.threads), .version = BANDATTN_VERSION,
                         .gpu = ba_gpu_kind()};
    for (int32_t compute = BANDATTN_F32; compute <= BANDATTN_BF16; compute++) {
        const ba_kernel_row *row = ba_last_row(c.features, compute);
        own.kernels[compute - BANDATTN_F32] = row->name;
        own.isa = ba_max(own.isa, row->isa);
    }
    own.isa_name = isa_names[own.isa];
    memcpy(info, &own, size < sizeof own ? size : sizeof own);
    return BANDATTN_OK;
}
