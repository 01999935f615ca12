#include "cpu/dispatch.h"

#include "runtime/isa.h"

ba_kernels ba_choose_kernels(int max_isa, int32_t compute) {
    static const ba_kernels by_isa[] = {
        [BANDATTN_ISA_PORTABLE] = {&ba_prefill_portable, &ba_decode_portable, &ba_convert_portable},
#if defined(__x86_64__)
        [BANDATTN_ISA_AVX2] = {&ba_prefill_avx2, &ba_decode_avx2, &ba_convert_avx2},
        [BANDATTN_ISA_AVX512] = {&ba_prefill_avx512, &ba_decode_avx512, &ba_convert_avx512},
        [BANDATTN_ISA_AMX] = {&ba_prefill_amx, &ba_decode_avx512, &ba_convert_avx512},
#endif
    };
    return by_isa[ba_usable_isa(max_isa, compute == BANDATTN_BF16)];
}
