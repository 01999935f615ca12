#include "support/outliers.h"

bandattn_tensor channels(bandattn_tensor t, int64_t first, int64_t count) {
    return slice(t, 3, first, count);
}

bandattn_tensor tokens(bandattn_tensor t, int64_t first, int64_t count) {
    return slice(t, 1, first, count);
}

void transform(bandattn_tensor t, double factor, double bias) {
    for (int64_t n = count_of(&t) - 1; n >= 0; n--)
        put(&t, n, get(&t, n) * factor + bias);
}

void add_outlier(const bandattn_args *a, outlier kind, double size) {
    switch (kind) {
    case KEY_BIAS_THAT_NO_QUERY_READS: transform(channels(a->q, 0, 4), 0, 0); /* fall through */
    case KEY_BIAS: transform(channels(a->k, 0, 4), 1, size); break;
    case QUERY_CHANNEL_THAT_NO_KEY_HAS: transform(channels(a->k, 5, 1), 0, 0); /* fall through */
    case QUERY_CHANNEL: transform(channels(a->q, 5, 1), size, 0); break;
    case KEY_CHANNEL:
        transform(channels(a->k, 5, 1), size, 0);
        transform(channels(a->q, 5, 1), 1 / size, 0);
        break;
    case VALUE_CHANNEL: transform(channels(a->v, 7, 1), size, 0); break;
    case SMALL_VALUE_CHANNEL: transform(channels(a->v, 7, 1), 1 / size, 0); break;
    case MOST_VALUE_CHANNELS: transform(channels(a->v, 0, 40), size, 0); break;
    case VALUE_BIAS: transform(channels(a->v, 7, 2), 1, size); break;
    case QUERY_TOKEN: transform(tokens(a->q, 20, 1), size, 0); break;
    case KEY_TOKEN: transform(tokens(a->k, 20, 1), size, 0); break;
    case VALUE_TOKEN: transform(tokens(a->v, 20, 1), size, 0); break;
    case VALUE_ELEMENTS: transform(channels(tokens(a->v, 20, 1), 3, 2), size, 0); break;
    default: transform(channels(tokens(a->v, 5, 120), 7, 1), size, 0);
    }
}

/* With f16's 11 bits, and any exponent. */
static double to_11_bits(double x) {
    int exponent;
    const double fraction = frexp(x, &exponent);
    return ldexp(round(fraction * 2048) / 2048, exponent);
}

double error_against_f16(call *c, const bandattn_tensor *values) {
    const int64_t rows = c->args.q.shape[1], keys = values->shape[1], dim = values->shape[3];
    const bandattn_tensor p = TENSOR(F64, PLAIN, 1, 1, rows, keys);
    attend(c);
    CHECK(!bandattn_weights(args_of(c), BANDATTN_PROBABILITIES, &p, NULL), "refused");
    double *narrow = TENSOR(F64, PLAIN, rows, keys).data, worst = 0;
    const double *weights = p.data;
    const float *v = values->data, *out = c->args.out.data;
    for (int64_t n = 0; n < rows * keys; n++)
        narrow[n] = to_11_bits(weights[n]);
    for (int64_t e = 0; e < dim; e++) {
        double ours = 0, in_f16 = 0;
        for (int64_t i = 0; i < rows; i++) {
            double exact = 0, flash = 0;
            for (int64_t j = 0; j < keys; j++) {
                if (!(weights[i * keys + j] > 0)) continue;
                exact += weights[i * keys + j] * v[j * dim + e];
                flash += narrow[i * keys + j] * v[j * dim + e];
            }
            ours += pow(out[i * dim + e] - exact, 2);
            in_f16 += pow(to_11_bits(flash) - exact, 2);
        }
        if (isnan(ours)) return INFINITY;
        if (ours != 0) worst = fmax(worst, sqrt(ours / in_f16));
    }
    return worst;
}
