"""The fp8 tensors of flash-attn 3 and 4, and their descales.

A descale has a number for each sequence and KV head. No scale of a paged cache can say that, since
sequences may share pages. So the cache is read with a scale of 1: the descales of q and k go into
the queries, and that of v into the output.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._gpu import to_device
from .._flash_style import FP8, per_tensor_scale, per_token, unit_scales


class Descales:
    """Those of one call, for q, k and v. `starts` are the packed queries' cumulative lengths."""

    def __init__(
        self,
        qkv: Sequence[Tensor],
        descales: Sequence[Tensor | None],
        qv: Tensor | None,
        starts: Tensor | None,
    ) -> None:
        self._tensors, self._starts = dict(zip("qkv", qkv, strict=True)), starts
        self.in_use = any(x.dtype in FP8 for x in qkv)
        self._each = {of: self._checked(of, x) for of, x in zip("qkv", descales, strict=True)}
        if self.in_use and qv is not None:
            raise ValueError("qv is given: it does not work with fp8 tensors")

    def _checked(self, of: str, descale: Tensor | None) -> Tensor | None:
        """The descale as (B, Hk), or None for 1."""
        name, q, starts = f"{of}_descale", self._tensors["q"], self._starts
        if self._tensors[of].dtype not in FP8:
            # The original reads a descale only with fp8. To apply this one would give another
            # result than it does, and to ignore it would hide the caller's mistake.
            value = per_tensor_scale(name, descale)
            if not isinstance(value, Tensor) and value != 1:
                raise ValueError(f"{name} is {value}: it must be 1 or None, since {of} is not fp8")
            return None
        if descale is None:
            return None
        shape = len(q) if starts is None else len(starts) - 1, self._tensors["k"].shape[-2]
        each = to_device(descale, q.device).float()
        try:
            return each.expand(shape)
        except RuntimeError as error:
            raise ValueError(
                f"{name} has shape {tuple(each.shape)}: it must be (B, Hk) = {shape}"
            ) from error

    def _like(self, of: str, x: Tensor, starts: Tensor | None) -> Tensor | float:
        """A descale for each row of x, which is (B, S, heads, D), or packed by `starts`."""
        if (each := self._each[of]) is None:
            return 1.0
        head = torch.arange(x.shape[-2], device=x.device) * each.shape[1] // x.shape[-2]
        if starts is None:
            return each[:, None, head, None]
        sequence = per_token(torch.arange(len(each), device=starts.device), starts, len(x)).to(
            x.device
        )
        return each[sequence][:, head, None]

    def options(self) -> dict[str, Any]:
        if not self.in_use:
            return {}
        # An f16 query could overflow under its descales.
        in_bf16 = self._tensors["q"].dtype in (*FP8, torch.bfloat16)
        scales = unit_scales(self._tensors["k"], self._tensors["v"])
        return {**scales, "compute": torch.bfloat16 if in_bf16 else None}

    def queries(self) -> Tensor:
        q, starts = self._tensors["q"], self._starts
        if not self.in_use:
            return q
        return q.float() * self._like("q", q, starts) * self._like("k", q, starts)

    def new_tokens(self, of: str, x: Tensor | None, starts: Tensor | None) -> Tensor | None:
        """New keys or values in the units of the cache. Those in fp8 are so already."""
        if x is None or self._tensors[of].dtype not in FP8:
            return x
        if x.dtype in FP8:
            return x.float()
        return x.float() / self._like(of, x, starts)

    def output(self, out: Tensor) -> Tensor:
        """In q's type, or bf16 if that is fp8."""
        if not self.in_use:
            return out
        dtype = self._tensors["q"].dtype
        out = out * self._like("v", out, self._starts)
        return out.to(torch.bfloat16 if dtype in FP8 else dtype)
