/* ggml ends each node with a barrier, so a team is released before its node can run again. Waiting
 * threads give up their core after a moment, since there may be more of them than cores. */
#include "team.h"

#include <stdlib.h>

#include "runtime/threads.h"

/* A thread that yields beside a busy one of the host loses its core for a whole time slice, so it
 * spins for much longer than thread 0 takes to plan. */
static void wait_a_little(int64_t attempt) { ba_wait_a_little(attempt / 16); }

static ba_ggml_team first_team;
static _Atomic(ba_ggml_team *) teams = &first_team;

/* Without memory for another team, it waits for one of those that there are. */
ba_ggml_team *ba_ggml_claim_team(void) {
    for (int64_t attempt = 0;; wait_a_little(attempt++)) {
        for (ba_ggml_team *team = teams; team; team = team->next)
            if (!atomic_exchange(&team->is_claimed, true)) return team;
        ba_ggml_team *added = calloc(1, sizeof *added);
        if (!added) continue;
        added->is_claimed = true;
        added->next = teams;
        while (!atomic_compare_exchange_weak(&teams, &added->next, added)) {
        }
        return added;
    }
}

void ba_ggml_release_team(ba_ggml_team *team) {
    team->node = NULL;
    team->is_claimed = false;
}

void ba_ggml_open_team(ba_ggml_team *team, const abi_tensor *node, int threads) {
    team->threads = threads;
    team->departed = 0;
    team->node = node;
}

ba_ggml_team *ba_ggml_join_team(const abi_tensor *node) {
    for (int64_t attempt = 0;; wait_a_little(attempt++))
        for (ba_ggml_team *team = teams; team; team = team->next)
            if (team->node == node) return team;
}

void ba_ggml_barrier(ba_ggml_team *team) {
    const int passed = team->barriers;
    if (++team->waiting == team->threads) {
        team->waiting = 0;
        team->barriers++;
    }
    for (int64_t attempt = 0; team->barriers == passed; attempt++)
        wait_a_little(attempt);
}

bool ba_ggml_leave_team(ba_ggml_team *team) {
    const int threads = team->threads; /* the team may be another node's right after the sum */
    return ++team->departed == threads;
}
