/* Attention for an engine that runs one sequence and binds C from another language: one function
 * of plain pointers and integers, which can be built into a library of its own. */
#include <bandattn.h>
#include <stdio.h>

/* q and out are (tokens, heads, dim), and the caches (capacity, kv_heads, dim) already hold the new
 * tokens. A window of 0 is none, and a scale of 0 or less is 1 / sqrt(dim). Returns 0, or a status
 * with its text in `error`, which is NULL or has room for 512 bytes. */
BANDATTN_API int32_t attend(const float *q, const float *k_cache, const float *v_cache, float *out,
                            int32_t heads, int32_t kv_heads, int32_t dim, int32_t start,
                            int32_t window, int32_t capacity, int32_t tokens, float scale,
                            bandattn_error *error) {
    bandattn_band band = BANDATTN_BAND_INIT;
    band.causal = 1;
    band.window = window;
    band.q_offset = bandattn_all(start);
    band.kv_len = bandattn_all((int64_t)start + tokens);

    bandattn_args args = BANDATTN_ARGS_INIT;
    args.q = bandattn_tensor4(q, BANDATTN_F32, 1, tokens, heads, dim);
    args.k = bandattn_tensor4(k_cache, BANDATTN_F32, 1, capacity, kv_heads, dim);
    args.v = bandattn_tensor4(v_cache, BANDATTN_F32, 1, capacity, kv_heads, dim);
    args.out = bandattn_tensor4(out, BANDATTN_F32, 1, tokens, heads, dim);
    args.band = &band;
    if (scale > 0) args.scale = bandattn_real_of(scale);
    return bandattn_attention(NULL, &args, error);
}

/* With q = 0 and each value equal to its position, a row gives the middle of its window. */
int main(void) {
    enum { CAPACITY = 256, START = 137, TOKENS = 7, WINDOW = 96 };
    float q[TOKENS] = {0}, k[CAPACITY] = {0}, v[CAPACITY], out[TOKENS];
    for (int j = 0; j < CAPACITY; j++)
        v[j] = (float)j;
    bandattn_error error;
    if (attend(q, k, v, out, 1, 1, 1, START, WINDOW, CAPACITY, TOKENS, -1, &error)) {
        puts(error.message);
        return 1;
    }
    for (int i = 0; i < TOKENS; i++) {
        printf("position %d sees the keys around %.1f\n", START + i, out[i]);
        if (out[i] != (float)(START + i) - (WINDOW - 1) / 2.0f) return 1;
    }
    return 0;
}
