/* Computes a pattern of written-out attention, as calls of the public API. */
#ifndef PLUGIN_WRITTEN_OUT_H
#define PLUGIN_WRITTEN_OUT_H

#include "fusion/pattern.h"

/* `inputs` are the pattern's, in its order. Writes the node's one output. */
OrtStatus *attend_written_out(node_run *node, const pattern *p, const value *inputs);

#endif
