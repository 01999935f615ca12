#include "api/checks/number.h"

#include <stdio.h>

bandattn_status ba_check_int(const char *name, bandattn_int number, bandattn_error *error) {
    if (number.value && !number.given)
        return BA_BAD_VALUE("%s has the value " I64 " but `given` is 0: set both", name,
                            number.value);
    return BANDATTN_OK;
}

bandattn_status ba_check_per_seq(const char *name, const bandattn_per_seq *given, int64_t batch,
                                 ba_per_seq *values, bandattn_error *error) {
    BA_TRY(ba_check_int(name, given->all, error));
    const ba_role role = BA_ROLE(name, "(B)", BA_INDICES, batch);
    BA_TRY(ba_check_optional(&given->each, &role, &values->each, error));
    if (given->all.given && values->each.dtype)
        return BA_BAD_VALUE("%s has both `all` and `each`: give only one", name);
    values->given = given->all.given || values->each.dtype;
    values->all = given->all.value;
    return BANDATTN_OK;
}

bandattn_status ba_check_value(const char *name, const ba_per_seq *values, int64_t b, int64_t least,
                               int64_t most, const char *why, bandattn_error *error) {
    const int64_t value = ba_per_seq_at(values, b, least);
    if (!values->given || (value >= least && value <= most)) return BANDATTN_OK;
    char index[32] = "";
    if (values->each.dtype) (void)snprintf(index, sizeof index, "[" I64 "]", b);
    return BA_BAD_VALUE("%s%s is " I64 ": it must be " I64 " to " I64 ", %s", name, index, value,
                        least, most, why);
}

bandattn_status ba_check_head_size(const char *name, const bandattn_tensor *t, int32_t *dim,
                                   bandattn_error *error) {
    const int64_t size = t->shape[t->rank - 1];
    if (size < 1 || size > BA_MAX_DIM)
        return BA_BAD_VALUE("%s has head size " I64 ": it must be 1 to %d", name, size, BA_MAX_DIM);
    *dim = (int32_t)size;
    return BANDATTN_OK;
}

bandattn_status ba_check_scale(bandattn_real given, int32_t dim, double *scale,
                               bandattn_error *error) {
    if (given.value != 0 && !given.given)
        return BA_BAD_VALUE("scale has the value %g but `given` is 0: set both", given.value);
    if (!ba_fits_f32(given.value))
        return BA_BAD_VALUE("scale is %g: it must be finite in f32", given.value);
    *scale = given.given ? given.value : 1 / sqrt(dim);
    return BANDATTN_OK;
}

bandattn_status ba_check_sinks(const bandattn_tensor *sinks, int64_t heads, bool on_device,
                               ba_view *view, bandattn_error *error) {
    const ba_role role = BA_ROLE("sinks", "(H)", BA_FLOATS | BA_F64, heads);
    BA_TRY(ba_check_optional(sinks, &role, view, error));
    for (int64_t h = 0; view->dtype && !on_device && h < heads; h++)
        if (!(ba_sink_logit(view, h) < INFINITY))
            return BA_BAD_VALUE("sinks[" I64 "] is %g: a sink logit must be finite or -inf", h,
                                ba_sink_logit(view, h));
    return BANDATTN_OK;
}
