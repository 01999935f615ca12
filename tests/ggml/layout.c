/* Compiles only if abi.h agrees with ggml's own headers. */
#include "abi.h"

#include "ggml-cpu-impl.h"
#include "ggml.h"

#define SAME(a, b) _Static_assert((long)(a) == (long)(b), #a " differs from " #b)

#define SAME_FIELD(ours, theirs, field)                   \
    SAME(offsetof(ours, field), offsetof(theirs, field)); \
    SAME(sizeof((ours){0}.field), sizeof((theirs){0}.field))

// NOLINTBEGIN(bugprone-sizeof-expression): some fields are pointers
SAME_FIELD(abi_tensor, struct ggml_tensor, type);
SAME_FIELD(abi_tensor, struct ggml_tensor, ne);
SAME_FIELD(abi_tensor, struct ggml_tensor, nb);
SAME_FIELD(abi_tensor, struct ggml_tensor, op);
SAME_FIELD(abi_tensor, struct ggml_tensor, op_params);
SAME_FIELD(abi_tensor, struct ggml_tensor, src);
SAME_FIELD(abi_tensor, struct ggml_tensor, data);
SAME(offsetof(abi_tensor, name), offsetof(struct ggml_tensor, name));

SAME(sizeof(abi_params), sizeof(struct ggml_compute_params));
SAME_FIELD(abi_params, struct ggml_compute_params, ith);
SAME_FIELD(abi_params, struct ggml_compute_params, nth);
SAME_FIELD(abi_params, struct ggml_compute_params, use_ref);

SAME(sizeof(abi_init_params), sizeof(struct ggml_init_params));
SAME_FIELD(abi_init_params, struct ggml_init_params, mem_size);
SAME_FIELD(abi_init_params, struct ggml_init_params, no_alloc);
// NOLINTEND(bugprone-sizeof-expression)

SAME(ABI_F32, GGML_TYPE_F32);
SAME(ABI_F16, GGML_TYPE_F16);
SAME(ABI_F8_E4M3, GGML_TYPE_F8_E4M3);
#define SAME_NUMBER(name, NAME, number, bytes) SAME(number, GGML_TYPE_##NAME);
ABI_BLOCK_TYPES(SAME_NUMBER)
SAME(ABI_I32, GGML_TYPE_I32);
SAME(ABI_BF16, GGML_TYPE_BF16);
SAME(ABI_PREC_UNDEFINED, GGML_PREC_UNDEFINED);
SAME(ABI_PREC_F32, GGML_PREC_F32);
SAME(ABI_PREC_BF16, GGML_PREC_BF16);
SAME(ABI_SOURCES, GGML_MAX_SRC);
SAME(ABI_MAX_THREADS, GGML_MAX_N_THREADS);
SAME(ABI_ALL_THREADS, GGML_N_TASKS_MAX);
SAME(ABI_STATUS_FAILED, GGML_STATUS_FAILED);
