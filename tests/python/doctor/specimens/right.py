"""Right kernels that round differently."""

import torch

import planted

from . import Specimen
from .tiled import Tiled


class SixteenBitOperands(Tiled):
    """As on tensor cores, with partial results stored in the output's type."""

    tile, split = 64, 512

    def rounded(self, x, dtype):
        return x.to(torch.float16 if dtype == torch.float32 else dtype).float()

    def one_split(self, scores, v, dtype):
        out, lse = super().one_split(scores, v, dtype)
        return self.rounded(out, dtype), lse


class PrescaledQuery(Tiled):
    """The scale and log2(e) are rounded into Q, and the maximum moves only if it rises by 8."""

    def scores(self, q, k, seen, scale, softcap):
        prescaled = (q * scale * 1.442695).bfloat16().float()
        return super().scores(prescaled, k, seen, 0.6931472, softcap)

    def maximum(self, old, scores):
        new = super().maximum(old, scores)
        return old.where(new < old + 8, new)


_TYPES = ("f32", "bf16", "f16")
_SDPA = torch.nn.functional.scaled_dot_product_attention
RIGHT = {
    **{f"plain in {x}": Specimen(planted.right, dtype=x) for x in _TYPES},
    **{f"PyTorch in {x}": Specimen(_SDPA, "sdpa", x) for x in _TYPES},
    **{f"16-bit operands in {x}": Specimen(SixteenBitOperands().dense, dtype=x) for x in _TYPES},
    **{f"plain gpt-oss in {x}": Specimen(planted.gpt_oss(), "gpt-oss", x) for x in _TYPES},
    "prescaled query": Specimen(PrescaledQuery().dense, dtype="bf16"),
    "tiled and packed": Specimen(Tiled().varlen),
    "tiled and paged": Specimen(Tiled().kvcache, dtype="f16"),
}
