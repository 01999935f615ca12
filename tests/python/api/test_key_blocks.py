"""Lists of blocks of keys, against the dense mask that they spell out."""

import numpy as np
import pytest
import torch

import bandattn
from torch_definition import assert_same_gradients, plain

SQ, SK, HEADS = 11, 50, 4


def spelled_out(lists, block_size, origin=0):
    qb, kb = block_size
    own = lists[:, :, torch.arange(SQ) // qb, None, :]
    mask = (own == ((origin + torch.arange(SK)) // kb)[:, None]).any(-1)
    return mask.repeat_interleave(HEADS // lists.shape[1], 1)


def random_lists(block_size, batch=2, heads=2):
    qb, kb = block_size
    return torch.randint(-1, SK // kb + 2, (batch, heads, -(-SQ // qb), 1 + 20 // kb))


@pytest.fixture
def tensors():
    shapes = {"q": (2, SQ, HEADS, 32), "k": (2, SK, 2, 32), "v": (2, SK, 2, 32)}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("block_size", [(1, 1), (4, 3), (16, 16)])
@pytest.mark.parametrize(("batch", "heads"), [(1, 1), (2, 2), (2, HEADS)])
@pytest.mark.parametrize("function", [bandattn.attention, bandattn.reference])
def test_results_and_gradients(tensors, block_size, batch, heads, function):
    lists = random_lists(block_size, batch, heads)
    hidden = ~spelled_out(lists, block_size, origin=5)
    options = {
        "causal": True,
        "q_offset": 40,
        "kv_origin": 5,
        "softcap": 3.0,
        "dropout": 0.2,
        "seed": 1,
    }
    options["alibi_slopes"] = [0.1, 0.2, 0.0, 0.3]
    assert_same_gradients(
        lambda **x: function(
            **x, **options, key_blocks=lists, block_size=block_size, return_lse=True
        ),
        lambda mask, **x: plain(**x, **options, mask=mask.masked_fill(hidden, -torch.inf)),
        tensors | {"sinks": torch.randn(HEADS), "mask": torch.randn(SQ, SK)},
    )


def test_weights_of_numpy_arrays_and_lists(tensors):
    q, k, lists = tensors["q"].numpy(), tensors["k"].numpy(), random_lists((2, 4))
    weights = bandattn.weights(q, k, key_blocks=lists.tolist(), block_size=[2, np.int64(4)])
    assert np.array_equal(weights > 0, spelled_out(lists, (2, 4)).numpy())


@pytest.mark.parametrize("kind", ["q8_0", "q4_0", "int8"])
@pytest.mark.parametrize("block_size", [(1, 1), (SQ, 4)])
def test_a_quantised_paged_cache_whose_values_are_its_keys(tensors, kind, block_size):
    size = {"q8_0": 34, "q4_0": 18, "int8": 32}[kind]
    cache = torch.empty(10, 10, 2, size, dtype=torch.int8 if kind == "int8" else torch.uint8)
    stored = ("scale", torch.rand(10, 10, 2, 1) / 20 + 0.03) if kind == "int8" else ("format", kind)
    form = {f"{x}_{stored[0]}": stored[1] for x in "kv"} | {
        "block_table": torch.randperm(10).view(2, 5)
    }
    bandattn.append(cache, cache.clone(), tensors["k"], tensors["k"], at=0, **form)
    lists = random_lists(block_size)
    arguments = {"q": tensors["q"], "k": cache, "v": cache, "kv_len": SK, **form}
    out = bandattn.attention(**arguments, key_blocks=lists, block_size=block_size)
    wanted = bandattn.reference(**arguments, mask=spelled_out(lists, block_size))
    torch.testing.assert_close(out, wanted.float())


def test_compiled_and_mapped(tensors):
    def attend(lists):
        return bandattn.attention(**tensors, key_blocks=lists, block_size=(4, 3))

    lists = torch.stack([random_lists((4, 3)) for _ in range(2)])
    wanted = torch.stack([attend(x) for x in lists])
    assert torch.equal(torch.vmap(attend)(lists), wanted)
    assert torch.equal(
        torch.compile(attend, fullgraph=True, backend="aot_eager")(lists[0]), wanted[0]
    )


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"block_size": 4}, TypeError, "block_size is 4: it must be a pair"),
        ({"block_size": (4, 3, 1)}, TypeError, "it must be a pair"),
        ({"block_size": (2.5, 3)}, TypeError, "block_size is 2.5: it must be an integer"),
        ({"block_size": (4, -3)}, ValueError, "each must be 1 to"),
        ({"block_size": None}, ValueError, "key_blocks is set without block_size"),
        ({"key_blocks": None}, ValueError, "block_size is set without key_blocks"),
        ({"key_blocks": torch.zeros(2, 2, 3, 1)}, TypeError, "key_blocks"),
        ({"key_blocks": torch.full((2, 2, 3, 1), -2)}, ValueError, "key_blocks has -2"),
    ],
)
def test_refusals(tensors, trains, change, error, words):
    tensors["q"].requires_grad_(trains)
    options = {"key_blocks": random_lists((4, 3)), "block_size": (4, 3)}
    with pytest.raises(error, match=words):
        bandattn.attention(**tensors, **options | change)
