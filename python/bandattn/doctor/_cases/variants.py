"""Variants of a call, each with one mistake that kernels or their callers are known to make."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import attention
from .case import Options, offset_of

_IGNORABLE = {
    "left": "window",
    "right": "causal",
    "sink_tokens": "sink tokens",
    "kv_start": "left padding",
    "kv_len": "length",
    "mask": "mask",
    "chunk": "chunk",
    "softcap": "softcap",
    "alibi_slopes": "ALiBi",
    "scale": "scale",
}


@dataclass(frozen=True)
class Variant:
    kind: str
    options: Options
    misreads: Callable[[Tensor], Tensor] = lambda x: x
    """From K or V to what is read in its place."""

    def output(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = self.misreads(k), self.misreads(v)
        out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=torch.float32)
        attention(q, k, v, **{**self.options, "compute": torch.float32}, out=out)
        return out


def _changes(o: Options, sq: int, sk: int, dim: int) -> Iterator[tuple[str, dict[str, Any]]]:
    offset = offset_of(o, sq, sk)
    if positional := o.keys() & {"left", "right", "chunk", "alibi_slopes"}:
        yield "top-left alignment", {"align": "top_left", "q_offset": None}
        if "kv_len" in o:
            yield "aligned to the cache's capacity", {"align": None, "q_offset": sk - sq}
        yield "cached prefix skipped", {"kv_start": torch.as_tensor(offset).clamp(0, sk)}
    for bound, name in (("left", "window"), ("right", "right bound")):
        if bound in o:
            yield f"{name} one key too wide", {bound: o[bound] + 1}
        if o.get(bound):
            yield f"{name} one key too narrow", {bound: o[bound] - 1}
    if o.get("right") == 0:
        earlier = {"left": o["left"] - 1} if o.get("left") else {}
        yield "own key hidden", {"align": None, "q_offset": offset - 1, **earlier}
    for option, name in _IGNORABLE.items():
        if option in o:
            yield (
                f"{'right bound' if option == 'right' and o[option] else name} ignored",
                {option: None},
            )
    if positional:  # after "causal ignored", which a single query cannot tell from it
        yield "bottom-right alignment", {"align": "bottom_right", "q_offset": None}
    kv_len, q_len = torch.as_tensor(o.get("kv_len", sk)), torch.as_tensor(o.get("q_len", sq))
    if kv_len.numel() > 1:
        for whose, length in (("sequence 0", kv_len[0]), ("the longest sequence", kv_len.max())):
            kind = f"length of {whose} used for all"
            yield kind, {"kv_len": length}
            yield kind, {"kv_len": length, "align": "bottom_right", "q_offset": None}
    for tile in (8, 16, 32, 64, 128, 256):
        fixed = {"align": None, "q_offset": offset}
        yield "partial tile of keys lost", fixed | {"kv_len": kv_len // tile * tile}
        yield "partial tile of queries lost", fixed | {"q_len": q_len // tile * tile}

    scale = o.get("scale", dim**-0.5)
    if "sinks" in o:
        sinks = torch.as_tensor(o["sinks"]).double()
        yield "sinks dropped", {"sinks": None}
        yield "sinks scaled like scores", {"sinks": sinks * scale}
        yield "sinks counted twice", {"sinks": sinks + torch.tensor(2.0).log()}
    if o.get("softcap"):
        yield "softcap before the scale", {"softcap": o["softcap"] * abs(scale)}
    others = {
        "1": 1,
        "1 / D": 1 / dim,
        "twice applied": scale**2,
        "times log2(e)": scale * 1.442695,
        "times ln 2": scale * 0.693147,
    }
    for name, other in others.items():
        yield f"other scale ({name})", {"scale": other}


def variants(options: Options, q: Tensor, k: Tensor) -> Iterator[Variant]:
    """The variants of a call with canonical options, the likeliest mistake first."""
    for kind, change in _changes(options, q.shape[-3], k.shape[-3], q.shape[-1]):
        yield Variant(kind, {name: x for name, x in (options | change).items() if x is not None})
    if 1 < k.shape[-2] < q.shape[-2]:
        group = q.shape[-2] // k.shape[-2]
        yield Variant("wrong KV head (h mod Hk)", options, lambda x: torch.cat([x] * group, -2))
    if k.ndim == 4 and len(k) > 1 and "block_table" not in options:
        yield Variant("keys of sequence 0 used for all", options, lambda x: x[:1].expand_as(x))
