"""The shapes that are timed. All are causal and bottom-right aligned unless they say otherwise."""

from dataclasses import dataclass
from typing import Any

import torch

import bandattn


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    heads: int
    kv_heads: int
    dim: int
    sq: int
    sk: int
    causal: bool = True
    window: int | None = None
    sinks: bool = False

    @property
    def band(self) -> dict[str, Any]:
        return {"causal": self.causal, "window": self.window, "align": "bottom_right"}

    @property
    def flop(self) -> int:
        """Of the two products, over the visible keys alone."""
        ranges = bandattn.key_ranges(self.sq, self.sk, **self.band)
        return int((ranges.hi - ranges.lo).sum()) * self.batch * self.heads * 4 * self.dim

    def tensors(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Heads first: (B, heads, tokens, D)."""
        generator = torch.Generator().manual_seed(0)

        def normal(heads: int, tokens: int) -> torch.Tensor:
            return torch.randn(self.batch, heads, tokens, self.dim, generator=generator).to(dtype)

        return (
            normal(self.heads, self.sq),
            normal(self.kv_heads, self.sk),
            normal(self.kv_heads, self.sk),
        )


WORKLOADS = [
    Workload("llama-prefill", 1, 32, 8, 128, 2048, 2048),
    Workload("llama-continue", 1, 32, 8, 128, 256, 8192),
    Workload("gptoss-full", 1, 64, 8, 64, 2048, 2048, sinks=True),
    Workload("gptoss-window", 1, 64, 8, 64, 2048, 2048, sinks=True, window=128),
    Workload("encoder", 8, 12, 12, 64, 512, 512, causal=False),
    Workload("head512", 1, 8, 2, 512, 1024, 1024),
    Workload("llama-decode", 1, 32, 8, 128, 1, 32768),
    Workload("gptoss-decode", 16, 64, 8, 64, 1, 4096, sinks=True),
    Workload("short-decode", 1, 32, 8, 128, 1, 256),
]
