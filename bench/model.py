"""Tokens a second of a real model at a long context: our attention and cache, and stock."""

from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache

from bandattn.compat.transformers import InPlaceCache, register

from .timing import alternate, median_ratio, timed

NAME, CONTEXT, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4096, 8


@torch.no_grad()
def model(rounds: int) -> Iterator[tuple[str, float]]:
    register()
    prompt = torch.randint(1000, (1, CONTEXT))

    def decoder(attention: str, cache_type: Any) -> Callable[[], None]:
        net: Any = AutoModelForCausalLM.from_pretrained(
            NAME, attn_implementation=attention, dtype=torch.float32
        )
        cache = cache_type(config=net.config)
        net(prompt, cache=cache, logits_to_keep=1)

        def run() -> None:
            for _ in range(STEPS):
                net(prompt[:, :1], cache=cache)
            cache.crop(-STEPS)

        return run

    try:
        runs = {
            "bandattn": decoder("bandattn", InPlaceCache),
            "SDPA": decoder("sdpa", DynamicCache),
        }
    except OSError as error:
        print(f"skipped {NAME}: {error}")
        return
    times = alternate({name: timed(run) for name, run in runs.items()}, rounds)
    for name, seconds in times.items():
        yield f"SmolLM2 tokens a second at {CONTEXT} tokens, {name}", STEPS / median(seconds)
    yield "SmolLM2 speed against SDPA", median_ratio(times["SDPA"], times["bandattn"])
