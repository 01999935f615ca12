/* The way into a ggml that is linked with the plug-in, where the linker finds its functions. */
#include "bandattn_ggml.h"

#include <pthread.h>

#include "operator.h"

// NOLINTNEXTLINE(bugprone-macro-parentheses): a declaration
#define DECLARE(result, name, ...) result ggml_##name(__VA_ARGS__);
#define DECLARE_WEAK(name, function) __attribute__((weak)) void function(void);
BA_GGML_FUNCTIONS(DECLARE)
BA_GGML_LATER_FIELDS(DECLARE_WEAK)

static ba_ggml_host host;

static void describe_host(void) {
#define LINK(result, name, ...) host.name = ggml_##name;
#define DETECT(name, function) host.has_##name = (function) != NULL;
    BA_GGML_FUNCTIONS(LINK)
    BA_GGML_LATER_FIELDS(DETECT)
    ba_ggml_prove_host(&host);
}

bool bandattn_ggml_flash_attn_ext(const struct ggml_compute_params *params,
                                  struct ggml_tensor *node) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, describe_host);
    return ba_ggml_take_node(&ba_ggml_attention, &host, (const abi_params *)params,
                             (const abi_tensor *)node);
}
