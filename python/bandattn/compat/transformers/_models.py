"""Prepares a model for bandattn when it is loaded, switched, copied or unpickled."""

import copyreg
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from ._delta_rule import take_delta_rules, tell_delta_rule_layers
from ._notices import ForwardHooks, limit_switches_to_one_call, warn_not_used
from ._private import NAME, is_ours
from ._selection import defer_selection_masks, pass_token_counts, selects_blocks
from ._traits import Traits, find_traits, remember, traits_of


def _submodules(module: Module, config: Any = None) -> Iterator[Module]:
    """The modules below this one, down to the next models that do not have this config."""
    for child in module.children():
        if not isinstance(child, PreTrainedModel) or child.config is config:
            yield child
            yield from _submodules(child, config)


def _adopt(config: Any, traits: Traits) -> None:
    remember(config, traits)
    copyreg.pickle(type(config), _reduce_config)
    for name in traits.modules:
        defer_selection_masks(name)
        limit_switches_to_one_call(name)
        take_delta_rules(name)


def _reduce_config(config: Any) -> Any:
    """A model and each of its layers hold a config, so it carries what a new process lacks."""
    reduced = config.__reduce_ex__(2)
    if not is_ours(config) or torch.compiler.is_compiling():  # a graph may copy a config
        return reduced
    return _rebuild_config, (traits_of(config), *reduced[:2]), *reduced[2:]


def _rebuild_config(traits: Traits, build: Callable[..., Any], arguments: Any) -> Any:
    from . import register  # it imports this module

    if NAME not in AttentionInterface():  # a copy must not undo what the program has registered
        register()
    config = build(*arguments)
    _adopt(config, traits)
    return config


def is_in_a_tower(layer: Module) -> bool:
    """A vision or audio tower may be handed the lengths and positions of the model's text."""
    return getattr(layer, "bandattn_in_tower", False)


def _mark_towers(model: PreTrainedModel) -> None:
    text = getattr(model.config, "text_config", None)
    for part in model.modules() if text is not None else ():
        config = getattr(part, "config", text)
        if type(config) is not type(text) and not getattr(part, "is_causal", False):
            vars(part)["bandattn_in_tower"] = True


def _add_hooks(model: PreTrainedModel) -> None:
    for part in model.modules():
        if hasattr(part, "bandattn_hooks"):  # a submodel, such as a projector, may not attend
            vars(part)["bandattn_hooks"].must_check_usage = False
    vars(model)["bandattn_hooks"] = ForwardHooks(model)
    _mark_towers(model)
    parts = list(_submodules(model))
    for part in filter(selects_blocks, parts):
        part.register_forward_pre_hook(pass_token_counts, with_kwargs=True)
    own = {type(part).__name__ for part in parts} & {*traits_of(model.config).own_attention}
    if own:
        layers = ", ".join(sorted(own))
        warn_not_used(
            model, f"but it attends by itself in {layers}: those layers do not run on bandattn"
        )


def _prepare(model: PreTrainedModel) -> None:
    # Whatever its implementation, since programs also choose ours by assigning to the config.
    parts = list(_submodules(model, model.config))
    traits = find_traits(model, parts)
    tell_delta_rule_layers(parts, model.config)
    configs = {id(x): x for x in (getattr(part, "config", None) for part in (model, *parts))}
    for config in configs.values():
        if isinstance(config, PreTrainedConfig):
            _adopt(config, traits)
    for part in parts:
        if hasattr(part, "bandattn_hooks"):  # one notice is enough for a config
            vars(part)["bandattn_hooks"].must_check_choice = False
    if hasattr(model, "bandattn_hooks"):
        vars(model)["bandattn_hooks"].must_check_choice = is_ours(model.config)
    elif is_ours(model.config):
        _add_hooks(model)


def prepare_models(
    method: Callable[..., None], model: PreTrainedModel, *rest: Any, **keywords: Any
) -> None:
    """Wraps `post_init` and `set_attn_implementation`. Of the models that share a config, the
    outermost one chooses the default implementation, so it comes last."""
    method(model, *rest, **keywords)
    for part in reversed(list(model.modules())):
        if isinstance(part, PreTrainedModel):
            _prepare(part)


def add_to_attention_classes(
    choose: Callable[..., str], model: PreTrainedModel, *rest: Any, **keywords: Any
) -> str:
    """Wraps `get_correct_attn_implementation`. Older models look the name up in a table of layer
    classes, and would raise KeyError for ours. They get the eager class, and `_add_hooks` warns."""
    chosen = choose(model, *rest, **keywords)
    for base in type(model).__mro__ if chosen == NAME else ():
        for name, table in vars(sys.modules.get(base.__module__, sys)).items():
            if name.endswith("ATTENTION_CLASSES") and "eager" in table:
                table.setdefault(NAME, table["eager"])
    return chosen
