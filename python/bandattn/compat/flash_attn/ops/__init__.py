"""Of flash-attn's other operations, the rotary embedding."""

from . import triton

__all__ = ["triton"]
