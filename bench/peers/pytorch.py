"""PyTorch's scaled_dot_product_attention."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from ..workloads import Problem
from . import Form

VERSION = torch.__version__


def forms(p: Problem, threads: int) -> Iterator[Form]:
    w = p.w
    torch.set_num_threads(threads)
    if w.sees_all:
        yield Form("folded", partial(sdpa, p.folded_q, p.k, p.v), lambda out: out)
        if w.v_dim:  # the fused kernel needs Dv == D
            yield Form(
                "folded, V = K",
                partial(sdpa, p.folded_q, p.k, p.k),
                lambda out: out,
            )
    elif w.is_plain_causal:
        yield Form(
            "causal", partial(sdpa, p.q, p.k, p.v, is_causal=True, enable_gqa=True), lambda out: out
        )
    else:
        bias = p.bias(p.q.dtype)
        yield Form("mask", partial(sdpa, p.q, p.k, p.v, bias, enable_gqa=True), lambda out: out)
        folded = bias.repeat(w.heads // w.kv_heads, 1)
        yield Form("folded mask", partial(sdpa, p.folded_q, p.k, p.v, folded), lambda out: out)
