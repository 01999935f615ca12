/* Runs calls on the CPU back end that ggml's registry finds in a folder, as llama.cpp does.
 *
 *     driver_registry [-t TEAMS] [-x] [-m] CALLS OUTPUTS FOLDER
 *
 *     -t  Shares the calls among several back ends that run at once.
 *     -x  Aborts each graph before its attention, and then runs it again.
 *     -m  Computes each mask in the graph.
 *
 * It fails if a node is not as it was before its graph ran. */
#include <getopt.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"
#include "ggml-backend.h"

static bool aborts, computes_mask;

static bool is_set(void *flag) { return *(bool *)flag; }

static void *function_of(ggml_backend_t back_end, const char *name) {
    ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(ggml_backend_get_device(back_end));
    return ggml_backend_reg_get_proc_address(registry, name);
}

static void compute(ggml_backend_t back_end, struct ggml_cgraph *graph, enum ggml_status wanted) {
    unsigned char before[GGML_TENSOR_SIZE];
    memcpy(before, ggml_graph_node(graph, -1), sizeof before);
    require(ggml_backend_graph_compute(back_end, graph) == wanted, "the status is wrong");
    require(!memcmp(before, (void *)ggml_graph_node(graph, -1), sizeof before),
            "the node has changed");
}

static void run_call(const call *c) {
    ggml_backend_t back_end = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    require(back_end, "there is no CPU back end");
    void (*set_threads)(ggml_backend_t, int) = function_of(back_end, "ggml_backend_set_n_threads");
    void (*set_use_ref)(ggml_backend_t, bool) =
        function_of(back_end, "ggml_backend_cpu_set_use_ref");
    ggml_backend_set_abort_callback_t set_abort =
        function_of(back_end, "ggml_backend_set_abort_callback");
    bool aborting = aborts;
    set_threads(back_end, (int)c->threads);
    set_use_ref(back_end, c->use_ref);
    set_abort(back_end, is_set, &aborting);

    struct ggml_context *context = ggml_init((struct ggml_init_params){1 << 20, NULL, true});
    struct ggml_cgraph *graph = ggml_new_graph(context);
    struct ggml_tensor *node = new_node(context, c), *first = ggml_arange(context, 0, 1, 1);
    float number;
    void *mask = NULL;
    first->data = &number;
    if (computes_mask && node->src[MASK]) {
        node->src[MASK] = ggml_cont(context, node->src[MASK]);
        node->src[MASK]->data = mask = malloc(ggml_nbytes(node->src[MASK]));
    }
    ggml_build_forward_expand(graph, first);
    ggml_build_forward_expand(graph, node);
    if (aborting) compute(back_end, graph, GGML_STATUS_ABORTED);
    aborting = false;
    compute(back_end, graph, GGML_STATUS_SUCCESS);
    free(mask);
    ggml_free(context);
    ggml_backend_free(back_end);
}

static void *read_file(const char *path) {
    FILE *input = fopen(path, "rb");
    require(input && !fseek(input, 0, SEEK_END), "cannot open the calls");
    const size_t size = (size_t)ftell(input);
    void *bytes = malloc(size);
    require(!fseek(input, 0, SEEK_SET) && fread(bytes, 1, size, input) == size && !fclose(input),
            "cannot read the calls");
    return bytes;
}

int main(int argc, char **argv) {
    long teams = 1;
    for (int option; (option = getopt(argc, argv, "t:xm")) != -1;) {
        if (option == 't') teams = strtol(optarg, NULL, 10);
        aborts |= option == 'x';
        computes_mask |= option == 'm';
    }
    require(argc == optind + 3, "bad usage");
    file = read_file(argv[optind]);
    FILE *sink = fopen(argv[optind + 1], "wb");
    require(sink, "cannot open the outputs");
    ggml_backend_load_all_from_path(argv[optind + 2]);
    ggml_backend_load_all_from_path(argv[optind + 2]); /* as some programs do */
    run_calls(run_call, teams, sink);
    return 0;
}
