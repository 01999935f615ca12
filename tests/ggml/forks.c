/* Linked into a real back end, this makes it describe itself as a fork with another ABI would. */
#include "ggml.h"

#if defined(FORK_types)
const char *ggml_type_name(enum ggml_type type) { return type == GGML_TYPE_F32 ? "f32" : "other"; }
#elif defined(FORK_layout)
void *ggml_get_data(const struct ggml_tensor *tensor) { return tensor->extra; }
#elif defined(FORK_node)
struct ggml_tensor *ggml_flash_attn_ext(struct ggml_context *context, struct ggml_tensor *q,
                                        struct ggml_tensor *k, struct ggml_tensor *v,
                                        struct ggml_tensor *mask, float scale, float max_bias,
                                        float softcap) {
    return ggml_flash_attn_ext_rows(context, q, k, v, mask, NULL, scale, softcap, max_bias);
}
#endif
