#include "outcomes.h"

#include <stddef.h>

#include "report.h"

void ba_ggml_count_taken(ba_operator which, const bandattn_context *context) {
    bandattn_info info = BANDATTN_INFO_INIT;
    ba_count_taken(BA_HOST_GGML);
    if (!ba_current_tally()->ggml_operators[which]++ && !bandattn_get_info(context, &info, NULL))
        ba_ggml_announce_running(which, info.isa_name);
}

void ba_ggml_count_left(ba_ggml_outcome outcome, const char *detail) {
    if (ba_count_left(BA_HOST_GGML, ba_ggml_reason(outcome),
                      outcome == BA_GGML_REFUSED ? detail : NULL))
        ba_ggml_announce(outcome, detail);
}

void ba_ggml_note(unsigned seen) {
    ba_tally *t = ba_current_tally();
    if ((t->ggml_seen & seen) == seen) return;
    t->ggml_program = ba_ggml_this_program();
    if (seen & ~atomic_fetch_or(&t->ggml_seen, seen) & BA_GGML_PLAIN_ATTENTION)
        ba_ggml_announce_plain_attention(t);
}

/* A preload is in every process of a command, so it is silent in those that ran no attention. */
__attribute__((destructor)) static void report_own(void) {
    const ba_tally *t = ba_own_tally();
    const ba_totals totals = ba_totals_of(t);
    if (totals.taken || totals.left ||
        t->ggml_seen & (BA_GGML_PLAIN_ATTENTION | BA_GGML_COPIED_FILE))
        ba_ggml_report(t);
}
