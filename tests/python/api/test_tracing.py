"""The functions that are no torch operators, under torch's tracers."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import bandattn

ANGLES, NUMBERS = torch.linspace(0, 1, 12).reshape(3, 4), torch.linspace(0, 1, 6).reshape(1, 3, 2)


def appended(x):
    cache = torch.zeros_like(x)
    bandattn.append(cache, None, x, None, at=0)
    return cache


FUNCTIONS = {
    "append": appended,
    "delta_rule": lambda x: bandattn.delta_rule(x, x, x, -NUMBERS, NUMBERS)[0],
    "dequantize": lambda x: bandattn.dequantize(x.half()),
    "rotary": lambda x: bandattn.rotary(x, ANGLES.cos(), ANGLES.sin(), at=0),
    "score_keys": lambda x: bandattn.score_keys(x, x, NUMBERS),
    "select_keys": lambda x: bandattn.select_keys(x, x, NUMBERS, top=2),
    "weights": lambda x: bandattn.weights(x, x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_graph_never_lacks_the_call_in_silence(name):
    with pytest.raises(NotImplementedError, match="cannot be traced into a graph"):
        make_fx(FUNCTIONS[name])(torch.randn(1, 3, 2, 8))


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_compiler_runs_it_between_graphs(name):
    compiled = torch.compile(FUNCTIONS[name], backend="eager")
    for x in torch.randn(2, 1, 3, 2, 8):
        assert torch.equal(compiled(x), FUNCTIONS[name](x))
