"""What a model expects of its attention. bandattn stands in for the model's default."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch.nn import Module
from transformers import PreTrainedModel

from ._private import supports_flash
from ._source import assigns_to_a_mask, computes_with_a_mask, has_own_attention, own_bases


@dataclass(frozen=True)
class Traits:
    default: str | None = None  # "sdpa" or "eager"; None for a layer outside any model
    supports_flash: bool = True
    own_attention: tuple[str, ...] = ()  # the classes of layer that attend by themselves
    computes_with_masks: bool = False
    assigns_to_masks: bool = False
    modules: tuple[str, ...] = ()  # the Python modules that hold its code

    @property
    def wants_bool_masks(self) -> bool:
        """Code that computes with a mask may be right only for the one that it gets by default.
        But a layer with its own attention takes its eager path under any name but "sdpa"."""
        return self.default == "sdpa" and self.computes_with_masks and not self.own_attention

    @property
    def batches_without_masks(self) -> bool:
        """Flash attention gets no mask under continuous batching, so such a model needs none."""
        return self.supports_flash and not (self.computes_with_masks or self.own_attention)


# By the id of a config, which is all that a mask function gets. An attribute would be saved in
# config.json, and configs cannot be hashed.
_by_config: dict[int, Traits] = {}
_UNKNOWN = Traits()


def traits_of(config: Any) -> Traits:
    return _by_config.get(id(config), _UNKNOWN)


def traits_of_layer(layer: Module) -> Traits:
    return traits_of(getattr(layer, "config", None))


def remember(config: Any, traits: Traits) -> None:
    if id(config) not in _by_config:
        weakref.finalize(config, _by_config.pop, id(config))
    _by_config[id(config)] = traits


def find_traits(model: PreTrainedModel, parts: list[Module]) -> Traits:
    kinds: set[type] = {type(part) for part in (model, *parts)}
    return Traits(
        default="eager" if model.get_correct_attn_implementation(None) == "eager" else "sdpa",
        supports_flash=supports_flash(model),
        own_attention=tuple(sorted(kind.__name__ for kind in kinds if has_own_attention(kind))),
        computes_with_masks=any(computes_with_a_mask(kind) for kind in kinds),
        assigns_to_masks=any(assigns_to_a_mask(kind) for kind in kinds),
        modules=tuple({base.__module__ for kind in kinds for base in own_bases(kind)}),
    )
