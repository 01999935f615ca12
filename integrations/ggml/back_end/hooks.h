/* Puts our functions into the tables of ggml's own CPU back end, which otherwise stays as it is. */
#ifndef BA_GGML_HOOKS_H
#define BA_GGML_HOOKS_H

#include <stdbool.h>

/* Whether another copy of this file has come first. */
bool ba_ggml_is_hooked(void *library, void *registry);

/* `registry` is the back end's, and `library` holds it. Returns NULL, or says why nothing was
 * changed. It is called once. */
const char *ba_ggml_hook_back_end(void *library, void *registry);

#endif
