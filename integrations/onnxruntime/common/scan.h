/* Looks through a tensor for extreme numbers. */
#ifndef PLUGIN_SCAN_H
#define PLUGIN_SCAN_H

#include "common/run.h"

/* Whether an element is NaN, or has a magnitude of `limit` or more. The limit is a power of two
 * beyond f16's range, or infinity. In a boolean mask false stands for -inf, and codes of a
 * quantised cache reach no limit. */
OrtStatus *reaches(const node_run *run, const bandattn_tensor *x, float limit, bool *result);

#endif
