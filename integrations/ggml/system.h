/* What the plug-in needs from the operating system, beyond the library's runtime/os.h. */
#ifndef BA_GGML_SYSTEM_H
#define BA_GGML_SYSTEM_H

/* The name of the program's file, without its folder. */
const char *ba_ggml_program_name(void);

/* Opens each [lib]ggml-cpu* library in the folder of this one. `visit` must close it or keep it. */
void ba_ggml_open_neighbours(void (*visit)(void *library, void *data), void *data);

/* The program with all that it links, as one library. On Windows that is its own exports alone. */
void *ba_ggml_open_program(void);

void ba_ggml_close_library(void *library);

/* Also finds the symbols of the ggml-base that a back end links. */
void *ba_ggml_find_symbol(void *library, const char *name);

#endif
