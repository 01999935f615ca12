"""The flash-attn 4 front end against the definition."""

import pytest
import torch

from bandattn.compat.flash_attn.cute import interface as fa4
from definition import assert_defined
from test_flash_attn import ints
from test_flash_attn_3 import with_qv
from torch_definition import assert_same_gradients, plain


@pytest.fixture
def dense():
    return torch.randn(2, 5, 4, 16), torch.randn(2, 12, 2, 16), torch.randn(2, 12, 2, 8)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"softmax_scale": 0.3, "softcap": 1.5}, {"scale": 0.3, "softcap": 1.5}),
        ({"softcap": -1.5}, {"softcap": -1.5}),
        ({"window_size": (3, None)}, {"left": 3}),
        ({"window_size": (None, 1)}, {"right": 1}),
        ({"window_size": (0, 0)}, {"window": 1}),
        ({"window_size": (3, -1), "causal": True}, {"window": 4}),
        ({"window_size": (-1, -1), "causal": True}, {"causal": True}),
        ({"window_size": (-1, -1), "aux_tensors": []}, {}),
        ({"window_size": (-1, 0)}, {"causal": True}),
        ({"window_size": (-1, 5)}, {"right": 5}),
        ({"window_size": (2, -3)}, {"left": 2}),
        ({"window_size": (None, -1)}, {}),
        (
            {"gather_bwd_recompute_p": True, "config": object(), "scales": fa4.TensorwiseScales()},
            {},
        ),
    ],
)
def test_dense(dense, theirs, ours):
    out, lse = fa4.flash_attn_func(*dense, **theirs)
    assert_defined(out, *dense, lse=lse, **ours)


@pytest.mark.parametrize("queries", ["dense", "packed"])
@pytest.mark.parametrize("keys", ["dense", "packed", "paged"])
@pytest.mark.parametrize("used", [(None, None), (ints(5, 2), ints(7, 1))])
def test_varlen(dense, queries, keys, used):
    q, k, v = dense
    form = {"seqused_q": used[0], "seqused_k": used[1]}
    if queries == "packed":
        q, form["cu_seqlens_q"] = q.flatten(0, 1), ints(0, 5, 10)
    if keys == "packed":
        k, v, form["cu_seqlens_k"] = k.flatten(0, 1), v.flatten(0, 1), ints(0, 12, 24)
    if keys == "paged":
        k, v = (x.view(6, 4, 2, -1).flip(0) for x in (k, v))
        form["page_table"] = ints([5, 4, 3], [2, 1, 0])
    out, lse = fa4.flash_attn_varlen_func(q, k, v, causal=True, return_lse=True, **form)
    if queries == "packed":
        out, lse = out.view(2, 5, 4, 8), lse.view(4, 2, 5).transpose(0, 1)
    assert_defined(out, *dense, lse=lse, causal=True, q_len=used[0], kv_len=used[1])


def test_the_sink_trains_and_is_the_lse_of_an_empty_row():
    shapes = {"q": (2, 7, 4, 8), "k": (2, 5, 2, 8), "v": (2, 5, 2, 8), "sinks": 4}
    assert_same_gradients(
        lambda sinks, **x: fa4.flash_attn_func(**x, causal=True, learnable_sink=sinks),
        lambda **x: plain(**x, causal=True, align="bottom_right"),
        {name: torch.randn(shape) for name, shape in shapes.items()},
    )
    q, k, sinks = torch.randn(1, 2, 2, 8), torch.randn(1, 1, 2, 8), torch.tensor([1.0, -2.0])
    _, lse = fa4.flash_attn_func(q, k, k, causal=True, learnable_sink=sinks.bfloat16())
    assert torch.equal(lse[0, :, 0], sinks)


def test_the_mla_forms_give_the_lse_with_its_heads_last(dense):
    qv, v, latent = torch.randn(2, 5, 4, 8), dense[2], torch.randn(2, 12, 1, 512)
    out, lse = fa4.flash_attn_func(*dense, qv, return_lse=True)
    torch.testing.assert_close((out, lse.mT), with_qv(*dense, qv))
    out, lse = fa4.flash_attn_func(None, None, v, qv, return_lse=True)
    assert_defined(out, qv, v, v, lse=lse.mT)
    q = torch.randn(2, 5, 4, 512)
    out, lse = fa4.flash_attn_func(q, latent, latent, return_lse=True)
    assert_defined(out, q, latent, latent, lse=lse.mT)
    with pytest.raises(ValueError, match="would ignore q"):
        fa4.flash_attn_func(q, latent, latent, q)


def test_gather_kv_indices_count_within_their_sequence(dense):
    q, k, v = dense
    indices = torch.rand(2, 5, 16).argsort()[..., :8].int() - 2
    keeps = (indices[:, None, :, None] == torch.arange(12)[:, None]).any(-1)
    out, _ = fa4.flash_attn_func(q, k, v, gather_kv_indices=indices, causal=True)
    assert_defined(out, q, k, v, mask=keeps, causal=True)
    packed, _ = fa4.flash_attn_varlen_func(
        *(x.flatten(0, 1) for x in dense),
        cu_seqlens_q=ints(0, 5, 10),
        cu_seqlens_k=ints(0, 12, 24),
        gather_kv_indices=indices.flatten(0, 1),
        causal=True,
    )
    assert torch.equal(packed, out.flatten(0, 1))


@pytest.mark.parametrize("function", [fa4.flash_attn_func, fa4.flash_attn_varlen_func])
@pytest.mark.parametrize(
    "change",
    [
        {"gather_kv_indices": torch.zeros(2, 4, 3, dtype=torch.int32)},
        {"score_mod": abs},
        {"score_mod_bwd": abs},
        {"mask_mod": abs},
        {"block_sparse_tensors": ()},
        {"aux_tensors": [torch.zeros(2)]},
        {"aux_scalars": (0,)},
        {"scales": fa4.BlockScales(None, None)},
    ],
)
def test_unsupported_arguments_are_refused(dense, function, change):
    with pytest.raises(ValueError, match=f"^{next(iter(change))} is"):
        function(*dense, **change)


def test_what_only_one_function_takes_is_refused(dense):
    with pytest.raises(ValueError, match="block_sparse_tensors_bwd"):
        fa4.flash_attn_func(*dense, block_sparse_tensors_bwd=())
    with pytest.raises(ValueError, match="cu_seqlens_k and page_table"):
        fa4.flash_attn_varlen_func(*dense, cu_seqlens_k=ints(0, 1, 2), page_table=ints([0], [1]))
    with pytest.raises(ValueError, match="seqused"):
        fa4.flash_attn_combine(dense[0], dense[0][..., 0], seqused=ints(1))


def test_combine_of_packed_tokens():
    outs, lses = torch.randn(3, 5, 4, 8), torch.randn(3, 5, 4)
    wanted = (lses.softmax(0)[..., None] * outs).sum(0), lses.logsumexp(0)
    torch.testing.assert_close(fa4.flash_attn_combine(outs, lses), wanted)
    assert fa4.flash_attn_combine(outs, lses, return_lse=False)[1] is None


def test_fp8_with_tensorwise_scales(dense):
    codes = [x.to(torch.float8_e4m3fn) for x in dense]
    scales = fa4.TensorwiseScales(*torch.rand(3, 2, 2) + 0.5)
    q, k, v = (
        x.float() * scale.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
        for x, scale in zip(codes, scales, strict=True)
    )
    out = fa4.flash_attn_func(*codes, scales=scales)[0]
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(out.float(), fa4.flash_attn_func(q, k, v)[0], atol=0.04, rtol=0)
