"""Puts our kernels into PyTorch's dispatcher for as long as a route is open.

Each takes the place of one of PyTorch's own, under the same key, and can call that one. So the
dispatcher's tables keep their shape, and a compiler traces what it traces without us. The kernels
of the common calls are the extension's, and no Python lies on the way to them.
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any

import torch
from torch.autograd import forward_ad

from ... import _core
from ..._torch_private import TORCH_EXTENSION, destroy_library, in_forward_mode, never_trace
from . import _derivatives, _unfused
from ._counts import Calls, count

_SDPA, _MULTI_HEAD = "scaled_dot_product_attention", "_native_multi_head_attention"
_COMPOSITE, _TRANSFORMS = "CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"


def _pass_on(host: Callable[..., Any], *arguments: Any) -> Any:
    count("nested tensors in nn.TransformerEncoder, where PyTorch's kernel is faster")
    return host(*arguments)


# The operator, the key to register for, a key under which PyTorch's kernel is found, and ours. Ours
# takes PyTorch's as its first argument.
_Kernel = tuple[str, str, str, Callable[..., Any]]
_KERNELS: list[_Kernel] = [
    ("_scaled_dot_product_attention_math", _COMPOSITE, "CPU", _unfused.math),
    (
        "_scaled_dot_product_flash_attention_for_cpu_backward",
        "Autograd",
        "AutogradCPU",
        _derivatives.fused_backward,
    ),
    (_SDPA, _TRANSFORMS, _TRANSFORMS, _derivatives.transformed_sdpa),
    (_MULTI_HEAD, "NestedTensorCPU", "NestedTensorCPU", _pass_on),
]
# This one would cost every call some Python, so it waits until a program opens a dual level.
_DUAL_KERNEL: _Kernel = (_SDPA, _COMPOSITE, "CPU", _derivatives.dual_sdpa)

_lock = threading.Lock()
_open_routes: list[Calls] = []
_libraries: dict[_Kernel, torch.library.Library] = {}
_enter_dual_level = forward_ad.enter_dual_level


def _call(ours: Callable[..., Any], theirs: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    host = partial(theirs.call_boxed, keys)
    return ours(host, *args, **kwargs) if _open_routes else host(*args, **kwargs)


# Or the compiler would trace these frames too. torch.compiler.disable takes seconds to import it.
never_trace(_call)


def _register(kernel: _Kernel) -> None:
    if kernel in _libraries:
        return
    name, key, found_under, ours = kernel
    function = partial(_call, ours, torch.library.get_kernel(f"aten::{name}", found_under))
    _libraries[kernel] = library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():  # PyTorch says this once in a process
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(name, function, key, with_keyset=True, allow_override=True)


@cache
def _name_pytorchs_multi_head() -> torch.library.Library:
    """The extension hands calls on through this operator."""
    library = torch.library.Library("bandattn", "FRAGMENT")
    library.define(
        "pytorch_multi_head(Tensor query, Tensor key, Tensor value, int width, int heads, "
        "Tensor qkv_weight, Tensor qkv_bias, Tensor out_weight, Tensor out_bias, Tensor? mask, "
        "bool need_weights, bool average_weights, int? mask_type) -> (Tensor, Tensor)"
    )
    kernel = torch.library.get_kernel(f"aten::{_MULTI_HEAD}", "CPU")
    library.impl("pytorch_multi_head", kernel.call_boxed, "CPU", with_keyset=True)
    return library


@wraps(_enter_dual_level)
def _enter_routed_dual_level() -> Any:
    with _lock:
        if _open_routes:
            _register(_DUAL_KERNEL)
    return _enter_dual_level()  # type: ignore[no-untyped-call]


def install() -> Calls:
    """Run PyTorch's attention on bandattn for the rest of this process. Returns the live counts."""
    with _lock:
        for kernel in [*_KERNELS, _DUAL_KERNEL] if in_forward_mode() else _KERNELS:
            _register(kernel)
        _name_pytorchs_multi_head()
        _core.open_route(os.fsencode(TORCH_EXTENSION))
        forward_ad.enter_dual_level = _enter_routed_dual_level
        _open_routes.append(calls := Calls())
    return calls


def _close(calls: Calls) -> None:
    with _lock:
        calls.stop()
        _open_routes.remove(calls)
        if _open_routes:
            return
        forward_ad.enter_dual_level = _enter_dual_level
        # PyTorch frees a kernel even while another thread is in it. So beside other threads the
        # kernels stay, and hand each call on.
        is_alone = threading.active_count() == 1
        _core.close_route(is_alone)
        while is_alone and _libraries:
            destroy_library(_libraries.popitem()[1])


@contextmanager
def route() -> Iterator[Calls]:
    """Run PyTorch's attention on bandattn, in all threads, and count the calls.

    The program computes what it computes unrouted, up to rounding. Routes may nest and overlap, and
    a backward pass may run inside or outside one.
    """
    calls = install()
    try:
        yield calls
    finally:
        _close(calls)
