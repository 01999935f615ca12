/* Unpacks one head's keys or values of a step into quads and scales. This is all that depends on
 * the format, and the products alone depend on the rows, which keeps the instantiations few.
 *
 * A group is 32 channels. Where an int8 head is not a multiple of that, its last group overlaps the
 * one before. */
#ifndef BA_CPU_UNPACK_H
#define BA_CPU_UNPACK_H

#include "cpu/kernels/codes/format_codes.h"
#include "cpu/kernels/decode/row_softmax.h"
#include "cpu/kernels/decode/stream.h"

enum {
    GROUP = BA_BLOCK_CHANNELS,
    SLAB = 2 * VEC,                      /* the lanes of a register tile: keys, or channels of V */
    GROUP_HALVES = 2 * BLOCK_KEYS,       /* the scales and minima of a group in a whole block */
    GROUP_WORDS = BLOCK_KEYS * GROUP / 4 /* a group's quads in a whole block */
};

INLINE int groups_in(int channels) { return (channels + GROUP - 1) / GROUP; }
INLINE int group_start(int channels, int group) { return min_int(group * GROUP, channels - GROUP); }

typedef struct unpacked {
    float *quads; /* K: [group][slab of keys][8][SLAB]. V: [group][slab][key / 4][SLAB] */
    float *scales, *offsets; /* [group][key]; int8 has one row of scales for all groups */
    uint16_t *halves;        /* both, as they are stored */
    char *dense;             /* room for rows whose bytes do not lie together */
} unpacked;

INLINE const float *scales_of(const unpacked *u, int32_t format, int group) {
    return u->scales + (format == BANDATTN_I8 ? 0 : group * BLOCK_KEYS);
}

/* One head's rows lie far apart, so the hardware does not bring them from L2 in time. They are
 * prefetched this many keys ahead, which gains a tenth with q8_0. */
enum { KEYS_AHEAD = 32 };

/* Lists the address of each key in `keys`. Those outside the step repeat the nearest one inside.
 * The first KEYS_AHEAD of the next head follow. */
INLINE void list_rows(const ba_step *step, const ba_rows *cache, int channels, index_range keys,
                      char *room, const char **at) {
    char *const *restrict rows = cache->at;
    const ptrdiff_t offset = cache->offset;
    for (int j = step->begin, end = step->end; j < end; j++)
        at[j] = rows[j] + offset;
    const int bytes = ba_row_bytes(cache->dtype, channels);
    for (int j = step->begin; cache->stride != 1 && j < step->end; j++, room += bytes) {
        for (int n = 0; n < bytes; n++)
            room[n] = at[j][n * cache->stride];
        at[j] = room;
    }
    for (int j = keys.begin; j < step->begin; j++)
        at[j] = at[step->begin];
    for (int j = step->end; j < keys.end; j++)
        at[j] = at[step->end - 1];
    for (int j = 0; j < KEYS_AHEAD; j++)
        at[keys.end + j] =
            (const char *)((uintptr_t)at[keys.begin + j] + (uintptr_t)cache->head_stride);
}

INLINE ptrdiff_t group_offset(int32_t format, int channels, int group) {
    return ba_has_blocks(format) ? (ptrdiff_t)group * ba_format_of(format).bytes
                                 : group_start(channels, group);
}

INLINE block_codes read_block(const char *block, uint16_t *halves, const int32_t format) {
    if (ba_has_blocks(format)) memcpy(halves, block, sizeof *halves);
    if (has_minimum(format)) memcpy(halves + BLOCK_KEYS, block + BA_AFTER_SCALE, sizeof *halves);
    return codes_of(block, format);
}

/* Unpacking prefetches so many times for each group of four keys. With the passes' own prefetches
 * that reaches every line of q8_0, also with a single pass. */
enum { UNPACK_PREFETCHES = VEC == 16 ? 2 : 1 };

/* Where the prefetches of a row go: to `count` points, `step` bytes apart. */
typedef struct row_points {
    ptrdiff_t count, step;
} row_points;

/* Points that are a little over a line apart miss few lines. Rows that lie end to end need none. */
INLINE row_points points_in_a_row(const char *const *at, ptrdiff_t bytes) {
    if (at[1] == at[0] + bytes) return (row_points){0, 0};
    const ptrdiff_t steps = (bytes + 55) / 68;
    return (row_points){steps + 1, (bytes - 1) / steps};
}

INLINE void prefetch_four_rows(const char *const *at, row_points points) {
    for (ptrdiff_t n = 0; n < points.count; n++) {
        UNROLL
        for (int i = 0; i < 4; i++)
            prefetch_line((uintptr_t)at[i] + (uintptr_t)(n * points.step));
    }
}

