"""flash-attn 2's functions, with version 3's in `hopper` and version 4's in `cute`.

After `install()`, `import flash_attn` gives this module.
"""

import sys

from . import bert_padding, cute, flash_attn_interface, hopper, layers, ops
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
    """Serve `import flash_attn` and `import flash_attn_interface`, for the rest of this process."""
    # Each submodule is listed, or the import system would load a second copy under the new name.
    submodules = (
        *(bert_padding, flash_attn_interface, cute, cute.interface),
        *(layers, layers.rotary, ops, ops.triton, ops.triton.rotary),
    )
    served = {
        "flash_attn": sys.modules[__name__],
        "flash_attn_interface": hopper,
        **{"flash_attn" + module.__name__.removeprefix(__name__): module for module in submodules},
    }
    for name, module in served.items():
        if sys.modules.get(name, module) is not module:
            raise RuntimeError(f"another {name} is already imported: call install() before that")
    sys.modules.update(served)
