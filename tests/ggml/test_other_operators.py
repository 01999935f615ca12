"""ggml's indexer and gated delta rule, by both ways in, against ggml's own results."""

import shutil
from dataclasses import dataclass, replace

import numpy as np
import pytest

from ggml.calls import MXFP4, TYPES, numbers, random_call, stored
from ggml.drivers import BUILD, PLUG_IN, assert_same_bits, run, run_command, took_all

INDEXER, DELTA_RULE = 1, 2


@dataclass(frozen=True)
class Call:
    operation: int
    sources: tuple
    output_size: int
    threads: int
    states: int = 0
    use_ref: bool = False
    stray_source: int = 0
    stray_param: int = 0

    @property
    def fields(self):
        shared = self.threads, self.use_ref, self.stray_source, self.stray_param
        return self.operation, *shared, self.states, 0, 0, 0, 0, 0

    @property
    def output_shape(self):
        return 1, 1, 1, self.output_size


def indexer_call(seed, cache_type=None):
    rng = np.random.default_rng(seed)
    batch, masks = [(1, 1), (2, 2), (4, 1), (4, 2)][seed % 4]
    heads, tokens, keys = rng.choice([1, 4, 64]), rng.choice([1, 3, 21]), rng.choice([5, 256, 1100])
    cache_type = cache_type or list(TYPES.values())[seed % len(TYPES)]
    q = rng.standard_normal((batch, tokens, heads, 64), np.float32)
    k = stored(rng.standard_normal((batch, keys + 3, 1, 64), np.float32), cache_type)[:, :keys]
    weights = rng.standard_normal((batch, 1, tokens, heads), np.float32)
    bias = rng.standard_normal((masks, 1, tokens, keys)) * (seed % 3 == 0)
    is_hidden = np.arange(keys) > rng.integers(keys, size=(masks, 1, tokens, 1))
    is_hidden |= rng.random(bias.shape) < 0.3 * (seed % 2)
    mask = np.where(is_hidden, -np.inf, bias).astype(np.float16)
    return Call(INDEXER, (q, k, weights, mask, None, None), batch * tokens * keys, 1 + seed % 3)


def delta_rule_call(seed):
    rng = np.random.default_rng(seed)
    batch, tokens, states = rng.choice([1, 3]), rng.choice([1, 2, 5, 70]), rng.choice([1, 1, 4])
    key_heads, dim = rng.choice([1, 2, 3]), rng.choice([8, 24, 128])
    heads = key_heads * rng.choice([1, 2])
    # As in llama.cpp, they are views of one projection.
    qkv = rng.standard_normal((batch, tokens, 2 * key_heads + heads, dim), np.float32) / dim**0.5
    q, k, v = np.split(qkv := qkv.astype(np.float32), [key_heads, 2 * key_heads], axis=2)
    if seed % 5 == 0:
        q, k = q[:1], k[:1]
    gate = -rng.random((batch, tokens, heads, dim if seed % 2 else 1), np.float32)
    beta = rng.random((batch, tokens, heads, 1), np.float32)
    state = rng.standard_normal((batch, heads, dim, dim), np.float32)
    size = batch * heads * dim * (tokens + states * dim)
    return Call(DELTA_RULE, (q, k, v, gate, beta, state), size, 1 + seed % 3, states)


CALLS = [*map(indexer_call, range(20)), *map(delta_rule_call, range(30)), random_call(0)]
CLOSING = f"{took_all(51)}; the indexer made 20 of our calls; the delta rule made 30 of our calls"


def copied(calls, folder):
    shutil.copy(PLUG_IN.with_name("libggml-cpu-bandattn.so"), folder)
    return run_command(calls, [BUILD / "driver_linked_registry"], [folder], {})


def tolerance(call, wanted):
    """The indexer's terms cancel, so there it is two roundings of the sum of their sizes."""
    if call.operation == DELTA_RULE:
        return 2e-6 * np.nanmax(np.abs(wanted))
    q, k, weights, *_ = call.sources
    sizes = np.einsum("bihd,bjd,bih->bij", abs(q), abs(numbers(k)[:, :, 0]), abs(weights[:, 0]))
    return 2 * np.finfo(np.float32).eps * sizes.max()


def test_the_results_are_ggmls_by_both_ways(tmp_path):
    """A state that ggml does not write stays NaN, and a hidden key scores -inf."""
    ours, theirs = run(CALLS), run(CALLS[:-1], preload=False)
    assert ours.closing == CLOSING
    for name in "attention", "the indexer", "the delta rule":
        assert ours.stderr.count(f" is running {name}, ") == 1
    for call, got, wanted in zip(CALLS[:-1], ours.outputs, theirs.outputs, strict=False):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance(call, wanted))
    through_the_file = copied(CALLS, tmp_path)
    assert through_the_file.closing == CLOSING
    assert_same_bits(through_the_file.outputs, ours.outputs)


def with_fewer_query_sequences():
    call = next(c for c in map(delta_rule_call, range(1, 99)) if len(c.sources[0]) == 3)
    q, k, *rest = call.sources
    doubled = (np.concatenate([x, x]) for x in rest)
    return replace(call, sources=(q, k, *doubled), output_size=2 * call.output_size)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (replace(indexer_call(1), stray_source=4), "an unknown input or parameter"),
        (replace(indexer_call(1), stray_param=1), "an unknown input or parameter"),
        (replace(delta_rule_call(1), stray_source=6), "an unknown input or parameter"),
        (replace(delta_rule_call(1), stray_param=1), "an unknown input or parameter"),
        (replace(delta_rule_call(1), use_ref=True), "ggml's reference path was asked for"),
        (indexer_call(1, MXFP4), "a KV cache of an unknown type"),
        (with_fewer_query_sequences(), "an unexpected type, shape or stride"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_is_not_understood_is_left(call, reason, tmp_path):
    theirs = run([call], preload=False).outputs
    for ours in run([call]), copied([call], tmp_path):
        assert f"left 1 to ggml (1: {reason})" in ours.closing
        assert_same_bits(ours.outputs, theirs)
