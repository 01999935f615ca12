#include "cpu/dispatch.h"

#include "runtime/os.h"

static ba_features detected;
static bool amx_granted;

static void detect(void) { detected = ba_cpu_detect(); }
static void request_amx(void) { amx_granted = ba_cpu_request_amx(); }

/* The grant of AMX changes the whole process, so it is asked for only by a call that would use it.
 */
static bool suits(const ba_kernel_row *row, ba_features allowed, int32_t compute) {
    static ba_once detect_once = BA_ONCE_INIT, amx_once = BA_ONCE_INIT;
    if (row->needs & ~allowed || !ba_serves(row, compute)) return false;
    ba_call_once(&detect_once, detect);
    if (row->needs & ~detected) return false;
    if (!(row->needs & BA_CPU_AMX_BF16)) return true;
    ba_call_once(&amx_once, request_amx);
    return amx_granted;
}

const ba_kernel_row *ba_last_row(ba_features allowed, int32_t compute) {
    const ba_kernel_row *row = &ba_kernel_table[BA_KERNEL_ROWS - 1];
    while (row > ba_kernel_table && !suits(row, allowed, compute))
        row--;
    return row;
}

ba_kernels ba_choose_kernels(ba_features allowed, int32_t compute) {
    ba_kernels chosen = ba_kernel_table[0].kernels;
    for (int n = 1; n < BA_KERNEL_ROWS; n++) {
        if (!suits(&ba_kernel_table[n], allowed, compute)) continue;
        const ba_kernels *own = &ba_kernel_table[n].kernels;
        if (own->prefill) chosen.prefill = own->prefill;
        if (own->prefill || own->int16_prefill) chosen.int16_prefill = own->int16_prefill;
        if (own->integer_decode) chosen.integer_decode = own->integer_decode;
        if (own->decode) chosen.decode = own->decode;
        if (own->backward) chosen.backward = own->backward;
        if (own->convert) chosen.convert = own->convert;
        if (own->indexer) chosen.indexer = own->indexer;
        if (own->delta_rule) chosen.delta_rule = own->delta_rule;
        if (own->prefill || own->decode) chosen.same_bits = own->same_bits;
    }
    return chosen;
}

/* A few rows cannot repay the rounding of a quantised cache to bf16, which needs a pass through
 * memory. The f32 kernel widens it in registers. */
ba_kernels ba_choose_forward_kernels(ba_features allowed, const ba_problem *p) {
    ba_kernels kernels = ba_choose_kernels(allowed, p->compute);
    if (ba_is_quantized(p->k.dtype) || ba_is_quantized(p->v.dtype)) {
        const ba_kernel *in_f32 = ba_choose_kernels(allowed, BANDATTN_F32).decode;
        kernels.same_bits &= kernels.decode == in_f32;
        kernels.decode = in_f32;
    }
    return kernels;
}

/* A sequence with few rows, or few to each list of key_blocks, runs on the decode kernel, unless it
 * has dropout. From BA_FEW_ROWS on, that kernel wins only where reading many keys takes most of the
 * time. A matrix unit's prefill kernel rounds differently from it, and is the faster one from there
 * on. */
static bool runs_on_decode(const ba_problem *p, const ba_kernels *kernels, int64_t rows,
                           int64_t keys) {
    enum { MANY_KEYS = 256 };
    if (p->dropout.on) return false;
    if (!kernels->same_bits) return !p->invariant && rows < BA_FEW_ROWS;
    return rows < BA_FEW_ROWS || (rows <= kernels->decode->tile_rows && keys >= MANY_KEYS);
}

/* The int16 kernel pays for rounding each query, key and score, and its products must repay that.
 * The bounds are where they do, on Zen 5. Decode cannot match its bits, so `invariant` rules it
 * out.
 */
static bool int16_wins(const ba_problem *p, int64_t rows, int64_t keys) {
    enum { MIN_ROWS = 32, MIN_KEYS = 64, MIN_SCORES = 96 * 128, MIN_WINDOW = 96 };
    enum { MIN_CHANNELS = 64, MLA_CHANNELS = 1024 };
    const int channels = p->dim + p->v_dim;
    const bool has_rows = rows >= MIN_ROWS || (rows == BA_FEW_ROWS && channels >= MLA_CHANNELS);
    const bool has_keys = keys >= MIN_KEYS && keys >= ba_ceil_div(MIN_SCORES, ba_max(rows, 1)) &&
                          p->band.left + p->band.right >= MIN_WINDOW &&
                          (!p->band.chunk || p->band.chunk > MIN_WINDOW);
    return !p->invariant && has_rows && has_keys && channels >= MIN_CHANNELS;
}

/* A block format, or int8 whose channels share a scale. */
static bool has_integer_codes(const ba_view *cache, const ba_view *scale, int channels) {
    return ba_has_blocks(cache->dtype) ||
           (cache->dtype == BANDATTN_I8 && !scale->stride[3] && channels >= BA_BLOCK_CHANNELS);
}

static bool runs_on_codes(const ba_problem *p, const ba_kernel *kernel, int64_t rows) {
    return !p->invariant && !p->dropout.on && rows <= kernel->tile_rows &&
           has_integer_codes(&p->k, &p->k_scale, p->dim) &&
           has_integer_codes(&p->v, &p->v_scale, p->v_dim);
}

const ba_kernel *ba_kernel_for(const ba_problem *p, const ba_kernels *kernels,
                               const ba_sequence *seq) {
    const int64_t rows = ba_rows_per_list(p, seq->q_len), keys = seq->kv_len - seq->kv_start;
    if (kernels->integer_decode && runs_on_codes(p, kernels->integer_decode, rows))
        return kernels->integer_decode;
    if (kernels->int16_prefill && int16_wins(p, rows, keys)) return kernels->int16_prefill;
    return runs_on_decode(p, kernels, rows, keys) ? kernels->decode : kernels->prefill;
}
