#include "tally/closing_line.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static const struct {
    const char *name, *why_idle;
} hosts[BA_HOSTS] = {
    [BA_HOST_GGML] = {"ggml", NULL},
    [BA_HOST_PYTORCH] = {"PyTorch",
                         "PyTorch was imported, but its scaled_dot_product_attention never ran on "
                         "the CPU: the model may run on a GPU, or compute attention by itself"},
    [BA_HOST_ONNX_RUNTIME] = {"ONNX Runtime", "ONNX Runtime was imported, but no session on the "
                                              "CPU ran attention that the plug-in knows"},
};

const char *ba_operator_name(ba_operator which) {
    static const char *const names[BA_OPERATORS] = {"attention", "the indexer", "the delta rule"};
    return names[which];
}

void ba_add_text(ba_line *l, const char *format, ...) {
    const size_t length = strlen(l->text);
    va_list arguments;
    va_start(arguments, format);
    // NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): it misses va_start in later files
    (void)vsnprintf(l->text + length, sizeof l->text - length, format, arguments);
    va_end(arguments);
}

ba_totals ba_totals_of(const ba_tally *t) {
    ba_totals totals = {0};
    for (const ba_host_tally *h = t->hosts; h < t->hosts + BA_HOSTS; h++) {
        totals.taken += h->taken;
        totals.left += h->left;
        totals.nanoseconds += h->nanoseconds;
    }
    return totals;
}

static void add_remark(ba_line *l, const ba_remark *r) {
    ba_add_text(l, "%.*s", (int)sizeof r->text, r->text);
}

static void add_reasons(ba_line *l, const ba_host_tally *h) {
    for (int n = 0; n < BA_REMARKS && h->reasons[n].count; n++) {
        ba_add_text(l, "%s%" PRIu64 ": ", n ? "; " : " (", (uint64_t)h->reasons[n].count);
        add_remark(l, &h->reasons[n]);
    }
    if (h->reasons[0].count) ba_add_text(l, ")");
}

/* It names the hosts that made calls, or if none did, those that were loaded. */
static void add_counts(ba_line *l, const ba_tally *t, bool has_ggml) {
    const ba_totals totals = ba_totals_of(t);
    int named[BA_HOSTS], count = 0;
    for (int host = 0; host < BA_HOSTS; host++) {
        const ba_host_tally *h = &t->hosts[host];
        const bool is_loaded = host == BA_HOST_GGML ? has_ggml : h->is_loaded;
        if (totals.taken || totals.left ? h->taken || h->left : is_loaded) named[count++] = host;
    }
    ba_add_text(l, "%stook %" PRIu64 " attention calls",
                totals.taken ? "" : "warning: ", totals.taken);
    for (int n = 0; totals.taken && count > 1 && n < count; n++)
        ba_add_text(l, "%s%" PRIu64 " from %s%s", n ? ", " : " (",
                    (uint64_t)t->hosts[named[n]].taken, hosts[named[n]].name,
                    n + 1 == count ? ")" : "");
    for (int n = 0; n < count; n++) {
        ba_add_text(l, " and %s%" PRIu64 " to %s", n ? "" : "left ",
                    (uint64_t)t->hosts[named[n]].left, hosts[named[n]].name);
        add_reasons(l, &t->hosts[named[n]]);
    }
    for (int n = BA_ATTENTION + 1; n < BA_OPERATORS; n++)
        if (t->ggml_operators[n])
            ba_add_text(l, "; %s made %" PRIu64 " of our calls", ba_operator_name((ba_operator)n),
                        (uint64_t)t->ggml_operators[n]);
    if (totals.taken) ba_add_text(l, "; ours ran for %.3f s", (double)totals.nanoseconds * 1e-9);
}

void ba_add_closing_line(ba_line *l, const ba_tally *t, const char *ggml_cause) {
    add_counts(l, t, ggml_cause);
    const size_t counts_end = strlen(l->text);
    const ba_totals totals = ba_totals_of(t);
    const bool is_idle = !totals.taken && !totals.left;
    if (is_idle && ggml_cause) ba_add_text(l, ". %s", ggml_cause);
    for (int n = 0; n < BA_REMARKS && t->notes[n].count; n++) {
        ba_add_text(l, ". ");
        add_remark(l, &t->notes[n]);
    }
    const bool is_explained = !is_idle || strlen(l->text) > counts_end;
    for (int host = BA_HOST_GGML + 1; !is_explained && host < BA_HOSTS; host++)
        if (t->hosts[host].is_loaded) ba_add_text(l, ". %s", hosts[host].why_idle);
    if (is_idle && strlen(l->text) == counts_end)
        ba_add_text(l, ". No libggml-cpu was seen, and no import of PyTorch or ONNX Runtime. So "
                       "the command ran no model on those, or cleared its environment, or has a "
                       "static build of ggml, which must be linked with the plug-in");
    if (strlen(l->text) > counts_end) ba_add_text(l, ".");
}
