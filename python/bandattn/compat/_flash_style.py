"""What flash-attn's calls share with AITER's."""

from collections.abc import Sequence
from typing import Any


def band_of(causal: bool, window_size: Sequence[int]) -> dict[str, Any]:
    """Both ends are inclusive, a negative one is none, and `causal` overrides the right one."""
    left, right = (None if bound < 0 else bound for bound in window_size[:2])
    return {"left": left, "right": 0 if causal else right, "align": "bottom_right"}
