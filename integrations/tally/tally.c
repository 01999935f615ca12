#include "tally/tally.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "runtime/os.h"

#ifdef _WIN32 /* which has no `bandattn run` */
ba_tally *ba_map_tally(const char *folder) { return (void)folder, NULL; }
#else
#include <fcntl.h>
#include <limits.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* The first process gives the file its size. Any other size is that of another version. */
ba_tally *ba_map_tally(const char *folder) {
    const off_t size = sizeof(ba_tally);
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/tally", folder);
    const int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) return NULL;
    struct stat status;
    void *memory = MAP_FAILED;
    if (fstat(file, &status) == 0 && S_ISREG(status.st_mode) &&
        (status.st_size == size || (!status.st_size && ftruncate(file, size) == 0)))
        memory = mmap(NULL, sizeof(ba_tally), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return memory == MAP_FAILED ? NULL : memory;
}

void ba_unmap_tally(ba_tally *t) { munmap(t, sizeof *t); }
#endif

static ba_tally own, *current = &own;

static void forget_parents_calls(void) { memset(&own, 0, sizeof own); }

static void choose_tally(void) {
    const char *folder = getenv(BA_RUN_VARIABLE);
    ba_tally *shared = folder ? ba_map_tally(folder) : NULL;
    if (shared)
        current = shared;
    else
        ba_after_fork(forget_parents_calls);
}

ba_tally *ba_current_tally(void) {
    static ba_once once = BA_ONCE_INIT;
    ba_call_once(&once, choose_tally);
    return current;
}

const ba_tally *ba_own_tally(void) { return &own; }

/* FNV-1a, and never 0, which marks a free remark. */
static uint64_t hash_of(const char *text) {
    uint64_t hash = 0xcbf29ce484222325;
    for (; *text; text++)
        hash = (hash ^ (unsigned char)*text) * 0x100000001b3;
    return hash | 1;
}

/* It takes no lock, since a process may be killed while it holds one. */
static bool add_remark(ba_remark *list, const char *text, const char *detail) {
    const uint64_t hash = hash_of(text);
    for (ba_remark *r = list; r < list + BA_REMARKS; r++) {
        uint64_t found = 0;
        const bool is_new = atomic_compare_exchange_strong(&r->hash, &found, hash);
        if (!is_new && found != hash) continue;
        if (is_new)
            (void)snprintf(r->text, sizeof r->text, "%s%s%s", text, detail ? ": " : "",
                           detail ? detail : "");
        r->count++;
        return is_new;
    }
    return false;
}

void ba_count_taken(ba_host host) { ba_current_tally()->hosts[host].taken++; }

bool ba_count_left(ba_host host, const char *reason, const char *detail) {
    ba_host_tally *t = &ba_current_tally()->hosts[host];
    t->left++;
    return add_remark(t->reasons, reason, detail);
}

int64_t ba_nanoseconds_now(void) {
    struct timespec now;
    (void)timespec_get(&now, TIME_UTC);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

void ba_add_time_since(ba_host host, int64_t start) {
    ba_current_tally()->hosts[host].nanoseconds += ba_nanoseconds_now() - start;
}

void ba_add_note(ba_tally *t, const char *sentence) { add_remark(t->notes, sentence, NULL); }
