"""Every private name of transformers that bandattn uses, by the feature that needs it.

Plain attention needs none of them. So when one moves, only its feature is lost.
"""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from pkgutil import resolve_name
from typing import Any

from ..._private_names import required

NAME = "bandattn"
FEATURES: list["Feature"] = []


def _name_of(need: str) -> str:
    return need.partition("(")[0]


def _check(need: str) -> None:
    found, parameters = required(_name_of(need)), re.findall(r"\w+", need.partition("(")[2])
    has = list(inspect.signature(found).parameters) if inspect.isfunction(found) else []
    if has[: len(parameters)] != parameters:
        name = _name_of(need).replace(":", ".")
        raise ImportError(f"transformers has changed the parameters of {name}")


class Feature:
    """`loss` says what happens without it. Each need is "module:attribute.attribute", and a
    function is followed by the leading parameters that we rely on."""

    def __init__(self, loss: str, *needs: str) -> None:
        self.loss, self.needs, self.names = loss, needs, [_name_of(need) for need in needs]
        self.problem: str | None = None
        try:
            for need in needs:
                _check(need)
        except ImportError as error:
            self.problem = f"{loss}, because {error}"
        FEATURES.append(self)

    def wrap(self, need: str, wrapper: Callable[..., Any]) -> None:
        if self.problem is None:
            module, _, path = _name_of(need).partition(":")
            parent, _, attribute = path.rpartition(".")
            wrap(resolve_name(f"{module}:{parent}"), attribute, wrapper)

    def get(self, need: str) -> Any:
        return required(_name_of(need)) if self.problem is None else None


