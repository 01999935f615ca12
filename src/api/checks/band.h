#ifndef BA_API_CHECKS_BAND_H
#define BA_API_CHECKS_BAND_H

#include "api/checks/overlap.h"
#include "core/problem.h"

/* The tensors of a band, for a list of ba_named. */
#define BA_BAND_TENSORS(band)                                                 \
    {"q_offset", &(band).q_offset.each}, {"q_len", &(band).q_len.each},       \
        {"kv_start", &(band).kv_start.each}, {"kv_len", &(band).kv_len.each}, \
        {"kv_origin", &(band).kv_origin.each}, {                              \
        "key_range", &(band).key_range                                        \
    }

/* Reads `given`, which may be NULL, into `band`, checks it, and sets the band and the sequences
 * of `p`, whose sizes, forms and slopes are already there. `same_tokens` says that q and k have one
 * layout of tokens, as in self-attention. */
bandattn_status ba_check_band(const bandattn_band *given, bool same_tokens, bandattn_band *band,
                              ba_problem *p, bandattn_error *error);

/* Whether the host can work out each query's keys. */
bool ba_band_is_readable(const ba_problem *p);

#endif
