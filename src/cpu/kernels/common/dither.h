/* What the integer kernels add to each key's weight before they round it. Rounding to nearest would
 * lose every weight under half a step, and beside one large weight, a block's 127 others could then
 * lose 0.2% of it. A weight of 0 stays 0. */
#ifndef BA_CPU_DITHER_H
#define BA_CPU_DITHER_H

/* An initialiser of 128 floats that lie evenly within a half of `middle`. */
#define DITHERS(middle) \
    { DITHER_64(middle, 0), DITHER_64(middle, 64) }

#define DITHER(m, j) ((m) + (float)((j)*79 % 128 * 2 - 127) / 256)
#define DITHER_4(m, j) DITHER(m, j), DITHER(m, (j) + 1), DITHER(m, (j) + 2), DITHER(m, (j) + 3)
#define DITHER_16(m, j) \
    DITHER_4(m, j), DITHER_4(m, (j) + 4), DITHER_4(m, (j) + 8), DITHER_4(m, (j) + 12)
#define DITHER_64(m, j) \
    DITHER_16(m, j), DITHER_16(m, (j) + 16), DITHER_16(m, (j) + 32), DITHER_16(m, (j) + 48)

#endif
