/* What the plug-in needs from the operating system, beyond the library's runtime/os.h. */
#ifndef BA_GGML_SYSTEM_H
#define BA_GGML_SYSTEM_H

#include <stddef.h>

/* The name of the program's file, without its folder. */
const char *ba_ggml_program_name(void);

/* Maps a file for all processes to write, and gives an empty one the size. Returns NULL for a file
 * of any other size, and on Windows, which has no `bandattn run`. */
void *ba_ggml_map_file(const char *path, size_t size);

/* Keeps this library loaded for good. */
void ba_ggml_pin_self(void);

/* Opens each [lib]ggml-cpu* library in the folder of this one. `visit` must close it or keep it. */
void ba_ggml_open_neighbours(void (*visit)(void *library, void *data), void *data);

/* The program with all that it links, as one library. On Windows that is its own exports alone. */
void *ba_ggml_open_program(void);

void ba_ggml_close_library(void *library);

/* Also finds the symbols of the ggml-base that a back end links. */
void *ba_ggml_find_symbol(void *library, const char *name);

#endif
