"""The AITER front end against the definition."""

import pytest
import torch

from bandattn.compat import aiter
from definition import assert_defined
from torch_definition import assert_same_gradients, plain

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


def with_spare_rows(packed):
    return torch.cat([packed[0], torch.randn(2, 4, 16)]), *packed[1:]


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(
    ("change", "written"),
    [
        ({}, [0, 1, 2, 3]),
        ({"min_seqlen_q": 1}, [1, 2, 3]),
        ({"min_seqlen_q": 2}, [1, 2, 3]),
        ({"min_seqlen_q": 3}, []),
        ({"cu_seqlens_q_padded": torch.tensor([0, 2, 6])}, [0, 2, 3, 4]),
        ({"cu_seqlens_q_padded": torch.tensor([0, 2, 6]), "min_seqlen_q": 1}, [2, 3, 4]),
    ],
)
def test_varlen_writes_only_the_rows_that_it_computes(packed, change, written, paged, biased):
    q, k, v = with_spare_rows(packed)
    out, bias = torch.full((6, 4, 8), 7.0), torch.randn(6, 12) if biased else None
    change = change | {"bias": bias, "block_table": TABLE if paged else None, "out": out}
    keys = pools(packed) if paged else (k, v)
    assert aiter.flash_attn_varlen_func(q, *keys, Q_STARTS, K_STARTS, 3, 12, **change) is out
    assert (out != 7).flatten(1).any(1).nonzero().flatten().tolist() == written
    if rows := written[-3:]:
        mask = bias[rows] if biased else None
        assert_defined(out[None, rows], q[None, rows], k[None, 8:], v[None, 8:], mask=mask)


def test_a_skipped_sequence_keeps_its_rows_and_their_gradient(packed):
    def ours(q, k, v, earlier):
        lengths = Q_STARTS, K_STARTS, 3, 12, 1
        return aiter.flash_attn_varlen_func(q, k, v, *lengths, out=earlier.clone())

    def definition(q, k, v, earlier):
        return torch.cat([earlier[:1], plain(q[None, 1:], k[None, 8:], v[None, 8:])[0][0]])

    tensors = dict(zip("qkv", packed, strict=True), earlier=torch.randn(4, 4, 8))
    assert_same_gradients(ours, definition, tensors)


def test_a_skipped_sequence_without_out_is_an_empty_row(packed):
    out, lse = aiter.flash_attn_varlen_func(*packed, Q_STARTS, K_STARTS, 3, 12, 1, return_lse=True)
    assert not out[0].any()
    assert (lse[:, 0] == -torch.inf).all()


def test_padded_keys_are_refused_with_pages(packed):
    with pytest.raises(ValueError, match="cu_seqlens_k_padded and block_table"):
        aiter.flash_attn_varlen_func(
            *packed, Q_STARTS, K_STARTS, 3, 12, block_table=TABLE, cu_seqlens_k_padded=K_STARTS
        )


def unified(packed, window=(-1, -1), descales=(None, None, None), causal=True, used=2, **extras):
    out = torch.full((len(packed[0]), 4, 8), 7, dtype=packed[0].dtype)
    lengths = Q_STARTS, 3, K_STARTS.diff()[:used], 12
    arguments = out, *lengths, 0.3, causal, window, TABLE, 2.0, *descales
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
    "change",
    [
        {},
        {"qq_bias": torch.arange(9.0).view(3, 3)},
        {"descales": (None, None, torch.tensor(2.0))},
        {"output_scale": torch.tensor(4.0)},
    ],
)
def test_unified_attention_leaves_the_rows_past_the_last_sequence(packed, change):
    wanted, padded = unified(packed, **change), with_spare_rows(packed)
    for used, rows in ((2, 4), (1, 1)):
        out = unified(padded, used=used, **change)
        assert torch.equal(out[:rows], wanted[:rows])
        assert (out[rows:] == 7).all()


def test_descales_expanded_as_engines_pass_them(packed):
    descales = [torch.tensor(x).expand(2, 2) for x in (2.0, 0.25, 8.0)]
    out = unified(packed, descales=descales, output_scale=torch.tensor([2.0]))
    assert_second_sequence(out / 4, packed, scale=0.15, softcap=2, causal=True)
    one = torch.ones(()).expand(1, 2)
    assert torch.equal(unified(packed, descales=(None, one, one)), unified(packed))


def test_v_descale_comes_before_the_rounding_of_out(packed):
    q, k, v = packed
    out = unified((q.half(), k, torch.full_like(v, 2.0**20)), descales=(None, 1.0, 2.0**-18))
    assert (out == 4).all()


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"causal": False}, "causal"),
        ({"shuffled_kv_cache": True}, "shuffled_kv_cache"),
        ({"skip_reduce": True}, "skip_reduce"),
        ({"q_scales": torch.ones(1)}, "q_scales"),
        ({"descales": (None, torch.tensor([[1.0, 2.0]]), None)}, "k_descale holds 2"),
        ({"output_scale": torch.zeros(())}, "output_scale"),
        ({"qq_bias": torch.zeros(2, 2)}, "qq_bias"),
    ],
)
def test_unsupported_arguments_are_refused(packed, change, name):
    with pytest.raises(ValueError, match=name):
        unified(packed, **change)
