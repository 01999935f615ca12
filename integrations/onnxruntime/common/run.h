/* One run of a node: its temporary memory, and library calls on the runtime's thread pool. */
#ifndef PLUGIN_RUN_H
#define PLUGIN_RUN_H

#include "common/values.h"

typedef struct node_run {
    OrtKernelContext *context;
    bandattn_context *library;
    bandattn_error error;
    OrtStatus *pool_status;
    OrtAllocator *allocator;
    void *newest_block; /* each starts with the address of the one before */
    const char *doubt;  /* if set, why the result may not be the runtime's */
    bool is_unsafe;     /* the runtime's kernel would overrun or abort, so a refusal is final */
} node_run;

/* The CPU's memory, as the runtime describes it. */
extern OrtMemoryInfo *cpu_memory;

/* Called when the plug-in is loaded. */
OrtStatus *prepare_runs(void);

typedef OrtStatus *node_function(node_run *run, const void *kernel);
OrtStatus *run_node(OrtKernelContext *context, node_function *function, const void *kernel);

/* From the session's arena, until the end of the run. */
OrtStatus *allocate(node_run *run, int64_t count, size_t size, void *pointer);

/* Frees early what was allocated after `newest_block` was `mark`. */
void free_since(node_run *run, const void *mark);

/* How many threads of the runtime's pool answer within a moment: never more than it has. */
OrtStatus *count_threads(const node_run *run, int *count);

/* For a library call that was given `&run->error`. */
OrtStatus *checked(node_run *run, bandattn_status status);
#define CALL(run, function, args) checked(run, function((run)->library, args, &(run)->error))

/* Calls function(job, begin, end) on ranges of rows, in parallel if they are large enough. */
typedef void row_function(const void *job, int64_t begin, int64_t end);
OrtStatus *for_rows(const node_run *run, int64_t rows, int64_t row_bytes, row_function *function,
                    const void *job);

#endif
