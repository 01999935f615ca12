/* The part of ggml's binary interface that the plug-in reads. It is declared here so that the
 * plug-in builds without ggml. tests/ggml/layout.c compares it with the real headers, and host.c
 * with the ggml that is running. */
#ifndef BA_GGML_ABI_H
#define BA_GGML_ABI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { ABI_F32 = 0, ABI_F16 = 1, ABI_I32 = 26, ABI_BF16 = 30 };

/* Only later versions have it, and a fork may give its number to another type. */
enum { ABI_F8_E4M3 = 43 };

/* An element of one of these types is a block of ABI_BLOCK_CHANNELS: X(name, NAME, number, bytes).
 */
#define ABI_BLOCK_TYPES(X) \
    X(q4_0, Q4_0, 2, 18)   \
    X(q4_1, Q4_1, 3, 20)   \
    X(q5_0, Q5_0, 6, 22)   \
    X(q5_1, Q5_1, 7, 24)   \
    X(q8_0, Q8_0, 8, 34)   \
    X(iq4_nl, IQ4_NL, 20, 18)

enum { ABI_BLOCK_CHANNELS = 32 };

/* The least precision that a node asks of the accumulators. It says nothing of the operands. */
enum { ABI_PREC_UNDEFINED = 0, ABI_PREC_F32 = 10, ABI_PREC_BF16 = 15 };

enum { ABI_Q, ABI_K, ABI_V, ABI_MASK, ABI_SINKS, ABI_KV_ROWS, ABI_KNOWN_SOURCES, ABI_SOURCES = 10 };

enum {
    ABI_MAX_THREADS = 512,
    ABI_ALL_THREADS = -1, /* for a custom node */
    ABI_STATUS_FAILED = -1
};

/* struct ggml_init_params */
typedef struct abi_init_params {
    size_t mem_size;
    void *mem_buffer;
    bool no_alloc;
} abi_init_params;

/* The op_params of a flash-attention node. */
typedef struct abi_op_params {
    float scale, max_bias, softcap;
    int32_t precision;
    int32_t n_kv_max; /* a bound on the visible keys of a row, which the mask already implies */
    int32_t unknown[11];
} abi_op_params;

/* The start of struct ggml_tensor, whose name has another length in some programs. Axis 0 is the
 * innermost, and the strides `nb` count bytes. */
typedef struct abi_tensor {
    int32_t type;
    void *unread_buffer;
    int64_t ne[4];
    size_t nb[4];
    int32_t op;
    abi_op_params op_params;
    int32_t unread_flags;
    const struct abi_tensor *src[ABI_SOURCES];
    void *unread_view[2];
    void *data;
    char name[1];
} abi_tensor;

/* struct ggml_compute_params, which thread `ith` of `nth` gets. */
typedef struct abi_params {
    int ith, nth;
    void *unread[3];
    bool use_ref;
} abi_params;

#endif
