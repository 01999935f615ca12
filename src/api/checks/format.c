#include "api/checks/format.h"

#include "api/checks/number.h"
#include "core/kv_format.h"

#define LISTED(name, ...) " " #name
#define CONSTANT(name, id, ...) #id ", "

static const char *format_name(int32_t id) {
#define NAME(name, its_id, ...) [its_id] = #name,
    static const char *const names[] = {BA_KV_FORMATS(NAME)};
    return names[id];
}

/* The last axis of a block format's tensor counts bytes, so it is checked apart. */
static ba_role role_of_tensor(const ba_stored *s, const ba_role *role) {
    ba_role own = *role;
    own.types |= BA_QUANTIZED;
    if (s->format || s->tensor->dtype == BANDATTN_U8) own.shape[own.rank - 1] = BA_ANY;
    return own;
}

static bandattn_status check_format(const ba_stored *s, bandattn_error *error) {
    const int32_t dtype = s->tensor->dtype;
    if (!s->format)
        return BA_FAIL(
            BANDATTN_BAD_TYPE,
            "%s has type u8 but %s is not given: it must say which format the blocks have, "
            "out of" BA_BLOCK_FORMATS(LISTED),
            s->name, s->format_name);
    if (!ba_has_blocks(s->format))
        return BA_BAD_VALUE("%s is %d: it must be " BA_BLOCK_FORMATS(CONSTANT) "or 0",
                            s->format_name, s->format);
    if (dtype != ba_format_of(s->format).tensor_type)
        return BA_FAIL(BANDATTN_BAD_TYPE, "%s is %s but %s has type %s: its blocks must be u8",
                       s->format_name, format_name(s->format), s->name, ba_dtype_name(dtype));
    if (s->on_device)
        return BA_FAIL(BANDATTN_UNSUPPORTED,
                       "%s is %s: only the CPU has block formats. On a GPU, use int8 or fp8",
                       s->format_name, format_name(s->format));
    return BANDATTN_OK;
}

static bandattn_status size_blocks(const ba_stored *s, int64_t wanted, int32_t *dim,
                                   bandattn_error *error) {
    const ba_kv_format format = ba_format_of(s->format);
    const char *name = format_name(s->format);
    const int64_t bytes = s->tensor->shape[s->tensor->rank - 1];
    const int64_t channels = bytes / format.bytes * format.channels;
    if (wanted != BA_ANY && wanted % format.channels)
        return BA_BAD_VALUE("%s is %s and the head size is " I64 ": it must be a multiple of %d",
                            s->format_name, name, wanted, format.channels);
    if (wanted != BA_ANY && bytes != ba_row_bytes(s->format, (int)wanted))
        return BA_BAD_VALUE("%s has rows of " I64 " bytes: " I64 " channels of %s take %d", s->name,
                            bytes, wanted, name, ba_row_bytes(s->format, (int)wanted));
    if (bytes % format.bytes || channels < 1 || channels > BA_MAX_DIM)
        return BA_BAD_VALUE("%s has rows of " I64 " bytes: in %s they must be 1 to %d blocks, each "
                            "of %d bytes for %d channels",
                            s->name, bytes, name, BA_MAX_DIM / format.channels, format.bytes,
                            format.channels);
    *dim = (int32_t)channels;
    return BANDATTN_OK;
}

bandattn_status ba_size_stored(const ba_stored *s, const ba_role *role, int32_t *dim,
                               bandattn_error *error) {
    const ba_role own = role_of_tensor(s, role);
    BA_TRY(ba_check_shape(s->tensor, &own, error));
    if (!s->format && s->tensor->dtype != BANDATTN_U8)
        return ba_check_head_size(s->name, s->tensor, dim, error);
    BA_TRY(check_format(s, error));
    return size_blocks(s, role->shape[role->rank - 1], dim, error);
}

bandattn_status ba_check_stored(const ba_stored *s, const ba_role *role, int32_t dim,
                                bool writes_scale, ba_view *view, ba_view *scale,
                                bandattn_error *error) {
    ba_role own = role_of_tensor(s, role);
    BA_TRY(ba_check_tensor(s->tensor, &own, view, error));
    if (s->format) view->dtype = s->format;
    *scale = (ba_view){0};

    const char *type = s->format ? format_name(s->format) : ba_dtype_name(view->dtype);
    if (!ba_takes_scale(view->dtype))
        return ba_given(s->scale) || writes_scale
                   ? BA_BAD_VALUE("%s is %s, but %s is %s: only int8 and fp8 take a scale",
                                  s->scale_name, writes_scale ? "to be computed" : "given", s->name,
                                  type)
                   : BANDATTN_OK;
    if (!ba_given(s->scale))
        return BA_BAD_VALUE(
            "%s is not given: %s has type %s, whose codes need a scale, even if it is 1",
            s->scale_name, s->name, type);
    own.name = s->scale_name;
    own.axes = writes_scale ? "the cache's shape with a last axis of 1" : "the cache's shape";
    own.types = role->types;
    own.broadcasts = !writes_scale;
    memcpy(own.shape, s->tensor->shape, sizeof own.shape);
    own.shape[own.rank - 1] = writes_scale ? 1 : dim;
    return ba_check_tensor(s->scale, &own, scale, error);
}
