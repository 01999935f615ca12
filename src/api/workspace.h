/* The size of a workspace, and the checks of one that the caller gives. */
#ifndef BA_API_WORKSPACE_H
#define BA_API_WORKSPACE_H

#include "api/context.h"
#include "core/size.h"

static inline bandattn_status ba_check_workspace_size(size_t needed, bandattn_error *error) {
    if (needed < (size_t)BA_TOO_LARGE) return BANDATTN_OK;
    return BA_BAD_VALUE("these shapes need a workspace of 2^56 bytes or more: split the batch");
}

static inline bandattn_status ba_report_workspace_size(size_t needed, uint64_t *size,
                                                       bandattn_error *error) {
    if (!size) return BA_BAD_VALUE("size is NULL: it must point at where the result goes");
    BA_TRY(ba_check_workspace_size(needed, error));
    *size = needed;
    return BANDATTN_OK;
}

/* `query` names the function that reports the size. */
static inline bandattn_status ba_check_workspace(const void *workspace, uint64_t size,
                                                 size_t needed, const char *query,
                                                 bandattn_error *error) {
    BA_TRY(ba_check_workspace_size(needed, error));
    if (workspace && size < needed)
        return BA_BAD_VALUE("workspace_size is %" PRIu64
                            ": this call needs %zu bytes in this context, as %s reports",
                            size, needed, query);
    return BANDATTN_OK;
}

/* The caller's workspace, for the check of overlaps. */
static inline bandattn_status ba_workspace_as_tensor(const void *workspace, uint64_t size,
                                                     bandattn_tensor *tensor,
                                                     bandattn_error *error) {
    *tensor = bandattn_tensor1(workspace, BANDATTN_BOOL, (int64_t)(size < 1ULL << 60 ? size : 0));
    if (workspace || !size) return BANDATTN_OK;
    return BA_BAD_VALUE("workspace is NULL but workspace_size is %" PRIu64 ": give both or neither",
                        size);
}

static inline bandattn_status ba_no_workspace(size_t needed, bandattn_error *error) {
    return BA_FAIL(BANDATTN_NO_MEMORY, "no memory for a workspace of %zu bytes", needed);
}

/* Adds the message to the status of a reference function. */
static inline bandattn_status ba_reference_status(bandattn_status status, bandattn_error *error) {
    if (status == BANDATTN_NO_MEMORY)
        return BA_FAIL(status, "no memory for the reference's own arrays");
    return status == BANDATTN_INTERRUPTED ? BA_INTERRUPTED() : status;
}

#endif
