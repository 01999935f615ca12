/* Checks of a cache's format and scale, for every call that takes them. */
#ifndef BA_API_CHECKS_FORMAT_H
#define BA_API_CHECKS_FORMAT_H

#include "api/checks/tensor.h"

/* One tensor of a cache, as the caller gave it. */
typedef struct ba_stored {
    const char *name, *format_name, *scale_name;
    const bandattn_tensor *tensor, *scale;
    int32_t format;
    bool on_device;
} ba_stored;

/* Checks the type and shape against the role, whose last axis counts channels, and sets the head
 * size. It reads no memory, and leaves the scale alone. */
bandattn_status ba_size_stored(const ba_stored *s, const ba_role *role, int32_t *dim,
                               bandattn_error *error);

/* The rest, after ba_size_stored. With `writes_scale`, the scale must have an element for each row.
 */
bandattn_status ba_check_stored(const ba_stored *s, const ba_role *role, int32_t dim,
                                bool writes_scale, ba_view *view, ba_view *scale,
                                bandattn_error *error);

#endif
