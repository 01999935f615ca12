"""The operator's results with the plug-in, against stock ggml and against float64."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

from ggml.calls import (
    MXFP4,
    TYPES,
    Call,
    numbers,
    poisoned,
    random_call,
    stored,
    weights_and_values,
)
from ggml.drivers import assert_same_bits, run, took_all

BATCHES, BATCH_SIZE = 6, 50


def seeds(batch):
    return range(batch * BATCH_SIZE, (batch + 1) * BATCH_SIZE)


def tolerance(call, weights, values, in_f32=False):
    """For each element. Over a cache that is not f32, the weights may be rounded, each on its own,
    and in int16 so may the values, relative to their largest channel."""
    bound = 1e-5 * (weights @ abs(values))
    if call.max_bias:
        bound *= 4  # distances make the scores large, and so their rounding errors
    spread = np.sqrt((weights**2).sum(-1, keepdims=True)) * abs(weights @ values)
    if call.k.dtype == call.v.dtype == bfloat16:
        bound += 2**-6 * (np.sqrt(weights**2 @ values**2) + spread)
    if not (in_f32 or np.float32 in (call.k.dtype, call.v.dtype)):
        bound += 2**-11 * np.sqrt(weights**2 @ (values**2).max(-1, keepdims=True))
    return bound


def is_within(bound, a, b):
    return bool((abs(a - b) <= bound).all())  # false for NaN


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_calls(batch):
    calls = [random_call(seed) for seed in seeds(batch)]
    ours, stock = run(calls, BANDATTN_GGML_COMPUTE="f32"), run(calls, preload=False)
    rounded = run(calls).outputs
    assert (ours.closing, stock.stderr) == (took_all(len(calls)), "")
    for seed, call, out, ggml in zip(seeds(batch), calls, ours.outputs, stock.outputs, strict=True):
        weights, values = weights_and_values(call)
        bound, default = tolerance(call, weights, values), rounded[seed % BATCH_SIZE]
        assert is_within(bound, default, weights @ values), f"seed {seed}, by default"
        bound = tolerance(call, weights, values, in_f32=True)
        assert is_within(bound, out, weights @ values), f"seed {seed}, against float64"
        assert is_within(2 * bound, out, ggml), f"seed {seed}, against ggml"

        # The tolerance would not let the loss of a key of median weight through.
        peaks = weights.max((0, 1, 2))
        if (seen := np.flatnonzero(peaks > 1e-4)).size:
            weights[..., seen[np.argsort(peaks[seen])[len(seen) // 2]]] = 0
            assert not is_within(2 * bound, weights @ values, ggml), f"seed {seed} is too lax"

    # ggml's tiled path does read hidden cells, so only the plug-in gets the poison.
    others = [replace(poisoned(call), threads=call.threads % 4 + 1) for call in calls]
    assert_same_bits(run(others).outputs, rounded)


def test_an_unknown_compute_type_leaves_the_calls_to_ggml():
    result = run([random_call(0)], BANDATTN_GGML_COMPUTE="fp32")
    assert "left 1 to ggml (1: the library refused: BANDATTN_GGML_COMPUTE must" in result.closing


def test_the_random_calls_are_of_every_kind():
    def kinds(c):
        (batch, heads, queries, dim), masked = c.q.shape, c.mask is not None
        paged = c.kv_rows is not None
        return {
            **{name: c.k.dtype == c.v.dtype == dtype for name, dtype in TYPES.items()},
            **{f"{n} threads": c.threads == n for n in (1, 2, 3, 4)},
            "mixed types": c.k.dtype != c.v.dtype,
            "no mask": not masked,
            "empty rows": masked and np.isneginf(c.mask).all(-1).any(),
            "padded mask": masked and c.mask.shape[2] > queries,
            "mask heads by remainder": masked and 1 < c.mask.shape[1] < heads,
            "mask sequences by remainder": masked and 1 < c.mask.shape[0] < batch,
            "K sequences by quotient": 1 < c.k.shape[0] < batch,
            "V heads differ": 1 < c.k.shape[1] != c.v.shape[1] > 1,
            "sinks": c.sinks is not None,
            "softcap": c.softcap != 0,
            "ALiBi": c.max_bias > 0 and heads & (heads - 1) != 0,
            "Dv differs": c.output_shape[3] != dim,
            "MLA": np.may_share_memory(c.k, c.v),
            "kv_rows in several sequences": paged and batch > 1,
            "kv_rows with holes": paged and (np.diff(np.sign(c.kv_rows + 1)) > 0).any(),
            "prefill": queries >= 64,
            "long decode": batch == queries == 1 and c.k.shape[2] >= 512 and not paged,
        }

    found = [kinds(random_call(seed)) for seed in range(BATCHES * BATCH_SIZE)]
    assert [kind for kind in found[0] if sum(each[kind] for each in found) < 3] == []


def first_call(wanted):
    return next(call for call in map(random_call, range(1000)) if wanted(call))


@pytest.mark.parametrize(("cache", "error"), [("f16", 2e-3), ("q8_0", 2e-3), ("bf16", 3e-2)])
def test_queries_that_the_cache_type_cannot_hold(cache, error):
    """In f32 they are not rounded. By default they are, with at most the error of the cache's type,
    or of f16 for a quantised one."""
    call = first_call(lambda c: c.k.dtype == c.v.dtype == TYPES[cache] and c.q.shape[2] >= 64)
    call = replace(call, q=np.random.default_rng(0).standard_normal(call.q.shape, np.float32))
    weights, values = weights_and_values(call)
    assert is_within(1e-5, run([call], BANDATTN_GGML_COMPUTE="f32").outputs[0], weights @ values)
    assert is_within(error, run([call]).outputs[0], weights @ values)


@pytest.mark.parametrize("isa", ["portable", "avx2"])
def test_the_instruction_set_can_be_capped(isa):
    calls = [random_call(seed) for seed in range(12)]
    result = run(calls, BANDATTN_ISA=isa)
    assert result.closing == took_all(len(calls))
    for call, out in zip(calls, result.outputs, strict=True):
        weights, values = weights_and_values(call)
        assert is_within(tolerance(call, weights, values), out, weights @ values)


@pytest.mark.parametrize("cache", ["f32", "f16", "bf16"])
def test_one_sequence_does_not_spoil_another(cache):
    """Cell j of a unified cache belongs to sequence j mod 4, and cell 8 holds an infinity."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 256, 64), np.float32)
    own = np.arange(256) % 4 == np.arange(4)[:, None]
    mask = np.where(own, 0, -np.inf).astype(np.float16)[None, None]
    k, v = k.astype(TYPES[cache]), v.astype(TYPES[cache])
    clean = Call(q[:, :, :4].copy(), k, v, mask, None, None, 0.125, 0, 0, threads=2)
    spoiled = replace(clean, v=v.copy())
    spoiled.v[0, 0, 8, 0] = np.inf
    wanted, found = run([clean, spoiled]).outputs
    assert np.isfinite(found).all((0, 1, 3)).tolist() == [False, True, True, True]
    assert_same_bits([found[:, :, 1:]], [wanted[:, :, 1:]])


