/* bandattn: exact flash attention that never guesses a position.
 * SPDX-License-Identifier: Apache-2.0
 *
 * One decode step of a sliding-window layer over a cache that holds `n` keys:
 *
 *     bandattn_band band = BANDATTN_BAND_INIT;
 *     band.window = 128;
 *     band.align = BANDATTN_BOTTOM_RIGHT;
 *     band.kv_len = bandattn_all(n);
 *
 *     bandattn_args args = BANDATTN_ARGS_INIT;
 *     args.q = bandattn_tensor4(q, BANDATTN_F32, 1, 1, heads, dim);
 *     args.k = bandattn_tensor4(k, BANDATTN_F16, 1, capacity, kv_heads, dim);
 *     args.v = bandattn_tensor4(v, BANDATTN_F16, 1, capacity, kv_heads, dim);
 *     args.out = bandattn_tensor4(out, BANDATTN_F32, 1, 1, heads, dim);
 *     args.band = &band;
 *
 *     bandattn_error error;
 *     if (bandattn_attention(NULL, &args, &error) != BANDATTN_OK) puts(error.message);
 *
 * Rules for the whole API:
 *   - Zero means off. Start each struct from its _INIT macro, which records the size that you
 *     compiled with. Such structs grow only at their end, and a library older than your header
 *     refuses a field that it does not know unless the field is zero.
 *   - A refused call has written nothing but `error`, which may be NULL. The library never
 *     prints or aborts, and outside a plan it keeps no pointer to an argument after it returns.
 *   - Any function may be called from several threads at once, and on the CPU in a forked child.
 *
 * Sizes: B sequences, Sq queries, Sk key slots, H query heads, Hk key and value heads, D channels
 * in a query or key and Dv in a value. Hk < H is GQA, and Hk = 1 is MQA. A slot is a position in
 * the KV cache, and LSE is the log-sum-exp of a row's scores.
 */
#ifndef BANDATTN_H
#define BANDATTN_H

#include <stdint.h>

#define BANDATTN_VERSION "0.2.0"
#define BANDATTN_VERSION_NUMBER 2000 /* major * 1000000 + minor * 1000 + patch */

#if defined(_WIN32) && defined(BANDATTN_BUILDING) && !defined(BANDATTN_API)
#define BANDATTN_API __declspec(dllexport)
#elif defined(__GNUC__) && !defined(_WIN32) && !defined(BANDATTN_API)
#define BANDATTN_API __attribute__((visibility("default")))
#elif !defined(BANDATTN_API)
#define BANDATTN_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Versions: for a binding that checks itself against the library ---------------------- */

/* The library's BANDATTN_VERSION_NUMBER. */
BANDATTN_API int32_t bandattn_version_number(void);

/* The library's size of a struct of this header, such as "bandattn_args", or 0 for another name. */
BANDATTN_API uint32_t bandattn_struct_size(const char *name);

/* ---- Errors ------------------------------------------------------------------------------ */

typedef int32_t bandattn_status;
enum {
    BANDATTN_OK = 0,
    BANDATTN_BAD_VALUE = 1,   /* a shape, length, pointer or option breaks a rule */
    BANDATTN_BAD_TYPE = 2,    /* a tensor has an element type that its role does not take */
    BANDATTN_UNSUPPORTED = 3, /* valid for some other version or back end, but not for this one */
    BANDATTN_NO_MEMORY = 4,
    BANDATTN_DEVICE_ERROR = 5, /* the GPU is missing, or refused a launch; outputs are undefined */
    BANDATTN_INTERRUPTED = 6   /* by `should_stop`; outputs are undefined */
};

/* After a failure: a terminated string that names the argument, its value and the rule. */
typedef struct bandattn_error {
    char message[512];
} bandattn_error;

/* ---- Tensors and optional numbers -------------------------------------------------------- */

/* Element types. "Float" below means F32, F16 or BF16, and "index" means I32 or I64. A "cache" is
 * float or quantised. */
enum {
    BANDATTN_F32 = 1,
    BANDATTN_F16 = 2,
    BANDATTN_BF16 = 3,
    BANDATTN_F64 = 4,  /* for sinks, slopes and LSEs, and any float in the reference calls */
    BANDATTN_BOOL = 5, /* one byte; nonzero is true */
    BANDATTN_I32 = 6,
    BANDATTN_I64 = 7,
    BANDATTN_I8 = 8,
    BANDATTN_U8 = 9,       /* the bytes of a block format */
    BANDATTN_F8_E4M3 = 10, /* e4m3fn: at most 448, with NaN and without infinities */
    BANDATTN_F8_E5M2 = 11  /* the high byte of an F16 */
};

