/* All that the plug-in says about ggml's calls. */
#ifndef BA_GGML_REPORT_H
#define BA_GGML_REPORT_H

#include "outcomes.h"
#include "tally/closing_line.h"

const char *ba_ggml_reason(ba_ggml_outcome outcome);

/* For a tally's `ggml_program`. */
unsigned ba_ggml_this_program(void);

/* As outcomes.h says. */
void ba_ggml_announce_running(ba_operator which, const char *kernels);
void ba_ggml_announce(ba_ggml_outcome outcome, const char *detail);
void ba_ggml_announce_plain_attention(const ba_tally *t);
void ba_ggml_announce_stray_file(void);

/* The closing line, without the library's name. */
void ba_ggml_describe(const ba_tally *t, ba_line *l);

/* Prints that line. */
void ba_ggml_report(const ba_tally *t);

#endif
