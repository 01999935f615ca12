"""The flash-attn 3 front end against the definition."""

import pytest
import torch

from bandattn.compat.flash_attn import hopper as fa3
from definition import assert_defined
from test_flash_attn import ints, rotated
from torch_definition import assert_same_gradients, plain

meanings = pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"causal": True, "softmax_scale": 0.3}, {"right": 0, "scale": 0.3}),
        ({"window_size": (3, 1), "softcap": 1.5}, {"left": 3, "right": 1, "softcap": 1.5}),
        ({"window_size": (-1, 0)}, {"right": 0}),
        ({"attention_chunk": 4}, {"chunk": 4}),
        (
            {"attention_chunk": 5, "window_size": (2, 3), "causal": True},
            {"chunk": 5, "window": 3},
        ),
    ],
)


def with_qv(q, k, v, qv, **options):
    """The second product enters the definition as a bias."""
    scale = (q.shape[-1] + qv.shape[-1]) ** -0.5
    heads = v.repeat_interleave(q.shape[2] // v.shape[2], 2)
    bias = scale * torch.einsum("bihd,bjhd->bhij", qv, heads)
    return plain(q, k, v, scale=scale, mask=bias, align="bottom_right", **options)


@meanings
def test_dense(theirs, ours):
    q, k, v = torch.randn(2, 5, 4, 16), torch.randn(2, 11, 2, 16), torch.randn(2, 11, 2, 8)
    out, lse = fa3.flash_attn_func(q, k, v, return_attn_probs=True, **theirs)
    assert_defined(out, q, k, v, lse=lse, **ours)
    qkv = torch.randn(2, 9, 3, 4, 16)
    assert_defined(fa3.flash_attn_qkvpacked_func(qkv, **theirs), *qkv.unbind(2), **ours)
    qkv = qkv.flatten(2, 3)
    out = fa3.flash_attn_qkvpacked_func(qkv, num_heads_q=8, **theirs)
    assert_defined(out, qkv[:, :, :8], qkv[:, :, 8:10], qkv[:, :, 10:], **ours)


@meanings
def test_varlen_with_seqused(theirs, ours):
    q, (k, v) = torch.randn(2, 5, 4, 16), torch.randn(2, 2, 11, 2, 16)
    tensors, used = (x.flatten(0, 1) for x in (q, k, v)), (ints(5, 2), ints(7, 11))
    out = fa3.flash_attn_varlen_func(
        *tensors, ints(0, 5, 10), ints(0, 11, 22), 5, 11, *used, **theirs
    )
    assert_defined(out.view(q.shape), q, k, v, q_len=used[0], kv_len=used[1], **ours)


def test_the_lse_of_an_empty_row():
    q, k = torch.randn(1, 3, 1, 8), torch.randn(1, 2, 1, 8)
    _, lse = fa3.flash_attn_func(q, k, k, None, True, return_attn_probs=True)
    assert (lse.flatten() == -torch.inf).tolist() == [True, False, False]
    out, lse = fa3.flash_attn_func(q, k[:, :0], k[:, :0], return_attn_probs=True)
    assert (lse == torch.inf).all()
    assert not out.any()


def test_qv_trains():
    shapes = {"q": (2, 5, 4, 8), "k": (2, 9, 2, 8), "v": (2, 9, 2, 16), "qv": (2, 5, 4, 16)}
    assert_same_gradients(
        lambda **x: fa3.flash_attn_func(**x, causal=True, return_attn_probs=True),
        lambda **x: with_qv(**x, causal=True),
        {name: torch.randn(shape) for name, shape in shapes.items()},
    )


@pytest.mark.parametrize("layout", ["v then k", "k then v", "apart"])
def test_qv_on_a_paged_cache(layout):
    q, qv, new = torch.randn(1, 2, 4, 8), torch.randn(1, 2, 4, 16), torch.randn(1, 2, 1, 24)
    pool = torch.randn(3, 4, 1, 24)
    k, v = {
        "v then k": (pool[..., 16:], pool[..., :16]),
        "k then v": (pool[..., :8], pool[..., 8:]),
        "apart": (pool.neg()[..., 16:], pool[..., :16]),
    }[layout]
    step = new[..., :8], new[..., 8:], qv
    out = fa3.flash_attn_with_kvcache(q, k, v, *step, cache_seqlens=5, page_table=ints([2, 0]))
    k, v = (x[[2, 0]].flatten(0, 1)[None, :7] for x in (k, v))
    assert torch.equal(torch.cat([k, v], -1)[:, 5:], new)
    torch.testing.assert_close(out, with_qv(q, k, v, qv)[0])


@meanings
@pytest.mark.parametrize("form", ["dense", "batch_idx", "paged", "paged by batch_idx"])
@pytest.mark.parametrize("positions", [None, [7, 1]])
def test_kvcache_with_packed_tokens(theirs, ours, form, positions):
    q, k, v = torch.randn(5, 4, 16), torch.randn(4, 2, 16), torch.randn(4, 2, 16)
    caches, turns = torch.randn(2, 3, 12, 2, 16), torch.polar(torch.ones(12, 4), torch.randn(12, 4))
    wanted, rows = caches.clone(), [2, 0] if "batch_idx" in form else [0, 1]
    table = torch.arange(9).view(3, 3)[: 3 if "batch_idx" in form else 2]
    out, lse, *accumulators = fa3.flash_attn_with_kvcache(
        q,
        *(caches.view(2, 9, 4, 2, 16) if "paged" in form else caches),
        k,
        v,
        rotary_cos=turns.real,
        rotary_sin=turns.imag,
        cache_seqlens=ints(5, 8),
        cache_batch_idx=ints(*rows) if "batch_idx" in form else None,
        cache_leftpad=ints(0, 2),
        page_table=table if "paged" in form else None,
        cu_seqlens_q=ints(0, 2, 5),
        cu_seqlens_k_new=ints(0, 1, 4),
        max_seqlen_q=3,
        rotary_seqlens=positions and ints(*positions),
        scheduler_metadata=fa3.get_scheduler_metadata(2, 3, 12, 4, 2, 16, ints(5, 8)),
        return_softmax_lse=True,
        **theirs,
    )
    assert [x.numel() for x in accumulators] == [0, 0]

    sequences = (slice(0, 2), slice(0, 1), 5, 0), (slice(2, 5), slice(1, 4), 8, 2)
    for b, (queries, new, at, leftpad) in enumerate(sequences):
        own, end = turns[positions[b] if positions else at :], at + len(k[new])
        wanted[0, rows[b], at:end] = rotated(k[new], own[: end - at], True)
        wanted[1, rows[b], at:end] = v[new]
        own_q = rotated(q[queries], own[: len(q[queries]) if theirs else 1], True)
        keys = wanted[:, None, rows[b], leftpad:end]
        assert_defined(out[None, queries], own_q[None], *keys, lse=lse[None, :, queries], **ours)
    torch.testing.assert_close(caches, wanted)


def test_kvcache_as_an_engine_calls_it_with_nothing_to_append():
    q, (k, v) = torch.randn(2, 2, 8), torch.randn(2, 2, 6, 2, 8)
    one = torch.ones(()).expand(2, 2)
    starts = {"cu_seqlens_q": ints(0, 1, 2), "cu_seqlens_k_new": ints(0, 4, 9)}
    out = fa3.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=ints(4, 5), k_descale=one, v_descale=one, **starts
    )
    assert_defined(out[:, None], q[:, None], k, v, kv_len=[4, 5])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q_descale": torch.full((1, 2), 2.0)}, "q_descale is 2"),
        ({"v_descale": torch.tensor([[1.0, 2.0]])}, "v_descale holds 2"),
        ({"qv": torch.ones(1, 1, 2, 4)}, "qv has shape"),
        ({"qv": torch.ones(1, 1, 2, 8).half()}, "qv is torch.float16"),
        ({"page_table": ints([0]), "cache_batch_idx": ints(1)}, "cache_batch_idx is"),
        ({"cache_seqlens": 8}, "kv_len is 9"),
        ({"q": torch.ones(1, 1, 2, 8).to(torch.float8_e4m3fnuz)}, "^q "),
    ],
)
def test_a_refused_call_leaves_the_cache(change, message):
    x, (k_cache, v_cache) = torch.ones(1, 1, 2, 8), torch.zeros(2, 1, 8, 2, 8)
    arguments = {"q": x, "k": x, "v": x, "cache_seqlens": 5, **change}
    with pytest.raises((ValueError, TypeError), match=message):
        fa3.flash_attn_with_kvcache(k_cache=k_cache, v_cache=v_cache, **arguments)
    assert not (k_cache + v_cache).any()


@pytest.mark.parametrize("heads", [None, 3, 8])
def test_heads_that_do_not_split_are_refused(heads):
    with pytest.raises(ValueError, match=f"num_heads_q is {heads}"):
        fa3.flash_attn_qkvpacked_func(torch.ones(1, 2, 8, 4), num_heads_q=heads)


def test_combine():
    q, (k, v) = torch.randn(2, 3, 4, 8), torch.randn(2, 2, 10, 2, 8)
    parts = [plain(q, k[:, keys], v[:, keys]) for keys in (slice(4), slice(0), slice(4, 10))]
    outs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
    out, lse = fa3.flash_attn_combine(outs, lses.mT)
    assert_defined(out, q, k, v, lse=lse.mT)
    given = torch.empty_like(out, dtype=torch.half)
    assert fa3.flash_attn_combine(outs, lses.mT, given, torch.half)[0] is given
    assert torch.equal(given, out.half())
    assert torch.equal(fa3.flash_attn_combine(outs, lses.mT, out_dtype=torch.half)[0], given)
    with pytest.raises(ValueError, match="lse_partial"):
        fa3.flash_attn_combine(outs, lses)
