"""The AITER front end against the definition."""

import pytest
import torch

from bandattn.compat import aiter
from definition import assert_defined

SINKS = torch.tensor([2.0, 1.0, 0.0, -1.0])
Q_STARTS, K_STARTS = torch.tensor([[0, 1, 4], [0, 8, 20]], dtype=torch.int32)
TABLE = torch.tensor([[0, 1, -1], [2, 3, 4]], dtype=torch.int32)


@pytest.fixture
def packed():
    return torch.randn(4, 4, 16), torch.randn(20, 2, 16), torch.randn(20, 2, 8)


def assert_second_sequence(out, packed, **options):
    q, k, v = packed
    assert_defined(out[None, 1:], q[None, 1:], k[None, 8:], v[None, 8:], **options)


def pools(packed):
    return [x.unflatten(0, (5, 4)) for x in packed[1:]]


def test_dense():
    q, (k, v), bias = torch.randn(2, 5, 4, 16), torch.randn(2, 2, 12, 2, 16), torch.randn(5, 12)
    out, lse, dropped = aiter.flash_attn_func(
        q, k, v, 0.0, 0.2, True, (3, 0, 2), bias, None, True, True, True, sink_ptr=SINKS
    )
    assert_defined(
        out, q, k, v, lse=lse, scale=0.2, window=4, sink_tokens=2, mask=bias, sinks=SINKS
    )
    assert dropped.numel() == 0
    out = aiter.flash_attn_func(
        q, k, v, window_size=(2, 1), cu_seqlens_q=Q_STARTS, cu_seqlens_kv=K_STARTS
    )
    assert_defined(out, q, k, v, left=2, right=1, q_len=[1, 3], kv_len=[8, 12])


def test_a_left_bound_of_w_sees_w_plus_one_keys(packed):
    out, lse = aiter.flash_attn_varlen_func(
        *packed,
        Q_STARTS,
        K_STARTS,
        3,
        12,
        causal=True,
        window_size=(4, 0, 0),
        sink_ptr=SINKS,
        return_lse=True,
    )
    assert_second_sequence(out, packed, lse=lse[None, :, 1:], window=5, sinks=SINKS)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("paged", [False, True])
def test_varlen(packed, biased, paged):
    bias, out, slopes = (
        torch.randn(4, 12) if biased else None,
        torch.empty(4, 4, 8),
        torch.rand(2, 4),
    )
    result, lse = aiter.flash_attn_varlen_func(
        packed[0],
        *(pools(packed) if paged else packed[1:]),
        Q_STARTS,
        K_STARTS,
        3,
        12,
        logits_soft_cap=2.0,
        window_size=(2, 1, 3),
        bias=bias,
        alibi_slopes=slopes,
        return_lse=True,
        block_table=TABLE if paged else None,
        out=out,
    )
    assert result is out
    band = {"left": 2, "right": 1, "sink_tokens": 3, "mask": bias[1:] if biased else None}
    assert_second_sequence(
        out, packed, lse=lse[None, :, 1:], softcap=2, alibi_slopes=slopes[1], **band
    )


def test_padding_between_sequences(packed):
    q, k, v = packed
    q_starts, k_starts = torch.tensor([[0, 1, 3], [0, 5, 15]])
    out = aiter.flash_attn_varlen_func(
        q,
        k,
        v,
        q_starts,
        k_starts,
        2,
        10,
        causal=True,
        cu_seqlens_q_padded=Q_STARTS,
        cu_seqlens_k_padded=K_STARTS,
    )
    assert_second_sequence(out, packed, causal=True, q_len=2, kv_len=10)


def unified(packed, window=(-1, -1), descales=(None, None, None), causal=True, **extras):
    out = torch.full((4, 4, 8), torch.nan)
    arguments = out, Q_STARTS, 3, K_STARTS.diff(), 12, 0.3, causal, window, TABLE, 2.0, *descales
    assert aiter.unified_attention(packed[0], *pools(packed), *arguments, **extras) is out
    return out


def test_unified_attention(packed):
    scores = {"scale": 0.3, "softcap": 2, "causal": True}
    assert_second_sequence(
        unified(packed, (3, 5), sinks=SINKS), packed, left=3, sinks=SINKS, **scores
    )
    assert_second_sequence(
        unified(packed, alibi_slopes=SINKS / 9), packed, alibi_slopes=SINKS / 9, **scores
    )
    bias = torch.randn(3, 3)
    mask = torch.cat([torch.zeros(3, 9), bias], 1)
    assert_second_sequence(unified(packed, qq_bias=bias), packed, mask=mask, **scores)
    out = unified(packed, descales=torch.tensor([2.0, 0.25, 8.0]), output_scale=torch.tensor(2.0))
    assert_second_sequence(out / 4, packed, **{**scores, "scale": 0.15})


@pytest.mark.parametrize(
    "change", [{"causal": False}, {"shuffled_kv_cache": True}, {"skip_reduce": True}]
)
def test_what_is_lacking_is_refused(packed, change):
    with pytest.raises(ValueError, match=next(iter(change))):
        unified(packed, **change)
