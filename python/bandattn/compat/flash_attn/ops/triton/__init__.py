"""The name is the original's. Nothing here needs Triton."""

from . import rotary

__all__ = ["rotary"]
