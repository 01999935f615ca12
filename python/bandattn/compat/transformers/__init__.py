"""bandattn for Hugging Face transformers: `register()`, then `attn_implementation="bandattn"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from ._attention import attention_forward
from ._cache import InPlaceCache
from ._mask import make_mask

__all__ = ["InPlaceCache", "register"]


def register() -> None:
    """Make `attn_implementation="bandattn"` available. Calling it again is harmless."""
    AttentionInterface.register("bandattn", attention_forward)
    # Without a mask function of its own, an implementation gets no mask, and padding is lost.
    AttentionMaskInterface.register("bandattn", make_mask)
