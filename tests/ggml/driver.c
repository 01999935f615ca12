/* Runs calls with ggml_graph_compute.
 *
 *     driver [-t TEAMS] [-a] [-e fork|_exit|pause] CALLS OUTPUTS [BACK_END...]
 *
 *     -t  Shares the calls among several graphs that run at once.
 *     -a  Repeats each call, and prints how often the repeats allocated.
 *     -e  Ends in an unusual way.
 *
 * The dlopen build runs all the calls in each back end in turn, and appends the outputs. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "calls.h"
#include "ggml-cpu.h"

static struct ggml_cplan (*graph_plan)(const struct ggml_cgraph *, int, struct ggml_threadpool *);
static enum ggml_status (*graph_compute)(struct ggml_cgraph *, struct ggml_cplan *);
static long teams = 1;
static bool repeats;
static _Atomic long allocations, allocations_in_repeats;

// NOLINTNEXTLINE(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp): glibc's own name
void *__libc_malloc(size_t size);

void *malloc(size_t size) {
    allocations++;
    return __libc_malloc(size);
}

static void run_call(const call *c) {
    struct ggml_context *context = ggml_init((struct ggml_init_params){1 << 20, NULL, true});
    struct ggml_cgraph *graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, new_node(context, c));
    struct ggml_cplan plan = graph_plan(graph, (int)c->threads, NULL);
    plan.work_data = malloc(plan.work_size);
    plan.use_ref = c->use_ref;
    require(graph_compute(graph, &plan) == GGML_STATUS_SUCCESS, "the graph failed");
    if (repeats) {
        const long before = allocations;
        graph_compute(graph, &plan);
        allocations_in_repeats += allocations - before;
    }
    free(plan.work_data);
    ggml_free(context);
}

#ifdef USE_DLOPEN

static void *open_back_end(const char *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    require(library, path);
    return library;
}

/* As ggml does, this first opens and closes every variant. */
static void run_back_ends(char **paths, FILE *sink) {
    for (char **path = paths; *path; path++)
        dlclose(open_back_end(*path));
    for (char **path = paths; *path; path++) {
        void *library = open_back_end(*path);
        graph_plan = dlsym(library, "ggml_graph_plan");
        graph_compute = dlsym(library, "ggml_graph_compute");
        run_calls(run_call, teams, sink);
        dlclose(library);
    }
}

#else

static void run_back_ends(char **paths, FILE *sink) {
    require(!*paths, "this build has its back end linked in");
    graph_plan = ggml_graph_plan;
    graph_compute = ggml_graph_compute;
    run_calls(run_call, teams, sink);
}

#endif

static void end(const char *how) {
    if (strcmp(how, "_exit") == 0) _exit(0);
    if (strcmp(how, "fork") == 0 && fork()) wait(NULL);
    if (strcmp(how, "pause") == 0) {
        require(puts("ready") >= 0 && !fflush(stdout), "cannot write");
        pause();
    }
}

int main(int argc, char **argv) {
    const char *ending = "";
    for (int option; (option = getopt(argc, argv, "t:ae:")) != -1;) {
        if (option == 't') teams = strtol(optarg, NULL, 10);
        if (option == 'a') repeats = true;
        if (option == 'e') ending = optarg;
    }
    require(argc >= optind + 2, "bad usage");
    const int input = open(argv[optind], O_RDONLY);
    /* Read-only, so that a write to an input faults. */
    file = mmap(NULL, (size_t)lseek(input, 0, SEEK_END), PROT_READ, MAP_PRIVATE, input, 0);
    FILE *sink = fopen(argv[optind + 1], "wb");
    require(file != MAP_FAILED && sink, "cannot open the files");
    run_back_ends(argv + optind + 2, sink);
    if (repeats) printf("%ld\n", (long)allocations_in_repeats);
    end(ending);
    return 0;
}
