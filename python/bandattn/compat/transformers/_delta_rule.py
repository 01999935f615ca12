"""Runs the gated delta rule of a hybrid model's linear-attention layers.

transformers has no interface for it: each model's module has its own functions, which its layer
calls by name and without a config. So both are wrapped, and the layer tells the function whether
its model has asked for bandattn.
"""

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ... import delta_rule
from ..._arguments import MAX_HEAD_SIZE
from ..._arrays import needs_operator
from ._private import DELTA_RULE_PARAMETERS, DELTA_RULES, is_ours, wrap

_TYPES = torch.float32, torch.float16, torch.bfloat16
_is_asked_for = ContextVar("is_asked_for", default=False)


def _can_take(tensors: list[Tensor]) -> bool:
    """Gradients, transforms, tracers and GPUs stay with transformers."""
    if not all(type(x) is Tensor and x.is_cpu and x.dtype in _TYPES for x in tensors):
        return False
    with torch.autocast("cpu", enabled=False):
        return not needs_operator(tensors[0], tensors)


def _run_rule(
    names: list[str], original: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    if torch.compiler.is_compiling() or not _is_asked_for.get():
        return original(*arguments, **keywords)
    given = dict(zip(names, arguments, strict=False)) | keywords
    q, k, v, gate, beta = tensors = [given[name] for name in DELTA_RULE_PARAMETERS[:5]]
    state = given.get("initial_state")
    # The layer's convolution cannot keep packed sequences apart either, so transformers refuses.
    is_packed = given.get("cu_seqlens") is not None or given.get("seq_idx") is not None
    is_too_wide = max(q.shape[-1], v.shape[-1]) > MAX_HEAD_SIZE
    if is_packed or is_too_wide or not _can_take(tensors if state is None else [*tensors, state]):
        return original(*arguments, **keywords)
    out, state = delta_rule(
        q,
        k,
        v,
        gate,
        beta,
        state=None if state is None else state.float(),
        normalize=bool(given.get("use_qk_l2norm_in_kernel")),
    )
    return out, state if given.get("output_final_state") else None


def _run_layer(forward: Callable[..., Any], layer: Module, *rest: Any, **keywords: Any) -> Any:
    if torch.compiler.is_compiling():
        return forward(layer, *rest, **keywords)
    before = _is_asked_for.set(not layer.training and is_ours(vars(layer).get("bandattn_config")))
    try:
        return forward(layer, *rest, **keywords)
    finally:
        _is_asked_for.reset(before)


def _names_in(function: Any, decorators: int = 6) -> set[str]:
    """Not every decorator of transformers says what it wraps, but each has it in its closure."""
    if not inspect.isfunction(function) or decorators < 0:
        return set()
    inner = inspect.getclosurevars(function).nonlocals.values() if function.__closure__ else ()
    return {*function.__code__.co_names}.union(*(_names_in(x, decorators - 1) for x in inner))


@cache
def _calls_a_delta_rule(kind: type) -> bool:
    has_rules = DELTA_RULES & vars(sys.modules.get(kind.__module__, sys)).keys()
    return bool(has_rules and has_rules & _names_in(vars(kind).get("forward")))


def tell_delta_rule_layers(parts: list[Module], config: Any) -> None:
    for part in parts:
        if any(map(_calls_a_delta_rule, type(part).__mro__)):
            vars(part)["bandattn_config"] = config


@cache
def take_delta_rules(module_name: str) -> None:
    """A function that has other parameters, or is not transformers' own, may mean something else.
    It is left, and transformers then warns of its slow path."""
    module = sys.modules.get(module_name)
    if module is None or not module_name.startswith("transformers."):
        return
    for name in DELTA_RULES & vars(module).keys():
        # With the `kernels` package, it is the one instance of a class. Pickles find it by name.
        rule = getattr(module, name)
        is_module = isinstance(rule, Module)
        function = inspect.getclosurevars(rule.forward).nonlocals.get("func") if is_module else rule
        names = list(inspect.signature(function).parameters) if callable(function) else []
        if [x for x in names if x != "chunk_size"] != DELTA_RULE_PARAMETERS:
            continue
        if is_module:
            wrap(type(rule), "forward", partial(_run_rule, ["self", *names]))
        else:
            wrap(module, name, partial(_run_rule, names))
    for kind in list(vars(module).values()):
        if isinstance(kind, type) and kind.__module__ == module_name and _calls_a_delta_rule(kind):
            wrap(kind, "forward", _run_layer)
