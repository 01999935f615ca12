/* The products with VDPBF16PS. */
#define GEMM_TABLE with_vec(ba_gemm_bf16)
#include "cpu/kernels/common/gemm_template.h"
#include "cpu/kernels/simd/pairs_avx512.h"

INLINE vec multiply_add(vec a, vec b, vec c) { return multiply_add_pairs(a, b, c); }
