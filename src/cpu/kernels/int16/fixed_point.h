/* The fixed-point formats of the int16 kernel: why no sum overflows, and what goes through f32.
 *
 * Every scale comes from one query or one key alone, or from the weights of one row. So a key that
 * a row does not see, and another row, change none of its bits. */
#ifndef BA_CPU_FIXED_POINT_H
#define BA_CPU_FIXED_POINT_H

#include "core/base.h"

enum { BLOCK_KEYS = 128 };

/* ---- Q K^T ----
 *
 * A key is scaled to the length KEY_LENGTH. A query is scaled to at most QUERY_LENGTH, with no
 * element above QUERY_PEAK. Rounding adds at most sqrt(BA_MAX_DIM) / 2 = 16 to a length, and the
 * f32 error of the length under 4. By Cauchy-Schwarz, the product of the lengths bounds every
 * partial sum. */
enum { KEY_LENGTH = 32760, QUERY_LENGTH = 65480, QUERY_PEAK = 32766 };
_Static_assert((int64_t)(KEY_LENGTH + 20) * (QUERY_LENGTH + 20) <= INT32_MAX && BA_MAX_DIM <= 1024,
               "a dot product could overflow");

/* A shorter row counts as this long, so that no scale underflows. */
#define SHORTEST_LENGTH 0x1p-40f

/* A score's error has a standard deviation of 1e-5 to 1.25e-5 times scale |q| |k|, and is the
 * relative error of its weight. A score for which that product reaches this limit is computed in
 * f32. Rounding a weight and the output to f16 costs 3e-4. */
#define SCORE_LIMIT 100.0

/* ---- P V ----
 *
 * A key's value is scaled so that its largest channel is VALUE_PEAK, and that scale moves into its
 * weights. Each row's weights in a block are then scaled to a sum of at most WEIGHT_SUM, with none
 * above WEIGHT_PEAK. Rounding adds at most 1 to each, and the f32 error of the sum under 8. */
enum { VALUE_PEAK = 8191, WEIGHT_PEAK = 32766, WEIGHT_SUM = 262000 };
_Static_assert((int64_t)(WEIGHT_SUM + BLOCK_KEYS + 8) * VALUE_PEAK <= INT32_MAX,
               "a sum of values could overflow");

/* A value whose largest channel lies outside these bounds, and is not 0, goes through f32. */
#define SMALLEST_VALUE 0x1p-60f
#define LARGEST_VALUE 0x1p60f

/* A channel whose codes are about 250 has three to four times f16's error. That can be so in two
 * ways:
 *
 *   - A value has outliers, and most of its codes are under SMALL_MEDIAN. It goes through f32.
 *   - A channel's codes are under SMALL_CHANNEL in a whole bundle of keys, and are not all zeros. A
 *     row that sees all of that bundle takes the block through f32. So does a row that sees no
 * whole bundle, and so cannot tell. */
enum { SMALL_MEDIAN = 176, SMALL_CHANNEL = 352 };
enum { BUNDLE_KEYS = 16, BUNDLES = BLOCK_KEYS / BUNDLE_KEYS };

/* Those rules need many keys to share a channel's sum. A value's rounding is relative to its
 * largest channel, so where one value outweighs the rest, its small channels would show it:
 *
 *   - A key with DOMINANT_SHARE of a row's scaled weights in the block, and a quarter of all its
 *     weight so far, is added in f32 by itself. So attention to one key gives its value exactly.
 *   - A row takes the block through f32 if a scaled weight is OUTLIER_SCALE times what its largest
 *     weight would be on a typical value of the bundles that it sees. */
#define DOMINANT_SHARE 0.75f
#define OUTLIER_SCALE 6.0f

#endif
