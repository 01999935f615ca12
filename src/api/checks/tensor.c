#include "api/checks/tensor.h"

#include <stdio.h>

#include "core/size.h"

static const char *const dtype_names[] = {"",    "f32", "f16", "bf16", "f64",     "bool",
                                          "i32", "i64", "i8",  "u8",   "f8_e4m3", "f8_e5m2"};
enum { DTYPE_COUNT = sizeof dtype_names / sizeof *dtype_names };

const char *ba_dtype_name(int32_t dtype) { return dtype_names[dtype]; }

typedef struct text {
    char chars[128];
} text;

static void append(text *t, const char *separator, const char *word) {
    const size_t used = strlen(t->chars);
    (void)snprintf(t->chars + used, sizeof t->chars - used, "%s%s", used ? separator : "", word);
}

static text types_text(int types) {
    text t = {""};
    for (int dtype = 1; dtype < DTYPE_COUNT; dtype++)
        if (types >> dtype & 1) append(&t, types >> dtype == 1 ? " or " : ", ", dtype_names[dtype]);
    return t;
}

static text shape_text(const int64_t *shape, int rank, bool is_rule) {
    text t = {""};
    for (int axis = 0; axis < rank; axis++) {
        char size[24];
        (void)snprintf(size, sizeof size, I64, shape[axis]);
        append(&t, ", ", is_rule && shape[axis] == BA_ANY ? "any" : size);
    }
    return t;
}

bandattn_status ba_check_shape(const bandattn_tensor *t, const ba_role *role,
                               bandattn_error *error) {
    const char *name = role->name;
    if (!ba_given(t))
        return BA_BAD_VALUE("%s is not given: it must be a tensor, %s", name, role->axes);
    if (t->dtype < 1 || t->dtype >= DTYPE_COUNT)
        return BA_FAIL(BANDATTN_BAD_TYPE, "%s has the unknown type %d: it must be %s", name,
                       t->dtype, types_text(role->types).chars);
    if (!(role->types >> t->dtype & 1))
        return BA_FAIL(BANDATTN_BAD_TYPE, "%s has type %s: it must be %s", name,
                       dtype_names[t->dtype], types_text(role->types).chars);
    if (t->rank > role->rank || t->rank < (role->broadcasts ? 0 : role->rank))
        return BA_BAD_VALUE("%s has rank %d: it must have rank %d%s, %s", name, t->rank, role->rank,
                            role->broadcasts ? " or less" : "", role->axes);
    int64_t elements = 1;
    for (int axis = 0; axis < t->rank; axis++) {
        const int64_t size = t->shape[axis], wanted = role->shape[role->rank - t->rank + axis];
        if (size < 0 || size > BA_MAX_POSITION)
            return BA_BAD_VALUE("%s has shape (%s): each size must be 0 to 2^31 - 1", name,
                                shape_text(t->shape, t->rank, false).chars);
        if (wanted != BA_ANY && size != wanted && !(role->broadcasts && size == 1))
            return BA_BAD_VALUE("%s has shape (%s): it must %s %s = (%s)", name,
                                shape_text(t->shape, t->rank, false).chars,
                                role->broadcasts ? "broadcast to" : "be", role->axes,
                                shape_text(role->shape, role->rank, true).chars);
        elements = ba_size_product(elements, ba_max(size, 1));
    }
    /* Strides of 0 let a tensor be larger than memory. Under this limit, no product of its sizes
     * wraps in a back end. None multiplies the sizes of an input that broadcasts. */
    if (elements == BA_TOO_LARGE && !role->broadcasts)
        return BA_BAD_VALUE(
            "%s has shape (%s): the product of its nonzero sizes must be under 2^56", name,
            shape_text(t->shape, t->rank, false).chars);
    return BANDATTN_OK;
}

bandattn_status ba_check_tensor(const bandattn_tensor *t, const ba_role *role, ba_view *view,
                                bandattn_error *error) {
    static char nothing[1]; /* keeps address arithmetic on an empty tensor defined */
    BA_TRY(ba_check_shape(t, role, error));
    *view = (ba_view){.data = nothing, .dtype = t->dtype};
    for (int axis = 0; axis < t->rank; axis++)
        if (t->shape[axis] == 0) return BANDATTN_OK;

    const int size = ba_dtype_size(t->dtype);
    if (!t->data) return BA_BAD_VALUE("%s.data is NULL: only an empty tensor has none", role->name);
    if ((uintptr_t)t->data & (uintptr_t)(size - 1))
        return BA_BAD_VALUE("%s.data is %p: it must be aligned to its %d-byte elements", role->name,
                            t->data, size);
    view->data = t->data;
    for (int axis = 0; axis < t->rank; axis++) {
        if (t->shape[axis] == 1) continue;
        if (fabs((double)t->stride[axis]) * (double)t->shape[axis] * size > 0x1p60)
            return BA_BAD_VALUE("%s has stride " I64 " on axis %d: it must span under 2^60 bytes",
                                role->name, t->stride[axis], axis);
        view->stride[role->packed + role->rank - t->rank + axis] = t->stride[axis] * size;
    }
    return BANDATTN_OK;
}

bandattn_status ba_check_optional(const bandattn_tensor *t, const ba_role *role, ba_view *view,
                                  bandattn_error *error) {
    *view = (ba_view){0};
    return ba_given(t) ? ba_check_tensor(t, role, view, error) : BANDATTN_OK;
}
