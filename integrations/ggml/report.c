#include "report.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "bandattn.h"
#include "system.h"

static const char *const reasons[BA_GGML_OUTCOMES] = {
    [BA_GGML_UNRECOGNISED] = "an unknown version of ggml",
    [BA_GGML_REFERENCE] = "ggml's reference path was asked for",
    [BA_GGML_OTHER_CACHE] = "a KV cache quantised other than as q8_0 or q4_0",
    [BA_GGML_UNKNOWN_ARGUMENT] = "an unknown input or parameter",
    [BA_GGML_UNKNOWN_LAYOUT] = "an unexpected type, shape or stride",
    [BA_GGML_COMPUTED_ROWS] = "kv_rows or their mask are computed in the graph",
    [BA_GGML_REFUSED] = "the library refused",
};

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

static const char *how_to_turn_on(const ba_ggml_tally *t) {
    return programs[t->program % PROGRAMS].how;
}

/* A line goes out in one write, so that another process cannot break into it. */
typedef struct line {
    char text[1024]; /* room for every reason at once */
} line;

__attribute__((format(printf, 2, 3))) static void add(line *l, const char *format, ...) {
    const size_t length = strlen(l->text);
    va_list arguments;
    va_start(arguments, format);
    // NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): it misses va_start in later files
    (void)vsnprintf(l->text + length, sizeof l->text - length, format, arguments);
    va_end(arguments);
}

static void say(line *l) {
    add(l, "\n");
    (void)fputs(l->text, stderr);
    (void)fflush(stderr);
}

void ba_ggml_announce(ba_ggml_outcome outcome, const char *detail) {
    line l = {"bandattn: "};
    if (outcome == BA_GGML_TAKEN)
        add(&l, "version " BANDATTN_VERSION " is running attention, with its %s kernels", detail);
    else if (outcome == BA_GGML_UNRECOGNISED)
        add(&l,
            "this ggml is not recognised and keeps its attention: %s. llama.cpp b6191 to b9222, "
            "Ollama 0.12 to 0.24 and whisper.cpp 1.8 are known to work",
            detail);
    else
        add(&l, "leaving attention calls to ggml: %s%s%s", reasons[outcome], detail ? ": " : "",
            detail ? detail : "");
    say(&l);
}

void ba_ggml_announce_plain_attention(const ba_ggml_tally *t) {
    line l = {"bandattn: "};
    add(&l, "leaving attention to ggml, since it runs without flash attention: %s",
        how_to_turn_on(t));
    say(&l);
}

void ba_ggml_announce_stray_file(void) {
    line l = {"bandattn: a copy of bandattn's file does nothing, since none of ggml's CPU back "
              "ends lies beside it: "
              "move it to the program's ggml-cpu files, or if there are none, link the plug-in"};
    say(&l);
}

static void add_likely_cause(line *l, const ba_ggml_tally *t) {
    const unsigned seen = t->seen;
    if (seen & BA_GGML_PLAIN_ATTENTION)
        add(l, ". Attention ran without flash attention: %s.", how_to_turn_on(t));
    else if (seen & BA_GGML_USABLE_GPU)
        add(l, ". A GPU back end was loaded, so attention probably ran there.");
    else if (seen & (BA_GGML_CPU_BACK_END | BA_GGML_COPIED_FILE))
        add(l, ". Either no model ran on the CPU, or flash attention is off: %s.",
            how_to_turn_on(t));
    else
        add(l, ". No libggml-cpu was seen, so the command ran no model on ggml's CPU back end, or "
               "has a "
               "static build, which must be linked with the plug-in.");
}

void ba_ggml_report(const ba_ggml_tally *t) {
    const uint64_t taken = t->calls[BA_GGML_TAKEN];
    uint64_t left = 0;
    line why = {""}, l = {"bandattn: "};
    for (int outcome = BA_GGML_TAKEN + 1; outcome < BA_GGML_OUTCOMES; outcome++) {
        const uint64_t calls = t->calls[outcome];
        const int detail = outcome == BA_GGML_REFUSED ? (int)sizeof t->refusal : 0;
        if (calls)
            add(&why, "%s%" PRIu64 ": %s%.*s", left ? "; " : "", calls, reasons[outcome], detail,
                t->refusal);
        left += calls;
    }
    add(&l, "%stook %" PRIu64 " attention calls and left %" PRIu64 " to ggml",
        taken ? "" : "warning: ", taken, left);
    if (left) add(&l, " (%s)", why.text);
    if (taken) add(&l, "; ours ran for %.3f s", (double)t->nanoseconds * 1e-9);
    if (!taken && !left) add_likely_cause(&l, t);
    say(&l);
}
