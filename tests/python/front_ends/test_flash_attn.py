"""The flash-attn front end against the definition."""

import importlib

import pytest
import torch

from bandattn.compat import flash_attn as fa
from definition import assert_defined

SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.0])
MEANINGS = [
    ({}, {}),
    ({"causal": True, "softmax_scale": 0.3}, {"right": 0, "scale": 0.3}),
    ({"window_size": (3, 2), "softcap": 1.5}, {"left": 3, "right": 2, "softcap": 1.5}),
    ({"window_size": (3, 2), "causal": True}, {"window": 4}),
    ({"window_size": (-1, 0), "alibi_slopes": SLOPES}, {"causal": True, "alibi_slopes": SLOPES}),
]
meanings = pytest.mark.parametrize(("theirs", "ours"), MEANINGS)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@meanings
def test_dense(theirs, ours):
    qkv = torch.randn(2, 9, 3, 4, 16)
    q, k, v = qkv.unbind(2)
    assert_defined(fa.flash_attn_qkvpacked_func(qkv, **theirs), q, k, v, **ours)
    assert_defined(
        fa.flash_attn_kvpacked_func(q[:, :3], qkv[:, :, 1:], **theirs), q[:, :3], k, v, **ours
    )
    k, v = k[:, :, :2], v[:, :, :2]
    out, lse, dropped = fa.flash_attn_func(q[:, :1], k, v, return_attn_probs=True, **theirs)
    assert_defined(out, q[:, :1], k, v, lse=lse, **ours)
    assert dropped.numel() == 0


@meanings
def test_varlen(theirs, ours):
    qkv, starts, q_starts = torch.randn(12, 3, 4, 16), ints(0, 8, 12), ints(0, 1, 4)
    q, k, v = qkv.unbind(1)
    own = fa.flash_attn_varlen_qkvpacked_func(qkv, starts, 8, **theirs)
    assert_defined(own[None, 8:], q[None, 8:], k[None, 8:], v[None, 8:], **ours)
    lengths = q_starts, starts, 3, 8
    out = fa.flash_attn_varlen_func(q[:4], k, v, *lengths, **theirs)
    assert_defined(out[None, 1:], q[None, 1:4], k[None, 8:], v[None, 8:], **ours)
    assert torch.equal(
        out, fa.flash_attn_varlen_kvpacked_func(q[:4], qkv[:, 1:], *lengths, **theirs)
    )
    pools, table = (x.unflatten(0, (3, 4)) for x in (k, v)), ints([0, 1], [2, -1])
    assert torch.equal(
        out, fa.flash_attn_varlen_func(q[:4], *pools, *lengths, block_table=table, **theirs)
    )


def test_an_empty_row_has_an_lse_of_plus_infinity():
    q, k = torch.randn(1, 3, 1, 8), torch.randn(1, 2, 1, 8)
    out, lse, _ = fa.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    assert (lse.flatten() == torch.inf).tolist() == [True, False, False]
    assert not out[0, 0].any()


def rotated(x, turns, interleaved):
    """x is (tokens, heads, 16), and `turns` has 4 complex numbers for each token."""
    first, second = (slice(0, 8, 2), slice(1, 8, 2)) if interleaved else (slice(4), slice(4, 8))
    z = torch.complex(x[..., first], x[..., second]) * turns[:, None]
    x = x.clone()
    x[..., first], x[..., second] = z.real, z.imag
    return x


