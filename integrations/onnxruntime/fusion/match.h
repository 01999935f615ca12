/* Finds written-out attention in a graph, starting from its Softmax. */
#ifndef PLUGIN_MATCH_H
#define PLUGIN_MATCH_H

#include "fusion/pattern.h"
#include "provider/report.h"

typedef struct match {
    const OrtNode *const *claimed; /* by earlier patterns */
    size_t claimed_count;
    pattern pattern;
    const OrtNode *nodes[MAX_PATTERN_NODES];
    size_t node_count;
    reason why;
} match;

/* Whether it is a Softmax that lies between two matrix products. */
bool looks_like_attention(const OrtNode *node);

/* Fills in the rest of a match of which only `claimed` is set. Its pattern must be freed even if it
 * fails. */
bool match_pattern(const OrtNode *softmax, match *m);
void free_pattern(pattern *p);

#endif
