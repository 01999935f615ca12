/* The part of PyTorch's stable C ABI that a route uses, as of torch 2.10. It is looked up in the
 * running process, so the extension neither links PyTorch nor needs its headers. */
#ifndef BINDING_ROUTE_TORCH_ABI_H
#define BINDING_ROUTE_TORCH_ABI_H

#include <stdbool.h>
#include <stdint.h>

#define TORCH_ABI_VERSION ((uint64_t)2 << 56 | (uint64_t)10 << 48)

typedef struct torch_tensor *torch_tensor;
typedef struct torch_library *torch_library;
typedef int32_t torch_error; /* 0 is success */

/* An argument or a result on an operator's stack. Whoever takes it from there owns it. */
typedef union torch_value {
    torch_tensor tensor;
    int64_t integer;
    double real;
    bool flag;
    union torch_value *optional; /* NULL for None */
} torch_value;

typedef void torch_kernel(torch_value *stack, uint64_t arguments, uint64_t results);

/* X(our name, PyTorch's, the result, the parameters...) */
#define TORCH_FUNCTIONS(X)                                                                      \
    X(open_library, "aoti_torch_library_init_impl", torch_error, const char *space,             \
      const char *key, const char *file, uint32_t line, torch_library *)                        \
    X(add_kernel, "torch_library_impl", torch_error, torch_library, const char *name,           \
      torch_kernel *, uint64_t version)                                                         \
    X(close_library, "aoti_torch_delete_library_object", torch_error, torch_library)            \
    X(call, "torch_call_dispatcher", torch_error, const char *name, const char *overload,       \
      torch_value *stack, uint64_t version)                                                     \
    X(throw_unless, "aoti_torch_check", void, bool, const char *function, const char *file,     \
      uint32_t line, const char *message)                                                       \
    X(float32, "aoti_torch_dtype_float32", int32_t, void)                                       \
    X(float16, "aoti_torch_dtype_float16", int32_t, void)                                       \
    X(bfloat16, "aoti_torch_dtype_bfloat16", int32_t, void)                                     \
    X(cpu, "aoti_torch_device_type_cpu", int32_t, void)                                         \
    X(is_defined, "aoti_torch_is_defined", torch_error, torch_tensor, bool *)                   \
    X(rank, "aoti_torch_get_dim", torch_error, torch_tensor, int64_t *)                         \
    X(shape, "aoti_torch_get_sizes", torch_error, torch_tensor, int64_t **)                     \
    X(strides, "aoti_torch_get_strides", torch_error, torch_tensor, int64_t **)                 \
    X(dtype, "aoti_torch_get_dtype", torch_error, torch_tensor, int32_t *)                      \
    X(data, "torch_get_const_data_ptr", torch_error, torch_tensor, void **)                     \
    X(empty, "aoti_torch_empty_strided", torch_error, int64_t rank, const int64_t *shape,       \
      const int64_t *strides, int32_t dtype, int32_t device, int32_t index, torch_tensor *)     \
    X(retain, "aoti_torch_new_tensor_handle", torch_error, torch_tensor, torch_tensor *)        \
    X(clone, "aoti_torch_clone", torch_error, torch_tensor, torch_tensor *)                     \
    X(undefined, "aoti_torch_new_uninitialized_tensor", torch_error, torch_tensor *)            \
    X(as_strided, "aoti_torch__reinterpret_tensor", torch_error, torch_tensor, int64_t rank,    \
      const int64_t *shape, const int64_t *strides, int64_t added_offset, torch_tensor *)       \
    X(copy, "aoti_torch_copy_", torch_error, torch_tensor to, torch_tensor from,                \
      int32_t non_blocking)                                                                     \
    X(addmm, "aoti_torch_cpu_addmm_out", torch_error, torch_tensor out, torch_tensor bias,      \
      torch_tensor a, torch_tensor b, double beta, double alpha)                                \
    X(release, "aoti_torch_delete_tensor_object", torch_error, torch_tensor)                    \
    X(fused_forward, "aoti_torch_cpu__scaled_dot_product_flash_attention_for_cpu", torch_error, \
      torch_tensor q, torch_tensor k, torch_tensor v, double dropout, int32_t causal,           \
      torch_tensor *mask, double *scale, torch_tensor *out, torch_tensor *lse)                  \
    X(fused_backward, "aoti_torch_cpu__scaled_dot_product_flash_attention_for_cpu_backward",    \
      torch_error, torch_tensor d_out, torch_tensor q, torch_tensor k, torch_tensor v,          \
      torch_tensor out, torch_tensor lse, double dropout, int32_t causal, torch_tensor *mask,   \
      double *scale, torch_tensor *d_q, torch_tensor *d_k, torch_tensor *d_v)

typedef struct torch_abi {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): a declaration */
#define TORCH_MEMBER(name, symbol, result, ...) result (*name)(__VA_ARGS__);
    TORCH_FUNCTIONS(TORCH_MEMBER)
    void (*free_optional)(torch_value *);
    const char *(*last_error)(void);
} torch_abi;

extern torch_abi torch;

/* Finds the functions through a library that is loaded and links PyTorch. Returns NULL, or the name
 * of what is missing. */
const char *load_torch_abi(const char *path);

/* Throws the error of the last function that failed on this thread, as a C++ exception. */
void throw_last_error(void);

#endif
