#include "provider/report.h"

#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/graph.h"
#include "tally/tally.h"

enum { MAX_MESSAGE = 1024 };

#define LOG(r, level, message)                                                                    \
    ort->Logger_LogMessage((r)->logger, ORT_LOGGING_LEVEL_##level, message, "report.c", __LINE__, \
                           NAME)

bool leave(reason *why, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    // NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized): clang-tidy 14 misses the va_start
    (void)vsnprintf(why->text, sizeof why->text, format, arguments);
    va_end(arguments);
    return false;
}

void forget_nodes_left(report *r) {
    free(r->left.fields);
    r->left = (node_list){0};
}

void free_report(report *r) {
    free(r->taken.fields);
    free(r->left.fields);
    pthread_mutex_destroy(&r->lock);
}

static OrtStatus *add_node(report *r, node_list *list, const char *type, const char *name,
                           const char *why) {
    const size_t bytes = strlen(type) + strlen(name) + strlen(why) + 3;
    pthread_mutex_lock(&r->lock);
    char *longer = realloc(list->fields, list->bytes + bytes);
    if (longer) {
        stpcpy(stpcpy(stpcpy(longer + list->bytes, type) + 1, name) + 1, why);
        *list = (node_list){longer, list->bytes + bytes};
    }
    pthread_mutex_unlock(&r->lock);
    return longer ? NULL : out_of_memory();
}

OrtStatus *warn(const report *r, const char *message) { return LOG(r, WARNING, message); }

OrtStatus *report_left(report *r, const OrtNode *node, const reason *why) {
    char message[MAX_MESSAGE];
    TRY(add_node(r, &r->left, type_of(node), name_of(node), why->text));
    (void)snprintf(message, sizeof message, NAME " leaves the %s node \"%s\": %s", type_of(node),
                   name_of(node), why->text);
    return LOG(r, INFO, message);
}

OrtStatus *report_taken(report *r, const char *type, const char *name) {
    char message[MAX_MESSAGE];
    TRY(add_node(r, &r->taken, type, name, ""));
    r->runs_attention |= strcmp(type, "TensorScatter") != 0;
    (void)snprintf(message, sizeof message, NAME " takes the %s node \"%s\"", type, name);
    return LOG(r, INFO, message);
}

OrtStatus *report_handed_back(report *r, const char *type, const char *name, const char *why) {
    char message[MAX_MESSAGE];
    (void)snprintf(message, sizeof message, "a call was handed back: %s", why);
    TRY(add_node(r, &r->left, type, name, message));
    (void)snprintf(message, sizeof message,
                   NAME " handed a call of the %s node \"%s\" back to the runtime: %s", type, name,
                   why);
    return warn(r, message);
}

static bool is_under_runner(void) { return ba_current_tally() != ba_own_tally(); }

void note_nodes_left(report *r) {
    if (!is_under_runner() || atomic_exchange(&r->has_noted, true)) return;
    pthread_mutex_lock(&r->lock);
    for (size_t at = 0; at < r->left.bytes;) {
        const char *type = r->left.fields + at, *name = type + strlen(type) + 1;
        const char *why = name + strlen(name) + 1;
        char note[MAX_MESSAGE];
        (void)snprintf(note, sizeof note, "ONNX Runtime kept %s nodes: %s", type, why);
        ba_add_note(ba_current_tally(), note);
        at = (size_t)(why - r->left.fields) + strlen(why) + 1;
    }
    pthread_mutex_unlock(&r->lock);
}

OrtStatus *warn_if_idle(report *r) {
    if (is_under_runner())
        return NULL; /* it gives every session the plug-in, and has its own line */
    if (r->runs_attention || atomic_exchange(&r->has_warned, true)) return NULL;
    char message[MAX_MESSAGE] = NAME " took no attention node: it found none in this model";
    pthread_mutex_lock(&r->lock);
    if (r->left.bytes) {
        const char *type = r->left.fields, *name = type + strlen(type) + 1;
        (void)snprintf(message, sizeof message,
                       NAME
                       " took no attention node. The first that it left is the %s node \"%s\": %s",
                       type, name, name + strlen(name) + 1);
    }
    pthread_mutex_unlock(&r->lock);
    return warn(r, message);
}

static bool write_list(const node_list *list, FILE *file) {
    return !list->bytes || fwrite(list->fields, list->bytes, 1, file) == 1;
}

OrtStatus *save_report(report *r, const char *path) {
    FILE *file = fopen(path, "wb");
    pthread_mutex_lock(&r->lock);
    bool saved = file && write_list(&r->taken, file) && write_list(&r->left, file);
    pthread_mutex_unlock(&r->lock);
    if (file && fclose(file)) saved = false;
    return saved ? NULL : invalid("cannot write %s: %s", path, strerror(errno));
}
