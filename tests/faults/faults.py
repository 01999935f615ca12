"""Small faults that the C tests must catch. run.py plants them one at a time."""

from typing import NamedTuple


class Build(NamedTuple):
    """Where a fault is compiled in. Only that object library is rebuilt."""

    objects: str
    isa: str = ""  # the one instruction set to test, or all that the CPU has
    emulated: bool = False
    preset: str = "release"


COMMON = Build("bandattn_common")
COMMON_ON_AMX = Build("bandattn_common", "amx", emulated=True)
AVX2 = Build("bandattn_avx2", "avx2")
AVX512_BF16 = Build("bandattn_soft_amx", "avx512", emulated=True)
AMX = Build("bandattn_soft_amx", "amx", emulated=True)
NEON_BF16 = Build("bandattn_neon_bf16", "neon", preset="aarch64")


class Fault(NamedTuple):
    name: str
    build: Build
    file: str  # in any folder under src/
    old: str  # occurs exactly once in the files of that name, however it is laid out
    new: str


FAULTS = [
    # Prefill on FMA units
    Fault(
        "prefill_sum_not_rescaled",
        AVX2,
        "strip.h",
        "vec_fma(vec_load(sum), rescale, weights)",
        "vec_add(vec_load(sum), weights)",
    ),
    Fault(
        "prefill_max_skips_last_keys",
        AVX2,
        "strip.h",
        "max[0] = vec_max(vec_load(scores + j * c.width), max[0]);",
        "max[0] = keys.end - keys.begin < 4 ? vec_max(vec_load(scores + j * c.width),"
        " max[0]) : max[0];",
    ),
    Fault(
        "prefill_band_leaks_one_key",
        AVX2,
        "strip.h",
        "j = all_end - 1;",
        "j = all_end;",
    ),
    Fault(
        "prefill_wide_head_wrong_stride",
        AVX2,
        "gemm_template.h",
        ".b = b + (ptrdiff_t)d * vecs * VEC,",
        ".b = b + (ptrdiff_t)d * STRIP_ROWS,",
    ),
    Fault(
        "prefill_mla_values_wrong_stride",
        AVX2,
        "prefill_fma.c",
        "tile->v_in_k ? k_stride : panel_stride(tile->v_dim)",
        "panel_stride(tile->v_dim)",
    ),
    Fault(
        "prefill_skips_block_with_only_last_key",
        AVX2,
        "strip.h",
        "if (bias[j] != -INFINITY) return true;",
        "if (bias[j] != -INFINITY && j != 127) return true;",
    ),
    Fault(
        "prefill_lowest_shared_bias_hides",
        AVX2,
        "strip.h",
        "bias[j] != -INFINITY",
        "bias[j] > -FLT_MAX",
    ),
    Fault(
        "prefill_low_bias_of_a_row_hides",
        AVX2,
        "strip.h",
        "vec_splat(-FLT_MAX), seen,",
        "vec_splat(-1e38f), seen,",
    ),
    Fault(
        "dropout_mask_misaligned",
        AVX2,
        "dropout_mask.c",
        "(at.start + (uint32_t)keys.begin) %",
        "(uint32_t)keys.begin %",
    ),
    # Decode and the converter
    Fault(
        "decode_small_rescale_skipped",
        AVX2,
        "row_softmax.h",
        "vec_store(rescale + first, factor);",
        "vec_store(rescale + first, vec_if_less(factor, vec_splat(0.999f), factor, vec_splat(1)));",
    ),
    Fault(
        "decode_merge_reuses_factors",
        AVX2,
        "row_softmax.h",
        "if (row % VEC) return;",
        "if (row) return;",
    ),
    Fault(
        "decode_store_in_order_of_keys",
        AVX2,
        "decode_template.h",
        "order_channels(x, tile->v_dtype)",
        "order_channels(x, tile->k_dtype)",
    ),
    Fault(
        "decode_last_key_twice",
        AVX2,
        "row_softmax.h",
        "step->hi[row] : (float)step->end",
        "step->hi[row] : (float)step->end + (step->end == BLOCK_KEYS - 1)",
    ),
    Fault(
        "decode_sum_in_another_order",
        AVX2,
        "row_softmax.h",
        "(sum[0] + sum[1]) + (sum[2] + sum[3])",
        "(sum[0] + sum[2]) + (sum[1] + sum[3])",
    ),
    Fault(
        "decode_deep_scores_added_once",
        AVX2,
        "qk_transposed_template.h",
        ".adds = d > 0,",
        ".adds = d == BA_DEPTH * PER_WORD,",
    ),
    Fault(
        "decode_last_slab_in_wrong_order",
        AVX2,
        "pv_template.h",
        "if (!vec_pair_order(x, v.dtype)) break;",
        "",
    ),
    Fault(
        "decode_bf16_channels_swapped",
        AVX512_BF16,
        "decode_avx512_bf16.c",
        "high, high, 0xd8",
        "high, high, 0xe4",
    ),
    Fault(
        "widen_wrong_stride",
        AVX2,
        "convert.c",
        "load_elements(row + e * stride,",
        "load_elements(row + e * ba_dtype_size(dtype),",
    ),
    # Quantised caches
    Fault(
        "e4m3_nan_is_a_number",
        AVX2,
        "vec_avx2.h",
        "_mm_set1_epi16(0x80)",
        "_mm_set1_epi16(0)",
    ),
    Fault(
        "edge_bundle_takes_first_scale",
        AVX2,
        "operands_template.h",
        "rows.scale.at[key];",
        "rows.scale.at[step->begin];",
    ),
    Fault(
        "invariant_defers_scales",
        AVX2,
        "token_scales.h",
        "!tile->invariant &&",
        "",
    ),
    Fault(
        "hidden_scale_is_read",
        COMMON,
        "block_iterator.c",
        "b->v_scale[key] = b->v_scale[first];",
        "ba_kv_rows(&t->p->cache, &t->p->v_scale, t->seq, b->start + key, 1, b->v_scale + key);",
    ),
    Fault(
        "mla_values_take_scale_of_keys",
        COMMON,
        "tile_rows.c",
        " && ba_same_view(&p->v_scale, &p->k_scale)",
        "",
    ),
    Fault(
        "q4_0_takes_last_peak",
        COMMON,
        "ggml_blocks.h",
        "> ba_magnitude_bits(peak)",
        ">= ba_magnitude_bits(peak)",
    ),
    # Prefill in bf16
    Fault(
        "amx_rescales_with_first_strip",
        AMX,
        "prefill_amx.c",
        "rescale = p->rescale[strip];",
        "rescale = p->rescale[0];",
    ),
    Fault(
        "amx_skipped_pass_leaves_accumulator_unset",
        AMX,
        "prefill_amx.c",
        "if (step->acc_is_unset)",
        "if (step->acc_is_unset && !step->mask.at)",
    ),
    Fault(
        "amx_divides_by_infinite_sum",
        AMX,
        "amx_output.h",
        "vec_sub(zero, sum), zero)",
        "vec_sub(zero, sum), sum)",
    ),
    Fault(
        "amx_long_splits_with_invariant",
        COMMON_ON_AMX,
        "plan.c",
        "rows >= MANY_ROWS && !p->invariant",
        "rows >= MANY_ROWS",
    ),
    Fault(
        "amx_mask_of_second_strip_only",
        AMX,
        "prefill_amx.c",
        "seen |= with_isa(load_bias)",
        "seen = with_isa(load_bias)",
    ),
    Fault(
        "amx_last_value_of_block_repeated",
        AMX,
        "amx_panels.h",
        "load_plain(&v, j + i, e)",
        "load_plain(&v, j + i - (j + i == BLOCK_KEYS - 1), e)",
    ),
    Fault(
        "amx_drops_key_4096",
        COMMON_ON_AMX,
        "task.c",
        "r->kernel->step(&r->rows.tile, &step);",
        "step.begin += r->kernel->enter && !step.lo && step.end > step.begin + 1 &&\n"
        " it.block->start - r->seq->kv_start == 4096;\n"
        "r->kernel->step(&r->rows.tile, &step);",
    ),
    Fault(
        "bf16_weights_truncated",
        AVX512_BF16,
        "pairs_avx512.h",
        "_mm512_set1_epi32(0x8000)",
        "_mm512_set1_epi32(0)",
    ),
    Fault(
        "bf16_small_weights_flushed",
        AVX512_BF16,
        "pairs_avx512.h",
        "weight[i] = after_dropout(weight[i], keep, j + i);",
        "weight[i] = vec_if_less(weight[i], vec_splat(0x1p-14f), vec_splat(0),\n"
        " after_dropout(weight[i], keep, j + i));",
    ),
    Fault(
        "bf16_sum_lacks_last_key_of_block",
        AMX,
        "amx_softmax.h",
        "vec_add(even, odd));",
        "x->scores + PAIR < x->end ? vec_add(even, odd) : even);",
    ),
    Fault(
        "avx512_bf16_last_value_repeated",
        AVX512_BF16,
        "prefill_avx512_bf16.c",
        "row_at(v, j + 1, 0)",
        "row_at(v, min_int(j + 1, BLOCK_KEYS - 2), 0)",
    ),
    Fault(
        "neon_bf16_last_value_repeated",
        NEON_BF16,
        "prefill_neon_bf16.c",
        "load_channels(step, v, j + i,",
        "load_channels(step, v, j + i - (j + i == BLOCK_KEYS - 1),",
    ),
    # The planner and the merge tree
    Fault(
        "run_of_splits_one_key_short",
        COMMON,
        "plan.c",
        "lo + ((int64_t)plan->split_keys << plan->level)}",
        "lo + ((int64_t)plan->split_keys << plan->level) - (plan->level > 1)}",
    ),
    Fault(
        "split_with_one_key_lost",
        COMMON,
        "plan.c",
        "keys[part].hi - 1)",
        "ba_max(keys[part].hi - 2, keys[part].lo))",
    ),
    Fault(
        "tiles_ignore_width_of_values",
        COMMON,
        "plan.c",
        "ba_max(p->dim, p->v_dim)",
        "p->dim",
    ),
    Fault(
        "merge_order_not_the_tree",
        COMMON,
        "merge_tree.h",
        "< (newest ^ leaf);",
        "< (newest ^ leaf) || tree->depth > 3;",
    ),
    Fault(
        "merge_stack_too_shallow",
        COMMON,
        "merge_tree.h",
        "return bits + 3;",
        "return bits + 1;",
    ),
    Fault(
        "partial_results_past_32_lost",
        COMMON,
        "task.c",
        "r->kernel->merge(&r->rows.tile, &into, &from);\n    }\n    r->tree.states[0]",
        "if (middle != 32) r->kernel->merge(&r->rows.tile, &into, &from);}r->tree.states[0]",
    ),
    # The band and KV addressing
    Fault(
        "wide_window_one_key_short",
        COMMON,
        "band.h",
        "p0 - band->left)",
        "p0 - band->left + (band->left > 4096))",
    ),
    Fault(
        "left_padding_has_a_chunk",
        COMMON,
        "band.h",
        "p1 < seq->kv_start ? seq->kv_start : chunk_end",
        "chunk_end",
    ),
    Fault(
        "ring_wraps_a_page_late",
        COMMON,
        "kv.h",
        "++page * page_size >= seq->kv_size",
        "++page * page_size > seq->kv_size",
    ),
    Fault(
        "row_offset_in_32_bits",
        COMMON,
        "kv.h",
        "first + offset;",
        "first + (int32_t)offset;",
    ),
    # Dense masks and the block iterator
    Fault(
        "mask_hole_between_words_missed",
        COMMON,
        "mask_summary.c",
        "s->keys.hi < keys.lo",
        "s->keys.hi + 1 < keys.lo",
    ),
    Fault(
        "mask_uniform_ignores_last_key",
        COMMON,
        "mask_bits.c",
        "(count - 1) * size",
        "ba_max(count - 2, 0) * size",
    ),
    Fault(
        "mask_small_bias_is_neutral",
        COMMON,
        "mask_bits.c",
        "(x[n] & 0x7fff) == 0",
        "(x[n] & 0x7000) == 0",
    ),
    Fault(
        "mask_summary_of_another_sequence",
        COMMON,
        "mask_summary.c",
        "seq->index * p->queries.size) + i",
        "seq->index) + i",
    ),
    Fault(
        "hidden_value_is_read",
        COMMON,
        "block_iterator.c",
        "b->v[key] = b->v[first];",
        "ba_kv_rows(&t->p->cache, &t->p->v, t->seq, b->start + key, 1, b->v + key);",
    ),
    Fault(
        "trimmed_block_loses_last_key",
        COMMON,
        "block_iterator.c",
        "b->end = last + 1;",
        "b->end = last + (last == first);",
    ),
    Fault(
        "gap_below_ranges_missed",
        COMMON,
        "block_iterator.c",
        " || keys.hi < it->any.lo",
        "",
    ),
    Fault(
        "planner_takes_last_row_of_mask",
        COMMON,
        "plan.c",
        "span = ba_range_union(span, row.keys);",
        "span = row.keys;",
    ),
    # The backward kernels
    Fault(
        "backward_stale_panel",
        AVX2,
        "backward_template.h",
        "with_isa(clear_panels)(s, strip, keys.begin, all.begin);",
        "with_isa(clear_panels)(s, strip, keys.begin + 1, all.begin);",
    ),
    Fault(
        "backward_delta_not_rescaled",
        AVX2,
        "backward_template.h",
        "vec_fma(vec_load(deltas + c.row), rescale, delta)",
        "vec_add(vec_load(deltas + c.row), delta)",
    ),
    Fault(
        "backward_scratch_ignores_values",
        AVX2,
        "backward_template.h",
        "TILE_ROWS, dim, v_dim);",
        "TILE_ROWS, dim, dim);",
    ),
    Fault(
        "bf16_d_q_lacks_last_key_of_block",
        AMX,
        "backward_template.h",
        "(s.k_transposed, &step->k, keys,",
        "(s.k_transposed, &step->k, (index_range){keys.begin, min_int(keys.end, 127)},",
    ),
    Fault(
        "bf16_d_k_lacks_last_row_of_tile",
        AVX512_BF16,
        "backward_template.h",
        "(s.q, q, rows,",
        "(s.q, q, (index_range){0, min_int(rows.end, TILE_ROWS - 1)},",
    ),
    # The order of the backward pass
    Fault(
        "tile_overtakes_in_block",
        COMMON,
        "backward_task.c",
        "{b->start, b->start + r->rows.block_keys}",
        "{b->start, b->start}",
    ),
    Fault(
        "progress_ignores_earlier_tiles",
        COMMON,
        "backward_task.c",
        "published = ba_min(done, reached);",
        "published = done;",
    ),
    Fault(
        "mask_without_key_axis_unordered",
        COMMON,
        "backward_task.c",
        "!g->d_mask.stride[3] ? BA_FINISHED : span.hi",
        "!g->d_mask.stride[3] ? span.hi : span.hi",
    ),
    Fault(
        "last_tile_stores_early",
        COMMON,
        "backward_task.c",
        "sync_with_chain(r, BA_FINISHED - 1, BA_FINISHED);",
        "sync_with_chain(r, BA_FINISHED - 1, 0);",
    ),
    Fault(
        "accumulators_reused_early",
        COMMON,
        "backward.c",
        "wait_for(borrower);",
        "(void)borrower;",
    ),
    Fault(
        "chains_share_mask_unordered",
        COMMON,
        "backward.c",
        "if (!tile) wait_for(chain->before);",
        "",
    ),
    # Lists of key blocks
    Fault(
        "repeats_in_a_list_count",
        COMMON,
        "selection.c",
        "!s.count || rising[n] != room[s.count - 1]",
        "true",
    ),
    Fault(
        "last_digit_of_a_list_unsorted",
        COMMON,
        "selection.c",
        "(limit - 1) >> shift;",
        "(limit - 1) >> shift > 7;",
    ),
    Fault(
        "last_partial_block_dropped",
        COMMON,
        "selection.c",
        "ba_ceil_div(seq->kv_len, k->block_keys)",
        "seq->kv_len / k->block_keys",
    ),
    Fault(
        "gathered_mask_ignores_origin",
        COMMON,
        "block_iterator.c",
        "(b->positions[key] - t->seq->kv_origin)",
        "(b->positions[key] - t->seq->kv_start)",
    ),
    Fault(
        "dropout_by_index",
        AVX2,
        "dropout_mask.c",
        "if (step->key_positions) at.start",
        "if (!step) at.start",
    ),
    # Rows that are not finite, missing keys, and the planner's estimates
    Fault(
        "spoiled_row_not_redone",
        COMMON,
        "task.c",
        "r->w->spoiled[n] = r->out.at[n] &&",
        "r->w->spoiled[n] = n && r->out.at[n] &&",
    ),
    Fault(
        "spoiled_row_reaches_hidden_keys",
        COMMON,
        "backward_task.c",
        "key < b->end && ba_is_visible(b, key)",
        "key < b->end",
    ),
    Fault(
        "heads_that_disagree_are_regular",
        COMMON,
        "mask_summary.c",
        "segments_outside(seq, next.keys, keys)",
        "0",
    ),
    Fault(
        "missing_key_past_the_window",
        COMMON,
        "cache.c",
        "keys = ba_range_union(keys, ba_intersect(own, rest));",
        "(void)rest;",
    ),
    Fault(
        "cost_ignores_the_rows",
        COMMON,
        "plan.c",
        "(double)(rows + LOAD_ROWS)",
        "(double)(1 + LOAD_ROWS)",
    ),
    Fault(
        "cost_ignores_the_window",
        COMMON,
        "plan.c",
        "keys = ba_min(keys, plan->most_keys + 1);",
        "keys = plan->seq.kv_len;",
    ),
]