/* Keys and values may each be quantised, and attention is then exact over the numbers that the
 * bytes stand for. There are two kinds:
 *
 *   - I8 or F8 with a scale, which is a float tensor that broadcasts from the right to the cache.
 *     An element is its code times its scale. The scale is per tensor, per head (Hk, 1), per token
 *     (B, Sk, Hk, 1) or per channel (Hk, D), and for an unused slot it may be NaN. F32 is fastest.
 *   - U8 with one of ggml's block formats, on the CPU. A row is a block for each 32 channels, with
 *     no padding or alignment. A block is an F16 number d, in Q4_1 and Q5_1 an F16 number m,
 *     in Q5_0 and Q5_1 32 little-endian bits, and then the codes. Of 16 bytes of codes, byte e has
 *     the nibble of channel e low and that of e + 16 high. */
enum {
    BANDATTN_Q8_0 = 12, /* 34 bytes: channel e is d times the signed byte e */
    BANDATTN_Q4_0 = 13, /* 18 bytes: d * (nibble - 8) */
    BANDATTN_Q4_1 = 14, /* 20 bytes: d * nibble + m, rounded to F32 */
    BANDATTN_Q5_0 = 15, /* 22 bytes: d * (nibble + 16 * bit e - 16) */
    BANDATTN_Q5_1 = 16, /* 24 bytes: d * (nibble + 16 * bit e) + m, rounded to F32 */
    /* 18 bytes: d times the nibble's entry in -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25,
     * 38, 53, 69, 89, 113 */
    BANDATTN_IQ4_NL = 17
};

/* A view of the caller's memory. All zeros is "not given". No byte outside a view is touched. */
typedef struct bandattn_tensor {
    void *data;        /* aligned to the element; NULL only if there are no elements */
    int32_t dtype;     /* one of the types above */
    int32_t rank;      /* 0 to 4 */
    int64_t shape[4];  /* only the first `rank` are read */
    int64_t stride[4]; /* in elements; may be negative, and in an input zero */
} bandattn_tensor;

/* Optional numbers, for options where 0 is a value. A nonzero value without `given` is refused. */
typedef struct bandattn_int {
    int64_t value;
    int64_t given;
} bandattn_int;

typedef struct bandattn_real {
    double value;
    int64_t given;
} bandattn_real;

/* An optional number for each sequence: at most one of the two members. */
typedef struct bandattn_per_seq {
    bandattn_int all;     /* the same for every sequence */
    bandattn_tensor each; /* (B) index */
} bandattn_per_seq;

/* A contiguous, row-major tensor. For another layout, change the strides of the result. */
static inline bandattn_tensor bandattn_tensor_of(const void *data, int32_t dtype, int32_t rank,
                                                 const int64_t *shape) {
    bandattn_tensor t = {(void *)(uintptr_t)data, dtype, rank, {0}, {0}};
    uint64_t stride = 1;
    for (int32_t axis = rank <= 4 ? rank - 1 : -1; axis >= 0; axis--) {
        t.shape[axis] = shape[axis];
        t.stride[axis] = (int64_t)stride;
        stride *= (uint64_t)shape[axis];
    }
    return t;
}

static inline bandattn_tensor bandattn_tensor1(const void *data, int32_t dtype, int64_t n0) {
    return bandattn_tensor_of(data, dtype, 1, &n0);
}

static inline bandattn_tensor bandattn_tensor2(const void *data, int32_t dtype, int64_t n0,
                                               int64_t n1) {
    const int64_t shape[] = {n0, n1};
    return bandattn_tensor_of(data, dtype, 2, shape);
}

static inline bandattn_tensor bandattn_tensor3(const void *data, int32_t dtype, int64_t n0,
                                               int64_t n1, int64_t n2) {
    const int64_t shape[] = {n0, n1, n2};
    return bandattn_tensor_of(data, dtype, 3, shape);
}

static inline bandattn_tensor bandattn_tensor4(const void *data, int32_t dtype, int64_t n0,
                                               int64_t n1, int64_t n2, int64_t n3) {
    const int64_t shape[] = {n0, n1, n2, n3};
    return bandattn_tensor_of(data, dtype, 4, shape);
}

static inline bandattn_int bandattn_int_of(int64_t value) {
    const bandattn_int result = {value, 1};
    return result;
}

static inline bandattn_real bandattn_real_of(double value) {
    const bandattn_real result = {value, 1};
    return result;
}

static inline bandattn_per_seq bandattn_all(int64_t value) {
    const bandattn_per_seq result = {{value, 1}, {0, 0, 0, {0}, {0}}};
    return result;
}

static inline bandattn_per_seq bandattn_each(const int32_t *values, int64_t count) {
    const bandattn_per_seq result = {{0, 0}, bandattn_tensor1(values, BANDATTN_I32, count)};
    return result;
}

/* Initialises a struct that may grow in later versions: its size, then zeros. */
#ifdef __cplusplus
#define BANDATTN_INIT(type)       \
    ([] {                         \
        type s{};                 \
        s.struct_size = sizeof s; \
        return s;                 \
    }())
