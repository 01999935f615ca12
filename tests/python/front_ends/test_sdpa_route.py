"""A routed program computes what it computes unrouted, and the counts say what ran where."""

import copy
import gc
import os
import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as stock
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import bandattn
from bandattn.compat.sdpa import route
from torch_definition import routing

FUSED = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
MATH = torch.ops.aten._scaled_dot_product_attention_math
FUSED_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def operands(tokens=128, kv_heads=2, v_dim=16, dtype=torch.float32):
    shapes = (2, 4, tokens, 16), (2, kv_heads, tokens, 16), (2, kv_heads, tokens, v_dim)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def step(function, qkv, forward=nullcontext, backward=nullcontext):
    """The output, the gradients, and the next random number, with each pass in its own context."""
    torch.manual_seed(1)
    leaves = [x.detach().requires_grad_() for x in qkv]
    with forward():
        out = function(*leaves)
    with backward():
        out.backward(torch.linspace(-1, 1, out.numel()).view(out.shape).to(out.dtype))
    return [out.detach(), *(x.grad for x in leaves), torch.rand(1)]


def masks(tokens=128):
    keeps = torch.rand(tokens, tokens) < 0.7
    keeps[3] = False
    padding = torch.arange(tokens) < torch.tensor([tokens, 50]).view(2, 1, 1, 1)
    bias = torch.randn(2, 4, tokens, tokens).masked_fill(~keeps, -torch.inf)
    return {"none": None, "causal": None, "bool": keeps, "padding": padding, "bias": bias}


def test_dropout_over_rows_that_the_lowest_number_masks_whole():
    mask = torch.zeros(128, 1).index_fill(0, torch.arange(0, 128, 3), torch.finfo().min)
    attend, qkv = partial(stock, attn_mask=mask, dropout_p=0.5, enable_gqa=True), operands()
    assert_close(step(attend, qkv, partial(routing, 1, 0)), step(attend, qkv), atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("mask", ["none", "causal", "bool", "padding", "bias"])
@pytest.mark.parametrize(("dropout", "v_dim"), [(0, 16), (0.1, 16), (0, 8), (0.5, 24)])
@pytest.mark.parametrize("backward", [route, nullcontext])
def test_the_result_is_pytorchs(mask, dropout, v_dim, backward):
    options = {"attn_mask": masks()[mask], "is_causal": mask == "causal", "dropout_p": dropout}
    attend, qkv = partial(stock, **options, scale=0.3, enable_gqa=True), operands(v_dim=v_dim)
    found, wanted = step(attend, qkv, partial(routing, 1, 0), backward), step(attend, qkv)
    assert_close(found, wanted, atol=2e-5, rtol=2e-5)
    assert found[0].stride() == wanted[0].stride()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dropout", [0, 0.1])
@pytest.mark.parametrize("autocast", [False, True])
def test_16_bit_types(dtype, dropout, autocast):
    attend = torch.autocast("cpu", dtype, autocast)(partial(stock, dropout_p=dropout))
    qkv = operands(kv_heads=4, dtype=torch.float32 if autocast else dtype)
    found, wanted = step(attend, qkv, partial(routing, 1, 0), route), step(attend, qkv)
    assert_close(found, wanted, atol=8 * torch.finfo(dtype).eps, rtol=0)


def test_our_backward_pass_takes_pytorchs_forward_pass():
    attend, qkv = partial(stock, attn_mask=masks()["bool"], enable_gqa=True), operands()
    found, wanted = step(attend, qkv, backward=route), step(attend, qkv)
    assert_close(found, wanted, atol=2e-5, rtol=2e-5)
    assert not torch.equal(found[1], wanted[1])  # another kernel rounds differently


def test_no_python_runs_in_a_fused_call():
    x, frames = torch.randn(1, 2, 5, 8), []
    with routing(1, 0):
        gc.collect()  # or a collection may start in the call, and run other tests' finalisers
        sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame))
        stock(x, x, x)
        sys.setprofile(None)
    assert frames == []


def test_the_fused_kernels_keep_no_tensor():
    x, mask = torch.randn(1, 2, 5, 8), torch.randn(5, 5)
    with route():
        for dtype in (torch.float32, torch.float64):
            q, bias = x.to(dtype, copy=True), mask.to(dtype, copy=True)
            out, lse = FUSED(q, q, q, attn_mask=bias, scale=1)
            d_out = q[..., :1].clone().expand_as(q)
            gradients = FUSED_BACKWARD(d_out, q, q, q, out, lse, 0, False, attn_mask=bias, scale=1)
            with pytest.raises(RuntimeError):
                FUSED(q, q, q, 0.5, attn_mask=bias)
            assert {t._use_count() for t in (q, bias, out, lse, d_out, *gradients)} == {1}


