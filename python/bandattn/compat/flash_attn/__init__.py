"""flash-attn 2's functions. After `install()`, `import flash_attn` gives this module."""

import sys

from . import bert_padding, flash_attn_interface
from .bert_padding import (
    index_first_axis,
    index_first_axis_residual,
    index_put_first_axis,
    pad_input,
    unpad_input,
    unpad_input_for_concatenated_sequences,
)
from .flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__version__ = "2.8.4"  # of the API that this follows; model code compares it
__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "install",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def install() -> None:
    """Make `import flash_attn` give this module, for the rest of this process."""
    this = sys.modules[__name__]
    if sys.modules.setdefault("flash_attn", this) is not this:
        raise RuntimeError("another flash_attn is already imported: call install() before that")
    sys.modules["flash_attn.bert_padding"] = bert_padding
    sys.modules["flash_attn.flash_attn_interface"] = flash_attn_interface
