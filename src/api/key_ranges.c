#include "api/checks/band.h"
#include "api/checks/tensor.h"

static void write_ranges(const ba_problem *p, const ba_sequence *seq, int64_t i,
                         const ba_view *to) {
    const ba_range none = {0, 0};
    ba_range sink = none, keys = none;
    if (i < seq->q_len) {
        sink = ba_band_keys(&p->band, seq, BA_SINK_PART, i);
        keys = ba_band_keys(&p->band, seq, BA_MAIN_PART, i);
    }
    if (!ba_range_size(sink)) sink = none;
    if (!ba_range_size(keys)) keys = (ba_range){sink.hi, sink.hi};
    if (keys.lo == sink.hi) {
        keys.lo = sink.lo;
        sink = none;
    }
    const int64_t numbers[] = {keys.lo, keys.hi, sink.lo, sink.hi};
    for (int n = 0; n < 4; n++)
        *(int64_t *)ba_at(to, seq->index, i, n, 0) = numbers[n];
}

bandattn_status bandattn_key_ranges(const bandattn_band *band, int64_t kv_size,
                                    const bandattn_tensor *ranges, bandattn_error *error) {
    const ba_role role = BA_ROLE("ranges", "(B, Sq, 4)", BA_I64, BA_ANY, BA_ANY, 4);
    ba_view view;
    if (!ranges) return BA_BAD_VALUE("ranges is NULL: it is required");
    BA_TRY(ba_check_tensor(ranges, &role, &view, error));
    if (kv_size < 0 || kv_size > BA_MAX_POSITION)
        return BA_BAD_VALUE("kv_size is " I64 ": it must be 0 to 2^31 - 1", kv_size);

    ba_problem p = {
        .batch = ranges->shape[0], .queries.size = ranges->shape[1], .cache.slots.size = kv_size};
    bandattn_band own;
    BA_TRY(ba_check_band(band, p.queries.size == kv_size, &own, &p, error));
    const ba_named tensors[] = {{"ranges", ranges}, BA_BAND_TENSORS(own)};
    BA_TRY(ba_check_overlap(tensors, 1, sizeof tensors / sizeof *tensors, error));

    for (int64_t b = 0; b < p.batch; b++) {
        const ba_sequence seq = ba_sequence_at(&p, b);
        for (int64_t i = 0; i < seq.q_size; i++)
            write_ranges(&p, &seq, i, &view);
    }
    return BANDATTN_OK;
}
