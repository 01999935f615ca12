/* Counts the attention calls that were taken and left, in every host.
 *
 * `bandattn run` names a folder in BANDATTN_RUN, with an empty file "tally" in it. All processes of
 * the command then count in that file, and the runner reports it, so the closing line survives
 * wrappers, _exit and fatal signals. Otherwise each library counts in its own memory. */
#ifndef BA_TALLY_H
#define BA_TALLY_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define BA_RUN_VARIABLE "BANDATTN_RUN"

typedef enum ba_host { BA_HOST_GGML, BA_HOST_PYTORCH, BA_HOST_ONNX_RUNTIME, BA_HOSTS } ba_host;

typedef enum ba_operator { BA_ATTENTION, BA_INDEXER, BA_DELTA_RULE, BA_OPERATORS } ba_operator;

/* A text and how often it was given. A list keeps the first few that differ. */
typedef struct ba_remark {
    _Atomic uint64_t hash, count;
    char text[368];
} ba_remark;
enum { BA_REMARKS = 8 };

typedef struct ba_host_tally {
    _Atomic uint64_t taken, left;
    _Atomic int64_t nanoseconds; /* in the calls that were taken */
    atomic_bool is_loaded;
    ba_remark reasons[BA_REMARKS]; /* of the calls that were left */
} ba_host_tally;

typedef struct ba_tally {
    ba_host_tally hosts[BA_HOSTS];
    ba_remark notes[BA_REMARKS];
    _Atomic uint64_t ggml_operators[BA_OPERATORS]; /* the calls of each that were taken */
    atomic_uint ggml_seen, ggml_program;           /* see ggml/outcomes.h */
} ba_tally;

ba_tally *ba_current_tally(void);

/* The current one, except under `bandattn run`, where it stays empty. */
const ba_tally *ba_own_tally(void);

/* The tally in a runner's folder, or NULL. */
ba_tally *ba_map_tally(const char *folder);
void ba_unmap_tally(ba_tally *t);

void ba_count_taken(ba_host host);

/* Returns true for the first call with this reason. `detail` may be NULL, and the first is kept. */
bool ba_count_left(ba_host host, const char *reason, const char *detail);

int64_t ba_nanoseconds_now(void);
void ba_add_time_since(ba_host host, int64_t start);

/* A sentence for the closing line, about attention that never came to us as a call. */
void ba_add_note(ba_tally *t, const char *sentence);

#endif
