/* All that the plug-in says on stderr about its calls. */
#ifndef BA_GGML_REPORT_H
#define BA_GGML_REPORT_H

#include "tally.h"

/* For a tally's `program`. */
unsigned ba_ggml_this_program(void);

/* As ba_ggml_count says. */
void ba_ggml_announce(ba_ggml_outcome outcome, const char *detail);
void ba_ggml_announce_plain_attention(const ba_ggml_tally *t);
void ba_ggml_announce_stray_file(void);

/* The closing line. */
void ba_ggml_report(const ba_ggml_tally *t);

#endif
