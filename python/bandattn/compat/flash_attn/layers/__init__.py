"""Of flash-attn's layers, the rotary embedding."""

from . import rotary

__all__ = ["rotary"]
