"""`torch.vmap` and `torch.func` give the unmapped call's values, and no tangent is dropped."""

from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as stock

import bandattn
import bandattn.ops
from bandattn.compat import aiter, flash_attn, gpt_oss, sdpa
from bandattn.compat.flash_attn import cute, hopper
from torch_definition import routing

STARTS = torch.tensor([0, 2, 5], dtype=torch.int32)


def heads_first(function):
    return lambda *qkv: function(*(x.transpose(1, 2) for x in qkv), is_causal=True, enable_gqa=True)


def packed(function):
    return lambda q, k, v: function(q[0], k[0], v[0], STARTS, STARTS, 3, 3, causal=True)


def in_halves(q, k, v):
    halves = zip(k.split(3, 1), v.split(3, 1), strict=True)
    parts = [bandattn.attention(q, *half, return_lse=True) for half in halves]
    return bandattn.merge(*zip(*parts, strict=True), sinks=q[0, 0, :, 0])[0]


CALLS = {
    "attention": lambda q, k, v: bandattn.attention(
        q, k, v, window=3, sinks=q[0, 0, :, 0], mask=k[0, :, 0, 0]
    ),
    "lse": lambda *qkv: bandattn.attention(*qkv, return_lse=True)[1],
    "reference": lambda *qkv: bandattn.reference(*qkv, causal=True),
    "merge": in_halves,
    "sdpa": heads_first(sdpa.scaled_dot_product_attention),
    "flash_attn": partial(flash_attn.flash_attn_func, causal=True),
    "flash_attn varlen": packed(flash_attn.flash_attn_varlen_func),
    "flash_attn 3": partial(hopper.flash_attn_func, causal=True),
    "flash_attn 4": lambda *qkv: cute.flash_attn_func(*qkv, causal=True)[0],
    "aiter": partial(aiter.flash_attn_func, causal=True),
    "aiter varlen": packed(aiter.flash_attn_varlen_func),
    "aiter bias": packed(partial(aiter.flash_attn_varlen_func, bias=torch.eye(5, 3))),
    "gpt_oss": lambda q, k, v: gpt_oss.attention(q[:, :, None], k, v, None).float(),
}


def operands(*mapped):
    return [torch.randn(*mapped, 1, 5, heads, 4) for heads in (2, 1, 1)]


def ramp():
    v = torch.arange(1.0, 5).view(1, 4, 1, 1)
    return partial(bandattn.attention, torch.zeros(1, 1, 1, 8), torch.randn(1, 4, 1, 8)), v


def loss_of(function):
    return lambda *qkv: function(*qkv).square().sum()


def by_autograd(function, qkv):
    leaves = [x.clone().requires_grad_() for x in qkv]
    return torch.autograd.grad(function(*leaves), leaves)


def test_known_values():
    attend, v = ramp()
    assert torch.vmap(attend)(torch.stack([v, 2 * v])).flatten().tolist() == [2.5, 5]
    torch.testing.assert_close(func.grad(lambda v: attend(v).sum())(v), torch.full_like(v, 0.25))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("axes", [(0, 0, 0), (None, 1, None), (2, None, None)], ids=str)
def test_vmap(name, axes):
    entries = list(zip(*operands(3), strict=True))
    entries = [
        [x if a is not None else y for x, y, a in zip(e, entries[0], axes, strict=True)]
        for e in entries
    ]
    mapped = [
        xs[0] if axis is None else torch.stack(xs, axis)
        for xs, axis in zip(zip(*entries, strict=True), axes, strict=True)
    ]
    wanted = torch.stack([CALLS[name](*entry) for entry in entries])
    assert torch.equal(torch.vmap(CALLS[name], axes)(*mapped), wanted)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "aiter bias"])
def test_a_whole_graph_compiles(name):
    torch.compiler.reset()
    compiled, qkv = torch.compile(CALLS[name], fullgraph=True, backend="eager"), operands()
    assert torch.equal(compiled(*qkv), CALLS[name](*qkv))


