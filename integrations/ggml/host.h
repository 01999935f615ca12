/* One copy of ggml, and the proof that it is laid out as abi.h says. */
#ifndef BA_GGML_HOST_H
#define BA_GGML_HOST_H

#include "abi.h"

/* ggml's public functions, without their prefix: X(result, name, parameters...). */
#define BA_GGML_FUNCTIONS(X)                                                                    \
    X(void *, init, abi_init_params)                                                            \
    X(void, free, void *context)                                                                \
    X(const char *, type_name, int type)                                                        \
    X(size_t, type_size, int type)                                                              \
    X(abi_tensor *, new_tensor_4d, void *context, int type, int64_t, int64_t, int64_t, int64_t) \
    X(abi_tensor *, flash_attn_ext, void *context, abi_tensor *q, abi_tensor *k, abi_tensor *v, \
      abi_tensor *mask, float scale, float max_bias, float softcap)                             \
    X(const char *, op_desc, const abi_tensor *)                                                \
    X(void *, get_data, const abi_tensor *)                                                     \
    X(const char *, get_name, const abi_tensor *)

/* Each of these came with a function that sets it. Without that, its place may hold something else.
 * X(name, function). */
#define BA_GGML_LATER_FIELDS(X)              \
    X(sinks, ggml_flash_attn_ext_add_sinks)  \
    X(use_ref, ggml_backend_cpu_set_use_ref) \
    X(kv_rows, ggml_flash_attn_ext_rows)     \
    X(n_kv_max, ggml_flash_attn_ext_set_n_kv_max)

// NOLINTBEGIN(bugprone-macro-parentheses): declarations
#define BA_GGML_POINTER(result, name, ...) result (*name)(__VA_ARGS__);
#define BA_GGML_FLAG(name, function) bool has_##name;
// NOLINTEND(bugprone-macro-parentheses)

typedef struct ba_ggml_host {
    BA_GGML_FUNCTIONS(BA_GGML_POINTER) /* NULL for one that the host lacks */
    BA_GGML_LATER_FIELDS(BA_GGML_FLAG)
    const char *mismatch; /* how it differs from abi.h, or NULL if it is recognised */
    int32_t attention_op; /* the number of the flash-attention operator */
} ba_ggml_host;

/* Sets a function pointer, which ISO C cannot cast from a symbol's address. Returns whether there
 * is such a symbol. */
bool ba_ggml_set_function(void *pointer, void *symbol);

/* `type` must be a number that the host has, since not every version checks that. */
bool ba_ggml_has_type(const ba_ggml_host *host, int type, const char *name, size_t size);

/* Fills in the rest of a host whose functions and flags are set. */
void ba_ggml_prove_host(ba_ggml_host *host);

/* Finds a host's functions in a shared library, and proves it. */
void ba_ggml_load_host(ba_ggml_host *host, void *library, void *(*find)(void *, const char *));

/* A context that holds a few tensors, without their data. The caller frees it. */
void *ba_ggml_scratch_context(const ba_ggml_host *host);

#endif