@pytest.mark.parametrize(("dropout", "v_dim"), [(0.3, 16), (0, 8)])
def test_the_math_operator_still_gives_its_weights(dropout, v_dim):
    def attend(q, k, v):
        bias, keys = torch.linspace(0, 3, 128).expand(128, -1), k * 1
        out, weights = MATH(q, keys, v, bias, dropout, enable_gqa=True)
        bias[0].zero_(), keys.zero_()
        return torch.cat([out, weights, weights.mT * weights.shape[0]], -1)

    qkv = operands(v_dim=v_dim)
    found, wanted = step(attend, qkv, partial(routing, 1, 0)), step(attend, qkv)
    assert_close(found, wanted, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
def test_the_operators_have_pytorchs_strides_and_lse(order):
    x = torch.empty_permuted((2, 3, 5, 8), order).normal_()
    mask = torch.zeros(5, 5).index_fill(0, torch.tensor(1), -torch.inf)

    def both():
        out, lse = FUSED(x, x, x, attn_mask=mask)
        return out, lse, *FUSED_BACKWARD(x, x, x, x, out, lse, 0.0, False, attn_mask=mask)

    with routing(1, 0):
        found = both()
    assert_close(found, both(), check_stride=True, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("dropout", [0, 0.1])
@pytest.mark.parametrize(
    "passes",
    [(route, nullcontext), (nullcontext, route), (route, route)],
    ids=["fwd", "bwd", "both"],
)
def test_a_checkpoint_may_be_repeated_anywhere(reentrant, dropout, passes):
    attend = partial(stock, dropout_p=dropout, enable_gqa=True)
    function, qkv = partial(checkpoint, attend, use_reentrant=reentrant), operands()
    assert_close(step(function, qkv, *passes), step(function, qkv), atol=2e-5, rtol=2e-5)


def test_dropout_has_a_second_derivative_and_a_writable_result():
    def penalty(q, k, v):
        out = stock(q, k, v, dropout_p=0.2, is_causal=True, enable_gqa=True).mul_(2)
        return torch.autograd.grad(out.square().sum(), q, create_graph=True)[0]

    qkv = operands()
    assert_close(
        step(penalty, qkv, partial(routing, 1, 0)), step(penalty, qkv), atol=2e-3, rtol=1e-4
    )


def in_autocast(out, leaves):
    with torch.autocast("cpu"):
        return [x.bfloat16() for x in torch.autograd.grad(out, leaves, torch.ones_like(out))]


def with_tangents(out, leaves):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones_like(out), out.detach().round())
        return [tuple(forward_ad.unpack_dual(x)) for x in torch.autograd.grad(out, leaves, dual)]


BACKWARD_PASSES = {
    "autocast": in_autocast,
    "forward mode": with_tangents,
    "batched": lambda out, leaves: torch.autograd.grad(
        out, leaves, torch.randn(2, *out.shape), is_grads_batched=True
    ),
    "vmap": lambda out, leaves: torch.vmap(partial(torch.autograd.grad, out, leaves))(
        torch.randn(2, *out.shape)
    ),
    "a view of dQ": lambda out, leaves: torch.autograd.grad(out.sum(), leaves)[0].view(8, -1),
}


@pytest.mark.parametrize("name", BACKWARD_PASSES)
@pytest.mark.parametrize(("dropout", "v_dim"), [(0.1, 16), (0, 8)])
def test_any_backward_pass_of_a_call_that_pytorch_does_not_fuse(name, dropout, v_dim):
    qkv, results = operands(v_dim=v_dim), []
    for context in (routing(1, 0), nullcontext()):
        torch.manual_seed(1)
        with context:
            out = stock(*qkv, dropout_p=dropout, enable_gqa=True)
        results.append(BACKWARD_PASSES[name](out, qkv))
    tolerance = 3e-2 if name == "autocast" else 5e-5
    assert_close(*results, atol=tolerance, rtol=tolerance)


def test_the_inputs_of_dropout_may_be_overwritten_or_come_from_inference():
    def residual(q, k, v):
        with torch.inference_mode():
            bias = torch.linspace(0, 3, 128).expand(128, -1) * 1
        keeps, hidden, keys = torch.ones(128, 128).tril().bool(), q * 1, k * 1
        hidden += stock(hidden, keys, v, keeps, 0.1, enable_gqa=True)
        keeps.fill_(True), keys.zero_()
        return stock(hidden, k, v, bias, 0.1, enable_gqa=True)

    qkv = operands()
    found, wanted = step(residual, qkv, partial(routing, 2, 0)), step(residual, qkv)
    assert_close(found, wanted, atol=5e-5, rtol=5e-5)


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_lazily_negated_tensors(dropout):
    qkv, results = operands(kv_heads=4), []
    for context in (routing(2, 0), nullcontext()):
        torch.manual_seed(1)
        with context:
            untracked = stock(*(torch._neg_view(x.detach()) for x in qkv), dropout_p=dropout)
            out = stock(*qkv, dropout_p=dropout)
            results.append(
                [untracked, torch.autograd.grad(out, qkv, torch._neg_view(out.detach()))]
            )
    assert_close(*results, atol=2e-5, rtol=2e-5)


def test_a_gradient_that_is_undefined_stays_so():
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, d: None)

    q, k, v = operands(kv_heads=4)
    with routing(1, 0):
        Stop.apply(stock(q, k, v, dropout_p=0.1)).sum().backward()
    assert q.grad is None


