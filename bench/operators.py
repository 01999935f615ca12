"""The indexer and the gated delta rule, as the speedup over ggml's and over transformers'.

Ours run inside ggml, through the plug-in. That leaves ggml's reference path to ggml, which for
these two operators is its only path.
"""

import argparse
import ctypes
import inspect
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from pathlib import Path

import torch
from torch.nn.functional import normalize

import bandattn

from .timing import Run, time_ratio

Rows = Iterator[tuple[str, float]]

HEADS, KEY_HEADS, DIM, PROMPT = 32, 16, 128, 512  # Qwen3.5 4B's delta rule
COLD_STATES = 96  # of 2 MiB each, so that none is still in a cache when its turn comes again
INDEXER_HEADS, TOP = 64, 2048  # DeepSeek V3.2's


def _tokens(count: int, gates: int) -> list[torch.Tensor]:
    """q, k, v, the gate and beta, as ggml has them."""
    q, k = normalize(torch.randn(2, 1, count, KEY_HEADS, DIM), dim=-1)
    v, gate = torch.randn(1, count, HEADS, DIM), -torch.rand(1, count, HEADS, gates) / 8
    return [q, k, v, gate, torch.rand(1, count, HEADS, 1)]


def _in_turn(runs: tuple[Run, ...]) -> Run:
    turns = cycle(runs)
    return lambda: next(turns)()


def _delta_rule_against_ggml(count: int, gates: int, layers: int, rounds: int) -> float:
    """As in llama.cpp, the layers have their own states and share the memory for their results."""
    from .peers.ggml import operators

    inputs = _tokens(count, gates)
    calls = [[*inputs, state] for state in torch.randn(layers, 1, HEADS, DIM, DIM)]
    ours, theirs = zip(*operators("gated_delta_net", calls, ctypes.c_int64(1)), strict=True)
    return time_ratio(_in_turn(theirs), _in_turn(ours), rounds)


def _delta_rule_against_transformers(dtype: torch.dtype, rounds: int) -> float:
    """In a layer, q, k and v come from a convolution, which has the tokens innermost."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    mixed = torch.randn(1, 2 * KEY_HEADS + HEADS, DIM, PROMPT).to(dtype).permute(0, 3, 1, 2)
    gate, beta = (x[..., 0] for x in _tokens(PROMPT, 1)[3:])
    inputs = *mixed.split([KEY_HEADS, KEY_HEADS, HEADS], dim=2), gate, beta.to(dtype)
    stock = partial(inspect.unwrap(torch_chunk_gated_delta_rule), output_final_state=True)
    theirs = partial(stock, *inputs, use_qk_l2norm_in_kernel=True)
    return time_ratio(theirs, partial(bandattn.delta_rule, *inputs, normalize=True), rounds)


def _indexer(tokens: int, keys: int, rounds: int) -> Rows:
    from .peers.ggml import operators

    q, k = torch.randn(1, tokens, INDEXER_HEADS, DIM), torch.randn(1, keys, 1, DIM).half()
    weights = torch.randn(1, tokens, INDEXER_HEADS)
    mask = torch.full((1, 1, tokens, keys), -torch.inf).triu(keys - tokens + 1).half()
    ((ours, theirs),) = operators("lightning_indexer", [[q, k, weights[:, None], mask]])
    scores = partial(bandattn.score_keys, q, k, weights, mask=mask)
    lists = partial(bandattn.select_keys, q, k, weights, mask=mask, top=TOP)
    name = f"indexer, {tokens} over {keys:,} keys"
    yield f"{name}, against ggml", time_ratio(theirs, ours, rounds)
    yield (
        f"{name}, with the top {TOP:,} against the scores alone",
        time_ratio(scores, lists, rounds),
    )


def speedups(rounds: int) -> Rows:
    prompt = f"delta rule, {PROMPT} tokens"
    yield f"{prompt}, against ggml", _delta_rule_against_ggml(PROMPT, 1, 1, rounds)
    yield f"{prompt}, a gate for each channel", _delta_rule_against_ggml(PROMPT, DIM, 1, rounds)
    yield "delta rule, one token, cold", _delta_rule_against_ggml(1, 1, COLD_STATES, rounds)
    for name, dtype in ("f32", torch.float32), ("bf16", torch.bfloat16):
        speedup = _delta_rule_against_transformers(dtype, rounds)
        yield f"{prompt}, against transformers in {name}", speedup
    for tokens, keys in (32, 8192), (1, 8192), (1, 131072):
        yield from _indexer(tokens, keys, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.operators", description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    rounds = parser.parse_args().rounds
    # Before ggml is loaded, this does what a preload does.
    ctypes.CDLL(
        str(Path(bandattn._core.__file__).with_name("libbandattn_ggml.so")), ctypes.RTLD_GLOBAL
    )
    print(f"| Speedup with the {bandattn.info().isa} kernels | Figure |\n|---|--:|")
    for name, value in speedups(rounds):
        print(f"| {name} | {value:.2f} |", flush=True)


if __name__ == "__main__":
    main()
