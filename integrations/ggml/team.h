/* The threads of a graph that have entered one node. They find each other by the node's address, so
 * that nothing is needed of ggml but each thread's number and their count. */
#ifndef BA_GGML_TEAM_H
#define BA_GGML_TEAM_H

#include <stdatomic.h>

#include "translation.h"

typedef struct ba_ggml_team {
    /* What thread 0 prepares for the others. */
    const bandattn_context *context;
    const ba_ggml_translation *translation;
    ba_ggml_parts parts;
    bandattn_plan *plan; /* NULL if the library has refused the node */
    int64_t start_time;
    char *memory; /* the tables of the parts, then the library's workspace; it only grows */
    size_t capacity;

    atomic_bool is_claimed;
    _Atomic(const abi_tensor *) node; /* while the team is open */
    int threads;
    atomic_int departed, waiting, barriers;
    struct ba_ggml_team *next;
} ba_ggml_team;

/* Teams are reused and never freed, so there are as many as graphs have run at once. */
ba_ggml_team *ba_ggml_claim_team(void);
void ba_ggml_release_team(ba_ggml_team *team);

/* Thread 0 opens the team that it has claimed, and the others wait for that in `join`. */
void ba_ggml_open_team(ba_ggml_team *team, const abi_tensor *node, int threads);
ba_ggml_team *ba_ggml_join_team(const abi_tensor *node);

void ba_ggml_barrier(ba_ggml_team *team);

/* Returns true to the last thread, which must release the team. */
bool ba_ggml_leave_team(ba_ggml_team *team);

#endif
