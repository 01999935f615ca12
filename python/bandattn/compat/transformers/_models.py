"""Looks at each model that is loaded with our name, and says when it does not reach us."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from ... import call_count
from ._layers import attends_by_itself, calls_us, mark_layers
from ._private import NAME, is_ours
from ._selection import pass_token_counts, selects_blocks

# The model types in which some layer attends by itself, and those in which some layer calls us.
_self_attending: set[str] = set()
_calling: set[str] = set()


class NotUsedWarning(UserWarning):
    """A model was loaded with `attn_implementation="bandattn"`, and attends by itself."""


def only_attends_by_itself(config: Any) -> bool:
    family = getattr(config, "model_type", None)
    return family in _self_attending and family not in _calling


def _parts(module: Module) -> Iterator[Module]:
    """The modules below this one, down to the next models."""
    for child in module.children():
        yield child
        if not isinstance(child, PreTrainedModel):
            yield from _parts(child)


class _Running(threading.local):
    def __init__(self) -> None:
        # The outermost model whose running forward pass was asked for `output_attentions`.
        self.weights_for: Module | None = None


_running = _Running()


def wants_weights() -> bool:
    """Many models keep `output_attentions` from their attention function."""
    return _running.weights_for is not None


class _Watcher:
    """A model's forward hooks."""

    def __init__(self) -> None:
        self.has_to_prove = True
        self.calls_before = 0

    def before(self, model: PreTrainedModel, arguments: Any, keywords: dict[str, Any]) -> None:
        asked = keywords.get("output_attentions") or model.config.output_attentions
        if asked and not wants_weights():
            _running.weights_for = model
        if not torch.compiler.is_compiling():
            self.calls_before = call_count()

    def after(self, model: PreTrainedModel, arguments: Any, result: Any) -> None:
        if _running.weights_for is model:
            _running.weights_for = None
        if torch.compiler.is_compiling() or result is None or not self.has_to_prove:
            return
        self.has_to_prove = False
        if is_ours(model.config) and call_count() == self.calls_before:
            warnings.warn(
                f'{type(model).__name__} was loaded with attn_implementation="bandattn", and its '
                "forward pass never called bandattn",
                NotUsedWarning,
                stacklevel=1,
            )


def _watch(model: PreTrainedModel) -> None:
    if hasattr(model, "bandattn_watcher"):
        return
    watcher = _Watcher()
    vars(model)["bandattn_watcher"] = watcher
    model.register_forward_pre_hook(watcher.before, with_kwargs=True)
    model.register_forward_hook(watcher.after, always_call=True)
    parts = list(_parts(model))
    mark_layers(model, parts)
    for part in parts:
        if hasattr(part, "bandattn_watcher"):  # a part, such as a projector, need have no attention
            vars(part)["bandattn_watcher"].has_to_prove = False
        if selects_blocks(part):
            part.register_forward_pre_hook(pass_token_counts, with_kwargs=True)
    kinds: set[Any] = {type(part) for part in parts}
    if any(calls_us(kind) for kind in kinds):
        _calling.add(model.config.model_type)
    if own := sorted(kind.__name__ for kind in kinds if attends_by_itself(kind)):
        _self_attending.add(model.config.model_type)
        warnings.warn(
            f'{type(model).__name__} was loaded with attn_implementation="bandattn", but it '
            f"attends by itself in {', '.join(own)}: those layers do not run on bandattn",
            NotUsedWarning,
            stacklevel=1,
        )


def before_building(
    choose: Callable[..., str], model: PreTrainedModel, *rest: Any, **keywords: Any
) -> str:
    """Wraps the choice of a model's attention. Older models look the name up in a table of layer
    classes, and would die on ours: they get the eager class, and `_watch` then says so."""
    chosen = choose(model, *rest, **keywords)
    for base in type(model).__mro__ if chosen == NAME else ():
        for name, table in vars(sys.modules.get(base.__module__, sys)).items():
            if name.endswith("ATTENTION_CLASSES") and "eager" in table:
                table.setdefault(NAME, table["eager"])
    return chosen


def after_building(
    step: Callable[..., None], model: PreTrainedModel, *rest: Any, **keywords: Any
) -> None:
    """Wraps `post_init` and `set_attn_implementation`."""
    step(model, *rest, **keywords)
    for part in reversed(list(model.modules())):
        if isinstance(part, PreTrainedModel) and is_ours(part.config):
            _watch(part)
