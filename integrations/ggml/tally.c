#include "tally.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "report.h"
#include "runtime/os.h"
#include "system.h"

static ba_ggml_tally own, *current = &own;

static void forget_parents_calls(void) { memset(&own, 0, sizeof own); }

static void choose_tally(void) {
    const char *path = getenv(BA_GGML_TALLY_VARIABLE);
    ba_ggml_tally *shared = path ? ba_ggml_map_file(path, sizeof own) : NULL;
    if (shared) current = shared;
    ba_after_fork(forget_parents_calls);
}

static ba_ggml_tally *get_tally(void) {
    static ba_once once = BA_ONCE_INIT;
    ba_call_once(&once, choose_tally);
    return current;
}

void ba_ggml_count(ba_ggml_outcome outcome, const char *detail) {
    ba_ggml_tally *t = get_tally();
    if (t->calls[outcome]++) return;
    if (outcome == BA_GGML_REFUSED) (void)snprintf(t->refusal, sizeof t->refusal, ": %s", detail);
    ba_ggml_announce(outcome, detail);
}

void ba_ggml_add_time(int64_t nanoseconds) { get_tally()->nanoseconds += nanoseconds; }

void ba_ggml_note(unsigned seen) {
    ba_ggml_tally *t = get_tally();
    if ((t->seen & seen) == seen) return;
    t->program = ba_ggml_this_program();
    if (seen & ~atomic_fetch_or(&t->seen, seen) & BA_GGML_PLAIN_ATTENTION)
        ba_ggml_announce_plain_attention(t);
}

void ba_ggml_report_file(const char *path) {
    const ba_ggml_tally *t = ba_ggml_map_file(path, sizeof *t);
    if (t)
        ba_ggml_report(t);
    else
        (void)fprintf(stderr, "bandattn: warning: the count of calls in %s is gone\n", path);
}

/* A preload is in every process of a command, so it is silent in those that ran no attention. */
__attribute__((destructor)) static void report_own(void) {
    bool has_news = own.seen & (BA_GGML_PLAIN_ATTENTION | BA_GGML_COPIED_FILE);
    for (int outcome = 0; outcome < BA_GGML_OUTCOMES; outcome++)
        has_news |= own.calls[outcome] != 0;
    if (has_news) ba_ggml_report(&own);
}
