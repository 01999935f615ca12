/* A registry, a device and a back end each begin with a table of functions, whose slots move
 * between versions of ggml. So each slot is found by seeing which one its public function calls. */
#include "hooks.h"

#include <string.h>

#include "../system.h"
#include "graph.h"

/* Any function of those tables. Forks add arguments, as Ollama does to graph_compute, so four are
 * always handed on: as many as every system passes in registers. */
typedef intptr_t method(void *object, const void *second, intptr_t third, intptr_t fourth);

typedef struct hook {
    int slot;
    method *stock;
} hook;

static hook get_function, init_back_end, compute_graph;
static void (*stock_set_use_ref)(void *back_end, bool use_ref);

/* A registry that is hooked has a function of this name. */
#define MARK "bandattn_is_hooked"

/* ---- Finding a slot ---- */

enum { MOST_SLOTS = 64 };

static intptr_t hit(void *object, const void *second, intptr_t third, intptr_t fourth) {
    (void)object, (void)second, (void)third, (void)fourth;
    return 1;
}

static intptr_t miss(void *object, const void *second, intptr_t third, intptr_t fourth) {
    return !hit(object, second, third, fourth);
}

static bool find_slot(hook *h, void *library, const char *caller_name) {
    method *caller, *table[MOST_SLOTS];
    if (!ba_ggml_set_function(&caller, ba_ggml_find_symbol(library, caller_name))) return false;
    for (h->slot = 0; h->slot < MOST_SLOTS; h->slot++) {
        for (int slot = 0; slot < MOST_SLOTS; slot++)
            table[slot] = slot == h->slot ? hit : miss;
        if ((int32_t)caller(table, "", 0, 0) == 1) return true;
    }
    return false;
}

static method **slot_in(void *object, const hook *h) { return (method **)object + h->slot; }

/* ---- Our functions ---- */

static intptr_t compute(void *back_end, void *graph, intptr_t third, intptr_t fourth,
                        bool use_ref) {
    ba_ggml_swaps *swaps = ba_ggml_swap_nodes(graph, use_ref);
    const intptr_t status = compute_graph.stock(back_end, graph, third, fourth);
    return ba_ggml_restore_nodes(swaps) ? status : ABI_STATUS_FAILED;
}

static intptr_t compute_with_us(void *back_end, const void *graph, intptr_t third,
                                intptr_t fourth) {
    return compute(back_end, (void *)graph, third, fourth, false);
}

static intptr_t compute_reference(void *back_end, const void *graph, intptr_t third,
                                  intptr_t fourth) {
    return compute(back_end, (void *)graph, third, fourth, true);
}

static intptr_t init_with_us(void *device, const void *options, intptr_t third, intptr_t fourth) {
    const intptr_t back_end = init_back_end.stock(device, options, third, fourth);
    if (back_end && *slot_in((void *)back_end, &compute_graph) == compute_graph.stock)
        *slot_in((void *)back_end, &compute_graph) = compute_with_us;
    return back_end;
}

static void set_use_ref(void *back_end, bool use_ref) {
    method **slot = slot_in(back_end, &compute_graph);
    if (*slot == compute_with_us || *slot == compute_reference)
        *slot = use_ref ? compute_reference : compute_with_us;
    stock_set_use_ref(back_end, use_ref);
}

static intptr_t get_our_function(void *registry, const void *name, intptr_t third,
                                 intptr_t fourth) {
    if (strcmp(name, MARK) == 0) return 1;
    const intptr_t stock = get_function.stock(registry, name, third, fourth);
    return stock && strcmp(name, "ggml_backend_cpu_set_use_ref") == 0 ? (intptr_t)set_use_ref
                                                                      : stock;
}

/* ---- Putting them in ---- */

bool ba_ggml_is_hooked(void *library, void *registry) {
    void *(*find)(void *registry, const char *name);
    return ba_ggml_set_function(
               &find, ba_ggml_find_symbol(library, "ggml_backend_reg_get_proc_address")) &&
           find(registry, MARK);
}

const char *ba_ggml_hook_back_end(void *library, void *registry) {
    static ba_ggml_host host;
    ba_ggml_load_host(&host, library, ba_ggml_find_symbol);
    const char *mismatch = host.mismatch ? host.mismatch : ba_ggml_prepare_graphs(&host, library);
    if (mismatch) return mismatch;

    void *(*get_device)(void *registry, size_t index), (*free_back_end)(void *);
    if (!ba_ggml_set_function(&get_device,
                              ba_ggml_find_symbol(library, "ggml_backend_reg_dev_get")) ||
        !ba_ggml_set_function(&free_back_end, ba_ggml_find_symbol(library, "ggml_backend_free")) ||
        !find_slot(&get_function, library, "ggml_backend_reg_get_proc_address") ||
        !find_slot(&init_back_end, library, "ggml_backend_dev_init") ||
        !find_slot(&compute_graph, library, "ggml_backend_graph_compute_async"))
        return "its back ends have another layout";

    void *device = get_device(registry, 0);
    get_function.stock = *slot_in(registry, &get_function);
    init_back_end.stock = *slot_in(device, &init_back_end);
    void *sample = (void *)init_back_end.stock(device, NULL, 0, 0);
    if (!sample) return "its CPU back end does not start";
    compute_graph.stock = *slot_in(sample, &compute_graph);
    free_back_end(sample);
    ba_ggml_set_function(&stock_set_use_ref, (void *)get_function.stock(
                                                 registry, "ggml_backend_cpu_set_use_ref", 0, 0));

    *slot_in(registry, &get_function) = get_our_function;
    *slot_in(device, &init_back_end) = init_with_us;
    return NULL;
}
