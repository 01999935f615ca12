"""The indexer and the gated delta rule, as the speedup over ggml's and over transformers'."""

import ctypes
import inspect
from collections.abc import Iterator
from functools import partial
from itertools import cycle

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


def _in_turn(runs: list[Run]) -> Run:
    turns = cycle(runs)
    return lambda: next(turns)()


def _delta_rule_against_ggml(count: int, gates: int, layers: int, rounds: int) -> float:
    """Ours has ggml's transposed state, and writes a new one, as it does in the plug-in."""
    from .peers.ggml import operator

    q, k, v, gate, beta = inputs = _tokens(count, gates)
    ours: list[Run] = []
    theirs: list[Run] = []
    for _ in range(layers):
        state, new_state = torch.randn(2, 1, HEADS, DIM, DIM).mT
        options = {"state": state, "state_out": new_state}
        ours.append(partial(bandattn.delta_rule, q, k, v, gate.squeeze(3), beta[..., 0], **options))
        theirs.append(operator("gated_delta_net", [*inputs, state.mT], ctypes.c_int64(1)))
    for run in ours + theirs:  # for the page faults
        run()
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
    from .peers.ggml import operator

    q, k = torch.randn(1, tokens, INDEXER_HEADS, DIM), torch.randn(1, keys, 1, DIM).half()
    weights = torch.randn(1, tokens, INDEXER_HEADS)
    mask = torch.full((1, 1, tokens, keys), -torch.inf).triu(keys - tokens + 1).half()
    theirs = operator("lightning_indexer", [q, k, weights[:, None], mask])
    scores = partial(bandattn.score_keys, q, k, weights, mask=mask)
    lists = partial(bandattn.select_keys, q, k, weights, mask=mask, top=TOP)
    name = f"indexer, {tokens} over {keys:,} keys"
    yield f"{name}, against ggml", time_ratio(theirs, scores, rounds)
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
