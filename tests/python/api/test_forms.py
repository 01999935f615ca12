"""Packed, paged and ring forms, cache writes and merging, through the Python names."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import bandattn
from definition import define, ramp

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def test_a_packed_batch_with_window_and_sinks():
    q, k, v = normal(32, 4, 8), normal(50, 2, 8), normal(50, 2, 5)
    q_starts, k_starts = [0, 20, 20, 21, 30], [0, 20, 24, 41, 50]
    options = {"window": 6, "sinks": normal(4), "align": "bottom_right"}
    packed = {"cu_seqlens_q": q_starts, "cu_seqlens_k": k_starts, **options}
    out, lse = bandattn.attention(q, k, v, return_lse=True, **packed)
    weights = bandattn.weights(q, k, **packed)
    assert weights.shape == (4, 32, 20)
    for b in range(4):
        rows, keys = slice(*q_starts[b : b + 2]), slice(*k_starts[b : b + 2])
        wanted = define(q[None, rows], k[None, keys], v[None, keys], **options)
        assert_allclose(out[None, rows], wanted[0], atol=2e-6)
        assert_allclose(lse[None, :, rows], wanted[1], atol=2e-6)
        assert_allclose(weights[None, :, rows, : keys.stop - keys.start], wanted[2], atol=1e-7)
    assert not out[30:].any()


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_pages(wrap):
    q, k, v = map(wrap, ramp(1, 130))
    k_pool, v_pool = wrap(np.full((2, 3, 48, 1, 64), np.nan, np.float16))
    bandattn.append(k_pool, v_pool, k, v, at=0, block_table=[[2, 0, 1]])
    paged = {"block_table": [[2, 0, 1]], "kv_len": 130}
    assert bandattn.attention(q, k_pool, v_pool, **paged)[0, 0, 0, 0] == 65.5
    assert bandattn.weights(q, k_pool, **paged).shape == (1, 1, 1, 130)


def test_a_ring_far_from_position_0():
    q, k, v = ramp(1, 8)
    k_ring, v_ring = np.full((2, 1, 8, 1, 64), np.nan, np.float32)
    bandattn.append(k_ring, v_ring, k, v, at=1_000_003, ring=True)
    ring = {"ring": True, "kv_len": 1_000_011, "align": "bottom_right"}
    for function in (bandattn.attention, bandattn.reference):
        assert_allclose(function(q, k_ring, v_ring, window=3, **ring), 7)
    with pytest.raises(ValueError, match="the ring is too small"):
        bandattn.attention(q, k_ring, v_ring, window=9, **ring)


def test_a_tree_mask_over_pages():
    q, k, v = normal(1, 5, 4, 16), normal(1, 45, 1, 16), normal(1, 45, 1, 16)
    mask = np.ones((5, 45), bool)
    mask[:, 40:] = np.eye(5, dtype=bool) | np.eye(5, k=-2, dtype=bool)
    pools = np.full((2, 3, 16, 1, 16), np.nan, np.float32)
    bandattn.append(*pools, k, v, at=0, block_table=[[1, 2, 0]])
    out = bandattn.attention(q, *pools, block_table=[[1, 2, 0, -1]], kv_len=45, mask=mask)
    assert_array_equal(out, bandattn.attention(q, k, v, mask=mask))


def test_a_write_that_does_not_fit_leaves_the_cache():
    cache = np.zeros((2, 4, 1, 8), np.float32)
    with pytest.raises(ValueError, match=r"at\[1\] is 3: it must be 0 to 2"):
        bandattn.append(cache, None, normal(2, 2, 1, 8), None, at=[0, 3])
    with pytest.raises(TypeError, match="v_cache is a NoneType"):
        bandattn.append(cache, None, normal(2, 2, 1, 8), normal(2, 2, 1, 8), at=0)
    assert not cache.any()


@pytest.mark.parametrize(
    ("interleaved", "wanted"), [(False, [-3, -4, 1, 2, 5]), (True, [-2, 1, -4, 3, 5])]
)
def test_rotary_by_a_quarter_turn_on_part_of_a_head(interleaved, wanted):
    x = torch.arange(1.0, 6).expand(2, 1, 5)
    cos, sin = torch.tensor([[[1.0, 1], [0, 0]], [[0, 0], [1, 1]]])
    out = bandattn.rotary(x, cos, sin, at=[0, 1], cu_seqlens=[0, 1, 2], interleaved=interleaved)
    assert out[:, 0].tolist() == [[1, 2, 3, 4, 5], wanted]


def test_merge():
    q, k, v = map(torch.from_numpy, ramp(1, 8))
    parts = [
        bandattn.attention(q, k[:, s], v[:, s], return_lse=True) for s in (slice(2), slice(2, 8))
    ]
    outs, lses = zip(*parts, strict=True)
    for sinks, wanted, keys in ((None, 4.5, 8), ([np.log(8)], 2.25, 16)):
        out, lse = bandattn.merge(torch.stack(outs), lses, sinks)
        assert_allclose(out, wanted, 1e-6)
        assert_allclose(lse, np.log(keys), 1e-6)
    with pytest.raises(ValueError, match="outs has 2 parts and lses has 1"):
        bandattn.merge(outs, lses[:1])
    with pytest.raises(ValueError, match=r"outs\[1\] has shape"):
        bandattn.merge([outs[0], outs[1][..., :4]], lses)
