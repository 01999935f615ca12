"""Kernels that were written without sight of the doctor's sweep.

`WITNESSES` has a call that shows each fault, and `CONTROLS` a call nearby that does not. Each gives
(found, wanted): the output, or the gradients flattened and joined.
"""

from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

import bandattn
from bandattn.compat import flash_attn, gpt_oss
from planted import band

from . import Specimen
from . import blind_faults as faults
from . import blind_right as right

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
BROKEN, WITNESSES, CONTROLS = {}, {}, {}
RIGHT = {
    "polynomial_exp2": Specimen(right.PolynomialExp2().dense, dtype="f16"),
    "reversed_tiles": Specimen(right.ReversedTiles().varlen, dtype="f32"),
    "bf16_probabilities": Specimen(right.RoundedOperands().dense, dtype="bf16"),
    "f16_partials_of_many_splits": Specimen(right.HalfPartials().kvcache, dtype="f16"),
    "atomic_bf16_dq": Specimen(right.AtomicDq().dense, dtype="bf16"),
    "deferred_maximum": Specimen(right.DeferredMaximum().dense, dtype="f32"),
}


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def head_major(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def inputs(dtype, b=1, sq=8, sk=40, h=2, hk=2, d=32, edit=None, **options):
    """Seeded (B, S, H, D) tensors, after `edit`, and the options that are left for the call."""
    generator = torch.Generator().manual_seed(0)
    shapes = (b, sq, h, d), (b, sk, hk, d), (b, sk, hk, d)
    tensors = [torch.randn(shape, generator=generator) for shape in shapes]
    return [x.to(dtype) for x in (edit(*tensors) if edit else tensors)], options


def dense(function, q, k, v, before=None, **options):
    """`before` holds the options of an earlier call on the same tensors."""
    function = function or flash_attn.flash_attn_func
    if before:
        function(q[:, :0], k, v)
        function(q, k, v, **before)
    return function(q, k, v, **options)


def paged(function, q, k, v, length, page=16):
    """The pages lie in reverse order."""
    k, v = (x[0].unflatten(0, (-1, page)).flip(0) for x in (k, v))
    table = torch.arange(len(k), dtype=torch.int32).flip(0)[None]
    function = function or flash_attn.flash_attn_with_kvcache
    return function(q, k, v, cache_seqlens=ints([length]), block_table=table)


def packed(function, q, k, v, rows, keys, **options):
    starts = ints(rows), ints(keys)
    longest = (int(x.diff().max()) for x in starts)
    function = function or flash_attn.flash_attn_varlen_func
    return function(q[0], k[0], v[0], *starts, *longest, **options)


def sdpa(function, q, k, v, **options):
    function = function or scaled_dot_product_attention
    return function(*(x.transpose(1, 2) for x in (q, k, v)), **options)


def oss(function, q, k, v, window=None):
    sinks, start = q.new_full(q.shape[2:3], 6), k.shape[1] - q.shape[1]
    q = q.unflatten(2, (k.shape[2], -1))
    return (function or gpt_oss.attention)(q, k, v, sinks, 0.125, window, start)


def native(function, q, k, v, **options):
    return (function or bandattn.attention)(q, k, v, **options)


def both(caller, specimen, d_out=None, **case):
    """Runs the specimen, and then a correct kernel. `d_out` lays out dO, and asks for gradients."""

    def run(function):
        tensors, options = inputs(DTYPES[specimen.dtype], **case)
        out = caller(function, *(x.requires_grad_(bool(d_out)) for x in tensors), **options)
        if not d_out:
            return out
        gradient = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
        gradients = torch.autograd.grad(out, tensors, d_out(gradient.to(out.dtype)))
        return torch.cat([x.flatten() for x in gradients])

    return run(specimen.function), run(None)


def add(name, function, dtype, caller, case, **control):
    """`case` shows the fault, and no longer does once `control` has changed it."""
    convention = {sdpa: "sdpa", oss: "gpt-oss", native: "bandattn"}.get(caller, "flash-attn")
    BROKEN[name] = specimen = Specimen(function, convention, dtype)
    WITNESSES[name] = partial(both, caller, specimen, **case)
    CONTROLS[name] = partial(both, caller, specimen, **{**case, **control})


def level(score):
    """An edit that adds this much to every unscaled score, through channel 0."""

    def edit(q, k, v):
        q[..., 0], k[..., 0] = abs(score) ** 0.5, score / abs(score) ** 0.5
        return q, k, v

    return edit


def unused_nan(q, k, v):
    v[:, 19:] = torch.nan
    return q, k, v


GRADIENTS = {"d_out": torch.clone}
SLOPES = torch.tensor([[0.5, 0.25], [0.05, 0.1]])
PADDING = (torch.arange(40) < ints([[40], [9]]))[:, None, None]
ISLAND = ((torch.arange(40) >= 5) & (torch.arange(40) < 30))[None]

# fmt: off
add("accumulator_skips_small_rescales", faults.LazyRescale().dense, "f16", dense,
    {"sq": 32, "sk": 600}, sk=200)
add("softcap_tanh_overflows", faults.TanhByExp().dense, "bf16", dense,
    {"softcap": 30.0, "edit": level(10000)}, edit=None)
add("maximum_starts_at_zero", faults.MaximumFromZero().dense, "f32", dense,
    {"edit": level(-900)}, edit=None)
add("decode_splits_lose_remainder", faults.SplitsRoundedDown().kvcache, "f16", paged,
    {"sq": 1, "sk": 2064, "length": 2055}, length=2056)
add("empty_split_has_lse_zero", faults.EmptySplitCounts().dense, "bf16", dense,
    {"sk": 1100, "window_size": (7, 0)}, sk=1000)
add("f16_accumulator_overflows", faults.HalfAccumulator().dense, "f16", dense,
    {"sk": 1000, "edit": lambda q, k, v: (q / 16, k, v + 200)}, edit=None)
add("unscaled_product_saturates", faults.HalfProduct().dense, "f16", dense,
    {"edit": level(70000)}, edit=level(1000))
add("last_channels_omitted", faults.ChannelTail().dense, "bf16", dense, {"d": 72}, d=80)
add("lse_saved_in_bf16", faults.RoundedLse().dense, "bf16", dense,
    {**GRADIENTS, "edit": level(400)}, d_out=None)
add("softcap_slope_of_capped_score", faults.CapSlopeTwice().dense, "f32", dense,
    {**GRADIENTS, "softcap": 2.0}, softcap=0.0)
add("d_out_strides_ignored", faults.DenseDOut().dense, "f16", dense,
    {"d_out": head_major}, **GRADIENTS)
add("group_sum_loses_odd_head", faults.GroupTree().dense, "bf16", dense,
    {**GRADIENTS, "h": 14}, h=16)
add("dq_partials_overwritten", faults.DqSlots().dense, "f32", dense,
    {**GRADIENTS, "sk": 2100}, sk=2048)
add("empty_rows_give_nan_gradients", faults.BackwardEmptyRows().dense, "f16", dense,
    {**GRADIENTS, "sk": 5, "causal": True}, sk=8)
add("interior_tile_test_one_row_off", faults.InteriorTiles().dense, "f32", dense,
    {"sq": 64, "sk": 126, "causal": True}, sk=128)
add("plan_keeps_last_window", faults.StalePlan().dense, "bf16", dense,
    {"before": {"window_size": (20, 0)}, "window_size": (5, 0)}, window_size=(20, 0))
add("block_table_wraps", faults.StagedTable().kvcache, "bf16", paged,
    {"sq": 1, "sk": 2400, "length": 2400}, length=2048)
add("tile_straddles_pages", faults.tile_straddles_pages, "f16", paged,
    {"sk": 96, "length": 60, "page": 24}, page=48)
add("unused_values_times_zero", faults.unused_values_times_zero, "bf16", paged,
    {"sk": 32, "length": 19, "edit": unused_nan}, edit=None)
add("empty_sequence_shifts_keys", faults.EmptySequenceShifts().varlen, "f16", packed,
    {"rows": [0, 3, 3, 8], "keys": [0, 10, 25, 40]}, rows=[0, 3, 4, 8])
add("causal_offset_from_longest", faults.offset_from_longest, "bf16", packed,
    {"rows": [0, 4, 8], "keys": [0, 10, 40], "causal": True}, keys=[0, 20, 40])
add("alibi_slopes_of_first_sequence", faults.slopes_of_first_sequence, "f32", dense,
    {"b": 2, "alibi_slopes": SLOPES}, alibi_slopes=SLOPES[1])
add("alibi_positions_in_f16", faults.alibi_positions_rounded, "f16", dense,
    {"sk": 2100, "causal": True, "alibi_slopes": SLOPES[0]}, sk=2048)
add("values_read_with_key_strides", faults.value_strides_of_keys, "f32", dense,
    {"edit": lambda q, k, v: (q, k, head_major(v))}, edit=lambda *x: map(head_major, x))
add("mask_tiled_over_heads", faults.sdpa_with(faults.mask_tiled_over_heads), "f16", sdpa,
    {"b": 2, "attn_mask": PADDING}, attn_mask=PADDING.expand(2, 2, 8, 40))
add("bias_in_wrong_base", faults.sdpa_with(faults.bias_in_wrong_base), "f32", sdpa,
    {"attn_mask": torch.arange(40.0)[None] / 8}, attn_mask=ISLAND.float().log())
add("tiles_skipped_by_corners", faults.sdpa_with(faults.tiles_skipped_by_corners), "bf16", sdpa,
    {"attn_mask": ISLAND}, attn_mask=band(8, 40, 32, -1, 0))
add("sink_in_every_split", faults.sink_in_every_split, "bf16", oss, {"sq": 1, "sk": 600}, sk=500)
add("window_loop_starts_late", faults.window_loop_starts_late, "bf16", oss,
    {"sk": 200, "window": 100}, window=128)
add("chunks_ignore_left_padding", faults.chunk_ignores_left_padding, "f32", native,
    {"sq": 40, "causal": True, "chunk": 8, "kv_start": 3}, kv_start=8)
add("sink_tokens_only_in_first_tile", faults.sink_tokens_one_tile, "f16", native,
    {"sq": 40, "window": 4, "sink_tokens": 20}, sink_tokens=4)
add("padded_rows_in_backward", faults.padded_rows_in_backward, "f32", native,
    {**GRADIENTS, "q_len": 5, "causal": True, "align": "bottom_right"}, q_len=8)
# fmt: on
