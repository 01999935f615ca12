#include "torch_abi.h"

#include <dlfcn.h>
#include <stddef.h>

torch_abi torch;

static const char *see_the_log(void) { return "PyTorch's attention failed, and has logged why"; }

#define FIND(name, symbol) (*(void **)&torch.name = dlsym(library, symbol))

const char *load_torch_abi(const char *path) {
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return path;
#define REQUIRE(name, symbol, ...) \
    if (!FIND(name, symbol)) return symbol;
    TORCH_FUNCTIONS(REQUIRE)
    /* Before torch 2.13, an optional was freed by C++'s `delete`, and errors were only logged. */
    if (!FIND(free_optional, "torch_delete_stable_ivalue")) REQUIRE(free_optional, "_ZdlPv", )
    if (!FIND(last_error, "torch_exception_get_what_without_backtrace"))
        torch.last_error = see_the_log;
    return NULL;
}

void throw_last_error(void) {
    torch.throw_unless(false, "route", "bandattn", 0, torch.last_error());
}