#else
#define BANDATTN_INIT(type) \
    { .struct_size = sizeof(type) }
#endif

/* ---- The band: which keys a query sees --------------------------------------------------- */

enum {
    BANDATTN_TOP_LEFT = 1,    /* q_offset = 0 */
    BANDATTN_BOTTOM_RIGHT = 2 /* q_offset = kv_len - q_len: the queries are the newest tokens */
};

/* Query i of a sequence has position p = q_offset + i. It sees the key at position j, which lies
 * in slot j - kv_origin, when all of these hold:
 *
 *     i < q_len  and  kv_start <= j < kv_len
 *     j <= p + right
 *     j >= p - left  or  j < kv_start + sink_tokens
 *     floor((j - kv_start) / chunk) == floor((p - kv_start) / chunk)
 *     key_range[i][0] <= j < key_range[i][1]
 *
 * Slots that these rules or a mask hide from every query of their sequence are unused: they may
 * hold anything.
 *
 * If the position matters (a bound, a chunk or ALiBi is set), give `align` or `q_offset`, or the
 * call is refused. Only plain self-attention needs neither: Sq == Sk with no q_len, kv_len,
 * kv_origin or cu_seqlens_k. Positions lie within +-(2^31 - 1). */
typedef struct bandattn_band {
    uint32_t struct_size;
    int32_t causal;             /* nonzero: right = 0 */
    int64_t window;             /* W >= 1: causal over W keys, the query's own included */
    bandattn_int left;          /* >= 0: keys seen before the query's own; not with `window` */
    bandattn_int right;         /* >= 0: keys seen after it; not with `window` */
    int64_t sink_tokens;        /* >= 0: first keys that `left` and `window` do not hide */
    int64_t chunk;              /* >= 1: chunked attention */
    int64_t align;              /* BANDATTN_TOP_LEFT or BANDATTN_BOTTOM_RIGHT */
    bandattn_per_seq q_offset;  /* may be negative; not with `align` */
    bandattn_per_seq q_len;     /* 0 to Sq; default Sq */
    bandattn_per_seq kv_start;  /* left padding: 0 to kv_origin + Sk; default 0 */
    bandattn_per_seq kv_len;    /* 0 to kv_origin + Sk, which is the default */
    bandattn_per_seq kv_origin; /* >= 0: the position in slot 0; earlier keys are absent */
    bandattn_tensor key_range;  /* (B, Sq, 2) or (T, 2) index; lo >= hi sees nothing */
} bandattn_band;

#define BANDATTN_BAND_INIT BANDATTN_INIT(bandattn_band)

/* Writes the keys that each query sees into `ranges`, (B, Sq, 4) I64, for a cache of `kv_size`
 * slots. The four numbers are lo, hi, sink_lo and sink_hi: the query sees the positions [lo, hi)
 * and [sink_lo, sink_hi). The second range holds the sink tokens, if a gap separates them from the
 * first. An empty range is (0, 0). */
BANDATTN_API bandattn_status bandattn_key_ranges(const bandattn_band *band, int64_t kv_size,
                                                 const bandattn_tensor *ranges,
                                                 bandattn_error *error);

/* ---- Contexts: where and how a call runs ------------------------------------------------- */

/* Instruction sets. Each x86 set includes those before it. A `max_isa` from another
 * architecture selects the portable kernels. */
enum {
    BANDATTN_ISA_PORTABLE = 1,
    BANDATTN_ISA_AVX2 = 2,
    BANDATTN_ISA_AVX512 = 3,
    BANDATTN_ISA_AMX = 4,
    BANDATTN_ISA_NEON = 5
};

/* A host's own threads: call task(data, i) once for each i in [0, count), in any order and on any
 * threads, and return when all have returned. A task waits only for one that is already
 * running, so running them in turn is correct. */
typedef void (*bandattn_task)(void *data, int32_t index);
typedef void (*bandattn_parallel_for)(void *user, int32_t count, bandattn_task task, void *data);

/* Devices. A build has at most one kind of GPU. There, every tensor and the workspace lie in its
 * memory, and a call only queues work on the stream. With a workspace it neither allocates nor
 * waits, so it can be captured in a graph. Lengths, tables, slopes and sinks there are not checked:
 * bad ones give a meaningless result, but never touch memory outside a tensor. */
enum { BANDATTN_CPU = 0, BANDATTN_CUDA = 1, BANDATTN_HIP = 2 };

typedef struct bandattn_options {
    uint32_t struct_size;
    int32_t num_threads; /* 1 to 4096; default: OpenMP's count, or the CPUs that it may use */
    /* The highest instruction set to use; default: the best that the CPU has. Below
     * BANDATTN_ISA_AMX the library never asks Linux for AMX, which enlarges signal frames. */
    int64_t max_isa;
    bandattn_parallel_for parallel_for; /* default: the library's own threads */
    void *user;                         /* passed to parallel_for */
    int32_t device; /* one of those above; the threads and `max_isa` are for the CPU */
    int32_t device_index;
    void *stream; /* a cudaStream_t or hipStream_t; NULL is the default stream */
} bandattn_options;

