/* Quantised caches, decoded as bandattn.h describes them and without the library's code. */
#ifndef TEST_QUANTIZED_H
#define TEST_QUANTIZED_H

#include "support/calls.h"

enum { I8 = BANDATTN_I8, U8 = BANDATTN_U8, E4M3 = BANDATTN_F8_E4M3, E5M2 = BANDATTN_F8_E5M2 };
enum { Q8_0 = BANDATTN_Q8_0, Q4_0 = BANDATTN_Q4_0, Q4_1 = BANDATTN_Q4_1 };
enum { Q5_0 = BANDATTN_Q5_0, Q5_1 = BANDATTN_Q5_1, IQ4_NL = BANDATTN_IQ4_NL };

typedef struct quantized {
    bandattn_tensor codes, scale;
    int32_t format;
} quantized;

/* One of the kinds that the device has, and that suits the head size. */
int32_t generate_quantized_kind(int64_t dim);

/* Untouched memory in a random layout, without a scale. The last of `shape` counts channels. */
quantized new_quantized(int32_t kind, int rank, const int64_t *shape);

/* Any float type, layout and way to broadcast to `shape`. Each scale is near `size`. */
bandattn_tensor generate_scale(int rank, const int64_t *shape, double size);

/* What bandattn_append makes of a dense (B, S, H, D) tensor. A scale is for each token and head. */
quantized appended(const bandattn_tensor *floats, int32_t kind);

/* The largest magnitude of a block format's code, before any minimum is added. */
int largest_block_code(int32_t format);
bool has_minimum(int32_t format);

uint8_t *byte_at(const bandattn_tensor *t, int64_t n);
double number_of_code(int32_t dtype, uint8_t code);

/* The scale of element n of a tensor with this shape. */
double scale_of(const bandattn_tensor *scale, int rank, const int64_t *shape, int64_t n);

/* The numbers that it stands for, in a plain tensor of this type. */
bandattn_tensor decoded(const quantized *q, int32_t dtype);

#endif
