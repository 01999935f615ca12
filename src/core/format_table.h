/* The table of KV formats. Each entry's name must have these functions, or nothing compiles:
 *
 *   ba_load_NAME, ba_store_NAME   a channel of a block, and a whole block; in kv_format.h for the
 *                                 element formats, and in ggml_blocks.h for the block formats
 *   vec_load_block_NAME           a vector of channels; in cpu/kernels/common/format_loads.h
 *   codes_of_NAME                 a block format's codes; in cpu/kernels/codes/format_codes.h
 *
 * Only those know how a block is laid out. */
#ifndef BA_CORE_FORMAT_TABLE_H
#define BA_CORE_FORMAT_TABLE_H

/* X(name, id, bytes in a block, the largest code if the format takes a scale) */

/* A block is one element, and the id is the tensor's type. */
#define BA_ELEMENT_FORMATS(X)                 \
    X(f32, BANDATTN_F32, 4, 0)                \
    X(f16, BANDATTN_F16, 2, 0)                \
    X(bf16, BANDATTN_BF16, 2, 0)              \
    X(i8, BANDATTN_I8, 1, 127)                \
    X(e4m3, BANDATTN_F8_E4M3, 1, BA_E4M3_MAX) \
    X(e5m2, BANDATTN_F8_E5M2, 1, BA_E5M2_MAX)

/* A block is BA_BLOCK_CHANNELS channels, and the tensor's type is U8. */
#define BA_BLOCK_FORMATS(X)       \
    X(q8_0, BANDATTN_Q8_0, 34, 0) \
    X(q4_0, BANDATTN_Q4_0, 18, 0) \
    X(q4_1, BANDATTN_Q4_1, 20, 0) \
    X(q5_0, BANDATTN_Q5_0, 22, 0) \
    X(q5_1, BANDATTN_Q5_1, 24, 0) \
    X(iq4_nl, BANDATTN_IQ4_NL, 18, 0)

#define BA_KV_FORMATS(X) BA_ELEMENT_FORMATS(X) BA_BLOCK_FORMATS(X)

enum { BA_BLOCK_CHANNELS = 32 };

#endif
