#ifndef BA_API_CHECK_BAND_H
#define BA_API_CHECK_BAND_H

#include "api/overlap.h"
#include "core/problem.h"

/* The tensors of a band, for a list of ba_named. */
#define BA_BAND_TENSORS(band)                                                 \
    {"q_offset", &(band).q_offset.each}, {"q_len", &(band).q_len.each},       \
        {"kv_start", &(band).kv_start.each}, {"kv_len", &(band).kv_len.each}, \
        {"kv_origin", &(band).kv_origin.each}, {                              \
        "key_range", &(band).key_range                                        \
    }

/* Reads `given`, which may be NULL, into `band`, checks it, and sets the band and the sequences
 * of `p`, whose sizes and slopes are already there. */
bandattn_status ba_check_band(const bandattn_band *given, bandattn_band *band, ba_problem *p,
                              bandattn_error *error);

#endif
