"""fp8 tensors and their descales in the flash-attn 3 and AITER front ends."""

import pytest
import torch

import bandattn
from bandattn.compat import aiter
from bandattn.compat.flash_attn import hopper as fa3
from test_flash_attn import ints

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BAND = {"causal": True, "align": "bottom_right"}


def descales():
    """One for each of two sequences and two KV heads."""
    return {f"{name}_descale": torch.rand(2, 2) + 0.5 for name in "qkv"}


def numbers(x, descale):
    return x.double() * descale.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]


def definition(q, k, v, given, **options):
    tensors = [
        numbers(x, given.get(f"{name}_descale", torch.ones(2, 2)))
        for name, x in zip("qkv", (q, k, v), strict=True)
    ]
    return bandattn.reference(*tensors, return_lse=True, **BAND, **options)


def assert_close_in_bf16(out, wanted):
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(out.double(), wanted, atol=0.02, rtol=0.01)


def test_dense_and_varlen():
    q, (k, v) = torch.randn(2, 5, 4, 16).to(E4M3), torch.randn(2, 2, 11, 2, 16).to(E4M3)
    given = descales()
    wanted, wanted_lse = definition(q, k, v, given)
    out, lse = fa3.flash_attn_func(q, k, v, causal=True, return_attn_probs=True, **given)
    assert_close_in_bf16(out, wanted)
    torch.testing.assert_close(lse.double(), wanted_lse, atol=0.02, rtol=0)
    packed = [x.flatten(0, 1) for x in (q, k, v)]
    lengths = ints(0, 5, 10), ints(0, 11, 22), 5, 11
    varlen = fa3.flash_attn_varlen_func(*packed, *lengths, causal=True, **given)
    assert torch.equal(varlen, out.flatten(0, 1))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_sequences_that_share_pages_keep_their_own_descales(dtype):
    q, (k, v) = torch.randn(2, 1, 4, 16), torch.randn(2, 3, 4, 2, 16).to(dtype)
    table, given = ints([0, 1], [0, 2]), descales()
    del given["q_descale"]
    out = fa3.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=ints(7, 5), page_table=table, causal=True, **given
    )
    dense = [x.float()[table].flatten(1, 2) for x in (k, v)]
    wanted, _ = definition(q, *dense, given, kv_len=[7, 5])
    torch.testing.assert_close(out, wanted.float())


@pytest.mark.parametrize("new_type", [E4M3, torch.float32])
def test_new_tokens_are_stored_in_the_units_of_the_cache(new_type):
    q, caches = torch.randn(2, 2, 4, 16).to(E4M3), torch.randn(2, 2, 8, 2, 16).to(E4M3)
    new, given, wanted = torch.randn(2, 2, 2, 2, 16).to(new_type), descales(), caches.clone()
    for n, name in enumerate(["k_descale", "v_descale"]):
        wanted[n, :, 3:5] = new[n] if new_type == E4M3 else new[n] / given[name][:, None, :, None]
    out = fa3.flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=3, causal=True, **given)
    assert torch.equal(caches.float(), wanted.float())
    assert_close_in_bf16(out, definition(q, *wanted, given, kv_len=5)[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v_descale": torch.ones(3, 2)}, r"v_descale has shape \(3, 2\)"),
        ({"q_descale": torch.full((2, 2), 2.0)}, "q_descale is 2.0: .* q is not fp8"),
        ({"qv": torch.ones(2, 1, 2, 8)}, "qv is given"),
    ],
)
def test_a_refused_call_leaves_the_cache(change, message):
    x, caches = torch.ones(2, 1, 2, 8), torch.zeros(2, 2, 4, 2, 8).to(E4M3)
    with pytest.raises(ValueError, match=message):
        fa3.flash_attn_with_kvcache(x, *caches, x, x, cache_seqlens=1, **change)
    assert not caches.float().any()


def unified(q, k, v, out, **extras):
    """Two sequences of 1 and 3 queries over pages of 4, and one spare row."""
    table, lengths = ints([0, 1], [2, 3]), (ints(0, 1, 4), 3, ints(6, 8), 8)
    given = [torch.tensor(x).expand(2, 2) for x in (0.5, 1.5, 3.0)]
    aiter.unified_attention(
        q, k, v, out, *lengths, 0.25, True, (-1, -1), table, 0, *given, **extras
    )
    form = {"cu_seqlens_q": lengths[0], "kv_len": lengths[2], "block_table": table}
    tensors = q.double() * 0.5, k.double() * 1.5, v.double() * 3
    return bandattn.reference(*tensors, scale=0.25, **form, **BAND)[:4]


@pytest.mark.parametrize("q_type", [E4M3, torch.bfloat16, torch.float16])
def test_aiter_reads_an_fp8_cache(q_type):
    q, (k, v) = torch.randn(5, 4, 16).to(q_type), torch.randn(2, 4, 4, 2, 16).to(E4M3)
    out = torch.full(q.shape, 7, dtype=torch.bfloat16)
    wanted = unified(q, k, v, out)
    assert_close_in_bf16(out[:4], wanted)
    assert (out[4] == 7).all()


def test_aiter_saturates_an_fp8_output():
    q, (k, v) = torch.randn(5, 4, 16), torch.randn(2, 4, 4, 2, 16).to(E4M3)
    out = torch.full(q.shape, 7.0).to(E4M3)
    wanted = unified(q, k, v, out, output_scale=torch.tensor(0.005)) / 0.005
    assert (wanted.abs() > 500).any()
    torch.testing.assert_close(out[:4].double(), wanted.clamp(-448, 448), atol=0.01, rtol=2**-4)
    assert (out[4].float() == 7).all()