@functools.cache
def plain_call():
    return first_call(lambda c: c.q.shape[3] == 64 and c.q.shape[2] == 5 and c.kv_rows is None)


def in_mxfp4(name):
    call = plain_call()
    return replace(call, **{name: stored(numbers(getattr(call, name)), MXFP4)})


def with_huge_heads():
    """In ggml's split-KV path, which writes to the work buffer before its first barrier."""
    rng = np.random.default_rng(0)
    q, k = (rng.standard_normal((1, 2, n, 1056), np.float32) for n in (1, 512))
    return replace(plain_call(), q=q, k=k, v=k, mask=None, sinks=None, max_bias=0)


def with_visible_padding_in_the_last_part():
    call = first_call(lambda c: c.kv_rows is not None and c.q.shape[0] == 4 and c.k.shape[2] > 99)
    rows = abs(call.kv_rows)
    rows[-1, 0] = -1
    mask = np.zeros((2, *call.mask.shape[1:]), np.float16)
    return replace(call, kv_rows=rows, mask=mask)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: in_mxfp4("k"), "a KV cache of an unknown type"),
        (lambda: in_mxfp4("v"), "a KV cache of an unknown type"),
        (lambda: replace(plain_call(), use_ref=True), "ggml's reference path"),
        (lambda: replace(plain_call(), stray_source=6), "an unknown input or parameter"),
        (lambda: replace(plain_call(), stray_source=9), "an unknown input or parameter"),
        (lambda: replace(plain_call(), stray_param=5), "an unknown input or parameter"),
        (lambda: replace(plain_call(), stray_param=15), "an unknown input or parameter"),
        (with_huge_heads, "the library refused: q has"),
        (with_visible_padding_in_the_last_part, "the library refused: block_table"),
    ],
)
def test_what_is_not_understood_is_left_to_ggml(make, reason):
    left = [replace(make(), threads=threads) for threads in (1, 2, 3, 4)]
    ours = run([*left, plain_call()])
    assert ours.closing.startswith(
        f"bandattn: took 1 attention calls and left 4 to ggml (4: {reason}"
    )
    first, second, _ = ours.stderr.splitlines()
    assert first.startswith(f"bandattn: leaving attention calls to ggml: {reason}")
    assert " is running attention, with its " in second
    assert_same_bits(ours.outputs[:4], run(left, preload=False).outputs)


def test_a_repeated_call_allocates_nothing():
    calls = [random_call(seed) for seed in range(20)]
    ours, stock = run(calls, "shared", "-a"), run(calls, "shared", "-a", preload=False)
    assert ours.closing == took_all(2 * len(calls))
    assert int(ours.stdout) == int(stock.stdout)  # ggml allocates a thread pool for each graph


def test_graphs_that_run_at_once():
    calls = [random_call(seed) for seed in range(20)] * 3
    together = run(calls, "shared", "-t", "3")
    assert together.closing == took_all(len(calls))
    assert_same_bits(together.outputs, run(calls).outputs)
