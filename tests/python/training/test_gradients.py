"""Gradients and dropout against the float64 definition's autograd."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bandattn
from problems import problems
from torch_definition import assert_same_gradients, gradients, plain

DROPOUTS = st.sampled_from([{}, {}, {"dropout": 0.3, "seed": 2**64 - 5}])


def in_torch(problem):
    """The tensors that have gradients, and the other options."""
    *arrays, options = problem
    tensors = dict(zip("qkv", map(torch.from_numpy, arrays), strict=True))
    for name in ("sinks", "mask"):
        if options[name] is not None:
            x = torch.from_numpy(options.pop(name))
            (tensors if x.is_floating_point() else options)[name] = x
    return tensors, options


@given(problems(), DROPOUTS)
def test_the_reference(problem, dropout):
    tensors, options = in_torch(problem)
    ours = partial(bandattn.reference, return_lse=True, **options, **dropout)
    wanted = gradients(partial(plain, **options, **dropout), tensors, torch.float64)
    torch.testing.assert_close(
        gradients(ours, tensors, torch.float64), wanted, atol=1e-11, rtol=1e-11
    )


@given(problems(), DROPOUTS, st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
def test_the_kernels_stay_within_the_error_bound(problem, dropout, dtype):
    tensors, options = in_torch(problem)
    tensors = {name: x.to(dtype) for name, x in tensors.items()}
    definition = partial(plain, **options, **dropout)
    exact, rough = gradients(definition, tensors, torch.float64), gradients(definition, tensors)
    ours = gradients(partial(bandattn.attention, return_lse=True, **options, **dropout), tensors)
    for name, wanted in exact.items():
        assert ours[name].dtype == dtype
        if wanted.numel():
            error, plain_error = ((x[name] - wanted).abs().max() for x in (ours, rough))
            # The C tests count the terms that are summed; these inputs make each about 1.
            roundings = 4 * torch.finfo(dtype).eps * max(wanted.abs().max(), 1)
            assert error <= 3 * plain_error + roundings, name


def test_packed_sequences():
    def each_alone(q, k, v, sinks):
        rows = [(slice(0, 5), slice(0, 9)), (slice(5, 45), slice(9, 200))]
        outs = [
            plain(q[None, i], k[None, j], v[None, j], sinks=sinks, window=30, align="bottom_right")[
                0
            ][0]
            for i, j in rows
        ]
        return torch.cat([*outs, 0 * q[45:]])

    ours = partial(
        bandattn.attention,
        cu_seqlens_q=[0, 5, 45],
        cu_seqlens_k=[0, 9, 200],
        window=30,
        align="bottom_right",
    )
    shapes = {"q": (47, 4, 8), "k": (203, 2, 8), "v": (203, 2, 8), "sinks": (4,)}
    assert_same_gradients(
        ours, each_alone, {name: torch.randn(shape) for name, shape in shapes.items()}
    )


def test_values_that_are_a_view_of_the_keys():
    assert_same_gradients(
        lambda q, k: bandattn.attention(q, k, k[..., :5], causal=True),
        lambda q, k: plain(q, k, k[..., :5], causal=True)[0],
        {"q": torch.randn(1, 20, 4, 8), "k": torch.randn(1, 20, 1, 8)},
    )


def test_merged_shards_have_the_whole_calls_gradients():
    """The first rows see nothing of the last shard, and the very first nothing at all."""
    options = {"window": 12, "q_offset": -1}

    def merged(q, k, v, sinks=None):
        parts = [
            bandattn.attention(q, k[:, a:b], v[:, a:b], kv_origin=a, return_lse=True, **options)
            for a, b in ((0, 7), (7, 7), (7, 30))
        ]
        return bandattn.merge(*zip(*parts, strict=True), sinks)

    tensors = {name: torch.randn(2, 30, 3, 8) for name in "qkv"}
    assert_same_gradients(merged, partial(plain, **options), tensors)
    assert_same_gradients(merged, partial(plain, **options), {**tensors, "sinks": torch.randn(3)})


def test_only_the_gradients_that_are_needed():
    tensors = {name: torch.randn(1, 20, 2, 8) for name in "qkv"}
    wanted = gradients(bandattn.attention, tensors)
    for name, x in tensors.items():
        found = gradients(lambda **one: bandattn.attention(**(tensors | one)), {name: x})
        assert torch.equal(found[name], wanted[name])


@pytest.mark.parametrize("cache", [{"ring": True}, {"block_table": [[0]]}])
def test_caches_have_no_gradients(cache):
    q, k, v = torch.randn(3, 1, 4, 1, 8)
    with pytest.raises(ValueError, match=r"k requires a gradient.* paged or ring cache"):
        bandattn.attention(q, k.requires_grad_(), v, kv_len=4, **cache)


def test_a_second_derivative_is_refused():
    q = torch.randn(1, 4, 1, 8, requires_grad=True)
    (d_q,) = torch.autograd.grad(bandattn.attention(q, q, q).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="attention_backward"):
        d_q.sum().backward()


@pytest.mark.parametrize(
    ("array", "seed"), [(torch.ones, torch.manual_seed), (np.ones, np.random.seed)]
)
def test_the_global_generator_seeds_dropout(array, seed):
    x = array((1, 50, 1, 8), dtype=torch.float32 if array is torch.ones else np.float32)
    seed(3)
    first, second = (bandattn.attention(x, x, x, dropout=0.5) for _ in range(2))
    seed(3)
    assert (bandattn.attention(x, x, x, dropout=0.5) == first).all()
    assert (first != second).any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_mask(reentrant):
    def d_q(wrap):
        torch.manual_seed(0)
        q = torch.randn(1, 30, 2, 8, requires_grad=True)
        wrap(lambda x: bandattn.attention(x, x, x, dropout=0.5).square(), q).sum().backward()
        return q.grad

    checkpoint = partial(torch.utils.checkpoint.checkpoint, use_reentrant=reentrant)
    assert torch.equal(d_q(checkpoint), d_q(lambda function, q: function(q)))


def test_weights_show_the_dropout_mask():
    q, k, v = torch.randn(3, 2, 20, 2, 8)
    options = {"dropout": 0.4, "seed": 7, "causal": True}
    out = torch.einsum("bhij,bjhd->bihd", bandattn.weights(q, k, **options), v)
    torch.testing.assert_close(bandattn.attention(q, k, v, **options), out)


MEMORY = """
import re, torch, bandattn
def peak(): return 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
def step(tokens):
    q, k, v, d_out = (torch.ones(1, tokens, 4, 128, dtype=torch.bfloat16) for _ in range(4))
    out = bandattn.attention(*(x.requires_grad_() for x in (q, k, v)), window=128)
    out.backward(d_out)
    return 8 * q.nbytes
step(300)
before = peak()
tensors = step(32768)
print((peak() - before) / tensors)
"""


def test_training_takes_at_most_twice_the_memory_of_its_tensors():
    result = subprocess.run(
        [sys.executable, "-c", MEMORY], capture_output=True, text=True, check=True
    )
    assert 0.9 < float(result.stdout) < 2