class Subclass(torch.Tensor):
    pass


LEFT = {
    "a subclass": lambda q, k, v: stock(q.as_subclass(Subclass), k, v, dropout_p=0.5).as_subclass(
        torch.Tensor
    ),
    "vmap": lambda *qkv: torch.vmap(partial(stock, dropout_p=0.5), randomness="different")(*qkv),
    "float64": lambda q, k, v: stock(q.double(), k.double(), v.double()),
    "wide heads": lambda q, k, v: stock(*(x[:, :, :3].repeat(1, 1, 1, 65) for x in (q, k, v))),
    "a learned mask": lambda q, k, v: stock(q, k, v, q[0, 0, :, :1].expand(-1, 128)),
    "few queries": lambda q, k, v: stock(q[:, :, :3], k, v, dropout_p=0.5),
    "all dropped": lambda q, k, v: stock(q, k, v, dropout_p=1.0),
    "the math back end": sdpa_kernel(SDPBackend.MATH)(lambda *qkv: stock(*qkv, dropout_p=0.5)),
}


@pytest.mark.parametrize("name", LEFT)
def test_what_is_left_to_pytorch_is_counted(name):
    qkv = operands(kv_heads=4)
    found, wanted = step(LEFT[name], qkv, partial(routing, 0, 1), route), step(LEFT[name], qkv)
    assert_close(found, wanted, atol=0, rtol=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda q, k, v: stock(q, k, v, dropout_p=0.1),
        lambda q, k, v: stock(q, k.half(), v, enable_gqa=True),
        lambda q, k, v: stock(q, k, v, torch.zeros(3, 3), 0.1, enable_gqa=True),
        lambda q, k, v: stock(q, k, v, torch.zeros(3, 3), enable_gqa=True),
        lambda q, k, v: FUSED(q, k, v, 0.1),
        sdpa_kernel(SDPBackend.FLASH_ATTENTION)(lambda q, k, v: stock(q, q, q, dropout_p=0.1)),
    ],
)
def test_a_bad_call_gets_pytorchs_error(call, capfd):
    qkv = operands()
    with pytest.raises(RuntimeError) as wanted:
        call(*qkv)
    with route(), pytest.raises(RuntimeError) as found:
        call(*qkv)
    said = str(found.value)
    if torch.__version__ < "2.13" and "has logged why" in said:
        assert str(wanted.value) in capfd.readouterr().err
    else:
        assert said == str(wanted.value)


def test_a_layer_that_trains_with_its_default_dropout():
    layer, x = nn.TransformerEncoderLayer(64, 4, 32, batch_first=True), torch.randn(2, 100, 64)
    assert_close(step(layer, [x], partial(routing, 1, 0)), step(layer, [x]), atol=2e-5, rtol=2e-5)


