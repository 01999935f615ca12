#include "system.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char *ba_ggml_program_name(void) {
#ifdef __APPLE__
    return getprogname();
#else
    return program_invocation_short_name;
#endif
}

static const char *own_path(void) {
    static const char in_this_library;
    Dl_info library;
    return dladdr(&in_this_library, &library) ? library.dli_fname : "";
}

void ba_ggml_open_neighbours(void (*visit)(void *library, void *data), void *data) {
    const char *own = own_path(), *slash = strrchr(own, '/');
    const int length = slash ? (int)(slash + 1 - own) : 0;
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%.*s.", length, own);
    DIR *folder = opendir(path);
    if (!folder) return;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        if (fnmatch("libggml-cpu*.so", entry->d_name, 0) != 0) continue;
        (void)snprintf(path, sizeof path, "%.*s%s", length, own, entry->d_name);
        void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
        if (library) visit(library, data);
    }
    closedir(folder);
}

void *ba_ggml_open_program(void) { return dlopen(NULL, RTLD_LAZY); }
void ba_ggml_close_library(void *library) { dlclose(library); }
void *ba_ggml_find_symbol(void *library, const char *name) { return dlsym(library, name); }
