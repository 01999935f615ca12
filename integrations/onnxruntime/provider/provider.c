#include "provider/provider.h"

#include <stdlib.h>

#include "common/graph.h"
#include "fusion/fused_kernel.h"
#include "fusion/match.h"
#include "provider/operators.h"

/* The runtime walks the whole graph for each pattern that it fuses. */
#define MAX_PATTERNS 256
#define TEXT_OF(number) #number
#define TOO_MANY(limit) "only the first " TEXT_OF(limit) " chains of a graph are fused"

typedef struct provider {
    OrtEp base;
    OrtKernelRegistry *registry;
    report report;
    const char *not_fusing; /* why, or NULL */
    bool fuses_once, has_claimed_attention;
    bool has_seen_main_graph; /* which the runtime offers after its subgraphs */
    /* Those of the graph that was offered last, which is the next to be compiled. */
    pattern *patterns;
    size_t pattern_count;
} provider;

/* ---- Claiming nodes ---- */

typedef struct offer {
    provider *provider;
    OrtEpGraphSupportInfo *support;
    const OrtNode **fused; /* has room for all of the graph's nodes */
    size_t fused_count;
    bool is_full;
} offer;

static void forget_patterns(provider *p) {
    while (p->pattern_count)
        free_pattern(&p->patterns[--p->pattern_count]);
    free(p->patterns);
    p->patterns = NULL;
}

static OrtStatus *claim_pattern(offer *o, const OrtNode *softmax, reason *why) {
    provider *p = o->provider;
    o->is_full = p->pattern_count == MAX_PATTERNS;
    if (p->not_fusing || o->is_full) {
        leave(why, "%s", p->not_fusing ? p->not_fusing : TOO_MANY(MAX_PATTERNS));
        return NULL;
    }
    pattern *more = realloc(p->patterns, (p->pattern_count + 1) * sizeof *more);
    if (!more) return out_of_memory();
    p->patterns = more;
    match m = {o->fused, o->fused_count, .why = {""}};
    if (!match_pattern(softmax, &m)) {
        free_pattern(&m.pattern);
        *why = m.why;
        return NULL;
    }
    p->patterns[p->pattern_count++] = m.pattern;
    for (size_t n = 0; n < m.node_count; n++)
        o->fused[o->fused_count++] = m.nodes[n];
    return ep_api->EpGraphSupportInfo_AddNodesToFuse(o->support, m.nodes, m.node_count, NULL);
}

static OrtStatus *claim_node(offer *o, const OrtNode *node) {
    provider *p = o->provider;
    const OrtKernelDef *kernel;
    const char *owner = NULL;
    reason why = {""};
    TRY(ort->Node_GetEpName(node, &owner));
    if (owner && !strcmp(owner, NAME)) return NULL; /* from an earlier offer */
    TRY(ep_api->EpGraphSupportInfo_LookUpKernel(o->support, node, &kernel));
    const bool is_written_out = looks_like_attention(node);
    if (!kernel && !is_written_out && !strstr(type_of(node), "Attention")) return NULL;
    if (owner && *owner)
        leave(&why, "%s took it first", owner);
    else if (is_written_out)
        TRY(claim_pattern(o, node, &why));
    else if (!strcmp(domain_of(node), "com.microsoft") && !strcmp(type_of(node), "Attention"))
        leave(&why, "it holds a projection; optimise with use_multi_head_attention instead");
    else if (!kernel)
        leave(&why, "there is no kernel here for this operator, or this version of it");
    else if (takes_node(node, &why))
        TRY(ep_api->EpGraphSupportInfo_AddSingleNode(o->support, node));
    if (*why.text) return report_left(&p->report, node, &why);
    p->has_claimed_attention |= !is_op(node, "TensorScatter");
    return NULL;
}

/* The runtime offers a model with functions of its own twice: before it inlines them, and after. */
static bool may_be_function(const OrtNode *node) {
    const char *domain = domain_of(node);
    return *domain && strcmp(domain, "com.microsoft") != 0 && strcmp(domain, "ai.onnx.ml") != 0;
}

static OrtStatus *claim_nodes(OrtEp *base, const OrtGraph *graph, OrtEpGraphSupportInfo *support) {
    provider *p = (provider *)base;
    const OrtNode *parent;
    size_t count;
    TRY(ort->Graph_GetParentNode(graph, &parent));
    TRY(ort->Graph_GetNumNodes(graph, &count));
    forget_patterns(p);
    if (p->has_seen_main_graph) forget_nodes_left(&p->report);
    p->has_seen_main_graph = !parent;

    const OrtNode **nodes = calloc(2 * count + 1, sizeof(const OrtNode *));
    if (!nodes) return out_of_memory();
    offer o = {p, support, nodes + count, 0, false};
    bool is_last_offer = !parent;
    OrtStatus *status = count ? ort->Graph_GetNodes(graph, nodes, count) : NULL;
    for (size_t n = 0; !status && n < count; n++) {
        status = claim_node(&o, nodes[n]);
        is_last_offer &= !may_be_function(nodes[n]);
    }
    free(nodes);
    if (!status && o.is_full) status = warn(&p->report, NAME ": " TOO_MANY(MAX_PATTERNS));
    if (status || !is_last_offer || p->has_claimed_attention) return status;
    return warn_if_idle(&p->report);
}

