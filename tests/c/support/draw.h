/* Random problems that reach every option, type, layout and kernel. */
#ifndef TEST_DRAW_H
#define TEST_DRAW_H

#include "support/calls.h"

int32_t draw_float_type(void);
layout draw_layout(void);

/* With about `work` multiply-adds at most. */
sizes draw_sizes(int64_t work);

bandattn_band draw_band(int64_t batch, int64_t sq, int64_t sk);

/* Any band and score options, in mixed types and layouts, with NaN in what is unused. */
call draw_call(sizes s);

#endif
