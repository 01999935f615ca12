/* Thread 0 plans while the others wait, and then all take tasks from the plan. */
#include "operator.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/os.h"
#include "tally/tally.h"
#include "team.h"

/* Growing drops the memory's contents. */
static bool reserve(ba_ggml_team *team, size_t size, bandattn_error *error) {
    if (team->capacity >= size) return true;
    const size_t capacity = size + size / 2; /* the cache grows as tokens are generated */
    free(team->memory);
    team->memory = malloc(capacity);
    team->capacity = team->memory ? capacity : 0;
    (void)snprintf(error->message, sizeof error->message, "no memory for %zu bytes", capacity);
    return team->memory;
}

/* One context for each thread count, kept for good. */
static const bandattn_context *context_for(int threads, bandattn_error *error) {
    static _Atomic(bandattn_context *) contexts[ABI_MAX_THREADS + 1];
    bandattn_context *known = contexts[threads], *made;
    if (known) return known;
    /* Only the default context reads this variable. Asking it otherwise would request AMX from
     * Linux in a process that may never need it. */
    bandattn_info info = BANDATTN_INFO_INIT;
    if (getenv("BANDATTN_ISA") && bandattn_get_info(NULL, &info, error)) return NULL;
    bandattn_options options = BANDATTN_OPTIONS_INIT;
    options.num_threads = threads;
    options.max_isa = info.isa;
    if (bandattn_context_create(&options, &made, error)) return NULL;
    if (atomic_compare_exchange_strong(&contexts[threads], &known, made)) return made;
    bandattn_context_destroy(made);
    return known;
}

static enum { AS_GGML, IN_F32, MISSPELT } compute;

static void read_compute(void) {
    const char *value = getenv("BANDATTN_GGML_COMPUTE");
    if (value && *value && strcmp(value, "f16") != 0)
        compute = strcmp(value, "f32") == 0 ? IN_F32 : MISSPELT;
}

static size_t tables_size(const ba_ggml_team *team, const abi_tensor *node) {
    return team->translation->tables_size ? team->translation->tables_size(node) : 0;
}

static bool divide(ba_ggml_team *team, const abi_tensor *node, int threads, bandattn_error *error) {
    static ba_once once = BA_ONCE_INIT;
    ba_call_once(&once, read_compute);
    if (compute == MISSPELT) {
        (void)snprintf(error->message, sizeof error->message,
                       "BANDATTN_GGML_COMPUTE must be f32 or f16");
        return false;
    }
    team->context = context_for(threads, error);
    if (!team->context || !reserve(team, tables_size(team, node), error)) return false;
    team->parts = team->translation->divide(node, team->memory, compute == IN_F32);
    return true;
}

static bool check_parts(const ba_ggml_team *team, int64_t first, bandattn_error *error) {
    ba_ggml_request check = {.kind = BA_GGML_CHECK, .context = team->context, .error = error};
    for (int64_t part = first; part < team->parts.count; part++)
        if (team->translation->ask(&team->parts, part, &check)) return false;
    return true;
}

static bool plan_part(ba_ggml_team *team, int64_t part, bandattn_error *error) {
    const size_t tables = tables_size(team, team->parts.node);
    ba_ggml_request plan = {.kind = BA_GGML_PLAN,
                            .context = team->context,
                            .error = error,
                            .size = team->capacity - tables,
                            .workspace = team->memory + tables,
                            .plan = &team->plan};
    return team->translation->ask(&team->parts, part, &plan) == BANDATTN_OK;
}

/* Plans the first part, once it is certain that every part will be taken. The parts have the same
 * shapes, so one workspace serves them all. */
static bool plan_node(ba_ggml_team *team, const abi_tensor *node, int threads,
                      bandattn_error *error) {
    if (!divide(team, node, threads, error)) return false;
    ba_ggml_request query = {.kind = BA_GGML_SIZE, .context = team->context, .error = error};
    if (team->translation->ask(&team->parts, 0, &query)) return false;
    const size_t size = tables_size(team, node) + query.size;
    if (team->capacity < size &&
        !(reserve(team, size, error) && divide(team, node, threads, error)))
        return false;
    return check_parts(team, 1, error) && plan_part(team, 0, error);
}

static ba_ggml_team *lead(const ba_ggml_translation *translation, const abi_tensor *node,
                          int threads) {
    ba_ggml_team *team = ba_ggml_claim_team();
    bandattn_error error;
    team->translation = translation;
    team->start_time = ba_nanoseconds_now();
    if (plan_node(team, node, threads, &error)) {
        ba_ggml_count_taken(translation->counted_as, team->context);
    } else {
        team->plan = NULL;
        ba_ggml_count_left(BA_GGML_REFUSED, error.message);
    }
    ba_ggml_open_team(team, node, threads);
    return team;
}

static void run_parts(ba_ggml_team *team, int thread) {
    bandattn_run_plan(team->plan, thread, NULL);
    for (int64_t part = 1; part < team->parts.count; part++) {
        ba_ggml_barrier(team);
        if (thread == 0) plan_part(team, part, NULL); /* plan_node has checked it */
        ba_ggml_barrier(team);
        bandattn_run_plan(team->plan, thread, NULL);
    }
}

bool ba_ggml_check_node(const ba_ggml_translation *translation, const abi_tensor *node) {
    ba_ggml_team *team = ba_ggml_claim_team();
    team->translation = translation;
    bandattn_error error;
    const bool is_taken = divide(team, node, 1, &error) && check_parts(team, 0, &error);
    ba_ggml_release_team(team);
    if (!is_taken) ba_ggml_count_left(BA_GGML_REFUSED, error.message);
    return is_taken;
}

bool ba_ggml_run_node(const ba_ggml_translation *translation, const abi_tensor *node, int thread,
                      int threads) {
    if (thread >= ABI_MAX_THREADS) return true; /* a plan needs no particular number of threads */
    if (threads > ABI_MAX_THREADS) threads = ABI_MAX_THREADS;
    ba_ggml_team *team = thread == 0 ? lead(translation, node, threads) : ba_ggml_join_team(node);
    const bool is_taken = team->plan;
    if (is_taken) run_parts(team, thread);
    if (ba_ggml_leave_team(team)) {
        if (is_taken) ba_add_time_since(BA_HOST_GGML, team->start_time);
        ba_ggml_release_team(team);
    }
    return is_taken;
}

bool ba_ggml_take_node(const ba_ggml_translation *translation, const ba_ggml_host *host,
                       const abi_params *params, const abi_tensor *node) {
    /* Older versions pass Q where the node is now. */
    const char *mismatch = host->mismatch;
    if (!mismatch && translation == &ba_ggml_attention && node->op != host->attention_op)
        mismatch = "its flash-attention operator takes other arguments";
    const ba_ggml_outcome outcome = mismatch ? BA_GGML_UNRECOGNISED
                                    : host->has_use_ref && params->use_ref
                                        ? BA_GGML_REFERENCE
                                        : translation->classify(host, node);
    if (outcome == BA_GGML_TAKEN)
        return ba_ggml_run_node(translation, node, params->ith, params->nth);
    if (params->ith == 0) ba_ggml_count_left(outcome, mismatch);
    return false;
}