/* VEC keys go through all groups, so that each row of the cache is read at one go. */
INLINE void unpack_keys(const char *const *at, int channels, index_range keys,
                        const unpacked *given, stream *ahead, const int32_t format) {
    const unpacked u = *given;
    const int groups = groups_in(channels);
    const row_points points = points_in_a_row(at + keys.begin, ba_row_bytes(format, channels));
    for (ptrdiff_t j = keys.begin; j < keys.end; j += VEC) {
        sweep lines = take_sweep(ahead, groups * VEC / 4 * UNPACK_PREFETCHES);
        float *to = u.quads + j / SLAB * (SLAB * GROUP / 4) + j % SLAB;
        uint16_t *halves = u.halves + j;
        for (ptrdiff_t i = 0; i < VEC; i += 4)
            prefetch_four_rows(at + j + KEYS_AHEAD + i, points);
        for (int group = 0; group < groups; group++, to += GROUP_WORDS, halves += GROUP_HALVES) {
            const ptrdiff_t offset = group_offset(format, channels, group);
            const char *const *rows = at + j;
            __asm__(""
                    : "+r"(rows)
                    : "r"(offset)); /* or GCC parks the addresses in vector registers */
            block_codes x[VEC];
            UNROLL
            for (int i = 0; i < VEC; i++) {
                if (i % (4 / UNPACK_PREFETCHES) == 0) prefetch_sweep(&lines);
                x[i] = read_block(rows[i] + offset, halves + i, format);
            }
            quads_by_key(x, to, SLAB);
        }
    }
}

INLINE void unpack_values(const char *const *at, int channels, index_range keys,
                          const unpacked *given, stream *ahead, const int32_t format) {
    const unpacked u = *given;
    const int groups = groups_in(channels);
    const row_points points = points_in_a_row(at + keys.begin, ba_row_bytes(format, channels));
    for (ptrdiff_t first = keys.begin; first < keys.end; first += SLAB) {
        sweep lines = take_sweep(ahead, groups * SLAB / 4 * UNPACK_PREFETCHES);
        for (ptrdiff_t j = first; j < first + SLAB; j += 4) {
            const char *const rows[] = {at[j], at[j + 1], at[j + 2], at[j + 3]};
            float *to = u.quads + j * (SLAB / 4);
            uint16_t *halves = u.halves + j;
            prefetch_four_rows(at + j + KEYS_AHEAD, points);
            for (int group = 0; group < groups;
                 group++, to += GROUP_WORDS, halves += GROUP_HALVES) {
                const ptrdiff_t offset = group_offset(format, channels, group);
                block_codes x[4];
                UNROLL
                for (int i = 0; i < 4; i++) {
                    if (i % (4 / UNPACK_PREFETCHES) == 0) prefetch_sweep(&lines);
                    x[i] = read_block(rows[i] + offset, halves + i, format);
                }
                vec v[GROUP / VEC];
                quads_by_channel(x, v);
                UNROLL
                for (ptrdiff_t i = 0; i < GROUP / VEC; i++)
                    vec_store(to + i / 2 * SLAB * (BLOCK_KEYS / 4) + i % 2 * VEC, v[i]);
            }
        }
    }
}

INLINE void widen_scales(int32_t format, int groups, index_range keys, const unpacked u) {
    for (ptrdiff_t group = 0; group < groups; group++) {
        for (ptrdiff_t j = keys.begin; j < keys.end; j += VEC) {
            const uint16_t *halves = u.halves + group * GROUP_HALVES + j;
            const vec d = vec_load_f16(halves);
            vec_store(u.scales + group * BLOCK_KEYS + j, d);
            if (has_minimum(format))
                vec_store(
                    u.offsets + group * BLOCK_KEYS + j,
                    vec_fma(d, vec_splat(code_peak(format)), vec_load_f16(halves + BLOCK_KEYS)));
        }
    }
}

INLINE void gather_scales(const ba_step *step, const ba_rows *cache, float *to,
                          const int32_t dtype) {
#pragma GCC unroll 4
    for (int j = step->begin, end = step->end; j < end; j++)
        to[j] = (float)ba_load_real(cache->scale.at[j] + cache->scale.offset, dtype);
}

/* `keys` are the step's, rounded out to slabs. */
static __attribute__((noinline)) void with_isa(unpack)(const ba_step *step, ba_rows cache,
                                                       int channels, index_range keys, bool by_key,
                                                       const unpacked *u, stream *ahead) {
    const char *at[BLOCK_KEYS + KEYS_AHEAD];
    list_rows(step, &cache, channels, keys, u->dense, at);
#define UNPACK_CASE(name, id, ...)                           \
    case id:                                                 \
        if (by_key)                                          \
            unpack_keys(at, channels, keys, u, ahead, id);   \
        else                                                 \
            unpack_values(at, channels, keys, u, ahead, id); \
        break;
    switch (cache.dtype) {
        INTEGER_FORMATS(UNPACK_CASE)
    default: break;
    }
#undef UNPACK_CASE
    if (cache.dtype != BANDATTN_I8) {
        widen_scales(cache.dtype, groups_in(channels), keys, *u);
        return;
    }
    memset(u->scales, 0, sizeof(float) * BLOCK_KEYS);
    WITH_FLOAT_TYPE(cache.scale.dtype, gather_scales, step, &cache, u->scales);
}

#endif