def wrap(owner: Any, attribute: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function or method by `wrapper`, which gets the original as its first argument."""
    original = getattr(owner, attribute)

    @wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    setattr(owner, attribute, wrapped)


IMPLEMENTATION = "_attn_implementation"
SELECTION_MASK = "build_attention_mask_from_topk"  # each sparse model imports it by name
# Each hybrid model has its own copy of two of these.
DELTA_RULES = {
    *("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    *("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"),
}
DELTA_RULE_PARAMETERS = [
    *("query", "key", "value", "g", "beta"),
    *("initial_state", "output_final_state", "use_qk_l2norm_in_kernel", "kwargs"),
]
_MODEL, _MASKS = "transformers:PreTrainedModel", "transformers.masking_utils"
_BATCHING = "transformers.generation.continuous_batching"

# Where transformers has no hook, `register` wraps these.
POST_INIT = f"{_MODEL}.post_init(self)"
SWITCH = f"{_MODEL}.set_attn_implementation(self)"
CHOICE = f"{_MODEL}.get_correct_attn_implementation(self, requested_attention)"
BATCHING_CHOICE = f"{_BATCHING}:ContinuousBatchingManager.switch_to_cb_friendly_attn(self, model)"
MASK_CHOICE = f"{_BATCHING}.input_outputs:attn_mask_is_needed(config)"
BLOCK_TABLE_CHOICE = f"{_BATCHING}.initialization:ensure_block_table_is_available(config)"
PAGED_UPDATE = (
    f"{_BATCHING}:PagedAttentionCache.update(self, key_states, value_states, layer_idx, kwargs)"
)

_CHOSEN = f"transformers:PreTrainedConfig.{IMPLEMENTATION}"
_OMITS = (
    f"{_MASKS}:_ignore_causal_mask_sdpa(padding_mask, q_length, kv_length, q_offset, kv_offset)"
)
_LAYERS_BY_TYPE = f"{_BATCHING}.cache:group_layers_by_attn_type(config)"
_ALLOCATORS = f"{_BATCHING}.cache:ATTN_TYPE_TO_ALLOCATOR"

LOADING = Feature(
    "bandattn cannot inspect a model that is loaded: it gives no notices, the model's code sees "
    "eager attention's masks, and a process that unpickles the model must call register()",
    POST_INIT,
    CHOICE,
    _CHOSEN,
)
SWITCHING = Feature(
    "bandattn gives no notices for a model that is switched to it", SWITCH, CHOICE, _CHOSEN
)
ATTENTION_CLASSES = Feature("Models with a table of attention classes cannot be loaded", CHOICE)
FLASH_SUPPORT = Feature(
    "bandattn takes every model for one that supports flash attention",
    f"{_MODEL}._supports_flash_attn",
)
OMITTED_MASKS = Feature("Each layer follows its causal mask, even where SDPA would not", _OMITS)
SELECTION = Feature(
    "Sparse models build a dense mask of their selected keys",
    f"{_MASKS}:{SELECTION_MASK}(config, topk_indices, query_states, kv_length)",
)
BATCHING = Feature(
    "Continuous batching cannot use bandattn",
    BATCHING_CHOICE,
    MASK_CHOICE,
    _LAYERS_BY_TYPE,
    _CHOSEN,
)
BLOCK_TABLE = Feature(
    "Continuous batching gathers the keys at each step, with no block table",
    BLOCK_TABLE_CHOICE,
    PAGED_UPDATE,
    _ALLOCATORS,
    f"{_BATCHING}.cache_allocators:FullAttentionCacheAllocator.supports_block_table",
    *BATCHING.needs,
)
IN_PLACE_CACHE = Feature(
    "InPlaceCache cannot be used",
    "transformers.cache_utils:DynamicLayer.update(self, key_states, value_states)",
    "transformers.cache_utils:DynamicSlidingWindowLayer.get_mask_sizes(self, query_length)",
)

layers_by_type: Callable[[Any], dict[str, list[int]]] = BATCHING.get(_LAYERS_BY_TYPE)
_allocators: dict[str, Any] = BLOCK_TABLE.get(_ALLOCATORS)
_omits: Callable[..., Any] = OMITTED_MASKS.get(_OMITS)


def is_ours(config: Any) -> bool:
    return getattr(config, IMPLEMENTATION, None) == NAME


def choose_ours(config: Any) -> None:
    setattr(config, IMPLEMENTATION, {"": NAME})  # in this form, sub-configs keep theirs


def supports_flash(model: Any) -> bool:
    return FLASH_SUPPORT.problem is not None or bool(model._supports_flash_attn)


def sdpa_omits(request: dict[str, Any]) -> bool:
    """Whether SDPA would get None for this causal mask, and go by the layer's `is_causal`."""
    names = "attention_mask", "q_length", "kv_length", "q_offset", "kv_offset", "local_size"
    return OMITTED_MASKS.problem is None and bool(_omits(*(request.get(x) for x in names)))


def has_block_tables(config: Any) -> bool:
    return all(_allocators[kind].supports_block_table for kind in layers_by_type(config))


def _code_of(name: str, *captured: str) -> object:
    """The code of a mask function, or of the closure that a factory makes. A mask function is
    recognised by it, so one that a model or a later release adds is never mistaken for these."""
    feature = Feature(f"Masks that use {name} are built densely", f"{_MASKS}:{name}")
    if feature.problem is None:
        outer = getattr(inspect.unwrap(feature.get(feature.needs[0])), "__code__", None)
        for code in getattr(outer, "co_consts", ()) if captured else [outer]:
            if inspect.iscode(code) and set(code.co_freevars) == set(captured):
                return code
        feature.problem = f"{feature.loss}, because it is no longer a function of {captured}"
    return object()


CAUSAL = _code_of("causal_mask_function")
BIDIRECTIONAL = _code_of("bidirectional_mask_function")
AND = _code_of("and_masks", "mask_functions")
WINDOW = _code_of("sliding_window_overlay", "sliding_window")
BIDIRECTIONAL_WINDOW = _code_of("sliding_window_bidirectional_overlay", "sliding_window")
CHUNK = _code_of("chunked_overlay", "chunk_size", "left_padding")
PACKED = _code_of("packed_sequence_mask_function", "packed_sequence_mask")
BY_POSITION = _code_of("remap_positions_for_packed_sequence", "mask_function", "position_ids")
TERMS = CAUSAL, BIDIRECTIONAL, WINDOW, BIDIRECTIONAL_WINDOW, CHUNK, PACKED, BY_POSITION
