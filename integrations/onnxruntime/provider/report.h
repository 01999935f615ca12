/* What a session took and left. */
#ifndef PLUGIN_REPORT_H
#define PLUGIN_REPORT_H

#include <pthread.h>

#include "common/values.h"

/* Why a node is left: a clause about it, or empty if it is not. */
typedef struct reason {
    char text[160];
} reason;

/* Returns false, for a check that has failed. */
__attribute__((format(printf, 2, 3))) bool leave(reason *why, const char *format, ...);

/* Each node's operator, name and reason, every one ended by a 0. */
typedef struct node_list {
    char *fields;
    size_t bytes;
} node_list;

typedef struct report {
    const OrtLogger *logger;
    pthread_mutex_t lock; /* for the lists, since runs add to them */
    node_list taken, left;
    bool runs_attention;
    _Atomic bool has_warned, has_noted;
} report;

void free_report(report *r);
void forget_nodes_left(report *r);

OrtStatus *report_left(report *r, const OrtNode *node, const reason *why);

/* When its kernel is made, since the runtime does not grant every claim. */
OrtStatus *report_taken(report *r, const char *type, const char *name);

/* Warns, and lists a node that was taken among those left too. */
OrtStatus *report_handed_back(report *r, const char *type, const char *name, const char *why);

OrtStatus *warn(const report *r, const char *message);

/* Tells `bandattn run` of the nodes that were left, once. */
void note_nodes_left(report *r);

/* If no kernel for attention has been made, and at most once in a session. */
OrtStatus *warn_if_idle(report *r);

/* Writes both lists to a file. A node that was taken has an empty reason. */
OrtStatus *save_report(report *r, const char *path);

#endif
