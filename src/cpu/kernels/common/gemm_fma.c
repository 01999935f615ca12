/* The products on FMA units. */
#define GEMM_TABLE with_vec(ba_gemm_f32)
#include "cpu/kernels/common/gemm_template.h"

INLINE vec multiply_add(vec a, vec b, vec c) { return vec_fma(a, b, c); }
