"""The SDPA front end against PyTorch's own, in float64."""

from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as stock

from bandattn.compat.sdpa import scaled_dot_product_attention
from torch_definition import assert_same_gradients, gradients

SHAPES = {
    "no batch or heads": [(5, 8), (7, 8), (7, 3)],
    "no batch": [(3, 5, 8), (3, 7, 8), (3, 7, 3)],
    "usual": [(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8)],
    "one query": [(2, 3, 1, 8), (2, 3, 7, 8), (2, 3, 7, 8)],
    "three batch axes": [(2, 1, 3, 2, 5, 8), (2, 1, 3, 2, 7, 8), (2, 1, 3, 2, 7, 4)],
    "shared keys": [(2, 3, 4, 5, 8), (1, 7, 8), (3, 4, 7, 8)],
    "shared queries": [(5, 8), (2, 3, 7, 8), (2, 3, 7, 8)],
    "groups": [(2, 6, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)],
    "groups that differ": [(2, 6, 5, 8), (2, 2, 7, 8), (2, 3, 7, 8)],
}


def tensors_of(shapes):
    return dict(zip(("query", "key", "value"), map(torch.randn, shapes), strict=True))


def compare(tensors, **options):
    with sdpa_kernel(SDPBackend.MATH):
        assert_same_gradients(
            partial(scaled_dot_product_attention, **options), partial(stock, **options), tensors
        )


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("mask", ["none", "causal", "bool", "float", "float per batch"])
def test_any_leading_axes(name, mask):
    tensors, options = tensors_of(SHAPES[name]), {"enable_gqa": "groups" in name}
    sq = SHAPES[name][0][-2]
    if mask == "causal":
        options.update(is_causal=True, scale=0.2)
    elif mask == "bool":
        options["attn_mask"] = torch.rand(sq, 7) < 0.3
    elif mask == "float":
        tensors["attn_mask"] = torch.randn(sq, 7)
    elif mask == "float per batch":
        tensors["attn_mask"] = torch.randn(*SHAPES[name][0][:-2], 1, 7)
    compare(tensors, **options)


@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_causal_bias_objects(bias):
    tensors, dense = tensors_of(SHAPES["usual"]), bias(5, 7)._materialize()
    ours = partial(scaled_dot_product_attention, attn_mask=bias(5, 7))
    assert_same_gradients(ours, partial(stock, attn_mask=dense), tensors)
    with pytest.raises(ValueError, match="for 5 queries and 9 keys"):
        scaled_dot_product_attention(**tensors, attn_mask=bias(5, 9))


def test_float64_stays_float64():
    tensors = tensors_of(SHAPES["usual"])
    ours, wanted = (
        gradients(f, tensors, torch.float64) for f in (scaled_dot_product_attention, stock)
    )
    torch.testing.assert_close(ours, wanted, atol=1e-13, rtol=0)


def test_gqa_needs_enable_gqa():
    with pytest.raises(ValueError, match="enable_gqa"):
        scaled_dot_product_attention(**tensors_of(SHAPES["groups"]))


def test_dropout():
    x = torch.ones(400, 1, 1)
    assert set(scaled_dot_product_attention(x, x, x, None, 0.5).flatten().tolist()) == {0, 2}


def test_it_compiles():
    tensors = tensors_of(SHAPES["groups"])
    function = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradients(compiled, tensors), gradients(function, tensors))


LAYOUTS = {
    "contiguous": lambda shape: torch.randn(shape),
    "tokens first": lambda shape: torch.randn(shape).transpose(-2, 0).contiguous().transpose(-2, 0),
    "heads inside": lambda shape: (
        torch.randn(1, *shape).transpose(-2, -3).contiguous().transpose(-2, -3)[0]
    ),
    "with gaps": lambda shape: torch.randn(*shape[:-1], 2 * shape[-1])[..., : shape[-1]],
    "channels first": lambda shape: torch.randn(shape).mT.contiguous().mT,
}


@pytest.mark.parametrize("name", [name for name in SHAPES if name != "groups that differ"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("trains", [False, True])
def test_the_output_has_pytorchs_strides(name, layout, trains):
    qkv = [LAYOUTS[layout](shape).requires_grad_(trains) for shape in SHAPES[name]]
    mask = torch.zeros(SHAPES[name][0][-2], 7)
    for more in ([], [mask], [mask.clone().requires_grad_()], [None, 0.5]):
        options = {"enable_gqa": "groups" in name}
        ours = scaled_dot_product_attention(*qkv, *more, **options)
        wanted = stock(*qkv, *more, **options)
        assert ours.stride() == wanted.stride()
        if None not in more:
            torch.testing.assert_close(ours, wanted)


def test_nested_tensors_are_refused():
    x = torch.nested.nested_tensor([torch.ones(3, 2, 8), torch.ones(5, 2, 8)], layout=torch.jagged)
    with pytest.raises(TypeError, match="is a nested tensor"):
        scaled_dot_product_attention(*[x.transpose(1, 2)] * 3)
