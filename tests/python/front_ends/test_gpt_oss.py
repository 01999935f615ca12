"""The gpt-oss front end against the definition."""

import pytest
import torch

from bandattn.compat import gpt_oss
from definition import define


@pytest.mark.parametrize(("sq", "sk"), [(1, 32), (1, 128), (128, 128), (20, 300)])
@pytest.mark.parametrize("window", [None, 0, 16])
@pytest.mark.parametrize("start", [0, 5])
def test_it_keeps_the_prefix_and_the_sinks(sq, sk, window, start):
    q, (k, v) = torch.randn(2, sq, 2, 8, 64).bfloat16(), torch.randn(2, 2, sk, 2, 64).bfloat16()
    sinks = (2 * torch.randn(16)).bfloat16()
    out = gpt_oss.attention(q, k, v, sinks, 0.125, window, torch.tensor([start], dtype=torch.int32))
    *arrays, logits = (x.float().numpy() for x in (q.flatten(2, 3), k, v, sinks))
    wanted, _, _ = define(
        *arrays, sinks=logits, scale=0.125, causal=True, window=window, q_offset=start
    )
    torch.testing.assert_close(out, torch.from_numpy(wanted).flatten(2).bfloat16())


def test_no_sinks_is_a_logit_of_0():
    q, k = torch.zeros(1, 1, 1, 1, 64), torch.ones(1, 1, 1, 64)
    out = gpt_oss.attention_ref(q, k, k, None)
    assert (out.dtype, out.unique().tolist()) == (torch.bfloat16, [0.5])