#define BANDATTN_OPTIONS_INIT BANDATTN_INIT(bandattn_options)

/* A context never changes, so threads may share one. NULL is the default context, which reads
 * two environment variables at its first use: BANDATTN_NUM_THREADS, and BANDATTN_ISA (portable,
 * avx2, avx512, amx or neon) as `max_isa`. */
typedef struct bandattn_context bandattn_context;

BANDATTN_API bandattn_status bandattn_context_create(const bandattn_options *options,
                                                     bandattn_context **context,
                                                     bandattn_error *error);
BANDATTN_API void bandattn_context_destroy(bandattn_context *context);

/* Sets the default context's thread count. 0 restores the default. */
BANDATTN_API bandattn_status bandattn_set_num_threads(int32_t count, bandattn_error *error);

/* The strings are static. */
typedef struct bandattn_info {
    uint32_t struct_size;
    int32_t num_threads;
    int64_t isa;           /* of the kernels in use */
    const char *isa_name;  /* as BANDATTN_ISA spells it */
    const char *threading; /* "openmp", "pthreads" or "host" */
    const char *version;   /* the library's BANDATTN_VERSION */
    int64_t gpu;           /* the back end built in: BANDATTN_CUDA, BANDATTN_HIP, or 0 for none */
    /* The CPU's kernels for a `compute` of F32, F16 and BF16, such as "avx512_bf16". */
    const char *kernels[3];
} bandattn_info;

#define BANDATTN_INFO_INIT BANDATTN_INIT(bandattn_info)

BANDATTN_API bandattn_status bandattn_get_info(const bandattn_context *context, bandattn_info *info,
                                               bandattn_error *error);

/* ---- Attention --------------------------------------------------------------------------- */

/* Over the keys j that the band, the mask and key_blocks allow, with query head h reading KV head
 * h / (H / Hk):
 *
 *     score = scale * q.k;  then softcap * tanh(score / softcap);  then + mask - slope * |p - j|
 *     Z     = exp(sink) + sum exp(score)
 *     out   = sum exp(score) * v / Z             lse = ln Z
 *
 * A row that sees no key gives 0, and an LSE of -inf or of its sink logit. A key or value that is
 * not finite reaches only the rows that see it; on a GPU, without a mask or key_range, it may reach
 * all rows of its sequence and KV head. Each tensor has its own type. An output may not overlap an
 * input or another output.
 *
 * The shapes below are dense. In the other forms, which combine freely, Sq and Sk are each
 * sequence's own:
 *
 *     cu_seqlens_q   q (T, H, D), out (T, H, Dv), lse (H, T). Tokens past the last sequence see
 *                    no key. k and v are packed too, unless they have rank 4.
 *     cu_seqlens_k   k (Tk, Hk, D), v (Tk, Hk, Dv).
 *     block_table    k (pages, page size, Hk, D), and v with Dv. Slot s of sequence b is in page
 *                    block_table[b][s / page size], and Sk is what a row of the table maps.
 *                    Entries for unused slots may hold anything. Needs kv_len.
 *     ring           The key at position j lies in slot j mod Sk, and a call that sees a key
 *                    before kv_len - Sk is refused. Needs kv_len, which may exceed Sk. */
