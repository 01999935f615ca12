"""flash-attn 4. After `install()`, `import flash_attn.cute` gives this module."""

from . import interface
from .interface import BlockScales, TensorwiseScales, flash_attn_func, flash_attn_varlen_func

__version__ = "4.0.0"  # of the API that this follows
__all__ = [
    "BlockScales",
    "TensorwiseScales",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "interface",
]
