/* Computes two softmax nodes, as a model's layers do. With any argument they have a mask. */
#include "ggml-backend.h"

int main(int argc, char **argv) {
    ggml_backend_load_all_from_path(".");
    struct ggml_context *context = ggml_init((struct ggml_init_params){1 << 20, NULL, false});
    struct ggml_tensor *x = ggml_arange(context, 0, 4, 1), *mask = argc > 1 && argv[1] ? x : NULL;
    struct ggml_cgraph *graph = ggml_new_graph(context);
    for (int layer = 0; layer < 2; layer++)
        x = ggml_soft_max_ext(context, x, mask, 1, 0);
    ggml_build_forward_expand(graph, x);
    return ggml_backend_graph_compute(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL),
                                      graph);
}
