#include "cpu/dispatch.h"

#include "runtime/isa.h"

static const struct {
    ba_kernels kernels;
    const ba_kernel *bf16_prefill; /* for CPUs where it pays */
} by_isa[] = {
    [BANDATTN_ISA_PORTABLE] = {{&ba_prefill_portable, &ba_decode_portable, &ba_convert_portable},
                               NULL},
#if defined(__x86_64__)
    [BANDATTN_ISA_AVX2] = {{&ba_prefill_avx2, &ba_decode_avx2, &ba_convert_avx2}, NULL},
    [BANDATTN_ISA_AVX512] = {{&ba_prefill_avx512, &ba_decode_avx512, &ba_convert_avx512},
                             &ba_prefill_avx512_bf16},
    [BANDATTN_ISA_AMX] = {{&ba_prefill_amx, &ba_decode_avx512, &ba_convert_avx512}, NULL},
#elif defined(__aarch64__)
    [BANDATTN_ISA_NEON] = {{&ba_prefill_neon, &ba_decode_neon, &ba_convert_neon},
                           &ba_prefill_neon_bf16},
#endif
};

ba_kernels ba_choose_kernels(int max_isa, int32_t compute) {
    const bool bf16 = compute == BANDATTN_BF16;
    const int isa = ba_usable_isa(max_isa, bf16);
    ba_kernels kernels = by_isa[isa].kernels;
    if (bf16 && by_isa[isa].bf16_prefill && ba_usable_fast_bf16())
        kernels.prefill = by_isa[isa].bf16_prefill;
    return kernels;
}
