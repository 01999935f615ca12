/* The way in by a file that is copied beside ggml's CPU back ends. ggml opens each of those, asks
 * for its score, and loads the best. When it asks this one, we make the same choice, hook that back
 * end and keep it open, and score 0. So ggml goes on to load its own, as it does without us. */
#include "../host.h"
#include "../report.h"
#include "../system.h"
#include "bandattn.h"
#include "hooks.h"
#include "runtime/os.h"

BANDATTN_API int ggml_backend_score(void);

/* It tells a second copy of this file from a back end. */
BANDATTN_API const char bandattn_ggml_back_end[] = BANDATTN_VERSION;

typedef struct choice {
    void *library;
    int rank;
} choice;

/* A build with one CPU back end gives it no score, and ggml takes that only if no other has one. */
static int rank_of(void *library) {
    int (*score)(void);
    if (ba_ggml_find_symbol(library, "bandattn_ggml_back_end")) return 0;
    if (!ba_ggml_set_function(&score, ba_ggml_find_symbol(library, "ggml_backend_score"))) return 1;
    const int value = score();
    return value > 0 ? value + 1 : 0;
}

static void keep_the_best(void *library, void *data) {
    choice *best = data, other = {library, rank_of(library)};
    if (other.rank > best->rank) {
        const choice worse = *best;
        *best = other;
        other = worse;
    }
    if (other.library) ba_ggml_close_library(other.library);
}

static void *find_stock(void *program) {
    /* A back end that is linked comes before any that is loaded. */
    if (ba_ggml_find_symbol(program, "ggml_backend_cpu_reg")) return program;
    choice best = {NULL, 0};
    ba_ggml_open_neighbours(keep_the_best, &best);
    return best.library;
}

static void enter(void) {
    ba_pin_library();
    void *program = ba_ggml_open_program();
    /* The preload takes the same calls, and would count again those that we leave. */
    if (ba_ggml_find_symbol(program, "bandattn_read_tally")) return;
    void *stock = find_stock(program), *(*get_registry)(void);
    if (!stock ||
        !ba_ggml_set_function(&get_registry, ba_ggml_find_symbol(stock, "ggml_backend_cpu_reg"))) {
        ba_ggml_announce_stray_file();
        return;
    }
    if (ba_ggml_is_hooked(stock, get_registry())) return;
    const char *mismatch = ba_ggml_hook_back_end(stock, get_registry());
    if (mismatch)
        ba_ggml_announce(BA_GGML_UNRECOGNISED, mismatch);
    else
        ba_ggml_note(BA_GGML_COPIED_FILE);
}

int ggml_backend_score(void) {
    static ba_once once = BA_ONCE_INIT;
    ba_call_once(&once, enter);
    return 0;
}
