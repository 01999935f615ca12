/* Checks one tensor and turns it into a view. */
#ifndef BA_API_CHECKS_TENSOR_H
#define BA_API_CHECKS_TENSOR_H

#include "api/error.h"
#include "core/view.h"

/* Sets of element types. */
enum {
    BA_F32 = 1 << BANDATTN_F32,
    BA_F64 = 1 << BANDATTN_F64,
    BA_BOOL = 1 << BANDATTN_BOOL,
    BA_I64 = 1 << BANDATTN_I64,
    BA_FLOATS = BA_F32 | 1 << BANDATTN_F16 | 1 << BANDATTN_BF16,
    BA_QUANTIZED =
        1 << BANDATTN_I8 | 1 << BANDATTN_U8 | 1 << BANDATTN_F8_E4M3 | 1 << BANDATTN_F8_E5M2,
    BA_INDICES = BA_I64 | 1 << BANDATTN_I32
};

#define BA_ANY (-1) /* in a shape: any size up to BA_MAX_POSITION */

/* What a tensor must be. */
typedef struct ba_role {
    const char *name;
    const char *axes; /* the shape in words, for messages */
    int types;
    int rank;
    int64_t shape[4];
    bool broadcasts; /* leading axes may be missing, and any axis may have size 1 */
    bool packed;     /* it lacks the batch axis, which its view has with stride 0 */
} ba_role;

#define BA_ROLE(its_name, its_axes, its_types, ...)                        \
    ((ba_role){.name = (its_name),                                         \
               .axes = (its_axes),                                         \
               .types = (its_types),                                       \
               .rank = sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), \
               .shape = {__VA_ARGS__}})

static inline bool ba_given(const bandattn_tensor *t) { return t->data || t->dtype || t->rank; }

/* For the type of a checked tensor. */
const char *ba_dtype_name(int32_t dtype);

/* Type and shape alone. */
bandattn_status ba_check_shape(const bandattn_tensor *t, const ba_role *role,
                               bandattn_error *error);

/* Type, shape and addresses. */
bandattn_status ba_check_tensor(const bandattn_tensor *t, const ba_role *role, ba_view *view,
                                bandattn_error *error);

/* The same, but a tensor that is not given leaves the view absent. */
bandattn_status ba_check_optional(const bandattn_tensor *t, const ba_role *role, ba_view *view,
                                  bandattn_error *error);

#endif
