/* The way into an unchanged shared build. libggml-cpu calls its operators through
 * the PLT, so a preloaded definition of such a name gets the calls. */
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bandattn.h"
#include "operator.h"
#include "outcomes.h"
#include "system.h"
#include "tally/tally.h"

/* Older versions of ggml pass six pointers, and a later one may pass more than today's two. All
 * six argument registers are handed on, so that stepping aside is safe in any of them. */
typedef void operator_function(const abi_params *, abi_tensor *, void *, void *, void *, void *);
BANDATTN_API operator_function ggml_compute_forward_soft_max;

/* A process may hold several back ends, and those from dlopen are not in the global scope. So each
 * is found from the address that the call returns to. */
typedef struct call_site {
    const void *address;
    operator_function *ours, *original;
    ba_ggml_host host;
    const struct call_site *next;
} call_site;

static _Atomic(const call_site *) call_sites;

/* The library stays open, so that its addresses are never reused by another. Variants that ggml
 * only opens to score them never get here, and are unloaded as usual. */
static void *open_back_end(const call_site *site, const char *name) {
    Dl_info caller;
    void *library =
        dladdr(site->address, &caller) ? dlopen(caller.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!library) return RTLD_NEXT;
    operator_function *original;
    /* Otherwise the caller is the program itself, or another preloaded library that passes the
     * call down to this one. */
    const bool is_back_end = ba_ggml_set_function(&original, dlsym(library, name)) &&
                             original != site->ours && dlsym(library, "ggml_graph_compute");
    return is_back_end ? library : RTLD_NEXT;
}

/* The operator cannot report an error, and a node that nobody computes would give wrong text. */
static _Noreturn void fail(const char *message) {
    (void)fprintf(stderr, "bandattn: %s; run without the plug-in\n", message);
    abort();
}

static const call_site *find(const void *address, operator_function *ours) {
    const call_site *site = call_sites;
    while (site && (site->address != address || site->ours != ours))
        site = site->next;
    return site;
}

static const call_site *site_of(const void *address, operator_function *ours, const char *name) {
    static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;
    const call_site *found = find(address, ours);
    if (found) return found;
    pthread_mutex_lock(&adding);
    found = find(address, ours);
    if (!found) {
        call_site *site = malloc(sizeof *site);
        if (!site) fail("there is no memory left");
        *site = (call_site){address, ours, .next = call_sites};
        void *library = open_back_end(site, name);
        if (!ba_ggml_set_function(&site->original, dlsym(library, name)))
            fail("ggml's own operator cannot be found");
        ba_ggml_load_host(&site->host, library, ba_ggml_find_symbol);
        call_sites = found = site;
    }
    pthread_mutex_unlock(&adding);
    return found;
}

#define TAKE(function, translation)                                                       \
    BANDATTN_API operator_function function;                                              \
    void function(const abi_params *params, abi_tensor *node, void *third, void *fourth,  \
                  void *fifth, void *sixth) {                                             \
        const call_site *site = site_of(__builtin_return_address(0), function, __func__); \
        if (!ba_ggml_take_node(&(translation), &site->host, params, node))                \
            site->original(params, node, third, fourth, fifth, sixth);                    \
    }

TAKE(ggml_compute_forward_flash_attn_ext, ba_ggml_attention)
TAKE(ggml_compute_forward_gated_delta_net, ba_ggml_delta_rule)
TAKE(ggml_compute_forward_lightning_indexer, ba_ggml_indexer)

/* Only to tell the user that flash attention is off. */
void ggml_compute_forward_soft_max(const abi_params *params, abi_tensor *node, void *third,
                                   void *fourth, void *fifth, void *sixth) {
    const call_site *site =
        site_of(__builtin_return_address(0), ggml_compute_forward_soft_max, __func__);
    if (!site->host.mismatch && node->src[1]) ba_ggml_note(BA_GGML_PLAIN_ATTENTION);
    site->original(params, node, third, fourth, fifth, sixth);
}

/* Programs come with GPU back ends whether or not the machine has a GPU. These are the device files
 * of NVIDIA's driver, of AMD's, of WSL and of the other makers. */
static bool has_gpu(void) {
    static const char *const devices[] = {"/dev/nvidiactl", "/dev/kfd", "/dev/dxg",
                                          "/dev/dri/renderD128"};
    for (size_t i = 0; i < sizeof devices / sizeof *devices; i++)
        if (access(devices[i], R_OK | W_OK) == 0) return true;
    return false;
}

static int note_library(struct dl_phdr_info *library, size_t size, void *unused) {
    static const char *const gpus[] = {"cuda", "hip", "musa", "opencl", "sycl", "vulkan"};
    static const char prefix[] = "/libggml-";
    (void)size, (void)unused;
    const char *file = strrchr(library->dlpi_name, '/');
    if (!file || strncmp(file, prefix, strlen(prefix)) != 0) return 0;
    const char *kind = file + strlen(prefix);
    if (strncmp(kind, "cpu", 3) == 0) ba_ggml_note(BA_GGML_CPU_BACK_END);
    for (size_t i = 0; i < sizeof gpus / sizeof *gpus; i++)
        if (strncmp(kind, gpus[i], strlen(gpus[i])) == 0 && has_gpu())
            ba_ggml_note(BA_GGML_USABLE_GPU);
    return 0;
}

/* At the start for a process that a signal ends, and at the end for back ends from dlopen. */
__attribute__((constructor, destructor)) static void note_back_ends(void) {
    if (getenv(BA_RUN_VARIABLE)) dl_iterate_phdr(note_library, NULL);
}
