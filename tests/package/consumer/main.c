/* A program from outside the project, in the common subset of C and C++. */
#include <bandattn.h>
#include <stdio.h>

int main(void) {
    const float q[] = {0}, k[] = {0, 0, 0, 0}, v[] = {1, 2, 3, 4};
    float out[] = {0};
    bandattn_band band = BANDATTN_BAND_INIT;
    band.window = 2;
    band.align = BANDATTN_BOTTOM_RIGHT;
    bandattn_args args = BANDATTN_ARGS_INIT;
    args.q = bandattn_tensor4(q, BANDATTN_F32, 1, 1, 1, 1);
    args.k = bandattn_tensor4(k, BANDATTN_F32, 1, 4, 1, 1);
    args.v = bandattn_tensor4(v, BANDATTN_F32, 1, 4, 1, 1);
    args.out = bandattn_tensor4(out, BANDATTN_F32, 1, 1, 1, 1);
    args.band = &band;
    if (bandattn_attention(NULL, &args, NULL) != BANDATTN_OK) return 1;
    printf("%g\n", out[0]);
    return 0;
}
