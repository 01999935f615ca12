"""A test case in bandattn's own options, and its expected mask."""

import zlib
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ... import key_ranges
from ..._types import BandOptions
from .inputs import Inputs, generate
from .layouts import Layout

Options = dict[str, Any]
Visible = NDArray[np.bool_]  # (Sq, Sk), or with sequences and heads in front
Form = Literal["dense", "masked", "packed", "paged"]
PER_SEQUENCE = ("q_offset", "q_len", "kv_start", "kv_len")


class UsageError(Exception):
    """The doctor cannot work with what it was given. The message is one line."""


@dataclass(frozen=True)
class Case:
    """One call. `options` are those of `attention`, as plain numbers and lists.

    In a batch, `q_len`, `kv_len` and `q_offset` may be lists, and `sq` and `sk` are the padded
    lengths. The "masked" form gives the kernel the band, the lengths and ALiBi as a dense mask.
    """

    sq: int
    sk: int
    options: Options = field(default_factory=dict)
    form: Form = "dense"
    heads: int = 2
    kv_heads: int = 2
    dim: int = 64
    batch: int = 1
    inputs: Inputs = "normal"
    layout: Layout = "contiguous"
    page_size: int | None = None
    """In place of the convention's usual one."""

    def __str__(self) -> str:
        sizes = f"{counted(self.sq, 'query', 'queries')} and {counted(self.sk, 'key', 'keys')}"
        if self.batch == 1:
            return sizes
        unequal = len({*zip(self.q_lens, self.kv_lens, strict=True)}) > 1
        return f"{self.batch} sequences of {'up to ' * unequal}{sizes}"

    def __repr__(self) -> str:
        given = (f"{f.name}={x!r}" for f in fields(self) if (x := vars(self)[f.name]) != f.default)
        return f"Case({', '.join(given)})"

    def per_sequence(self, name: str, default: int = 0) -> list[int]:
        return [int(n) for n in np.broadcast_to(self.options.get(name, default), self.batch)]

    @property
    def q_lens(self) -> list[int]:
        return self.per_sequence("q_len", self.sq)

    @property
    def kv_lens(self) -> list[int]:
        return self.per_sequence("kv_len", self.sk)

    @property
    def kv_len(self) -> int:
        return max(self.kv_lens)

    @property
    def is_long(self) -> bool:
        return max(self.sq, self.sk) > 512

    @property
    def stresses(self) -> set[str]:
        """What sets the case apart from one short sequence of ordinary numbers."""
        traits = {
            "a batch": self.batch > 1,
            "over 512 keys": self.is_long,
            self.inputs: self.inputs != "normal",
            "large scores": self.inputs in ("large scores", "large dot products"),
            f"{self.layout} inputs": self.layout != "contiguous",
            "strided inputs": self.layout != "contiguous",
        }
        return {name for name, holds in traits.items() if holds}

    def generator(self) -> torch.Generator:
        """Seeded by the case, so that a kernel which remembers an earlier call is wrong."""
        return torch.Generator().manual_seed(zlib.crc32(repr(self).encode()))

    def random_inputs(self) -> list[Tensor]:
        """q, k and v as (B, S, H, D) in f32, with numbers that every float type holds exactly."""
        q_shape = self.batch, self.sq, self.heads, self.dim
        kv_shape = self.batch, self.sk, self.kv_heads, self.dim
        return generate(self.inputs, q_shape, kv_shape, self.generator())


def counted(n: int, one: str, many: str) -> str:
    return f"{n} {one if n == 1 else many}"


def canonical_options(options: Options) -> Options:
    """`window` and `causal` become `left` and `right`, and what is switched off is left out."""
    own = {name: x for name, x in options.items() if x is not None and x is not False}
    if own.pop("causal", False):
        own["right"] = 0
    if window := own.pop("window", None):
        own |= {"left": window - 1, "right": 0}
    return own


def offset_of(options: Options, sq: int, sk: int) -> Any:
    """The first query's position: one number, or one for each sequence."""
    own = {
        name: torch.tensor(x) if isinstance(x, list | tuple) else x for name, x in options.items()
    }
    if options.get("align") != "bottom_right":
        return own.get("q_offset", 0)
    return own.get("kv_len", own.get("kv_origin", 0) + sk) - own.get("q_len", sq)


def _visible_in_band(batch: int, sq: int, sk: int, band: Options) -> Visible:
    """(B, Sq, Sk)."""
    ranges = key_ranges(sq, sk, batch=batch, **band)
    j = np.arange(sk) + (band.get("kv_origin") or 0)
    seen: Visible = (j >= ranges.lo[..., None]) & (j < ranges.hi[..., None])
    if band.get("sink_tokens"):
        seen |= (j >= ranges.sink_lo[..., None]) & (j < ranges.sink_hi[..., None])
    return seen


def visible_in_batch(batch: int, sq: int, sk: int, options: Options) -> Visible:
    """The expected mask, as (B, 1 or H, Sq, Sk)."""
    band = {name: x for name, x in options.items() if name in BandOptions.__annotations__}
    seen, mask = _visible_in_band(batch, sq, sk, band), np.asarray(options.get("mask", True))
    return seen[:, None] & (mask if mask.dtype == bool else mask > -np.inf)


def visible_by_definition(sq: int, sk: int, options: Options) -> Visible:
    """The expected (Sq, Sk) mask of one sequence. All options must be part of the band."""
    seen: Visible = _visible_in_band(1, sq, sk, options)[0]
    return seen
