#include "operators/present.h"

typedef struct job {
    const bandattn_tensor *past, *current, *present;
    const int64_t *lengths;
} job;

static char *row_of(const bandattn_tensor *t, int64_t b, int64_t token, int64_t head) {
    const int64_t at = b * t->stride[0] + token * t->stride[1] + head * t->stride[2];
    return (char *)t->data + (size_t)at * element_size(t->dtype);
}

static void fill_slots(const job *j, int64_t b, int64_t head, int64_t slot, int64_t end) {
    const size_t bytes = (size_t)j->present->shape[3] * element_size(j->present->dtype);
    const int64_t past = j->lengths ? j->lengths[b] : j->past->shape[1];
    if (slot < past) {
        const int64_t count = (end < past ? end : past) - slot;
        memcpy(row_of(j->present, b, slot, head), row_of(j->past, b, slot, head),
               (size_t)count * bytes);
        slot += count;
    }
    for (; j->current && slot < end && slot - past < j->current->shape[1]; slot++)
        memcpy(row_of(j->present, b, slot, head), row_of(j->current, b, slot - past, head), bytes);
    memset(row_of(j->present, b, slot, head), 0, (size_t)(end - slot) * bytes);
}

static void fill_rows(const void *data, int64_t begin, int64_t end) {
    const job *j = data;
    const int64_t slots = j->present->shape[1], heads = j->present->shape[2];
    for (int64_t n = begin / slots; n * slots < end; n++) {
        const int64_t from = begin - n * slots, to = end - n * slots;
        fill_slots(j, n / heads, n % heads, from > 0 ? from : 0, to < slots ? to : slots);
    }
}

OrtStatus *fill_present(const node_run *run, const bandattn_tensor *past, const int64_t *lengths,
                        const bandattn_tensor *current, const bandattn_tensor *present) {
    return for_rows(run, element_count(present->shape, 3),
                    present->shape[3] * (int64_t)element_size(present->dtype), fill_rows,
                    &(job){past, current, present, lengths});
}

OrtStatus *make_present(node_run *run, size_t index, int32_t dtype, const int64_t *shape,
                        bandattn_tensor *present) {
    value output;
    TRY(make_output(run->context, index, shape, 4, &output));
    if (!output.given)
        TRY(allocate(run, element_count(shape, 4), element_size(dtype), &output.data));
    *present = heads_first(output.data, dtype, shape);
    return NULL;
}
