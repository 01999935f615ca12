"""flash-attn's rotary modules against multiplication by complex numbers."""

import pytest
import torch

from bandattn.compat.flash_attn.layers import rotary
from bandattn.compat.flash_attn.ops.triton.rotary import apply_rotary
from test_flash_attn import ints, rotated
from torch_definition import assert_same_gradients

TURNS = torch.polar(torch.ones(12, 4), torch.arange(48.0).view(12, 4))
TABLES = TURNS.real, TURNS.imag
both_pairings = pytest.mark.parametrize("interleaved", [False, True])


def defined(x, offsets, interleaved=False, turns=TURNS):
    """x is (B, S, H, 16)."""
    return torch.stack(
        [
            rotated(own, turns[at : at + len(own)], interleaved)
            for own, at in zip(x, offsets, strict=True)
        ]
    )


@both_pairings
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("offsets", [3, ints(7, 0)])
def test_apply_rotary_emb(offsets, packed, inplace, interleaved):
    def ours(x):
        given = x.detach().clone()
        tokens, form = (x.flatten(0, 1), (ints(0, 5, 10), 5)) if packed else (x, ())
        out = rotary.apply_rotary_emb(tokens, *TABLES, interleaved, inplace, offsets, *form)
        assert (out.data_ptr() == x.data_ptr()) == inplace
        assert torch.equal(x, out.view(x.shape) if inplace else given)
        return out.view(x.shape)

    each = torch.as_tensor(offsets).expand(2)
    assert_same_gradients(
        ours, lambda x: defined(x, each, interleaved), {"x": torch.randn(2, 5, 3, 16)}
    )


@both_pairings
def test_conjugate_rotates_back(interleaved):
    x = torch.randn(1, 5, 3, 16)
    out = apply_rotary(x, *TABLES, 2, interleaved=interleaved, conjugate=True)
    torch.testing.assert_close(out, defined(x, [2], interleaved, TURNS.conj()))


def test_tokens_without_a_position_stay():
    x = torch.randn(9, 3, 16)
    out = apply_rotary(x, *TABLES, ints(1, 0, 10), ints(0, 3, 3, 7), 4)
    wanted = x.clone()
    wanted[:5] = rotated(x[:5], TURNS[[1, 2, 3, 10, 11]], False)
    torch.testing.assert_close(out, wanted)


def test_16_bit_tokens_are_rounded_once():
    x, (cos, sin) = torch.randn(2, 5, 3, 16).bfloat16(), (t.bfloat16() for t in TABLES)
    wanted = defined(x.double(), [0, 0], turns=torch.complex(cos.double(), sin.double()))
    assert torch.equal(rotary.apply_rotary_emb_func(x, cos, sin), wanted.bfloat16())


@both_pairings
def test_the_plain_torch_functions(interleaved):
    x, turns = torch.randn(2, 5, 3, 16), TURNS[:10].view(2, 5, 4)
    out = rotary.apply_rotary_emb_torch(x, turns.real, turns.imag, interleaved)
    torch.testing.assert_close(out, defined(x, [0, 5], interleaved))
    quarter_turn = defined(x, [0, 0], interleaved, torch.full((5, 4), 1j))
    assert torch.equal(rotary.rotate_half(x[..., :8], interleaved), quarter_turn[..., :8])


@both_pairings
@pytest.mark.parametrize(("shape", "heads"), [((3, 2), [2, 2, 2]), ((6,), [4, 1, 1])])
def test_qkv_in_place(shape, heads, interleaved):
    k_turns = TURNS.flip(0)

    def ours(qkv):
        k_tables, offsets = (k_turns.real, k_turns.imag), ints(7, 0)
        out = rotary.apply_rotary_emb_qkv_(qkv, *TABLES, *k_tables, interleaved, offsets, heads[0])
        assert torch.equal(out, qkv)
        return out

    def definition(qkv):
        q, k, v = qkv.view(2, 5, 6, 16).split(heads, 2)
        parts = defined(q, [7, 0], interleaved), defined(k, [7, 0], interleaved, k_turns), v
        return torch.cat(parts, 2).view(qkv.shape)

    assert_same_gradients(ours, definition, {"qkv": torch.randn(2, 5, *shape, 16)})


def test_the_parts_of_a_projection_rotate_in_place():
    def ours(x):
        q, k, v = (2 * x).unbind(2)
        q, k = (rotary.ApplyRotaryEmb.apply(part, *TABLES, False, True) for part in (q, k))
        return q * k + v

    def definition(x):
        q, k, v = (2 * x).unbind(2)
        return defined(q, [0]) * defined(k, [0]) + v

    assert_same_gradients(ours, definition, {"x": torch.randn(1, 5, 3, 2, 16)})


@pytest.mark.parametrize("scale_base", [None, 16])
@pytest.mark.parametrize("offset", [3, ints(3, 3)])
def test_the_layer(offset, scale_base):
    layer, qkv = rotary.RotaryEmbedding(8, 100, True, scale_base), torch.randn(2, 5, 3, 2, 16)
    position, channel = torch.arange(8.0)[:, None], torch.arange(0.0, 8, 2)
    turns = torch.polar(torch.ones(8, 4), position * 100 ** (-channel / 8))
    xpos = ((channel + 3.2) / 11.2) ** ((position - 4) / 16) if scale_base else 1
    q, k, v = qkv.unbind(2)
    q, k = defined(q, [3, 3], True, turns * xpos), defined(k, [3, 3], True, turns / xpos)
    wanted, longest = torch.stack([q, k, v], 2), None if isinstance(offset, int) else 8

    layer(qkv[:, :2].clone())  # its tables are then too short
    torch.testing.assert_close(layer(qkv.clone(), None, offset, longest), wanted)
    parts = qkv[:, :, 0], qkv[:, :, 1:]
    assert all(a is b for a, b in zip(layer(*parts, offset), parts, strict=True))
    torch.testing.assert_close(qkv, wanted)
    assert not layer.state_dict()


def test_the_layer_keeps_exact_angles_in_a_16_bit_model():
    x = torch.randn(1, 1, 3, 1, 16).bfloat16()
    exact, cast = rotary.RotaryEmbedding(16), rotary.RotaryEmbedding(16).bfloat16()
    assert torch.equal(cast(x.clone(), None, 3000), exact(x.clone(), None, 3000))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seqlen_offsets": 8}, "seqlen_offsets is 8"),
        ({"seqlen_offsets": ints(0)}, "seqlen_offsets has shape"),
        ({"x": torch.ones(2, 13, 1, 16)}, "cos has 12 positions"),
        ({"x": torch.ones(2, 5, 1, 6)}, "cos has 4 angles"),
        ({"sin": torch.ones(12, 2)}, "both must be"),
        ({"cu_seqlens": ints(0, 2)}, "x has shape"),
        ({"x": torch.ones(2, 1, 16), "cu_seqlens": ints(0, 2)}, "max_seqlen is None"),
    ],
)
def test_bad_input_is_refused(change, message):
    arguments = {"x": torch.ones(2, 5, 1, 16), "cos": TABLES[0], "sin": TABLES[1], **change}
    with pytest.raises(ValueError, match=message):
        apply_rotary(**arguments)
