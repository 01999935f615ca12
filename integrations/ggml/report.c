#include "report.h"

#include <stdio.h>
#include <string.h>

#include "bandattn.h"
#include "system.h"

static const char *const reasons[BA_GGML_OUTCOMES] = {
    [BA_GGML_UNRECOGNISED] = "an unknown version of ggml",
    [BA_GGML_REFERENCE] = "ggml's reference path was asked for",
    [BA_GGML_OTHER_CACHE] = "a KV cache of an unknown type",
    [BA_GGML_UNKNOWN_ARGUMENT] = "an unknown input or parameter",
    [BA_GGML_UNKNOWN_LAYOUT] = "an unexpected type, shape or stride",
    [BA_GGML_COMPUTED_ROWS] = "kv_rows or their mask are computed in the graph",
    [BA_GGML_REFUSED] = "the library refused",
};

const char *ba_ggml_reason(ba_ggml_outcome outcome) { return reasons[outcome]; }

/* How flash attention is turned on, by the start of the program's name. The last match counts. */
static const struct {
    const char *name, *how;
} programs[] = {
    {"", "turn it on in the program's settings"},
    {"llama-", "pass -fa on"},
    {"llama-bench", "pass -fa 1"}, /* older ones take "on" for off */
    {"ollama", "in Ollama 0.12 or later, set OLLAMA_FLASH_ATTENTION=1"},
    {"whisper-", "pass -fa"},
    {"sd-", "pass --diffusion-fa"},
    {"python", "in llama-cpp-python, pass flash_attn=True to Llama"},
};
enum { PROGRAMS = sizeof programs / sizeof *programs };

unsigned ba_ggml_this_program(void) {
    const char *name = ba_ggml_program_name();
    unsigned n = PROGRAMS - 1;
    while (strncmp(name, programs[n].name, strlen(programs[n].name)) != 0)
        n--;
    return n;
}

static const char *how_to_turn_on(const ba_tally *t) {
    return programs[t->ggml_program % PROGRAMS].how;
}

static void say(ba_line *l) {
    ba_add_text(l, "\n");
    (void)fputs(l->text, stderr);
    (void)fflush(stderr);
}

void ba_ggml_announce_running(ba_operator which, const char *kernels) {
    ba_line l = {"bandattn: "};
    ba_add_text(&l, "version " BANDATTN_VERSION " is running %s, with its %s kernels",
                ba_operator_name(which), kernels);
    say(&l);
}

void ba_ggml_announce(ba_ggml_outcome outcome, const char *detail) {
    ba_line l = {"bandattn: "};
    if (outcome == BA_GGML_UNRECOGNISED)
        ba_add_text(
            &l,
            "this ggml is not recognised and keeps its attention: %s. llama.cpp b6191 to b9222, "
            "Ollama 0.12 to 0.24 and whisper.cpp 1.8 are known to work",
            detail);
    else
        ba_add_text(&l, "leaving attention calls to ggml: %s%s%s", reasons[outcome],
                    detail ? ": " : "", detail ? detail : "");
    say(&l);
}

void ba_ggml_announce_plain_attention(const ba_tally *t) {
    ba_line l = {"bandattn: "};
    ba_add_text(&l, "leaving attention to ggml, since it runs without flash attention: %s",
                how_to_turn_on(t));
    say(&l);
}

void ba_ggml_announce_stray_file(void) {
    ba_line l = {"bandattn: a copy of bandattn's file does nothing, since none of ggml's CPU back "
                 "ends lies beside it: "
                 "move it to the program's ggml-cpu files, or if there are none, link the plug-in"};
    say(&l);
}

void ba_ggml_describe(const ba_tally *t, ba_line *l) {
    const unsigned seen = t->ggml_seen;
    ba_line cause = {""};
    if (seen & BA_GGML_PLAIN_ATTENTION)
        ba_add_text(&cause, "Attention ran without flash attention: %s", how_to_turn_on(t));
    else if (seen & BA_GGML_USABLE_GPU)
        ba_add_text(&cause, "A GPU back end was loaded, so attention probably ran there");
    else
        ba_add_text(&cause, "Either no model ran on the CPU, or flash attention is off: %s",
                    how_to_turn_on(t));
    ba_add_closing_line(l, t, seen ? cause.text : NULL);
    const bool took_others = t->ggml_operators[BA_INDEXER] || t->ggml_operators[BA_DELTA_RULE];
    if (took_others && !t->ggml_operators[BA_ATTENTION] && seen & BA_GGML_PLAIN_ATTENTION)
        ba_add_text(l, "%s %s.", l->text[strlen(l->text) - 1] == '.' ? "" : ".", cause.text);
}

void ba_ggml_report(const ba_tally *t) {
    ba_line l = {"bandattn: "};
    ba_ggml_describe(t, &l);
    say(&l);
}
