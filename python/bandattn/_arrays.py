"""NumPy arrays and torch tensors, in and out. Torch is never imported here: a caller who has a
tensor has imported it already."""

import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from . import _core

# NumPy has no such types of its own, so DLPack does not carry those of ml_dtypes. The extension
# takes a view of their bits, with the type's number in bandattn.h.
_ML_DTYPES = {"bfloat16": 3, "float8_e4m3fn": 10, "float8_e5m2": 11}

FORWARD_MODE = (
    "bandattn has no forward-mode derivative (jvp, jacfwd, hessian, dual tensors): use vjp, jacrev "
    "or grad. PyTorch's own SDPA has one under sdpa.route(), and so has a transformers model with "
    'attn_implementation="eager"'
)


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return _is_tensor(value) or isinstance(value, np.ndarray)


@cache
def _torch_private() -> ModuleType:
    """An import statement would cost a microsecond in every call."""
    return import_module("._torch_private", __package__)


def refuse_tangents(values: Iterable[Any]) -> None:
    """Raises for a forward-mode dual tensor. A call that bypasses autograd would silently drop its
    tangent."""
    torch = sys.modules.get("torch")
    if torch is None:
        return
    from ._torch_private import in_forward_mode

    for value in values if in_forward_mode() else ():
        if _is_tensor(value) and torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
            raise NotImplementedError(FORWARD_MODE)


def refuse_unseen(name: str, values: Collection[Any]) -> None:
    """For a function that is no torch operator. A tracer would silently leave it out of its graph,
    whereas `torch.compile` breaks the graph and runs it."""
    refuse_tangents(values)
    if not any(map(_is_tensor, values)) or sys.modules["torch"].compiler.is_compiling():
        return
    if _torch_private().is_recorded():
        raise NotImplementedError(
            f"{name} cannot be traced into a graph: call it outside the trace"
        )


def needs_operator(first: object, arguments: Iterable[object]) -> bool:
    """Whether the call must go through the torch operator: for autograd, autocast, a transform, a
    compiler or a tracer. Other calls skip the dispatcher, which takes longer than a short decode
    step."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(first, torch.Tensor):
        refuse_tangents(arguments)
        return False
    if torch.compiler.is_compiling() or type(first) is not torch.Tensor or first.is_meta:
        return True
    if torch.is_autocast_enabled("cpu" if first.is_cpu else "cuda"):
        return True
    if _torch_private().is_intercepted():
        return True
    for value in arguments if torch.is_grad_enabled() else ():
        if getattr(value, "requires_grad", False):
            return True
    return False


def random_seed(like: Any) -> Any:
    """A dropout seed from the global generator of `like`'s library, so that seeding that library
    reproduces the dropout mask."""
    if isinstance(like, np.ndarray):
        return np.random.randint(2**63 - 1, dtype=np.int64)
    return sys.modules["torch"].randint(2**63 - 1, (), device="cpu")


def require_arrays(arguments: Mapping[str, object], *names: str) -> None:
    torch = sys.modules.get("torch")
    for name in names:
        value = arguments[name]
        if not isinstance(value, (torch.Tensor, np.ndarray) if torch else np.ndarray):
            raise TypeError(
                f"{name} is a {type(value).__name__}: it must be a NumPy array or a torch tensor"
            )


def refuse_gradient(name: str, tensor: Any) -> None:
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, and this call gives it none: "
            "call it under torch.no_grad(), or detach the tensor"
        )


def refuse_gpu(what: str, first: Any) -> None:
    if not getattr(first, "is_cpu", True):
        raise ValueError(f"q is on {first.device}: {what} runs only on the CPU")


def prepare_array(name: str, value: Any) -> object:
    """Checks an array, or makes one of a list, for the extension to read through DLPack. Raises
    for a tensor that requires a gradient."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        if value.requires_grad:
            refuse_gradient(name, value)
        if value.is_neg():
            raise ValueError(f"{name} is a lazily negated view: call resolve_neg() on it")
        return value
    if not isinstance(value, np.ndarray):
        value = _from_list(name, value)
    if stated := _ML_DTYPES.get(value.dtype.type.__name__):
        return value.view(f"u{value.itemsize}"), stated
    return value


def _from_list(name: str, values: object) -> Any:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} is a ragged list: its rows must have one length") from error
    if array.dtype.kind not in "bif":
        raise TypeError(f"{name} is {values!r}: it must be an array or a list of numbers")
    if name in ("mask", "sinks", "alibi_slopes"):
        if array.dtype.kind == "i" and name == "mask":
            raise TypeError("mask is a list of integers: give bools to keep keys, or floats to add")
        return (
            array
            if array.dtype.kind == "b"
            else array.astype(np.float32 if name == "mask" else float)
        )
    return array if array.size else array.astype(np.int64)


def empty(like: Any, shape: Sequence[int], dtype: str | None = None) -> Any:
    """A new array of the same library as `like`, and of its type unless one is named."""
    if isinstance(like, np.ndarray):
        return np.empty(shape, dtype or like.dtype)
    if dtype is None and shape:  # the overload that torch parses fastest
        tensor = like.new_empty(*shape)
    else:
        tensor = like.new_empty(shape, dtype=dtype and getattr(sys.modules["torch"], dtype))
    return advise_huge_pages(tensor)


def advise_huge_pages(tensor: Any) -> Any:
    """Asks the OS to back a large, still unwritten tensor with huge pages. Returns the tensor."""
    if tensor.nbytes >= _core.HUGE_PAGE_THRESHOLD and tensor.is_cpu:
        _core.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def lse_shape(q: Any) -> tuple[int, ...]:
    """(B, H, Sq) or (H, T), and something harmless for a rank that the library will refuse."""
    return (*q.shape[:-3], *q.shape[-2:-1], *q.shape[-3:-2])


def mark_written(value: object) -> None:
    """Lets autograd notice that a tensor which it saved has changed."""
    if _is_tensor(value):
        sys.modules["torch"].autograd.graph.increment_version(value)
