"""bandattn for Hugging Face transformers: `register()`, then `attn_implementation="bandattn"`."""

from functools import cache

from transformers import AttentionInterface, AttentionMaskInterface

from . import _private
from ._attention import attention_forward
from ._batching import keep_our_attention, keep_the_block_table
from ._cache import InPlaceCache
from ._mask import make_mask, note_positions
from ._models import NotUsedWarning, after_building, before_building
from ._packing import PackingWarning

__all__ = ["InPlaceCache", "NotUsedWarning", "PackingWarning", "register"]


@cache
def _wrap_once() -> None:
    """None of these changes what a model with another attention implementation does."""
    _private.wrap("transformers:PreTrainedModel.get_correct_attn_implementation", before_building)
    _private.wrap("transformers:PreTrainedModel.post_init", after_building)
    _private.wrap("transformers:PreTrainedModel.set_attn_implementation", after_building)
    _private.wrap(_private.MASK_ARGUMENTS, note_positions)
    _private.wrap(_private.BATCHING_CHOICE, keep_our_attention)
    _private.wrap(_private.BLOCK_TABLE_CHOICE, keep_the_block_table)


def register() -> None:
    """Make `attn_implementation="bandattn"` available. Calling it again is harmless."""
    AttentionInterface.register(_private.NAME, attention_forward)
    # Without a mask function of its own, an implementation gets no mask, and padding is lost.
    AttentionMaskInterface.register(_private.NAME, make_mask)
    _wrap_once()
