/* Reading structs whose size depends on the header that the caller compiled with. */
#ifndef BA_API_GROWABLE_H
#define BA_API_GROWABLE_H

#include <string.h>

#include "api/error.h"

/* The size of a struct up to a field. With the last field of the struct's first release, it is
 * the least size that a caller can have. */
#define BA_SIZE_THROUGH(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

static inline bandattn_status ba_check_struct_size(const char *name, const void *given,
                                                   size_t least, size_t *size,
                                                   bandattn_error *error) {
    if (!given) return BA_BAD_VALUE("%s is NULL: it is required", name);
    *size = *(const uint32_t *)given;
    if (*size < least || *size > 65536)
        return BA_BAD_VALUE("%s.struct_size is %zu: start the struct from its _INIT macro", name,
                            *size);
    return BANDATTN_OK;
}

/* Copies the caller's struct into ours. Fields that the caller lacks become zero. */
static inline bandattn_status ba_read_struct(const char *name, const void *given, size_t least,
                                             void *own, size_t own_size, bandattn_error *error) {
    size_t size;
    BA_TRY(ba_check_struct_size(name, given, least, &size, error));
    for (size_t at = own_size; at < size; at++)
        if (((const char *)given)[at])
            return BA_FAIL(BANDATTN_UNSUPPORTED,
                           "%s sets a field at byte %zu that bandattn " BANDATTN_VERSION
                           " does not know: leave it zero, or use a newer library",
                           name, at);
    if (size < own_size) memset(own, 0, own_size);
    memcpy(own, given, size < own_size ? size : own_size);
    return BANDATTN_OK;
}

#endif
