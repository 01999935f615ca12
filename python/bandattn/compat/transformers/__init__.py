"""bandattn for Hugging Face transformers: `register()`, then `attn_implementation="bandattn"`."""

import warnings
from functools import cache

from transformers import AttentionInterface, AttentionMaskInterface

from . import _private
from ._attention import attention_forward
from ._batching import allow_bandattn, allow_block_table, ask_for_masks
from ._cache import InPlaceCache
from ._mask import make_mask
from ._models import add_to_attention_classes, prepare_models
from ._notices import NotUsedWarning
from ._packing import PackingWarning
from ._pages import write_pages

__all__ = ["InPlaceCache", "NotUsedWarning", "PackingWarning", "register"]


@cache
def _wrap_once() -> None:
    """None of these changes what a model with another attention implementation does."""
    _private.ATTENTION_CLASSES.wrap(_private.CHOICE, add_to_attention_classes)
    _private.LOADING.wrap(_private.POST_INIT, prepare_models)
    _private.SWITCHING.wrap(_private.SWITCH, prepare_models)
    _private.BATCHING.wrap(_private.BATCHING_CHOICE, allow_bandattn)
    _private.BATCHING.wrap(_private.MASK_CHOICE, ask_for_masks)
    _private.BLOCK_TABLE.wrap(_private.BLOCK_TABLE_CHOICE, allow_block_table)
    _private.BLOCK_TABLE.wrap(_private.PAGED_UPDATE, write_pages)
    for feature in _private.FEATURES:
        if feature.problem is not None:
            warnings.warn(feature.problem, RuntimeWarning, stacklevel=3)


def register() -> None:
    """Make `attn_implementation="bandattn"` available. Calling it again is harmless.

    It warns of each optional feature that this version of transformers has taken away.
    """
    AttentionInterface.register(_private.NAME, attention_forward)
    # Without a mask function of its own, an implementation gets no mask, and padding is lost.
    AttentionMaskInterface.register(_private.NAME, make_mask)
    _wrap_once()
