"""delta_rule. tests/c/test_delta_rule.c has the layouts, threads and extreme gates."""

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

import bandattn


def problem(gates=(), dtype=torch.float32):
    q, k = normalize(torch.randn(2, 2, 9, 2, 16), dim=-1).to(dtype)
    v, beta = torch.randn(2, 9, 4, 40).to(dtype), torch.rand(2, 9, 4).to(dtype)
    return q, k, v, -torch.rand(2, 9, 4, *gates), beta


def plain(q, k, v, gate, beta, state):
    q, k = (x.double().repeat_interleave(2, 2) for x in (q, k))
    state, outs = state.double(), []
    for t in range(q.shape[1]):
        state = state * gate[:, t].double().exp().reshape(2, 4, -1, 1)
        delta = beta[:, t, :, None] * (v[:, t] - torch.einsum("bhij,bhi->bhj", state, k[:, t]))
        state = state + k[:, t, ..., None] * delta[:, :, None]
        outs.append(torch.einsum("bhij,bhi->bhj", state, q[:, t]) / 4)
    return torch.stack(outs, 1), state


@pytest.mark.parametrize("gates", [(), (16,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_against_a_plain_loop(gates, dtype):
    inputs, state = problem(gates, dtype), torch.randn(2, 4, 16, 40)
    out, last = wanted = plain(*inputs, state)
    got = bandattn.delta_rule(*inputs, state=state)
    torch.testing.assert_close(got, (out.to(dtype), last.float()))
    exact = bandattn.delta_rule(*inputs, state=state, reference=True)
    torch.testing.assert_close(exact, wanted, rtol=0, atol=1e-13)


def test_decode_in_place_has_the_bits_of_a_prompt():
    inputs, state = problem(), torch.zeros(2, 4, 16, 40)
    whole, last = bandattn.delta_rule(*inputs, normalize=True)
    for t in range(9):
        token = (x[:, t : t + 1] for x in inputs)
        out, written = bandattn.delta_rule(*token, normalize=True, state=state, state_out=state)
        assert written is state
        assert torch.equal(out[:, 0], whole[:, t])
    assert torch.equal(state, last)


def test_packed_numpy_arrays():
    inputs = [x.numpy() for x in problem()]
    out, state = bandattn.delta_rule(*inputs)
    packed = bandattn.delta_rule(*(np.concatenate(x) for x in inputs), cu_seqlens=[0, 9, 18])
    assert np.array_equal(packed[0], np.concatenate(out))
    assert np.array_equal(packed[1], state)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"beta": torch.ones(2, 9, 4, requires_grad=True)}, ValueError, "requires a gradient"),
        ({"q": torch.empty(2, 9, 2, 16, device="meta")}, ValueError, "only on the CPU"),
        ({"state": torch.zeros(2, 4, 40, 16)}, ValueError, r"it must be \(B, H, D, Dv\)"),
        ({"state": torch.zeros(2, 4, 16, 40).half()}, TypeError, "state has type f16"),
        ({"gate": 0.5}, TypeError, "gate is a float"),
        ({"cu_seqlens": [0, 9]}, ValueError, "q has rank 4"),
        ({"v": torch.zeros(2, 9, 40)}, ValueError, "v has rank 3"),
    ],
)
def test_refusals(change, error, words):
    arguments = dict(zip(("q", "k", "v", "gate", "beta"), problem(), strict=True))
    with pytest.raises(error, match=words):
        bandattn.delta_rule(**arguments | change)
