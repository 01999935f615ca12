"""GPU tensors through the Python API. It needs only torch: python tests/gpu/test_torch.py

With BANDATTN_TEST_DEVICE=cpu it runs on the CPU, less its streams and graphs. That finds what is
wrong with the tests, or with a version of torch, before a GPU's time is spent on it.
"""

import os
import unittest
from functools import partial

import torch
from torch.testing import assert_close

import bandattn
from bandattn.compat import aiter, flash_attn, gpt_oss, sdpa
from bandattn.compat.flash_attn import hopper

DEVICE = os.environ.get("BANDATTN_TEST_DEVICE", "cuda")
BAND = {"window": 96, "sink_tokens": 2, "align": "bottom_right", "kv_len": [300, 211]}


def tensors(sq, dim=128, dtype=torch.bfloat16):
    torch.manual_seed(0)
    shapes = {"q": (2, sq, 8, dim), "k": (2, 300, 2, dim), "v": (2, 300, 2, dim), "sinks": (8,)}
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


def on_gpu(named):
    return {name: x.to(DEVICE) for name, x in named.items()}


def with_gradients(function, named):
    leaves = {name: x.detach().requires_grad_() for name, x in named.items()}
    out = function(**leaves)
    return [out.detach(), *torch.autograd.grad(out.square().sum(), list(leaves.values()))]


def captured(step):
    """Runs `step` in a graph, and returns a function that replays it."""
    step()
    if DEVICE == "cpu":
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    return lambda: graph.replay() or out


needs_a_gpu = unittest.skipIf(DEVICE == "cpu", "needs a GPU")


class OnTheGpu(unittest.TestCase):
    def assert_near(self, found, wanted, roundings):
        for x, exact in zip(found, wanted, strict=True):
            allowed = roundings * torch.finfo(x.dtype).eps * exact.abs().max().item()
            assert_close(x.cpu().double(), exact.double(), atol=allowed, rtol=0)

    def test_both_passes(self):
        options = {**BAND, "dropout": 0.1, "seed": 3}
        for dtype, roundings in ((torch.bfloat16, 3), (torch.float16, 3), (torch.float32, 30)):
            for sq, dim in ((1, 64), (7, 80), (150, 128)):
                named = tensors(sq, dim, dtype)
                wide = {name: x.double() for name, x in named.items()}
                wanted = with_gradients(partial(bandattn.reference, **options), wide)
                found = with_gradients(partial(bandattn.attention, **options), on_gpu(named))
                self.assert_near(found, wanted, roundings)

    def test_a_captured_decode_step_follows_its_lengths(self):
        q, k, v, sinks = on_gpu(tensors(1)).values()
        fresh, at = torch.randn_like(k[:, :1]), torch.tensor([10, 200], device=DEVICE)

        def step():
            bandattn.append(k, v, fresh, fresh, at=at)
            return bandattn.attention(q, k, v, sinks=sinks, causal=True, q_offset=at, kv_len=at + 1)

        replay = captured(step)
        at += 77
        out = replay()
        assert torch.equal(k[1, 277], fresh[1, 0])
        assert torch.equal(out, step())

    def test_fp8_front_ends_can_be_captured(self):
        q, k, v, _ = on_gpu(tensors(1)).values()
        k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
        descale, out = torch.full((2, 2), 0.5, device=DEVICE), torch.empty_like(q[:, 0])
        starts, lengths, table = (
            torch.tensor(x, device=DEVICE) for x in ([0, 1, 2], [300, 211], [[0], [1]])
        )
        descales = {"k_descale": descale, "v_descale": descale}

        def step():
            return [
                hopper.flash_attn_with_kvcache(
                    q, k, v, cache_seqlens=lengths, softmax_scale=0.1, **descales
                )[:, 0],
                aiter.unified_attention(
                    *(
                        q[:, 0],
                        k,
                        v,
                        out,
                        starts,
                        1,
                        lengths,
                        300,
                        0.1,
                        True,
                        (-1, -1),
                        table,
                        0,
                        None,
                    ),
                    **descales,
                ),
            ]

        replay = captured(step)
        descale.fill_(0.25)
        wide = [x.cpu().double() for x in (q, k, v)]
        wanted = bandattn.reference(wide[0], wide[1] / 4, wide[2] / 4, scale=0.1, kv_len=[300, 211])
        self.assert_near(replay(), [wanted[:, 0]] * 2, 3)

    @needs_a_gpu
    def test_dropout_cannot_be_captured(self):
        named = on_gpu(tensors(1))
        refusal = self.assertRaisesRegex(ValueError, "being captured")  # noqa: PT027
        with refusal, torch.cuda.graph(torch.cuda.CUDAGraph()):
            bandattn.attention(**named, dropout=0.1, seed=1)

    @needs_a_gpu
    def test_it_runs_on_the_current_stream(self):
        named = on_gpu(tensors(150))
        wanted, q = bandattn.attention(**named), torch.zeros_like(named["q"])
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            # A call on another stream would run during this delay, and read q while it is zero.
            # A call on this stream is right however long the delay is.
            torch.cuda._sleep(10**8)
            out = bandattn.attention(**{**named, "q": q.copy_(named["q"])})
        torch.cuda.synchronize()
        assert torch.equal(out, wanted)

    def test_front_ends(self):
        def results(q, k, v, sinks):
            cos, sin = k[0, :, 0, :16].contiguous(), v[0, :, 0, :16].contiguous()
            heads_first = (x.transpose(1, 2) for x in (q, k, v))
            parts = [bandattn.attention(q, k[:, n::2], v[:, n::2], return_lse=True) for n in (0, 1)]
            return [
                flash_attn.flash_attn_with_kvcache(
                    q, k.clone(), v.clone(), k[:, :7], v[:, :7], cos / 4, sin / 4, 137, causal=True
                ),
                aiter.flash_attn_func(
                    q, k, v, causal=True, window_size=(95, 0, 2), sink_ptr=sinks.float()
                ),
                gpt_oss.attention(q.unflatten(2, (2, 4)), k, v, sinks, 0.1, 96, 211),
                sdpa.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True),
                bandattn.merge(*zip(*parts, strict=True), sinks)[0],
            ]

        self.assert_near(results(**on_gpu(tensors(7))), results(**tensors(7)), 3)

    def test_autocast_and_the_compiler(self):
        named = on_gpu(tensors(20, dtype=torch.float32))
        compiled = torch.compile(
            partial(bandattn.attention, **BAND), fullgraph=True, backend="aot_eager"
        )
        with torch.autocast(DEVICE, torch.bfloat16):
            out = bandattn.attention(**named, **BAND)
            assert out.dtype == torch.bfloat16
            assert torch.equal(compiled(**named), out)

    @needs_a_gpu
    def test_tensors_in_the_wrong_place(self):
        named = on_gpu(tensors(1))
        for function, change in (
            (bandattn.attention, {"k": named["k"].cpu()}),
            (bandattn.reference, {}),
        ):
            with self.assertRaisesRegex(ValueError, "is not in"):  # noqa: PT027
                function(**named | change)


if __name__ == "__main__":
    unittest.main()
