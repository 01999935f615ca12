/* What `bandattn run` needs of the library that it preloads, besides ggml's operators. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bandattn.h"
#include "report.h"

/* Each Python leaves a file with its name, which _bandattn_startup.py removes. Those that remain
 * at the end are of the Pythons that did not run it. */
__attribute__((constructor)) static void note_python(void) {
    const char *folder = getenv(BA_RUN_VARIABLE), *name = program_invocation_short_name;
    if (!folder || strncmp(name, "python", 6) != 0) return;
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/python-%d", folder, (int)getpid());
    const int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (file < 0) return;
    (void)dprintf(file, "%s", program_invocation_name);
    close(file);
}

/* The runner reads its tally through this, so that only one library knows the format and the words.
 * `note` may be NULL. Returns the closing line, which lasts until the next call. */
BANDATTN_API const char *bandattn_read_tally(const char *folder, const char *note,
                                             ba_totals *totals) {
    static ba_line line;
    ba_tally *t = ba_map_tally(folder);
    if (!t) return "warning: the file that counted the calls is gone";
    if (note) ba_add_note(t, note);
    *totals = ba_totals_of(t);
    line.text[0] = '\0';
    ba_ggml_describe(t, &line);
    ba_unmap_tally(t);
    return line.text;
}
