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
    if (row->needs & ~allowed || (row->compute && row->compute != compute)) return false;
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
        if (own->decode) chosen.decode = own->decode;
        if (own->backward) chosen.backward = own->backward;
        if (own->convert) chosen.convert = own->convert;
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
