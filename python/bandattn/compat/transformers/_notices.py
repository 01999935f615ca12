"""Hooks around a model's calls: they warn if attention runs elsewhere, and see what is asked."""

import inspect
import sys
import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from ... import call_count
from ._private import IMPLEMENTATION, choose_ours, is_ours, wrap


class NotUsedWarning(UserWarning):
    """A model was loaded with `attn_implementation="bandattn"`, and attention runs elsewhere."""


def warn_not_used(model: Module, reason: str) -> None:
    warnings.warn(
        f'{type(model).__name__} was loaded with attn_implementation="bandattn", {reason}',
        NotUsedWarning,
        stacklevel=1,
    )


class _Running(threading.local):
    def __init__(self) -> None:
        # The outermost model whose running forward pass was asked for `output_attentions`.
        self.weights_for: Module | None = None


_running = _Running()


def wants_weights() -> bool:
    """Many models do not pass `output_attentions` on to their attention function."""
    return _running.weights_for is not None


class ForwardHooks:
    """Track `output_attentions`, and warn once if a forward pass does not run on bandattn."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.must_check_usage = self.must_check_choice = True
        self.calls_before = 0
        model.register_forward_pre_hook(self.before, with_kwargs=True)
        model.register_forward_hook(self.after, always_call=True)

    def before(self, model: PreTrainedModel, arguments: Any, keywords: dict[str, Any]) -> None:
        asked = keywords.get("output_attentions") or model.config.output_attentions
        if asked and not wants_weights():
            _running.weights_for = model
        if torch.compiler.is_compiling():
            return
        self.calls_before = call_count()
        if self.must_check_choice and not is_ours(model.config):
            self.must_check_choice = False
            chosen = getattr(model.config, IMPLEMENTATION)
            warn_not_used(model, f'but its config has been changed, and this call uses "{chosen}"')

    def after(self, model: PreTrainedModel, arguments: Any, result: Any) -> None:
        if _running.weights_for is model:
            _running.weights_for = None
        if torch.compiler.is_compiling() or result is None or not self.must_check_usage:
            return
        self.must_check_usage = False
        if is_ours(model.config) and call_count() == self.calls_before:
            warn_not_used(model, "and its forward pass never called bandattn")


def _switch_back(generate: Callable[..., Any], model: Any, *rest: Any, **keywords: Any) -> Any:
    models = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    ours = [part.config for part in models if is_ours(part.config)]
    try:
        return generate(model, *rest, **keywords)
    finally:
        for config in ours:
            choose_ours(config)


@cache
def limit_switches_to_one_call(module_name: str) -> None:
    """A `generate` may switch its model to eager attention, and leave it so. Whisper's does, for
    the times of words."""
    for kind in list(vars(sys.modules.get(module_name, sys)).values()):
        is_defined_here = isinstance(kind, type) and kind.__module__ == module_name
        if is_defined_here and inspect.isfunction(generate := vars(kind).get("generate")):
            code = getattr(inspect.unwrap(generate), "__code__", generate.__code__)
            if IMPLEMENTATION in code.co_names:
                wrap(kind, "generate", _switch_back)
