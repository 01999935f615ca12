"""Unchanged PyTorch models, inside `sdpa.route()` and outside it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from bandattn.compat import sdpa

from .timing import Run, alternate, median_ratio, seconds_per_call, timed

WIDTH, HEADS, LAYERS = 384, 6, 2


def _encoder() -> nn.Module:
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, batch_first=True)
    return nn.TransformerEncoder(layer, LAYERS)


def _infer(batch: int, tokens: int, **options: Any) -> Run:
    model, x = _encoder().eval(), torch.randn(batch, tokens, WIDTH)
    return torch.no_grad()(lambda: model(x, **options))


def _train(batch: int, tokens: int) -> Run:
    model, x = _encoder(), torch.randn(batch, tokens, WIDTH)
    return lambda: model(x).sum().backward()


def _train_small_layer() -> Run:
    model, x = nn.TransformerEncoderLayer(64, 4, batch_first=True), torch.randn(2, 100, 64)
    return lambda: model(x).sum().backward()


def _one_query() -> Run:
    """all-MiniLM-L6-v2's shapes, where attention is the smallest share of the time."""
    config = transformers.BertConfig(
        hidden_size=WIDTH, intermediate_size=4 * WIDTH, num_hidden_layers=6, num_attention_heads=12
    )
    return partial(torch.no_grad()(transformers.BertModel(config).eval()), torch.arange(8)[None])


def _bare_call() -> Run:
    return partial(nn.functional.scaled_dot_product_attention, *torch.randn(3, 1, HEADS, 16, 64))


def _routed(run: Run) -> float:
    with sdpa.route() as calls:
        seconds = seconds_per_call(run)
    if not calls.routed + calls.passed:
        raise RuntimeError("the route saw no call")
    return seconds


def speedups(rounds: int) -> Iterator[tuple[str, float]]:
    padding = torch.arange(512) >= torch.tensor([512, 57, 57, 57])[:, None]
    runs = {
        "inference, 1 x 16 tokens": _infer(1, 16),
        "inference, 1 x 160 tokens": _infer(1, 160),
        "inference, 4 x 128 tokens": _infer(4, 128),
        "inference, 1 x 2,048 tokens": _infer(1, 2048),
        "inference, 4 x 512 tokens, two thirds padding": _infer(
            4, 512, src_key_padding_mask=padding
        ),
        "training with dropout, 1 x 16 tokens": _train(1, 16),
        "training with dropout, 2 x 128 tokens": _train(2, 128),
        "training with dropout, 1 x 256 tokens": _train(1, 256),
        "training with dropout, 1 x 1,024 tokens": _train(1, 1024),
        "training one layer of width 64, 2 x 100 tokens": _train_small_layer(),
        "MiniLM's shapes, 1 x 8 tokens": _one_query(),
        "SDPA alone, 1 x 16 tokens": _bare_call(),
    }
    for name, run in runs.items():
        times = alternate({"stock": timed(run), "routed": partial(_routed, run)}, rounds)
        yield name, median_ratio(times["stock"], times["routed"])
