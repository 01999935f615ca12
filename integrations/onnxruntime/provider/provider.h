/* The execution provider of one session. It claims nodes one by one, or as a pattern of written-out
 * attention. So the operators' schemas stay in force, and all else runs as it would without it. */
#ifndef PLUGIN_PROVIDER_H
#define PLUGIN_PROVIDER_H

#include "common/values.h"

/* `version` is the runtime's, such as "1.24.2". */
OrtStatus *new_provider(const OrtSessionOptions *options, const OrtLogger *logger,
                        const char *version, OrtEp **result);
void free_provider(OrtEp *base);

#endif
