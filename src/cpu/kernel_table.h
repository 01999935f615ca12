/* The table of kernels. A call starts with the first row, and each later row that suits its CPU and
 * its compute type replaces the kernels that it has. So a row may have any of them.
 *
 * The tests, bandattn_get_info and bench_kernel all go through this table. Those that are linked
 * against the shared library, which hides the kernels, define BA_ROWS_WITHOUT_KERNELS first. */
#ifndef BA_CPU_KERNEL_TABLE_H
#define BA_CPU_KERNEL_TABLE_H

#include "cpu/kernels/backward_kernel.h"
#include "cpu/kernels/delta_rule/delta_kernel.h"
#include "cpu/kernels/indexer/indexer_kernel.h"
#include "runtime/cpu.h"

typedef struct ba_kernels {
    const ba_kernel *prefill, *decode;
    const ba_backward_kernel *backward;
    const ba_converter *convert;
    bool same_bits; /* decode gives a row the bits that prefill does */
    /* Optional, and each takes the problems on which it wins. A later row's prefill replaces the
     * first.
     */
    const ba_kernel *int16_prefill, *integer_decode;
    const ba_indexer_kernel *indexer;
    const ba_delta_kernel *delta_rule;
} ba_kernels;

enum { BA_IN_F16 = 1 << BANDATTN_F16, BA_IN_BF16 = 1 << BANDATTN_BF16 };

typedef struct ba_kernel_row {
    const char *name;
    int32_t isa;     /* the lowest `max_isa` that allows it */
    uint32_t rounds; /* the compute types that it serves; 0 if it is exact, and so serves all */
    ba_features needs;
    ba_kernels kernels;
} ba_kernel_row;

static inline bool ba_serves(const ba_kernel_row *row, int32_t compute) {
    return !row->rounds || row->rounds >> compute & 1;
}

#ifdef BA_ROWS_WITHOUT_KERNELS
#define BA_KERNELS(...) BA_ZEROS
#else
#define BA_KERNELS(...) \
    { __VA_ARGS__ }
#endif

#define BA_ALL_KERNELS(isa)                                                                \
    BA_KERNELS(&ba_prefill_##isa, &ba_decode_##isa, &ba_backward_##isa, &ba_convert_##isa, \
               .same_bits = true, .indexer = &ba_indexer_##isa,                            \
               .delta_rule = &ba_delta_rule_##isa)

#define BA_INTEGER_KERNELS(isa) \
    BA_KERNELS(.int16_prefill = &ba_prefill_##isa, .integer_decode = &ba_decode_##isa)

static const ba_kernel_row ba_kernel_table[] = {
    {"portable", BANDATTN_ISA_PORTABLE, 0, 0, BA_ALL_KERNELS(portable)},
#if defined(__x86_64__)
    {"avx2", BANDATTN_ISA_AVX2, 0, BA_CPU_AVX2, BA_ALL_KERNELS(avx2)},
    {"avx2_int16", BANDATTN_ISA_AVX2, BA_IN_F16 | BA_IN_BF16, BA_CPU_AVX2 | BA_CPU_FAST_MADDWD,
     BA_INTEGER_KERNELS(avx2_int16)},
    {"avx_vnni", BANDATTN_ISA_AVX2, BA_IN_F16 | BA_IN_BF16, BA_CPU_AVX2 | BA_CPU_AVX_VNNI,
     BA_INTEGER_KERNELS(avx_vnni)},
#ifndef BA_WITHOUT_AVX512
    {"avx512", BANDATTN_ISA_AVX512, 0, BA_CPU_AVX2 | BA_CPU_AVX512, BA_ALL_KERNELS(avx512)},
    {"avx512_vnni", BANDATTN_ISA_AVX512, BA_IN_F16 | BA_IN_BF16,
     BA_CPU_AVX2 | BA_CPU_AVX512 | BA_CPU_AVX512_VNNI, BA_INTEGER_KERNELS(avx512_vnni)},
    {"avx512_bf16", BANDATTN_ISA_AVX512, BA_IN_BF16,
     BA_CPU_AVX2 | BA_CPU_AVX512 | BA_CPU_AVX512_VNNI | BA_CPU_AVX512_BF16 | BA_CPU_FAST_DPBF16,
     BA_KERNELS(&ba_prefill_avx512_bf16, &ba_decode_avx512_bf16, &ba_backward_avx512_bf16,
                .same_bits = true)},
    {"amx", BANDATTN_ISA_AMX, BA_IN_BF16,
     BA_CPU_AVX2 | BA_CPU_AVX512 | BA_CPU_AVX512_VNNI | BA_CPU_AVX512_BF16 | BA_CPU_AMX_BF16,
     BA_KERNELS(.prefill = &ba_prefill_amx, .backward = &ba_backward_amx)},
#endif
#elif defined(__aarch64__)
    {"neon", BANDATTN_ISA_NEON, 0, BA_CPU_NEON, BA_ALL_KERNELS(neon)},
    {"neon_dot", BANDATTN_ISA_NEON, BA_IN_F16 | BA_IN_BF16, BA_CPU_NEON | BA_CPU_NEON_DOT,
     BA_KERNELS(.integer_decode = &ba_decode_neon_dot)},
    {"neon_bf16", BANDATTN_ISA_NEON, BA_IN_BF16, BA_CPU_NEON | BA_CPU_NEON_DOT | BA_CPU_NEON_BF16,
     BA_KERNELS(.prefill = &ba_prefill_neon_bf16, .backward = &ba_backward_neon_bf16)},
#endif
};

enum { BA_KERNEL_ROWS = sizeof ba_kernel_table / sizeof *ba_kernel_table };

/* The features that a context with this `max_isa` may use. 0 allows all, and an instruction set of
 * another architecture allows none. */
static inline ba_features ba_features_up_to(int64_t max_isa) {
    ba_features allowed = 0;
    for (const ba_kernel_row *row = ba_kernel_table; row < ba_kernel_table + BA_KERNEL_ROWS; row++)
        if (!max_isa || (row->isa <= max_isa &&
                         (row->isa == BANDATTN_ISA_NEON) == (max_isa == BANDATTN_ISA_NEON)))
            allowed |= row->needs;
    return allowed;
}

#endif
