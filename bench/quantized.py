"""What a quantised KV cache costs: time against an f16 cache, and a model's perplexity."""

from collections.abc import Iterator
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import bandattn
from bandattn._formats import BLOCK_CHANNELS, FORMATS
from bandattn.compat.transformers import InPlaceCache, register

from .model import NAME
from .timing import alternate, median_ratio, timed
from .workloads import Problem, Workload

Rows = Iterator[tuple[str, float]]

CODE_TYPES = {"int8": torch.int8, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
KV_HEADS = 8
CACHED_ELEMENTS = 1 << 27  # so that even q4_0 comes from memory

# The size of the GQA group, the head size, and the tokens in the step.
STEPS = [(1, 128, 1), (2, 64, 1), (4, 128, 1), (4, 256, 1), (8, 64, 1), (16, 128, 1), (4, 128, 8)]
CHUNKS, CHUNK_TOKENS = 4, 1024  # for the perplexity


def _over_cache_in(name: str, p: Problem) -> partial[Any]:
    """int8 and fp8 get a scale for each token and head."""
    q, k, v = p.views
    options: dict[str, Any]
    if name in FORMATS:
        size = p.w.dim // BLOCK_CHANNELS * FORMATS[name].block_bytes
        caches = torch.empty(2, *k.shape[:3], size, dtype=torch.uint8)
        options, computed = {"k_format": name, "v_format": name}, False
    else:
        caches, scales = (
            torch.empty(2, *k.shape, dtype=CODE_TYPES[name]),
            torch.empty(2, *k.shape[:3], 1),
        )
        options, computed = {"k_scale": scales[0], "v_scale": scales[1]}, True
    k_cache, v_cache = caches
    bandattn.append(
        k_cache, v_cache, k, v, at=0, compute_k_scale=computed, compute_v_scale=computed, **options
    )
    return partial(bandattn.attention, q, k_cache, v_cache, compute=q.dtype, **p.w.band, **options)


def _workloads() -> Iterator[Workload]:
    for group, dim, tokens in STEPS:
        name, keys = f"group {group}, D {dim}, Sq {tokens}", CACHED_ELEMENTS // (2 * KV_HEADS * dim)
        yield Workload(name, 1, group * KV_HEADS, KV_HEADS, dim, tokens, keys, token_major=True)
    yield Workload("decode at 256 keys", 1, 32, 8, 128, 1, 256, token_major=True)
    yield Workload("prefill", 1, 32, 8, 128, 1024, 1024, token_major=True)


def times(rounds: int) -> Rows:
    names = [*FORMATS, *CODE_TYPES]
    for w in _workloads():
        p = Problem(w, "f16")
        runs = {"f16": p.ours(), **{name: _over_cache_in(name, p) for name in names}}
        seconds = alternate({name: timed(run) for name, run in runs.items()}, rounds)
        for name in names:
            yield f"time against f16, {w.name}, {name}", median_ratio(seconds[name], seconds["f16"])


@torch.no_grad()
def perplexities(rounds: int) -> Rows:
    """On Python's help text, with f32 weights. Every key and value goes through the cache."""
    register()
    try:
        model = AutoModelForCausalLM.from_pretrained(
            NAME, attn_implementation="bandattn", dtype=torch.float32
        )
    except OSError as error:
        print(f"skipped {NAME}: {error}")
        return
    text = "".join(topics.values())[: 8 * CHUNKS * CHUNK_TOKENS]
    tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids
    chunks = tokens[0, : CHUNKS * CHUNK_TOKENS].view(CHUNKS, 1, -1)
    caches: dict[str, dict[str, Any]] = {
        "f16": {"dtype": torch.float16},
        **{name: {"k_format": name, "v_format": name} for name in FORMATS},
        "q8_0 keys and q4_0 values": {"k_format": "q8_0", "v_format": "q4_0"},
        **{name: {"dtype": dtype} for name, dtype in CODE_TYPES.items()},
    }
    for name, stored_as in caches.items():
        losses = [
            model(x, labels=x, cache=InPlaceCache(model.config, **stored_as)).loss for x in chunks
        ]
        yield f"perplexity of SmolLM2-135M, {name}", float(torch.stack(losses).mean().exp())