@meanings
@pytest.mark.parametrize("form", ["dense", "batch_idx", "paged"])
@pytest.mark.parametrize("interleaved", [None, False, True])
def test_kvcache(theirs, ours, form, interleaved):
    q, k, v = torch.randn(2, 3, 4, 16), torch.randn(2, 3, 2, 16), torch.randn(2, 3, 2, 16)
    caches, lengths, leftpad = torch.randn(2, 3, 12, 2, 16), ints(5, 9), ints(0, 2)
    wanted, rows, given = caches.clone(), [0, 1] if form == "dense" else [2, 0], caches
    arguments = {"cache_seqlens": lengths, "cache_leftpad": leftpad, **theirs}
    if form == "batch_idx":
        arguments["cache_batch_idx"] = ints(*rows)
    if form == "paged":
        given, arguments["block_table"] = caches.view(2, 9, 4, 2, 16), ints([6, 7, 8], [0, 1, 2])
    turns = torch.polar(torch.ones(12, 4), torch.randn(12, 4))
    if interleaved is not None:
        arguments.update(
            rotary_cos=turns.real, rotary_sin=turns.imag, rotary_interleaved=interleaved
        )
    out, lse = fa.flash_attn_with_kvcache(q, *given, k, v, return_softmax_lse=True, **arguments)

    for b, (row, at) in enumerate(zip(rows, lengths.tolist(), strict=True)):
        if interleaved is not None:
            q[b] = rotated(q[b], turns[at : at + (3 if theirs else 1)], interleaved)
            k[b] = rotated(k[b], turns[at : at + 3], interleaved)
        wanted[0, row, at : at + 3], wanted[1, row, at : at + 3] = k[b], v[b]
    torch.testing.assert_close(caches, wanted)
    assert_defined(out, q, *wanted[:, rows], lse=lse, kv_start=leftpad, kv_len=lengths + 3, **ours)


def test_kvcache_without_new_tokens():
    q, (k, v) = torch.randn(2, 1, 2, 8), torch.randn(2, 2, 6, 2, 8)
    assert_defined(fa.flash_attn_with_kvcache(q, k, v), q, k, v)
    assert_defined(fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=4), q, k, v, kv_len=4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": 8}, "kv_len is 9"),
        ({"cache_seqlens": None}, "needs all of k, v and cache_seqlens"),
        ({"block_table": ints([-1, 1])}, r"block_table\[0\]\[0\] is -1"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes has shape"),
        ({"rotary_cos": torch.ones(8, 2)}, "give both"),
        ({"cache_batch_idx": ints(0)}, "cache_batch_idx and block_table"),
    ],
)
def test_a_refused_call_leaves_the_cache(change, message):
    x, caches = torch.ones(1, 1, 2, 8), torch.zeros(2, 2, 4, 2, 8)
    arguments = {"cache_seqlens": 5, "block_table": ints([0, 1]), **change}
    with pytest.raises(ValueError, match=message):
        fa.flash_attn_with_kvcache(x, *caches, x, x, **arguments)
    assert not caches.any()


def test_padding_helpers():
    states, real = torch.arange(1.0, 9).view(2, 4, 1), ints([0, 1, 1, 0], [1, 1, 1, 0])
    rows, indices, starts, longest, used = fa.unpad_input(states, real)
    assert (rows.flatten().tolist(), starts.tolist(), longest) == ([2, 3, 5, 6, 7], [0, 2, 5], 3)
    assert (starts.dtype, used.dtype, used.tolist()) == (torch.int32, torch.int32, [2, 3])
    assert torch.equal(fa.pad_input(rows, indices, 2, 4), states * real[..., None])
    assert torch.equal(fa.index_first_axis(states.flatten(0, 1), indices), rows)

    _, _, starts, longest, used = fa.unpad_input(states, real, ints([0, 0, 0, 0], [0, 0, 0, 1]))
    assert (starts.tolist(), longest, used.tolist()) == ([0, 2, 6], 4, [2, 3])
    lengths = ints([1, 2, 0, 0], [4, 0, 0, 0])
    rows, _, starts, longest = fa.unpad_input_for_concatenated_sequences(states, lengths)
    assert (rows.flatten().tolist(), starts.tolist(), longest) == (
        [1, 2, 3, 5, 6, 7, 8],
        [0, 1, 3, 7],
        4,
    )


@pytest.mark.parametrize("module", ["flash_attn", "aiter"])
def test_a_paged_call_refuses_only_its_backward_pass(module):
    module = importlib.import_module(f"bandattn.compat.{module}")
    q, (k, v) = torch.randn(3, 2, 8, requires_grad=True), torch.randn(2, 2, 4, 1, 8)
    lengths = torch.tensor([0, 3]), torch.tensor([0, 7]), 3, 7
    table = torch.tensor([[1, 0]])
    out = module.flash_attn_varlen_func(q, k, v, *lengths, block_table=table)
    assert torch.equal(
        out, module.flash_attn_varlen_func(q.detach(), k, v, *lengths, block_table=table)
    )
    with pytest.raises(ValueError, match="no gradients through a paged or ring cache"):
        out.sum().backward()