typedef struct bandattn_args {
    uint32_t struct_size;
    /* The type to which the operands of Q K^T and P V may be rounded. By default that is the type
     * of q, k and v if they share one, and else F32. F16 and BF16 also allow 16-bit fixed point,
     * where that is about as exact as F16. Accumulators are always f32. */
    int32_t compute;
    bandattn_tensor q;            /* (B, Sq, H, D) float; D is 1 to 1024 */
    bandattn_tensor k;            /* (B, Sk, Hk, D) cache; Hk divides H */
    bandattn_tensor v;            /* (B, Sk, Hk, Dv) cache; Dv is 1 to 1024; may be a view of k */
    bandattn_tensor out;          /* (B, Sq, H, Dv) float */
    bandattn_tensor lse;          /* optional: (B, H, Sq) F32 or F64 */
    const bandattn_band *band;    /* NULL: every query sees every key */
    bandattn_real scale;          /* any number that is finite in f32; default 1 / sqrt(D) */
    double softcap;               /* > 0, and finite in f32 */
    bandattn_tensor sinks;        /* optional: (H) float logits, neither scaled nor capped */
    bandattn_tensor alibi_slopes; /* optional: (H) or (B, H) float */
    /* Optional: BOOL (true keeps) or float (added; -inf hides). It broadcasts from the right to
     * (B, H, Sq, Sk), or with cu_seqlens_q to (H, T, Sk). Its last axis counts j - kv_origin, and
     * in any form but the dense one it may have any size that reaches each kv_len. */
    bandattn_tensor mask;
    bandattn_tensor cu_seqlens_q; /* optional: (B + 1) index, rising from 0 to at most T */
    bandattn_tensor cu_seqlens_k; /* optional: the same for Tk; not with block_table */
    bandattn_tensor block_table;  /* optional: (B, pages of a sequence) index */
    int32_t ring;                 /* nonzero: the cache is a ring */
    /* Nonzero: a token's row has the same bits in one prefill, in any chunking of it, and in
     * decode. It costs time in calls in which Sq * H / Hk is under 16, and in long AMX prefill. */
    int32_t invariant;
    /* 0 to 1: the probability that a weight is dropped after the softmax. The others are scaled by
     * 1 / (1 - dropout). The dropout mask depends on the seed, the sequence's index, the query
     * head, p and j, and on nothing else. */
    double dropout;
    uint64_t seed;
    /* Optional scratch memory of any alignment, for one call at a time. With it, a call allocates
     * nothing. Without it, the CPU's forward pass keeps its own memory for the next call. */
    void *workspace;
    uint64_t workspace_size;
    /* Optional: (H) float, each from 0 to 1. It multiplies a float mask for each query head, and
     * -inf still hides. This is ALiBi for hosts that keep the distances in the mask, as ggml does.
     * Only on the CPU, and without a backward pass. */
    bandattn_tensor mask_scale;
    /* For a quantised k or v, which has no backward pass. The last axis of a U8 tensor counts
     * bytes, and not channels. */
    int32_t k_format, v_format;       /* of a U8 tensor: BANDATTN_Q8_0 or the like */
    bandattn_tensor k_scale, v_scale; /* of an I8 or F8 tensor */
    /* Optional, and only on the CPU: sparse attention. With block_size = {qb, kb}, query i of head
     * h sees the key at position j only if j / kb is in the list key_blocks[b][h][i / qb]. The
     * shape is (B or 1, heads, ceil(Sq / qb), n) index, where heads is 1, Hk or H. Packed queries
     * take (heads, T, n) and qb = 1. A list is a set: order and repeats change no bit, -1 pads it,
     * and a block past the keys holds none. Keys that no list names are unused. */
    bandattn_tensor key_blocks;
    int64_t block_size[2]; /* both at least 1, with key_blocks */
    /* Optional: ends a long call on the CPU with BANDATTN_INTERRUPTED if it returns nonzero. It is
     * asked before each block of keys, so it should be cheap, and only on the calling thread. With
     * a host's threads, that is the one with task or thread 0. */
    int32_t (*should_stop)(void *user);
    void *user;
    /* Optional, with `dropout`, and only on the CPU: BOOL, shaped as a mask. Dropout keeps the
     * weights where it is true, and `seed` is not read. It is for a host that draws its own. */
    bandattn_tensor dropout_mask;
} bandattn_args;

#define BANDATTN_ARGS_INIT BANDATTN_INIT(bandattn_args)

/* Runs the tuned kernels. The result has the same bits for any thread count, batch, capacity,
 * page size or ring. */
BANDATTN_API bandattn_status bandattn_attention(const bandattn_context *context,
                                                const bandattn_args *args, bandattn_error *error);

/* The workspace that serves this call, and any call with the same heads, head sizes, types, thread
 * count and kind of key_blocks whose B, Sq (or T), Sk and lists are no larger. It reads no tensor:
 * `data` may be NULL. */
BANDATTN_API bandattn_status bandattn_workspace_size(const bandattn_context *context,
                                                     const bandattn_args *args, uint64_t *size,
                                                     bandattn_error *error);

/* Says whether bandattn_attention would take these arguments, the workspace's size aside. It reads
 * neither k nor v, so an engine can ask before it writes to its cache. */
BANDATTN_API bandattn_status bandattn_check(const bandattn_context *context,
                                            const bandattn_args *args, bandattn_error *error);

/* bandattn_attention in two steps, for a host whose own threads all enter an operator:
 *
 *     if (thread == 0) status = bandattn_plan_attention(context, &args, &plan, &error);
 *     barrier();
 *     if (status == BANDATTN_OK) bandattn_run_plan(plan, thread, NULL);
 *     barrier();
 *
 * Neither step allocates or starts a thread, and the result has the bits of bandattn_attention.
 * The context is a CPU's, and its num_threads is the number of the host's threads.
 *
 * The first step checks the call, and writes a plan into `args->workspace`, which is required. It
 * writes no output. A plan serves one run and needs no freeing. The structs may go once it is made,
 * but the memory of every tensor, lengths and tables too, must stay as it is until the run ends. */
typedef struct bandattn_plan bandattn_plan;

BANDATTN_API bandattn_status bandattn_plan_attention(const bandattn_context *context,
                                                     const bandattn_args *args,
                                                     bandattn_plan **plan, bandattn_error *error);

