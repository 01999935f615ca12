/* What became of ggml's calls. Without `bandattn run`, a process reports its own when it exits. */
#ifndef BA_GGML_OUTCOMES_H
#define BA_GGML_OUTCOMES_H

#include "bandattn.h"
#include "tally/tally.h"

typedef enum ba_ggml_outcome {
    BA_GGML_TAKEN,
    BA_GGML_UNRECOGNISED,
    BA_GGML_REFERENCE,
    BA_GGML_OTHER_CACHE,
    BA_GGML_UNKNOWN_ARGUMENT,
    BA_GGML_UNKNOWN_LAYOUT,
    BA_GGML_COMPUTED_ROWS,
    BA_GGML_REFUSED,
    BA_GGML_OUTCOMES
} ba_ggml_outcome;

/* What a process has seen, which tells why no call came. */
enum {
    BA_GGML_CPU_BACK_END = 1,
    BA_GGML_USABLE_GPU = 2,      /* a GPU back end, on a machine that has a GPU */
    BA_GGML_PLAIN_ATTENTION = 4, /* a masked softmax, which is attention without flash attention */
    BA_GGML_COPIED_FILE = 8      /* back_end/ is in place */
};

/* The first call with each outcome is announced at once, since a server may not exit for weeks.
 * `detail` adds to the reason, or is NULL. */
void ba_ggml_count_taken(ba_operator which, const bandattn_context *context);
void ba_ggml_count_left(ba_ggml_outcome outcome, const char *detail);

void ba_ggml_note(unsigned seen);

#endif
