#include <string.h>

#include "core/base.h"

int32_t bandattn_version_number(void) { return BANDATTN_VERSION_NUMBER; }

#define STRUCT(type) \
    { #type, sizeof(type) }

uint32_t bandattn_struct_size(const char *name) {
    static const struct {
        const char *name;
        uint32_t size;
    } structs[] = {STRUCT(bandattn_error),
                   STRUCT(bandattn_tensor),
                   STRUCT(bandattn_int),
                   STRUCT(bandattn_real),
                   STRUCT(bandattn_per_seq),
                   STRUCT(bandattn_band),
                   STRUCT(bandattn_options),
                   STRUCT(bandattn_info),
                   STRUCT(bandattn_args),
                   STRUCT(bandattn_gradients),
                   STRUCT(bandattn_merge_args),
                   STRUCT(bandattn_append_args),
                   STRUCT(bandattn_dequantize_args),
                   STRUCT(bandattn_rotary_args),
                   STRUCT(bandattn_indexer_args),
                   STRUCT(bandattn_delta_rule_args)};
    for (size_t n = 0; name && n < sizeof structs / sizeof *structs; n++)
        if (strcmp(name, structs[n].name) == 0) return structs[n].size;
    return 0;
}
