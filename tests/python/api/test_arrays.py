"""Arrays in and out."""

import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import bandattn
from definition import ramp

WINDOW = [1, 1.5, 2, 3, 4, 5]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_numpy_in_numpy_out(dtype):
    out, lse = bandattn.attention(*(x.astype(dtype) for x in ramp(6, 6)), window=3, return_lse=True)
    assert (type(out), out.dtype, lse.dtype, lse.shape) == (
        np.ndarray,
        dtype,
        np.float32,
        (1, 1, 6),
    )
    assert out[0, :, 0, 0].tolist() == WINDOW


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_torch_in_torch_out(dtype):
    q, k, v = (torch.from_numpy(x).to(dtype) for x in ramp(6, 6))
    out, lse = bandattn.attention(q, k.float(), v, window=3, return_lse=True, compute=dtype)
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    assert out[0, :, 0, 0].tolist() == WINDOW


@pytest.mark.parametrize(
    "compute", ["bf16", "float16", np.float32, np.dtype("f2"), ml_dtypes.bfloat16]
)
def test_spellings_of_compute(compute):
    assert bandattn.attention(*ramp(6, 6), window=3, compute=compute)[0, :, 0, 0].tolist() == WINDOW


@pytest.mark.parametrize(
    "kv_len",
    [3, np.int64(3), torch.tensor(3), [3], (3,), np.array([3], np.int32), torch.tensor([3])],
)
def test_spellings_of_a_length(kv_len):
    assert bandattn.attention(*ramp(1, 8), kv_len=kv_len)[0, 0, 0, 0] == 2


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_nothing_is_copied(wrap):
    """The cache would take a terabyte if it were."""
    q, k, v = (wrap(x) for x in ramp(1, 1, dim=256))
    expand = np.broadcast_to if wrap is np.asarray else torch.broadcast_to
    k, v = (expand(x, (1, 2**30, 1, 256)) for x in (k, v))
    assert bandattn.attention(q, k, v, window=9, align="bottom_right")[0, 0, 0, 0] == 1


def test_views():
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 4, 20, 32), np.float32)
    views = [x.transpose(0, 2, 1, 3)[:, ::-1, :, ::2] for x in (q, k, v)]
    wanted = bandattn.attention(*(x.copy() for x in views), causal=True)
    out = np.full((2, 4, 20, 16), np.nan, np.float32).transpose(0, 2, 1, 3)
    assert bandattn.attention(*views, causal=True, out=out) is out
    assert np.array_equal(out, wanted)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(("batch", "sq", "sk"), [(0, 2, 3), (1, 0, 3), (1, 2, 0)])
def test_empty(wrap, batch, sq, sk):
    out, lse = bandattn.attention(
        *map(wrap, ramp(sq, sk, batch)), kv_len=[0] * batch, return_lse=True
    )
    assert (out.shape, lse.shape) == ((batch, sq, 1, 64), (batch, 1, sq))
    assert (out == 0).all()
    assert (lse == -np.inf).all()


@pytest.mark.parametrize("name", ["alibi_slopes", "scale"])
def test_a_gradient_is_refused_not_dropped(name):
    arguments = {key: torch.zeros(1, 2, 1, 4) for key in ("q", "k", "v", "out")}
    arguments |= {key: torch.zeros(1) for key in ("sinks", "mask", "alibi_slopes", "scale")}
    arguments[name].requires_grad_()
    with pytest.raises(ValueError, match=f"^{name} requires a gradient"):
        bandattn.attention(**arguments)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert (bandattn.attention(**arguments) == 0).all()


def test_calls_without_gradients_say_so():
    x = torch.zeros(1, 2, 1, 4, requires_grad=True)
    with pytest.raises(ValueError, match=r"^q requires a gradient"):
        bandattn.weights(x, x)
    with pytest.raises(ValueError, match=r"^k requires a gradient"):
        bandattn.append(x.detach().clone(), None, x, None, at=0)


def test_autograd_sees_a_write_to_out():
    saved, weight = torch.ones(1, 2, 1, 64), torch.ones(1, requires_grad=True)
    loss = (saved * weight).sum()
    bandattn.attention(*ramp(2, 2), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_arrays_are_released(wrap):
    q, k, v = map(wrap, ramp(1, 4))
    before = sys.getrefcount(k)
    bandattn.attention(q, k, v)
    for bad in ({"kv_len": 9}, {"left": "x"}):
        with pytest.raises((ValueError, TypeError)):
            bandattn.attention(q, k, v, **bad)
    assert sys.getrefcount(k) == before
