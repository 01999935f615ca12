"""Every option reaches the library with its meaning."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import bandattn
from definition import define, ramp, visible
from problems import bands, problems


@given(problems())
def test_reference_weights_and_kernels_follow_the_definition(problem):
    q, k, v, options = problem
    out, lse, weights = define(q, k, v, **options)
    exact = bandattn.reference(q, k, v, return_lse=True, **options)
    fast = bandattn.attention(q, k, v, return_lse=True, **options)
    for got, tolerance, dtype in ((exact, 1e-12, np.float64), (fast, 1e-5, np.float32)):
        assert_allclose(got[0], out.astype(dtype), tolerance, tolerance, strict=True)
        assert_allclose(got[1], lse.astype(dtype), tolerance, tolerance, strict=True)
    assert_allclose(bandattn.weights(q, k, **options), weights, atol=1e-7)


@given(st.data(), st.integers(0, 10), st.integers(0, 40))
def test_key_ranges_follow_the_definition(data, sq, sk):
    band = data.draw(bands(2, sq, sk))
    ranges = bandattn.key_ranges(sq, sk, batch=2, **band)
    seen, *_ = visible(2, sq, sk, **band)
    for b, i in np.ndindex(2, sq):
        assert ranges.positions(i, b) == list(band["kv_origin"] + np.flatnonzero(seen[b, i]))


def test_decode_needs_an_alignment():
    band = {"causal": True, "left": 128}
    assert bandattn.key_ranges(1, 256, align="bottom_right", **band).positions(0) == [
        *range(127, 256)
    ]
    assert bandattn.key_ranges(1, 256, align="top_left", **band).positions(0) == [0]
    with pytest.raises(ValueError, match=r"bottom_right.*position 255.*top_left"):
        bandattn.attention(*ramp(1, 256), **band)


def test_key_ranges_take_the_batch_from_an_option():
    ranges = bandattn.key_ranges(1, 9, window=2, sink_tokens=1, kv_len=[2, 9], align="bottom_right")
    assert ranges.lo.tolist() == [[0], [7]]
    assert ranges.sink_hi.tolist() == [[0], [1]]


def test_scores():
    q, k, _ = ramp(1, 3)
    scores = bandattn.weights(q, k, scores=True, alibi_slopes=[0.5], q_offset=1, causal=True)
    assert scores.tolist() == [[[[-0.5, 0, -np.inf]]]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("sq", "sk", "dim"), [(300, 300, 64), (1, 5000, 128), (64, 1500, 512)])
def test_error_is_within_twice_that_of_plain_torch(dtype, sq, sk, dim):
    q = (2 * torch.randn(1, sq, 4, dim)).to(dtype)
    k, v = torch.randn(2, 1, sk, 1, dim).to(dtype)
    hidden = torch.ones(sq, sk, dtype=torch.bool).triu(sk - sq + 1)
    scores = (q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * dim**-0.5).masked_fill(hidden, -torch.inf)
    plain = (scores.softmax(-1) @ v.transpose(1, 2)).transpose(1, 2)
    exact = bandattn.reference(q, k, v, causal=True, align="bottom_right")
    ours = bandattn.attention(q, k, v, causal=True, align="bottom_right")
    assert (ours - exact).abs().max() <= 2 * (plain - exact).abs().max()
