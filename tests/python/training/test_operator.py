"""The torch operators under opcheck, the compiler, export and autocast."""

import pytest
import torch

import bandattn
import bandattn.ops
from torch_definition import gradients


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def dense(dtype=torch.float32):
    q, k, v = leaves((2, 4, 9, 8), (2, 2, 12, 8), (2, 2, 12, 6), dtype=dtype)
    return [x.transpose(1, 2).detach().requires_grad_() for x in (q, k, v)]


CALLS = {
    "plain": lambda: (dense(), {}),
    "every option": lambda: (
        dense(torch.bfloat16),
        {
            **dict(zip(("sinks", "mask"), leaves(4, (9, 12)), strict=True)),
            **{"window": 5, "sink_tokens": 1, "align": "bottom_right", "softcap": 3.0},
            **{"kv_len": torch.tensor([12, 10]), "dropout": 0.2, "seed": torch.tensor(5)},
        },
    ),
    "packed": lambda: (
        leaves((9, 2, 8), (9, 1, 8), (9, 1, 8)),
        {"cu_seqlens_q": torch.tensor([0, 4, 9]), "causal": True},
    ),
}


@pytest.mark.parametrize("call", CALLS)
def test_opcheck(call):
    torch.library.opcheck(torch.ops.bandattn.attention, *CALLS[call]())


def test_opcheck_of_the_others():
    torch.library.opcheck(torch.ops.bandattn.reference, dense(torch.float64))
    outs, lses = leaves((2, 5, 3, 8), (2, 5, 3, 8)), leaves((2, 3, 5), (2, 3, 5))
    torch.library.opcheck(torch.ops.bandattn.merge, (outs, lses, *leaves(3)))


def layer(q, k, v, sinks):
    options = {"window": 5, "q_offset": k.shape[1] - q.shape[1], "return_lse": True}
    first = bandattn.attention(q * 2, k[:, :6], v[:, :6], compute="float32", **options)
    second = bandattn.attention(q * 2, k[:, 6:], v[:, 6:], kv_origin=[6, 6], **options)
    return bandattn.merge([first[0], second[0]], [first[1], second[1]], sinks)[0].tanh()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_whole_graph_compiles_once_for_any_length(backend):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for sq, sk, stance in ((9, 12, "default"), (11, 17, "fail_on_recompile")):
        shapes = {"q": (2, sq, 4, 8), "k": (2, sk, 2, 8), "v": (2, sk, 2, 8), "sinks": (4,)}
        tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(gradients(compiled, tensors), gradients(layer, tensors))


def test_compiled_dropout_has_a_new_mask_per_call_and_the_same_in_both_passes():
    compiled = torch.compile(
        lambda x, v: bandattn.attention(x, x, v, dropout=0.5), fullgraph=True, backend="aot_eager"
    )
    v = torch.ones(64, 1, 1, 1, requires_grad=True)
    first, second = (compiled(torch.ones_like(v), v) for _ in range(2))
    assert not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), v)[0], first)


def test_export():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return bandattn.attention(q, k, v, causal=True, align="top_left")

    program = torch.export.export(Layer(), tuple(dense()))
    assert "bandattn.attention" in str(program.graph)
    inputs = dense()
    assert torch.equal(program.module()(*inputs), Layer()(*inputs))


def test_meta_tensors():
    out, lse = bandattn.attention(*(x.detach().to("meta") for x in dense()), return_lse=True)
    assert (out.shape, lse.shape, out.is_meta) == ((2, 9, 4, 6), (2, 4, 9), True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_rounds_only_q_k_and_v(dtype):
    inputs, sinks = dense(), torch.full((4,), 1.001)
    with torch.autocast("cpu", dtype):
        out, lse = bandattn.attention(*inputs, sinks=sinks, return_lse=True)
    with torch.no_grad():
        wanted = bandattn.attention(*(x.to(dtype) for x in inputs), sinks=sinks, return_lse=True)
    torch.testing.assert_close((out, lse), wanted, atol=0, rtol=0)
    out.sum().backward()
    assert all(x.grad.dtype == torch.float32 for x in inputs)


def test_inference_skips_the_dispatcher(monkeypatch):
    monkeypatch.setattr(bandattn.ops._attention, "call", lambda *_: pytest.fail("dispatched"))
    inputs = dense()
    assert not bandattn.attention(*(x.detach() for x in inputs)).requires_grad
    with torch.no_grad():
        assert not bandattn.attention(*inputs).requires_grad


def test_a_given_output_gets_the_autograd_history():
    inputs, out = dense(torch.bfloat16), torch.empty(2, 9, 4, 6)
    assert bandattn.attention(*inputs, out=out) is out
    assert out.requires_grad
    assert not torch.equal(out, out.bfloat16().float())


@pytest.mark.parametrize(
    "bad",
    [
        {"window": 0},
        {"window": 2.5},
        {"causal": "yes"},
        {"causal": True},
        {"align": "bottom"},
        {"compute": torch.int8},
        {"scale": "big"},
        {"dropout": 2.0},
        {"dropout": 0.5, "seed": 0.5},
        {"kv_len": 13},
        {"kv_len": 2.5},
        {"kv_len": True},
        {"kv_len": "all"},
        {"mask": [[True], []]},
        {"out": torch.zeros(2, 9, 4, 1)},
    ],
    ids=repr,
)
def test_errors_are_those_of_inference(bad):
    with torch.no_grad(), pytest.raises((TypeError, ValueError)) as without:
        bandattn.attention(*dense(), **bad)
    with pytest.raises(without.type, match=list(bad)[-1]):
        bandattn.attention(*dense(), **bad)