@pytest.mark.parametrize("name", CALLS)
def test_grad_vjp_and_jacrev(name):
    function, qkv = CALLS[name], operands()
    wanted = by_autograd(loss_of(function), qkv)
    torch.testing.assert_close(func.grad(loss_of(function), (0, 1, 2))(*qkv), wanted)
    out, pull_back = func.vjp(function, *qkv)
    torch.testing.assert_close(pull_back(2 * out), wanted)
    jacobian = torch.autograd.functional.jacobian(function, tuple(qkv))
    torch.testing.assert_close(func.jacrev(function, (0, 1, 2))(*qkv), jacobian)


@pytest.mark.parametrize("name", ["attention", "merge", "sdpa"])
def test_transforms_nest_with_each_other_and_with_autograd(name):
    loss, qkv = loss_of(CALLS[name]), operands(3)
    each = [by_autograd(loss, entry) for entry in zip(*qkv, strict=True)]
    wanted = tuple(map(torch.stack, zip(*each, strict=True)))

    def total(*qkv):
        return torch.vmap(loss)(*qkv).sum()

    torch.testing.assert_close(torch.vmap(func.grad(loss, (0, 1, 2)))(*qkv), wanted)
    torch.testing.assert_close(func.grad(total, (0, 1, 2))(*qkv), wanted)
    torch.testing.assert_close(by_autograd(total, qkv), wanted)
    compiled = torch.compile(
        torch.vmap(func.grad(loss, (0, 1, 2))), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(compiled(*qkv), wanted)


def test_vmap_over_lengths_and_over_nothing():
    attend, v = ramp()
    by_length = torch.vmap(lambda n: attend(v, kv_len=n))
    assert by_length(torch.tensor([1, 3, 4])).flatten().tolist() == [1, 2, 2.5]
    assert by_length(torch.tensor([], dtype=torch.long)).shape == (0, 1, 1, 1, 1)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_vmaps_randomness(randomness):
    def drop(v):
        out = bandattn.attention(torch.ones_like(v), torch.ones_like(v), v, dropout=0.5)
        return out.sum(), out

    mapped = torch.vmap(func.grad(drop, has_aux=True), randomness=randomness)
    d_v, out = mapped(torch.ones(2, 64, 1, 1, 1))
    assert torch.equal(d_v, out)
    assert torch.equal(out[0], out[1]) == (randomness == "same")


def test_autocast_under_a_transform():
    loss, qkv = loss_of(CALLS["attention"]), operands()
    with torch.autocast("cpu", torch.bfloat16):
        assert all(map(torch.equal, func.grad(loss, (0, 1, 2))(*qkv), by_autograd(loss, qkv)))


def refused(words):
    return pytest.raises(NotImplementedError, match=words)


@pytest.mark.parametrize("name", CALLS)
def test_forward_mode_is_refused(name):
    q, k, v = operands()
    with refused("forward-mode"):
        func.jvp(lambda k: CALLS[name](q, k, v), (k,), (k,))
    with refused("forward-mode"), forward_ad.dual_level(), torch.no_grad():
        CALLS[name](q, forward_ad.make_dual(k, k), v)
    with forward_ad.dual_level():  # without a tangent there is nothing to refuse
        assert CALLS[name](q, k, v).isfinite().all()


X, TABLE = torch.ones(1, 2, 1, 2), torch.ones(2, 1)
WITH_A_TANGENT = {
    "operator": lambda t: torch.ops.bandattn.attention(X, X, X * t),
    "merge operator": lambda t: torch.ops.bandattn.merge([X * t], [torch.ones(1, 1, 2)], None),
    "slopes": lambda t: bandattn.attention(X, X, X, alibi_slopes=t[None]),
    "scale": lambda t: bandattn.attention(X, X, X, scale=t),
    "NumPy query": lambda t: bandattn.attention(X.numpy(), X, X * t),
    "weights": lambda t: bandattn.weights(X * t, X),
    "rotary": lambda t: bandattn.rotary(X * t, TABLE, TABLE, at=0),
    "append": lambda t: bandattn.append(X.clone(), None, X * t, None, at=0),
}


@pytest.mark.parametrize("name", WITH_A_TANGENT)
def test_no_argument_loses_its_tangent(name):
    with refused("forward-mode"), forward_ad.dual_level():
        WITH_A_TANGENT[name](forward_ad.make_dual(torch.tensor(1.0), torch.tensor(1.0)))


def test_compiled_forward_mode_is_refused():
    attend, v = ramp()
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.compile(lambda v: func.jvp(attend, (v,), (v,)), backend="aot_eager")(v)


def penalty(loss):
    return lambda *qkv: sum(x.square().sum() for x in func.grad(loss, (0, 1))(*qkv))


def double_backward(loss, qkv):
    leaves = [x.clone().requires_grad_() for x in qkv]
    (d_q,) = torch.autograd.grad(loss(*leaves), leaves[0], create_graph=True)
    return torch.autograd.grad(d_q.square().sum(), leaves)


SECOND_DERIVATIVES = {
    "grad of grad": lambda loss, qkv: func.grad(penalty(loss), (0, 1, 2))(*qkv),
    "autograd of grad": lambda loss, qkv: by_autograd(penalty(loss), qkv),
    "double backward": double_backward,
    "jacrev of jacrev": lambda loss, qkv: func.jacrev(func.jacrev(loss))(*qkv),
    "hessian": lambda loss, qkv: func.hessian(loss)(*qkv),
}


@pytest.mark.parametrize("how", SECOND_DERIVATIVES)
def test_second_derivatives_are_refused(how):
    with refused("hessian" if how == "hessian" else "second derivative"):
        SECOND_DERIVATIVES[how](loss_of(CALLS["attention"]), operands())


ROUTED = {
    "vmap": lambda loss, qkv: torch.vmap(loss)(*(torch.stack([x, 2 * x]) for x in qkv)),
    "grad": lambda loss, qkv: func.grad(loss, (0, 1, 2))(*qkv),
    "jacrev": lambda loss, qkv: func.jacrev(loss, (0, 1, 2))(*qkv),
    "jvp": lambda loss, qkv: func.jvp(loss, tuple(qkv), tuple(qkv)),
    **SECOND_DERIVATIVES,
}


@pytest.mark.parametrize("how", ROUTED)
@pytest.mark.parametrize("mask", ["causal", "bool", "learned"])
def test_under_route_pytorch_takes_what_we_cannot(how, mask):
    def loss(*qkv):
        q, k, v = (x.transpose(1, 2) for x in qkv)
        masks = {"bool": torch.eye(5) == 0, "learned": k[0, 0, None, :, 0]}
        return (
            stock(q, k, v, masks.get(mask), is_causal=mask == "causal", enable_gqa=True)
            .square()
            .sum()
        )

    qkv = operands()
    with sdpa_kernel(SDPBackend.MATH):
        wanted = ROUTED[how](loss, qkv)
    by_math = how in ("jvp", "hessian", "jacrev of jacrev", "grad of grad")
    by_math |= mask == "learned" and how != "vmap"  # the fused kernel has no gradient for a mask
    calls = 2 if how == "vmap" else 1
    with routing(routed=0 if by_math else calls, passed=int(by_math)):
        found = ROUTED[how](loss, qkv)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_dual_tensors_under_route():
    q, k, v = torch.randn(3, 1, 2, 5, 4)
    with routing(routed=0, passed=1), forward_ad.dual_level():
        out = stock(q, k, forward_ad.make_dual(v, torch.ones_like(v)))
        torch.testing.assert_close(forward_ad.unpack_dual(out).tangent, torch.ones_like(v))