/* ---- The runtime's other calls ---- */

#pragma GCC diagnostic ignored "-Wunused-parameter" /* the runtime fixes these signatures */
// NOLINTBEGIN(misc-unused-parameters)

static OrtStatus *compile(OrtEp *base, const OrtGraph **graphs, const OrtNode **fused, size_t count,
                          OrtNodeComputeInfo **kernels, OrtNode **context_nodes) {
    provider *p = (provider *)base;
    if (p->fuses_once) p->not_fusing = "before 1.24.4, the runtime fuses nodes in only one graph";
    for (size_t n = 0; n < count; n++) {
        const char *output = value_name(output_of(fused[n], 0));
        size_t own = 0;
        while (own < p->pattern_count && strcmp(p->patterns[own].output, output) != 0)
            own++;
        if (own == p->pattern_count) return invalid("no pattern has the output %s", output);
        TRY(compile_pattern(&p->patterns[own], graphs[n], fused[n], &p->report, &kernels[n]));
    }
    return NULL;
}

static void release_compiled(OrtEp *base, OrtNodeComputeInfo **kernels, size_t count) {
    for (size_t n = 0; n < count; n++)
        free_compiled(kernels[n]);
}

static OrtStatus *start_run(OrtEp *base, const OrtRunOptions *options) {
    note_nodes_left(&((provider *)base)->report);
    return warn_if_idle(&((provider *)base)->report);
}

static const char *provider_name(const OrtEp *base) { return NAME; }

// NOLINTEND(misc-unused-parameters)

static OrtStatus *set_options(OrtEp *base, const char *const *keys, const char *const *values,
                              size_t count) {
    for (size_t n = 0; n < count; n++)
        if (!strcmp(keys[n], NAME ".save_report"))
            TRY(save_report(&((provider *)base)->report, values[n]));
    return NULL;
}

static OrtStatus *provider_registry(OrtEp *base, const OrtKernelRegistry **registry) {
    *registry = ((const provider *)base)->registry;
    return NULL;
}

/* The first character of a setting that has no other, or else 0. */
static char setting_of(const OrtSessionOptions *options, const char *key, char unset) {
    char text[2] = "";
    int given = 0;
    if (succeeded(ort->HasSessionConfigEntry(options, key, &given)) && !given) return unset;
    succeeded(ort->GetSessionConfigEntry(options, key, text, &(size_t){sizeof text}));
    return *text;
}

static OrtStatus *read_settings(provider *p, const OrtSessionOptions *options) {
    const char written_out = setting_of(options, NAME ".written_out", '1');
    if (written_out != '0' && written_out != '1')
        return invalid(NAME ".written_out must be 0 or 1");
    if (setting_of(options, "ep.context_enable", '0') == '1')
        p->not_fusing = "the session saves a compiled model";
    if (written_out == '0') p->not_fusing = NAME ".written_out is 0";
    return NULL;
}

/* These number the fused nodes of each graph from 0, and then find that their names clash. */
static bool is_before_1_24_4(const char *version) {
    return !strncmp(version, "1.24.", 5) && strtol(version + 5, NULL, 10) < 4;
}

OrtStatus *new_provider(const OrtSessionOptions *options, const OrtLogger *logger,
                        const char *version, OrtEp **result) {
    provider *p = malloc(sizeof *p);
    if (!p) return out_of_memory();
    *p = (provider){{.ort_version_supported = PLUGIN_API_VERSION,
                     .GetName = provider_name,
                     .GetCapability = claim_nodes,
                     .Compile = compile,
                     .ReleaseNodeComputeInfos = release_compiled,
                     .SetDynamicOptions = set_options,
                     .OnRunStart = start_run,
                     .GetKernelRegistry = provider_registry},
                    .report = {logger, .lock = PTHREAD_MUTEX_INITIALIZER},
                    .fuses_once = is_before_1_24_4(version)};
    OrtStatus *status = read_settings(p, options);
    if (!status) status = ep_api->CreateKernelRegistry(&p->registry);
    if (!status) status = add_kernels(p->registry, &p->report);
    if (status)
        free_provider(&p->base);
    else
        *result = &p->base;
    return status;
}

void free_provider(OrtEp *base) {
    provider *p = (provider *)base;
    if (!p) return;
    ep_api->ReleaseKernelRegistry(p->registry);
    forget_patterns(p);
    free_report(&p->report);
    free(p);
}
