/* Inputs that are hard for fixed point, and the yardstick for the integer kernels' error. */
#ifndef TEST_OUTLIERS_H
#define TEST_OUTLIERS_H

#include "support/calls.h"

bandattn_tensor channels(bandattn_tensor t, int64_t first, int64_t count);
bandattn_tensor tokens(bandattn_tensor t, int64_t first, int64_t count);
void transform(bandattn_tensor t, double factor, double bias);

typedef enum outlier {
    KEY_BIAS,
    KEY_BIAS_THAT_NO_QUERY_READS,
    QUERY_CHANNEL,
    QUERY_CHANNEL_THAT_NO_KEY_HAS,
    KEY_CHANNEL,
    VALUE_CHANNEL,
    SMALL_VALUE_CHANNEL,
    MOST_VALUE_CHANNELS,
    VALUE_BIAS,
    QUERY_TOKEN,
    KEY_TOKEN,
    VALUE_TOKEN,
    VALUE_ELEMENTS,
    VALUE_CHANNEL_IN_SOME_KEYS,
    OUTLIERS
} outlier;

/* The call needs 21 queries, 125 keys and 40 channels. */
void add_outlier(const bandattn_args *a, outlier kind, double size);

/* Runs a call of one head, and returns the largest ratio, over the channels of its f32 output, of
 * our RMS error to that of a kernel that has exact scores, and rounds its weights and its output to
 * f16. `values` is V as plain f32. */
double error_against_f16(call *c, const bandattn_tensor *values);

#endif
