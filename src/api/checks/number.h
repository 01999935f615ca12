/* Checks of options that several calls share. */
#ifndef BA_API_CHECKS_NUMBER_H
#define BA_API_CHECKS_NUMBER_H

#include <float.h>

#include "api/checks/tensor.h"
#include "core/band.h"

static inline bool ba_fits_f32(double x) { return fabs(x) <= FLT_MAX; }

bandattn_status ba_check_int(const char *name, bandattn_int number, bandattn_error *error);

bandattn_status ba_check_per_seq(const char *name, const bandattn_per_seq *given, int64_t batch,
                                 ba_per_seq *values, bandattn_error *error);

/* Requires that sequence b's value, if given, is `least` to `most`. `why` explains `most`. */
bandattn_status ba_check_value(const char *name, const ba_per_seq *values, int64_t b, int64_t least,
                               int64_t most, const char *why, bandattn_error *error);

/* The size of the last axis of a tensor whose rank is checked. */
bandattn_status ba_check_head_size(const char *name, const bandattn_tensor *t, int32_t *dim,
                                   bandattn_error *error);

/* The default is 1 / sqrt(dim), which the caller's floating-point mode rounds. */
bandattn_status ba_check_scale(bandattn_real given, int32_t dim, double *scale,
                               bandattn_error *error);

bandattn_status ba_check_sinks(const bandattn_tensor *sinks, int64_t heads, bool on_device,
                               ba_view *view, bandattn_error *error);

#endif
