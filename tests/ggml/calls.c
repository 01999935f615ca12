#include "calls.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

const call_file *file;
static char *outputs;
static void (*run_call)(const call *);
static long teams;

void require(bool condition, const char *what) {
    if (condition) return;
    (void)fprintf(stderr, "driver: %s\n", what);
    _Exit(1);
}

static struct ggml_tensor *new_source(struct ggml_context *context, const source *s) {
    if (!s->offset) return NULL;
    struct ggml_tensor *t = ggml_new_tensor(context, (enum ggml_type)s->type, 4, s->ne);
    t->data = (char *)file + s->offset;
    for (int axis = 0; axis < 4; axis++)
        t->nb[axis] = (size_t)s->nb[axis];
    return t;
}

static struct ggml_tensor *new_attention(struct ggml_context *context, const call *c,
                                         struct ggml_tensor **t) {
    struct ggml_tensor *node;
    const float scale = (float)c->scale, max_bias = (float)c->max_bias, cap = (float)c->softcap;
    if (t[KV_ROWS]) {
        node = ggml_flash_attn_ext_rows(context, t[Q], t[K], t[V], t[MASK], t[KV_ROWS], scale,
                                        max_bias, cap);
    } else {
        /* The operator broadcasts K and V over sequences, though its constructor does not. */
        t[K]->ne[3] = t[V]->ne[3] = t[Q]->ne[3];
        node = ggml_flash_attn_ext(context, t[Q], t[K], t[V], t[MASK], scale, max_bias, cap);
        t[K]->ne[3] = c->sources[K].ne[3];
        t[V]->ne[3] = c->sources[V].ne[3];
    }
    ggml_flash_attn_ext_add_sinks(node, t[SINKS]);
    ggml_flash_attn_ext_set_n_kv_max(node, (int32_t)c->n_kv_max);
    ggml_prec_set_acc(node, (enum ggml_prec)c->precision);
    return node;
}

struct ggml_tensor *new_node(struct ggml_context *context, const call *c) {
    struct ggml_tensor *t[SOURCES], *node;
    for (int i = 0; i < SOURCES; i++)
        t[i] = new_source(context, &c->sources[i]);
    if (c->operation == INDEXER)
        node = ggml_lightning_indexer(context, t[0], t[1], t[2], t[3]);
    else if (c->operation == DELTA_RULE)
        node = ggml_gated_delta_net(context, t[0], t[1], t[2], t[3], t[4], t[5], c->states);
    else
        node = new_attention(context, c, t);
    if (c->stray_source) node->src[c->stray_source] = t[Q];
    if (c->stray_param) node->op_params[c->stray_param] = 1;
    node->data = outputs + c->output_offset;
    return node;
}

static void *run_team(void *team) {
    for (int64_t i = (intptr_t)team; i < file->count; i += teams)
        run_call(&file->calls[i]);
    return NULL;
}

void run_calls(void (*run)(const call *), long count, FILE *sink) {
    require(count >= 1 && count <= MAX_TEAMS, "too many teams");
    run_call = run;
    teams = count;
    const size_t size = (size_t)file->output_size;
    outputs = memset(malloc(size), 0xff, size); /* NaN shows an element that nobody wrote */
    pthread_t threads[MAX_TEAMS];
    for (intptr_t i = 1; i < count; i++)
        require(!pthread_create(&threads[i], NULL, run_team, (void *)i), "no thread");
    run_team(NULL);
    for (intptr_t i = 1; i < count; i++)
        pthread_join(threads[i], NULL);
    require(fwrite(outputs, 1, size, sink) == size && !fflush(sink), "cannot write the outputs");
    free(outputs);
}