/* Takes tasks from the plan until none is left. `thread` is below the context's num_threads, and
 * differs between threads. It never waits for another thread, so any number of them may take part.
 * The output is complete when all that entered have returned. */
BANDATTN_API bandattn_status bandattn_run_plan(bandattn_plan *plan, int32_t thread,
                                               bandattn_error *error);

/* bandattn_attention by the definition, in float64 on one CPU thread: slow, and meant for tests. */
BANDATTN_API bandattn_status bandattn_reference(const bandattn_args *args, bandattn_error *error);

enum {
    BANDATTN_PROBABILITIES = 0, /* exp(score) / Z after dropout, and 0 for a hidden key */
    BANDATTN_SCORES = 1         /* the final score, and -inf for a hidden key */
};

/* Writes the whole (B, H, Sq, Sk) float matrix, by the definition. Reads neither v, out nor lse.
 * The last axis is as for a mask. For packed queries the matrix is (H, T, Sk). */
BANDATTN_API bandattn_status bandattn_weights(const bandattn_args *args, int32_t kind,
                                              const bandattn_tensor *weights,
                                              bandattn_error *error);

/* ---- Gradients --------------------------------------------------------------------------- */

/* Each is optional, and has the shape of the tensor that it is the gradient of. An input that is
 * not given counts as zero, and an output that is not given is not computed. The outputs are
 * overwritten whole: hidden keys, empty rows and padding get exact zeros. */
typedef struct bandattn_gradients {
    uint32_t struct_size;
    /* Nonzero: `out` and `lse` are not this call's own, but bandattn_merge's over it and other
     * keys. d_q is then only this call's contribution, while d_sinks is complete. For the accuracy
     * of one call, keep every LSE in F64, and make the forward calls `invariant`. */
    int32_t merged;
    bandattn_tensor d_out;   /* in: float */
    bandattn_tensor d_lse;   /* in: F32 */
    bandattn_tensor d_q;     /* float */
    bandattn_tensor d_k;     /* float */
    bandattn_tensor d_v;     /* float */
    bandattn_tensor d_sinks; /* F32 */
    bandattn_tensor d_mask;  /* F32: for a float mask, summed over the axes that it broadcasts */
} bandattn_gradients;

#define BANDATTN_GRADIENTS_INIT BANDATTN_INIT(bandattn_gradients)

/* The backward pass of a call. `args` are that call's, with its results still in `out` and `lse`,
 * which are only read. Dense and packed forms have one; pages and rings do not. The gradients have
 * the same bits for any thread count. */
BANDATTN_API bandattn_status bandattn_backward(const bandattn_context *context,
                                               const bandattn_args *args,
                                               const bandattn_gradients *gradients,
                                               bandattn_error *error);

/* As bandattn_workspace_size, for bandattn_backward. It is linear in the lengths. */
BANDATTN_API bandattn_status bandattn_backward_workspace_size(const bandattn_context *context,
                                                              const bandattn_args *args,
                                                              uint64_t *size,
                                                              bandattn_error *error);

/* The gradients by the definition, into F64 tensors. It reads neither `out` nor `lse`, and so does
 * not take `merged`. */
BANDATTN_API bandattn_status bandattn_reference_backward(const bandattn_args *args,
                                                         const bandattn_gradients *gradients,
                                                         bandattn_error *error);

/* ---- Merging partial results ------------------------------------------------------------- */

/* Merges results for the same queries over disjoint keys by their LSEs, as split-KV and ring
 * attention do. Compute the parts without sinks and pass those here, so that they count once. A
 * part whose LSE is -inf is ignored, whatever its output holds. */
typedef struct bandattn_merge_args {
    uint32_t struct_size;
    int32_t count;               /* >= 1; at most 256 on CUDA, and 32 on HIP */
    const bandattn_tensor *outs; /* `count` float tensors in the shape of `out` */
    const bandattn_tensor *lses; /* `count` F32 or F64 tensors in the shape of `lse` */
    bandattn_tensor out;         /* (B, Sq, H, Dv) or (T, H, Dv) float */
    bandattn_tensor lse;         /* optional: (B, H, Sq) or (H, T) F32 or F64 */
    bandattn_tensor sinks;       /* optional: (H) float */
} bandattn_merge_args;

#define BANDATTN_MERGE_ARGS_INIT BANDATTN_INIT(bandattn_merge_args)

BANDATTN_API bandattn_status bandattn_merge(const bandattn_context *context,
                                            const bandattn_merge_args *args, bandattn_error *error);

/* ---- Writing to a cache ------------------------------------------------------------------ */

/* Stores token i of each sequence at position at + i, in the cache's type. Position j lies in slot
 * j, or with `ring` in slot j mod Sk. A write that does not fit is refused whole. Where a block
 * table gives two tokens one slot, the later one stays; on a GPU, either may.
 *
 * A block format gets the bytes of ggml's reference quantiser, except that a block whose scale
 * would overflow F16 saturates. An I8 or F8 cache gets x / scale, saturated and rounded to nearest
 * even. Where the scale is 0 the code is 0, and so is NaN's in I8. */
