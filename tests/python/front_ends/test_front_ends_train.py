"""Gradients through the flash-attn, AITER and gpt-oss calls."""

import pytest
import torch

from bandattn.compat import aiter, flash_attn, gpt_oss
from torch_definition import assert_same_gradients, gradients, plain

STARTS = torch.tensor([0, 7, 20], dtype=torch.int32)


def normal(**shapes):
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def each_sequence(q, k, v, bias=None, **options):
    outs = [
        plain(
            q[None, a:b],
            k[None, a:b],
            v[None, a:b],
            mask=None if bias is None else bias[a:b, : b - a],
            **options,
        )[0][0]
        for a, b in ((0, 7), (7, 20))
    ]
    return torch.cat(outs)


def test_flash_attn_with_its_lse():
    options = {"softcap": 2.0, "alibi_slopes": torch.rand(4)}
    assert_same_gradients(
        lambda q, kv: flash_attn.flash_attn_kvpacked_func(
            q, kv, window_size=(4, 1), return_attn_probs=True, **options
        )[:2],
        lambda q, kv: plain(q, *kv.unbind(2), left=4, right=1, align="bottom_right", **options),
        normal(q=(2, 9, 4, 8), kv=(2, 15, 2, 2, 8)),
    )


def test_flash_attn_through_the_padding_helpers():
    real = torch.arange(13) < torch.tensor([[7], [13]])

    def ours(qkv):
        rows, indices, starts, longest, _ = flash_attn.unpad_input(qkv, real)
        out = flash_attn.flash_attn_varlen_qkvpacked_func(rows, starts, longest, causal=True)
        kept, residual = flash_attn.index_first_axis_residual(qkv.flatten(0, 1), indices)
        assert torch.equal(kept, rows)
        assert torch.equal(residual, qkv.flatten(0, 1))
        return flash_attn.pad_input(out, indices, 2, 13)

    assert_same_gradients(
        ours,
        lambda qkv: plain(*qkv.unbind(2), causal=True, q_len=[7, 13])[0],
        normal(qkv=(2, 13, 3, 2, 8)),
    )


@pytest.mark.parametrize("front_end", [flash_attn, aiter])
def test_dropout(front_end):
    x, v = torch.ones(400, 1, 1, 1), torch.ones(400, 1, 1, 1, requires_grad=True)
    out = front_end.flash_attn_func(x, x, v, 0.5)
    assert set(out.flatten().tolist()) == {0, 2}
    assert torch.equal(torch.autograd.grad(out.sum(), v)[0], out)


def test_aiter_with_a_bias_and_sinks():
    assert_same_gradients(
        lambda q, k, v, bias, sinks: aiter.flash_attn_func(
            q, k, v, causal=True, window_size=(3, 0, 2), bias=bias, sink_ptr=sinks
        ),
        lambda q, k, v, bias, sinks: plain(
            q, k, v, window=4, sink_tokens=2, mask=bias, sinks=sinks
        )[0],
        normal(q=(2, 12, 4, 8), k=(2, 12, 2, 8), v=(2, 12, 2, 8), bias=(12, 12), sinks=4),
    )


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("bias", [{}, {"bias": (20, 13)}])
def test_aiter_varlen(bias, given):
    def ours(q, k, v, sinks, bias=None):
        out = torch.empty(q.shape) if given else None
        return aiter.flash_attn_varlen_func(
            q, k, v, STARTS, STARTS, 13, 13, causal=True, bias=bias, sink_ptr=sinks, out=out
        )

    assert_same_gradients(
        ours,
        lambda **tensors: each_sequence(**tensors, causal=True),
        normal(q=(20, 4, 8), k=(20, 2, 8), v=(20, 2, 8), sinks=4, **bias),
    )


def test_gpt_oss():
    def definition(q, k, v, sinks):
        return plain(q.flatten(2, 3), k, v, sinks=sinks, scale=0.125, window=6, q_offset=5)[
            0
        ].flatten(2)

    tensors = normal(q=(2, 9, 2, 3, 16), k=(2, 14, 2, 16), v=(2, 14, 2, 16), sinks=6)
    ours = gradients(
        lambda **x: gpt_oss.attention(**x, bandwidth=6, start_q=torch.tensor([5])), tensors
    )
    for name, wanted in gradients(definition, tensors, torch.float64).items():
        assert (ours[name] - wanted).abs().max() < 2**-7 * wanted.abs().max()  # the output is bf16
