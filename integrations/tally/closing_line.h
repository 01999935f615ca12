/* A tally in words. */
#ifndef BA_CLOSING_LINE_H
#define BA_CLOSING_LINE_H

#include "tally/tally.h"

/* A line goes out in one write, so that another process cannot break into it. */
typedef struct ba_line {
    char text[4096];
} ba_line;

__attribute__((format(printf, 2, 3))) void ba_add_text(ba_line *l, const char *format, ...);

const char *ba_operator_name(ba_operator which);

typedef struct ba_totals {
    uint64_t taken, left;
    int64_t nanoseconds;
} ba_totals;

ba_totals ba_totals_of(const ba_tally *t);

/* `ggml_cause` is a sentence on why ggml made no call, or NULL if ggml was not seen. */
void ba_add_closing_line(ba_line *l, const ba_tally *t, const char *ggml_cause);

#endif