typedef struct bandattn_append_args {
    uint32_t struct_size;
    int32_t ring;
    bandattn_tensor k_cache;     /* (B, Sk, Hk, D) cache, or (pages, page size, Hk, D) */
    bandattn_tensor v_cache;     /* the same with Dv; leave it and v out if V is a view of K */
    bandattn_tensor k;           /* (B, S, Hk, D) float, or with cu_seqlens (T, Hk, D) */
    bandattn_tensor v;           /* the same with Dv */
    bandattn_per_seq at;         /* required */
    bandattn_tensor cu_seqlens;  /* optional: (B + 1) index */
    bandattn_tensor block_table; /* optional: (B, pages of a sequence) index */
    int32_t k_format, v_format;  /* these four as in bandattn_args */
    bandattn_tensor k_scale, v_scale;
    /* Nonzero: the scale is an output, in the cache's shape with a last axis of 1. Each new row
     * gets its largest magnitude over the type's largest code, which is 127, 448 or 57344. Under
     * the normal range of the scale's type that is rounded up, and over it, it saturates. */
    int32_t compute_k_scale, compute_v_scale;
} bandattn_append_args;

#define BANDATTN_APPEND_ARGS_INIT BANDATTN_INIT(bandattn_append_args)

BANDATTN_API bandattn_status bandattn_append(const bandattn_context *context,
                                             const bandattn_append_args *args,
                                             bandattn_error *error);

/* Writes the numbers that a cache, or any slice of its leading axes, stands for. */
typedef struct bandattn_dequantize_args {
    uint32_t struct_size;
    int32_t format;        /* this and the scale as in bandattn_args */
    bandattn_tensor cache; /* rank 1 to 4, with 1 to 1024 channels */
    bandattn_tensor scale;
    bandattn_tensor out; /* float, in the cache's shape; its last axis counts channels */
} bandattn_dequantize_args;

#define BANDATTN_DEQUANTIZE_ARGS_INIT BANDATTN_INIT(bandattn_dequantize_args)

BANDATTN_API bandattn_status bandattn_dequantize(const bandattn_context *context,
                                                 const bandattn_dequantize_args *args,
                                                 bandattn_error *error);

/* Rotary embedding, in f32. Token i of each sequence takes row at + i of cos and sin, and each of
 * its R pairs (a, b) becomes (a cos - b sin, a sin + b cos). Channels from 2R on, and packed tokens
 * past the last sequence, are copied. */
typedef struct bandattn_rotary_args {
    uint32_t struct_size;
    int32_t interleaved;        /* nonzero: pair m is channels 2m and 2m + 1; else m and m + R */
    bandattn_tensor x;          /* (B, S, H, D) float, or with cu_seqlens (T, H, D) */
    bandattn_tensor out;        /* in the shape of x; it may be x itself */
    bandattn_tensor cos;        /* (positions, R) float, with 2R <= D */
    bandattn_tensor sin;        /* in the shape of cos */
    bandattn_per_seq at;        /* required */
    bandattn_tensor cu_seqlens; /* optional: (B + 1) index */
} bandattn_rotary_args;

#define BANDATTN_ROTARY_ARGS_INIT BANDATTN_INIT(bandattn_rotary_args)

BANDATTN_API bandattn_status bandattn_rotary(const bandattn_context *context,
                                             const bandattn_rotary_args *args,
                                             bandattn_error *error);

/* ---- The indexer of a sparse model ------------------------------------------------------- */

/* Scores each key that the band and the mask let a query see, and chooses the best. On each KV
 * head, over the H / Hk heads h that read it:
 *
 *     score(i, j) = sum weights(i, h) * max(0, q(i, h) . k(j));  then + mask
 *
 * Any scale belongs in the weights. Nothing is rounded below f32. Fields with the names of those of
 * bandattn_args mean the same, in every form, and packed tensors have no batch axis. Give either
 * output, or both. It runs only on the CPU, and has no backward pass. */
typedef struct bandattn_indexer_args {
    uint32_t struct_size;
    int32_t ring;
    bandattn_tensor q;       /* (B, Sq, H, D) float */
    bandattn_tensor k;       /* (B, Sk, Hk, D) cache; most models have Hk = 1 */
    bandattn_tensor weights; /* (B, Sq, H) float */
    /* Out: (B, Hk, Sq, top) index, for bandattn_args with a block_size of {1, 1}. A list has the
     * positions of its `top` best keys in rising order, and then -1. Of equal scores the earlier
     * key wins. NaN is the highest score, and a key that scores -inf is never listed. */
    bandattn_tensor key_blocks;
    /* Out: (B, Hk, Sq, Sk) float, with -inf for a hidden key. The last axis is as for a mask. */
    bandattn_tensor scores;
    const bandattn_band *band;
    bandattn_tensor mask; /* it broadcasts to the shape of the scores */
    bandattn_tensor cu_seqlens_q, cu_seqlens_k, block_table;
    bandattn_tensor k_scale;
    int64_t k_format;
    void *workspace;
    uint64_t workspace_size;
    int32_t (*should_stop)(void *user);
    void *user;
} bandattn_indexer_args;

