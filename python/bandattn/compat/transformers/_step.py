"""The shortest way for the commonest call: one query that sees every key.

Between a model's matrix products Python runs with cold caches. The general path then takes longer
than the attention of a few hundred keys.
"""

from typing import Any

import torch
from torch import Tensor

from ... import _calls, _core
from ..._arrays import needs_operator
from ._mask import BandMask
from ._notices import wants_weights

# With a band for its mask, these decide nothing for a single query.
_INERT_KEYWORDS = {"position_ids", "cache_position", "use_cache", "sliding_window", "is_causal"}


def plain_step(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: Any, keywords: dict[str, Any]
) -> Tensor | None:
    """Returns None for any other call, and for one that the general path must refuse in words."""
    if torch.compiler.is_compiling() or type(mask) is not BandMask or not mask.open_keys:
        return None
    if type(key) is not Tensor or type(value) is not Tensor or type(scale) is not float:
        return None
    for name, given in keywords.items():
        if not (name in _INERT_KEYWORDS or given is None):
            return None
    batch, heads, tokens, _ = query.shape
    if tokens != 1 or mask.open_keys != key.shape[2] or mask.materialized is not None:
        return None
    if needs_operator(query, (query, key, value)) or wants_weights() or not query.is_cpu:
        return None
    if query.is_neg() or key.is_neg() or value.is_neg():
        return None
    out = query.new_empty(batch, 1, heads, value.shape[3])
    try:
        _calls.attend({"q": query, "k": key, "v": value, "scale": scale, "out": out}, _core.step)
    except (ValueError, TypeError):
        return None
    return out
