"""The options for one shard of the keys."""

from typing import Any

import torch
from torch import Tensor


def _at_most(x: Tensor, end: Tensor) -> Tensor:
    return x.minimum(end.to(x.device) if end.ndim else end)


def options_for_shard(options: dict[str, Any], origin: Any, size: int) -> dict[str, Any]:
    """`kv_start` and `kv_len` refer to the whole sequence, so clamp them to the shard's end."""
    lengths = {
        name: _at_most(torch.as_tensor(options[name]), torch.as_tensor(origin) + size)
        for name in ("kv_start", "kv_len")
        if options.get(name) is not None
    }
    return {**options, **lengths, "kv_origin": origin}