@pytest.mark.filterwarnings("ignore:.*(nested tensors|mismatched|Converting mask)")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("mask", ["none", "padding", "holes", "causal", "bias", "empty"])
def test_the_encoders_fast_path(mode, mask):
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(3, 150, 16)
    padding = torch.arange(150) >= torch.tensor([[150], [3], [1]])
    options = {
        "padding": {"src_key_padding_mask": padding},
        "holes": {"src_key_padding_mask": padding.flip(1)},
        "causal": {"mask": nn.Transformer.generate_square_subsequent_mask(150)},
        "bias": {"mask": torch.randn(150, 150).triu(1)},
        "empty": {"mask": torch.ones(150, 150, dtype=torch.bool).triu()},
    }.get(mask, {})
    with mode():
        wanted = encoder(x, **options)
        with routing(*((0, 2) if mask == "padding" else (2, 0))):  # padding makes nested tensors
            assert torch.backends.mha.get_fastpath_enabled()
            assert_close(encoder(x, **options), wanted, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("tokens", [1, 7])
def test_the_fast_path_takes_any_strides_and_keeps_no_tensor(dtype, tokens):
    module = nn.MultiheadAttention(16, 2, batch_first=True, dtype=dtype).eval()
    module.in_proj_bias.data.normal_(), module.out_proj.bias.data.normal_()
    module.out_proj.weight.data = module.out_proj.weight.data.T
    x = torch.randn(tokens, 4, 20).to(dtype)[:, 1:, 4:].transpose(0, 1)
    padding = torch.rand(3, tokens) < torch.tensor([[0], [0.5], [1]])
    attend = partial(module, x, x, x, padding, need_weights=False)
    with torch.no_grad():
        wanted, users = attend(), x._use_count()
        with routing(*((0, 1) if dtype == torch.float64 else (1, 0))):
            found = attend()
    assert_close(found, wanted, equal_nan=True, atol=16 * torch.finfo(dtype).eps, rtol=0)
    assert (found[0]._use_count(), x._use_count()) == (1, users)


def test_attention_weights_are_left_to_the_fast_path():
    module, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(3, 150, 16)
    with torch.no_grad():
        wanted = module(x, x, x)
        with routing(0, 1):
            assert_close(module(x, x, x), wanted)


def test_routes_nest_overlap_and_end():
    x = torch.randn(1, 2, 5, 8)
    first, second = route(), route()
    counts = [first.__enter__(), second.__enter__()]
    with pytest.raises(KeyError), route() as inner:  # noqa: PT012
        stock(x, x, x)
        raise KeyError
    first.__exit__(None, None, None)
    stock(x, x, x)
    second.__exit__(None, None, None)
    before = bandattn.call_count()
    stock(x, x, x)
    assert [calls.routed for calls in (*counts, inner)] == [1, 2, 1]
    assert bandattn.call_count() == before


def test_routes_open_and_close_while_other_threads_attend():
    x, stop, results = torch.randn(1, 2, 5, 8), threading.Event(), []

    def attend():
        while not stop.is_set():
            results.append(stock(x, x, x))

    thread = threading.Thread(target=attend)
    thread.start()
    try:
        for _ in range(20):
            with route() as calls:
                while not calls.routed:
                    assert thread.is_alive()
                    os.sched_yield()
    finally:
        stop.set()
        thread.join()
    assert_close(torch.stack(results), stock(x, x, x).expand(len(results), *x.shape))


@contextmanager
def recording(graphs):
    def compiler(graph, inputs):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    torch.compiler.reset()
    yield aot_autograd(fw_compiler=compiler)


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_a_compiler_traces_the_same_graphs(dropout):
    def attend(q, k, v):
        return stock(q, k, v, dropout_p=dropout, enable_gqa=True)

    graphs, qkv, results = ([], [], []), operands(), []
    for context, own in zip((nullcontext, route, nullcontext), graphs, strict=True):
        with recording(own) as backend:
            compiled = torch.compile(attend, backend=backend, fullgraph=True)
            results.append(step(compiled, qkv, context, context))
    assert graphs[0] == graphs[1] == graphs[2]
    assert_close(results[1], results[0], atol=2e-5, rtol=2e-5)
    with routing(int(not dropout), 0):  # it was compiled outside any route
        compiled(*qkv)


def test_a_compiler_does_not_trace_the_route_itself():
    @torch.compiler.disable(recursive=False)
    def attend(x):
        return stock(x, x, x)

    graphs, x = [], torch.randn(1, 2, 5, 8)
    with recording(graphs) as backend, routing(1, 0):
        torch.compile(lambda x: attend(x), backend=backend)(x)
    assert graphs == []


def test_an_export_is_the_same():
    layer, x = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval(), torch.randn(2, 9, 16)

    def exported():
        program = torch.export.export(copy.deepcopy(layer), (x,))
        return program.graph_module.code, program.run_decompositions({}).graph_module.code

    with routing(0, 0):
        found = exported()
    assert found == exported()


PROGRAM = """
import sys, torch
if "routed" in sys.argv:
    from bandattn.compat import sdpa
    calls = sdpa.install()
attend = lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
torch.manual_seed(0)
x = torch.randn(1, 2, 9, 8, requires_grad=True)
(torch.compile(attend) if "compiled" in sys.argv else attend)(x).sum().backward()
print(f"{x.grad.square().sum():.2f}")
print(calls.routed if "routed" in sys.argv else "bandattn" in sys.modules)
"""


def run_program(*words, **environment):
    command = [sys.executable, "-c", PROGRAM, *words]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Overriding" not in result.stderr
    return result.stdout.split()


def test_install_stays_on_and_is_silent():
    assert run_program("routed")[1] == "1"


@pytest.mark.slow
@pytest.mark.parametrize("order", [("routed", "stock"), ("stock", "routed")])
def test_inductors_cache_serves_both_kinds_of_process(order, tmp_path):
    said = {
        how: run_program(how, "compiled", TORCHINDUCTOR_CACHE_DIR=str(tmp_path)) for how in order
    }
    gradient = run_program()[0]
    assert said == {"routed": [gradient, "1"], "stock": [gradient, "False"]}
