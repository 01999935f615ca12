#include "system.h"

#include <string.h>
#include <wchar.h>
#include <windows.h>

enum { LONGEST_PATH = 32768 };

const char *ba_ggml_program_name(void) {
    const char *path = _pgmptr ? _pgmptr : "", *slash = strrchr(path, '\\');
    return slash ? slash + 1 : path;
}

static HMODULE this_module(void) {
    static const WCHAR in_this_module = 0;
    HMODULE module = NULL;
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS |
                           GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
                       &in_this_module, &module);
    return module;
}

void ba_ggml_open_neighbours(void (*visit)(void *library, void *data), void *data) {
    static WCHAR path[LONGEST_PATH + MAX_PATH];
    WCHAR *name =
        GetModuleFileNameW(this_module(), path, LONGEST_PATH) ? wcsrchr(path, '\\') : NULL;
    if (!name++) return;
    wcscpy(name, L"ggml-cpu*.dll");
    WIN32_FIND_DATAW found;
    HANDLE search = FindFirstFileW(path, &found);
    if (search == INVALID_HANDLE_VALUE) return;
    DWORD mode; /* a variant that lacks a DLL must not raise a dialog */
    SetThreadErrorMode(GetThreadErrorMode() | SEM_FAILCRITICALERRORS, &mode);
    do {
        wcscpy(name, found.cFileName);
        HMODULE library = LoadLibraryW(path);
        if (library) visit(library, data);
    } while (FindNextFileW(search, &found));
    SetThreadErrorMode(mode, NULL);
    FindClose(search);
}

void *ba_ggml_open_program(void) { return GetModuleHandleW(NULL); }
void ba_ggml_close_library(void *library) { FreeLibrary(library); }

void *ba_ggml_find_symbol(void *library, const char *name) {
    FARPROC function = GetProcAddress(library, name);
    HMODULE base = GetModuleHandleW(L"ggml-base.dll");
    if (!function && base) function = GetProcAddress(base, name);
    void *symbol;
    memcpy(&symbol, &function, sizeof symbol);
    return symbol;
}
