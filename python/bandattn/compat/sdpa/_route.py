"""Puts our kernels into PyTorch's dispatcher for as long as a route is open.

Each takes the place of one of PyTorch's own, under the same key, and can call that one. So the
dispatcher's tables keep their shape, and a compiler traces what it traces without us.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ..._torch_private import destroy_library
from . import _derivatives, _fused, _multi_head, _unfused
from ._counts import Calls, open_routes

_FUSED = "_scaled_dot_product_flash_attention_for_cpu"
_SDPA = "scaled_dot_product_attention"
_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"

# The operator, the key to register for, a key under which PyTorch's kernel is found, and ours. Ours
# takes PyTorch's as its first argument.
_KERNELS: list[tuple[str, str, str, Callable[..., Any]]] = [
    (_FUSED, "CPU", "CPU", _fused.forward),
    (f"{_FUSED}_backward", "CPU", "CPU", _fused.backward),
    (f"{_FUSED}_backward", "Autograd", "AutogradCPU", _derivatives.fused_backward),
    (_SDPA, "CompositeImplicitAutograd", "CPU", _unfused.sdpa),
    (_SDPA, _TRANSFORMS, _TRANSFORMS, _derivatives.transformed_sdpa),
    ("_native_multi_head_attention", "CPU", "CPU", _multi_head.dense),
    ("_native_multi_head_attention", "NestedTensorCPU", "NestedTensorCPU", _multi_head.nested),
]

_lock = threading.Lock()
_library: torch.library.Library | None = None


@torch.compiler.disable  # type: ignore[untyped-decorator]  # or it would trace these frames too
def _dispatch(ours: Callable[..., Any], theirs: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    host = partial(theirs.call_boxed, keys)
    return ours(host, *args, **kwargs) if open_routes else host(*args, **kwargs)


def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, key, found_under, ours in _KERNELS:
            kernel = partial(
                _dispatch, ours, torch.library.get_kernel(f"aten::{name}", found_under)
            )
            library.impl(name, kernel, key, with_keyset=True, allow_override=True)
    return library


def install() -> Calls:
    """Run PyTorch's attention on bandattn for the rest of this process. Returns the live counts."""
    global _library
    calls = Calls()
    with _lock:
        _library = _library or _register()
        open_routes.append(calls)
    return calls


def _close(calls: Calls) -> None:
    global _library
    with _lock:
        open_routes[:] = [other for other in open_routes if other is not calls]
        # PyTorch frees a kernel even while another thread is in it. So beside other threads the
        # kernels stay, and hand each call on.
        if _library and not open_routes and threading.active_count() == 1:
            destroy_library(_library)
            _library = None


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