#define BANDATTN_INDEXER_ARGS_INIT BANDATTN_INIT(bandattn_indexer_args)

/* The result is the same for any thread count, batch, page size or ring, and in prefill and decode.
 */
BANDATTN_API bandattn_status bandattn_indexer(const bandattn_context *context,
                                              const bandattn_indexer_args *args,
                                              bandattn_error *error);

/* Checks the whole call. The size also serves one whose B, Sq (or T), Sk and top are no larger. */
BANDATTN_API bandattn_status bandattn_indexer_workspace_size(const bandattn_context *context,
                                                             const bandattn_indexer_args *args,
                                                             uint64_t *size, bandattn_error *error);

/* As bandattn_plan_attention and bandattn_reference. */
BANDATTN_API bandattn_status bandattn_plan_indexer(const bandattn_context *context,
                                                   const bandattn_indexer_args *args,
                                                   bandattn_plan **plan, bandattn_error *error);
BANDATTN_API bandattn_status bandattn_reference_indexer(const bandattn_indexer_args *args,
                                                        bandattn_error *error);

/* ---- The gated delta rule ---------------------------------------------------------------- */

/* Linear attention, whose cache is a state S of (D, Dv) numbers on each head. Token by token:
 *
 *     S   = diag(exp(gate)) S
 *     S  += k (beta * (v - S^T k))^T
 *     out = scale * S^T q
 *
 * Value head h reads q and k on head h / (H / Hk). Nothing is rounded below f32. With cu_seqlens,
 * the tensors of tokens have no batch axis, and tokens past the last sequence give 0. It runs only
 * on the CPU, and has no backward pass. */
typedef struct bandattn_delta_rule_args {
    uint32_t struct_size;
    int32_t normalize;    /* nonzero: q and k are first divided by sqrt(sum of squares + 1e-6) */
    bandattn_tensor q, k; /* (B, S, Hk, D) float; D is 1 to 1024 */
    bandattn_tensor v;    /* (B, S, H, Dv) float; Hk divides H, and Dv is 1 to 1024 */
    /* (B, S, H) or (B, S, H, D) float: the logarithm of the decay. -inf forgets the state. */
    bandattn_tensor gate;
    bandattn_tensor beta;      /* (B, S, H) float */
    bandattn_tensor out;       /* (B, S, H, Dv) float */
    bandattn_tensor state;     /* optional: (B, H, D, Dv) F32, before the first token; default 0 */
    bandattn_tensor state_out; /* optional: the same after the last; it may be `state` itself */
    /* Optional, to take back speculated tokens: (n * B, H, D, Dv) F32. Entry (m - 1) * B + b gets
     * the state before the last m tokens of sequence b, if that has more than m. */
    bandattn_tensor earlier_states;
    bandattn_tensor cu_seqlens; /* optional: (B + 1) index */
    bandattn_real scale;        /* any number that is finite in f32; default 1 / sqrt(D) */
    int64_t heads_by_remainder; /* nonzero: value head h reads head h mod Hk, as in ggml */
    void *workspace;            /* these four as in bandattn_args */
    uint64_t workspace_size;
    int32_t (*should_stop)(void *user);
    void *user;
} bandattn_delta_rule_args;

#define BANDATTN_DELTA_RULE_ARGS_INIT BANDATTN_INIT(bandattn_delta_rule_args)

/* The result has the same bits for any thread count, batch or strides, and wherever a sequence is
 * cut into calls. */
BANDATTN_API bandattn_status bandattn_delta_rule(const bandattn_context *context,
                                                 const bandattn_delta_rule_args *args,
                                                 bandattn_error *error);

/* Checks the whole call. The size serves any call with the same head sizes and thread count. */
BANDATTN_API bandattn_status bandattn_delta_rule_workspace_size(
    const bandattn_context *context, const bandattn_delta_rule_args *args, uint64_t *size,
    bandattn_error *error);

/* As bandattn_plan_attention and bandattn_reference. */
BANDATTN_API bandattn_status bandattn_plan_delta_rule(const bandattn_context *context,
                                                      const bandattn_delta_rule_args *args,
                                                      bandattn_plan **plan, bandattn_error *error);
BANDATTN_API bandattn_status bandattn_reference_delta_rule(const bandattn_delta_rule_args *args,
                                                           bandattn_error *error);

#ifdef __cplusplus
}
#endif

#endif
