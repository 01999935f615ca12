#include "cpu/blocks/tile_rows.h"

ba_row_lists ba_take_row_lists(ba_arena *arena, const ba_problem *p, int rows) {
    ba_row_lists lists = {0};
    lists.rows = ba_take(arena, rows, sizeof *lists.rows);
    lists.keys = ba_take(arena, rows, sizeof *lists.keys);
    lists.mask_at = ba_take(arena, rows, sizeof *lists.mask_at);
    lists.dropout_mask_at = ba_take(arena, rows, sizeof *lists.dropout_mask_at);
    lists.lo = ba_take(arena, rows, sizeof *lists.lo);
    lists.hi = ba_take(arena, rows, sizeof *lists.hi);
    lists.slopes = ba_take(arena, rows, sizeof *lists.slopes);
    lists.position = ba_take(arena, rows, sizeof *lists.position);
    lists.bias_scales = ba_take(arena, rows, sizeof *lists.bias_scales);
    lists.dropout_head = ba_take(arena, rows, sizeof *lists.dropout_head);
    lists.dropout_position = ba_take(arena, rows, sizeof *lists.dropout_position);
    if (!p->key_blocks.given) return lists;
    lists.blocks = ba_take(arena, 2 * p->key_blocks.entries, sizeof *lists.blocks);
    lists.gathered_mask = ba_take(arena, (int64_t)rows * BA_MAX_BLOCK, sizeof *lists.gathered_mask);
    lists.gathered_at = ba_take(arena, rows, sizeof *lists.gathered_at);
    lists.key_offsets = ba_take(arena, BA_MAX_BLOCK, sizeof *lists.key_offsets);
    return lists;
}

static bool values_are_in_keys(const ba_problem *p) {
    return p->v_dim <= p->dim && ba_same_view(&p->v, &p->k) &&
           ba_same_view(&p->v_scale, &p->k_scale);
}

void ba_list_rows(ba_tile_rows *t, const ba_scoring *scoring) {
    const ba_problem *p = t->p;
    const ba_tile_place place = t->place;
    const int64_t group = ba_tile_group(p);
    const int head_rows = (int)ba_round_up(place.rows, t->row_multiple);
    t->tile = (ba_tile){t->heads,   head_rows,  t->heads * head_rows,  p->dim,   p->v_dim,
                        p->k.dtype, p->v.dtype, values_are_in_keys(p), *scoring, p->invariant};
    t->first_token = place.first_row / group;
    t->tokens = (int)((place.first_row + place.rows - 1) / group - t->first_token + 1);
    for (int head = 0, n = 0; head < t->heads; head++) {
        const int64_t first = (t->first_head + head) * p->group + place.first_member;
        ba_row row = {0, (int32_t)(first + place.first_row % group)};
        for (int i = 0; i < head_rows; i++, n++) {
            t->lists->rows[n] = row;
            if (i + 1 < place.rows && ++row.head == first + group)
                row = (ba_row){row.token + 1, (int32_t)first};
        }
    }
    if (p->key_blocks.given && t->first_token < t->seq->q_len)
        t->selection = ba_select(&p->key_blocks, t->seq, t->first_token, t->lists->rows[0].head,
                                 t->lists->blocks);
}

static ba_rows rows_by_strides(const ba_tile_rows *t, const ba_view *tensor, int64_t token_stride,
                               int64_t head_stride, char **at) {
    char *base =
        ba_at(tensor, t->seq->index, 0, 0, 0) + (t->seq->q_first + t->first_token) * token_stride;
    const ba_row *rows = t->lists->rows;
    for (int n = 0, count = t->tile.rows; n < count; n++)
        at[n] = base + (rows[n].token * token_stride + rows[n].head * head_stride);
    return (ba_rows){.at = at, .stride = tensor->stride[3], .dtype = tensor->dtype};
}

ba_rows ba_rows_in(const ba_tile_rows *t, const ba_view *tensor, char **at) {
    return rows_by_strides(t, tensor, tensor->stride[1], tensor->stride[2], at);
}

ba_rows ba_rows_in_matrix(const ba_tile_rows *t, const ba_view *tensor, char **at) {
    return rows_by_strides(t, tensor, tensor->stride[2], tensor->stride[1], at);
}

void ba_drop_padding(const ba_tile_rows *t, char **at) {
    for (int head = 0; head < t->heads; head++, at += t->tile.head_rows)
        for (int n = t->place.rows; n < t->tile.head_rows; n++)
            at[n] = NULL;
}

ba_step ba_first_step(const ba_tile_rows *t) {
    const ba_problem *p = t->p;
    const ba_row_lists *lists = t->lists;
    ba_step step = {0};
    if (p->mask.dtype) {
        step.mask = ba_rows_in_matrix(t, &p->mask, lists->mask_at);
        step.mask_is_shared = (t->tokens == 1 || !p->mask.stride[2]) &&
                              (p->group * t->heads == 1 || !p->mask.stride[1]);
    }
    if (p->mask_scale.dtype) {
        for (int n = 0; n < t->tile.rows; n++)
            lists->bias_scales[n] = (float)(ba_real_at(&p->mask_scale, lists->rows[n].head, 0) *
                                            t->tile.scoring.bias_scale);
        step.bias_scales = lists->bias_scales;
    }
    if (p->slopes.dtype) {
        for (int n = 0; n < t->tile.rows; n++)
            lists->slopes[n] = (float)(ba_real_at(&p->slopes, t->seq->index, lists->rows[n].head) *
                                       t->tile.scoring.bias_scale);
        step.slopes = lists->slopes;
        step.position = lists->position;
        step.key_offsets = lists->key_offsets;
    }
    if (p->dropout.on) {
        for (int n = 0; n < t->tile.rows; n++) {
            lists->dropout_head[n] = (uint32_t)lists->rows[n].head;
            lists->dropout_position[n] =
                (uint32_t)(t->seq->q_offset + t->first_token + lists->rows[n].token);
        }
        step.dropout = (ba_step_dropout){&p->dropout, lists->dropout_head, lists->dropout_position,
                                         .sequence = (uint32_t)t->seq->index};
    }
    if (p->dropout_mask.dtype) {
        step.dropout.given = ba_rows_in_matrix(t, &p->dropout_mask, lists->dropout_mask_at);
        step.dropout.given.offset = -t->seq->kv_origin * p->dropout_mask.stride[3];
    }
    return step;
}
