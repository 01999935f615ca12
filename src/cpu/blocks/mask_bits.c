#include "cpu/blocks/mask_bits.h"

bool ba_mask_is_uniform(const ba_view *mask, const char *at, int64_t count) {
    const int64_t size = ba_dtype_size(mask->dtype);
    if (mask->stride[3] != size) return !mask->stride[3];
    /* Compares each element with the next. The C library does that with the widest vectors. */
    return memcmp(at, at + size, (size_t)((count - 1) * size)) == 0;
}

/* Packs 64 bytes that are each 0 or 1. The product moves bit 0 of eight bytes into the top one. */
static uint64_t pack_flags(const uint8_t *flags) {
    uint64_t bits = 0;
    for (int n = 0; n < BA_WORD_BITS; n += 8) {
        uint64_t eight;
        memcpy(&eight, flags + n, sizeof eight);
        bits |= eight * UINT64_C(0x0102040810204080) >> 56 << n;
    }
    return bits;
}

/* These loops are written for the compiler to vectorise. */
static ba_mask_bits read_elements(const ba_view *mask, const char *at, int count) {
    uint8_t visible[BA_WORD_BITS] = {0}, neutral[BA_WORD_BITS] = {0};
    const int32_t dense_type = mask->stride[3] == ba_dtype_size(mask->dtype) ? mask->dtype : 0;
    if (dense_type == BANDATTN_BOOL) {
        for (int n = 0; n < count; n++)
            visible[n] = neutral[n] = at[n] != 0;
    } else if (dense_type == BANDATTN_F16 || dense_type == BANDATTN_BF16) {
        const uint16_t *x = (const uint16_t *)at;
        const uint16_t hidden = (dense_type == BANDATTN_F16 ? ba_to_f16 : ba_to_bf16)(-INFINITY);
        for (int n = 0; n < count; n++) {
            visible[n] = x[n] != hidden;
            neutral[n] = (x[n] & 0x7fff) == 0;
        }
    } else if (dense_type == BANDATTN_F32) {
        const float *x = (const float *)at;
        for (int n = 0; n < count; n++) {
            visible[n] = (uint8_t)(x[n] != -INFINITY);
            neutral[n] = x[n] == 0;
        }
    } else {
        for (int n = 0; n < count; n++) {
            const double x = ba_load_real(at + n * mask->stride[3], mask->dtype);
            visible[n] = (uint8_t)(x != -INFINITY);
            neutral[n] = x == 0;
        }
    }
    return (ba_mask_bits){pack_flags(visible), pack_flags(neutral)};
}

ba_mask_bits ba_read_mask_bits(const ba_view *mask, const char *at, int count) {
    if (!ba_mask_is_uniform(mask, at, count)) return read_elements(mask, at, count);
    const double x = ba_load_real(at, mask->dtype);
    const uint64_t all = ba_bit_range(0, count);
    return (ba_mask_bits){x != -INFINITY ? all : 0, x == 0 ? all : 0};
}

int64_t ba_hidden_run(const ba_view *mask, const char *at, int64_t count) {
    if (ba_load_real(at, mask->dtype) != -INFINITY) return 0;
    if (ba_mask_is_uniform(mask, at, count)) return count;
    for (int64_t n = 0; n < count; n += BA_WORD_BITS) {
        const uint64_t visible =
            ba_read_mask_bits(mask, at + n * mask->stride[3], (int)ba_min(BA_WORD_BITS, count - n))
                .visible;
        if (visible) return n + ba_lowest_bit(visible);
    }
    return count;
}
