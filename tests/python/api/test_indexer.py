"""select_keys and score_keys. tests/c/test_indexer.c has the forms, formats and threads."""

import numpy as np
import pytest
import torch

import bandattn

CAUSAL = {"causal": True, "align": "bottom_right"}


def problem(tokens=5, keys=300, kv_heads=1):
    q, k = torch.randn(2, tokens, 4, 32), torch.randn(2, keys, kv_heads, 32)
    return q, k, torch.randn(2, tokens, 4)


def plain_scores(q, k, weights):
    """Causal, as a sparse model's own code has it."""
    group = q.shape[2] // k.shape[2]
    dots = torch.einsum("bihd,bjhd->bhij", q.double(), k.double().repeat_interleave(group, 2))
    scores = (dots.relu() * weights.mT[..., None]).unflatten(1, (-1, group)).sum(2)
    return scores + torch.full(scores.shape[2:], -torch.inf).triu(k.shape[1] - q.shape[1] + 1)


@pytest.mark.parametrize("kv_heads", [1, 2])
@pytest.mark.parametrize("reference", [False, True])
def test_against_matmul_relu_and_topk(kv_heads, reference):
    inputs = problem(kv_heads=kv_heads)
    wanted, before = plain_scores(*inputs), bandattn.call_count("indexer")
    scores = bandattn.score_keys(*inputs, reference=reference, **CAUSAL)
    assert scores.dtype == (torch.float64 if reference else torch.float32)
    torch.testing.assert_close(scores.double(), wanted, rtol=0, atol=1e-12 if reference else 2e-5)
    best = scores.sort(descending=True, stable=True).indices[..., :40].sort().values
    lists = bandattn.select_keys(*inputs, top=40, reference=reference, **CAUSAL)
    assert lists.dtype == torch.int32
    assert torch.equal(lists, best.int())
    assert bandattn.call_count("indexer") - before == 2 * (not reference)


def test_the_lists_are_ready_for_attention():
    q, k, weights = problem(tokens=20, keys=20)
    lists = bandattn.select_keys(q, k, weights, top=6, causal=True)
    assert lists[0, 0, 2].tolist() == [0, 1, 2, -1, -1, -1]
    chosen = (lists[..., None] == torch.arange(20)).any(3)
    sparse = bandattn.attention(q, k, k, key_blocks=lists, block_size=(1, 1))
    torch.testing.assert_close(sparse, bandattn.attention(q, k, k, mask=chosen))


def test_packed_numpy_queries_over_quantised_pages():
    q, k, weights = (x.numpy() for x in problem(keys=64))
    pages, table = np.zeros((8, 16, 1, 34), np.uint8), [[5, 1, 7, 2], [0, 3, 4, 6]]
    bandattn.append(pages, None, k, None, at=0, block_table=table, k_format="q8_0")
    stored = bandattn.dequantize(pages, format="q8_0")[table].reshape(k.shape)
    options = {"kv_len": [64, 50], **CAUSAL}
    paged = {"cu_seqlens_q": [0, 5, 10], "block_table": table, "k_format": "q8_0", **options}
    packed = q.reshape(10, 4, 32), pages, weights.reshape(10, 4)
    wanted = bandattn.select_keys(q, stored, weights, top=9, **options)
    assert np.array_equal(bandattn.select_keys(*packed, top=9, **paged), wanted.reshape(1, 10, 9))
    wanted = bandattn.score_keys(q, stored, weights, **options)
    assert np.array_equal(bandattn.score_keys(*packed, **paged), wanted.reshape(1, 10, 64))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"causal": True}, ValueError, "does not guess"),
        ({"top": 0}, ValueError, "top is 0"),
        ({"top": 2.5}, TypeError, "top is 2.5"),
        ({"scale": 0.1}, TypeError, "unexpected keyword argument 'scale'"),
        ({"key_blocks": [[[[0]]]]}, TypeError, "unexpected keyword argument 'key_blocks'"),
        ({"k": torch.zeros(2, 300, 32)}, ValueError, "k has rank 3"),
        ({"weights": torch.ones(2, 5, 4, requires_grad=True)}, ValueError, "requires a gradient"),
        ({"q": torch.empty(2, 5, 4, 32, device="meta")}, ValueError, "only on the CPU"),
    ],
)
def test_refusals(change, error, words):
    arguments = dict(zip(("q", "k", "weights"), problem(), strict=True)) | {"top": 3} | change
    with pytest.raises(error, match=words):
        bandattn.select_keys(**arguments)


def test_an_impossible_length_is_refused_before_the_scores_are_allocated():
    with pytest.raises(ValueError, match="kv_len is 35184372088832"):
        bandattn.score_keys(*problem(), ring=True, kv_len=2**45)
