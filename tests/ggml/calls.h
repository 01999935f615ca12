/* The calls that calls.py wrote, as nodes of ggml's public API. It knows nothing of bandattn. */
#ifndef CALLS_H
#define CALLS_H

#include <stdio.h>

#include "ggml.h"

enum { Q, K, V, MASK, SINKS, KV_ROWS, SOURCES, MAX_TEAMS = 4 };

/* Offsets count bytes from the start of the file, and 0 means absent. */
typedef struct source {
    int64_t offset, type, ne[4], nb[4];
} source;

enum { ATTENTION, INDEXER, DELTA_RULE };

/* The other operators' sources are in the order of their constructors. */
typedef struct call {
    int64_t output_offset, operation, threads, use_ref, stray_source, stray_param;
    int64_t states, precision, n_kv_max;
    double scale, max_bias, softcap;
    source sources[SOURCES];
} call;

typedef struct call_file {
    int64_t count, output_size;
    call calls[];
} call_file;

extern const call_file *file;

void require(bool condition, const char *what);

struct ggml_tensor *new_node(struct ggml_context *context, const call *c);

/* Shares the calls among so many threads, and then appends the outputs to the sink. */
void run_calls(void (*run)(const call *), long count, FILE *sink);

#endif
