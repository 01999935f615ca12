"""Tensors that our attention function understands without their elements."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ..._torch_private import make_subclass, no_subclass_overrides, tree_map
from ._tracing import can_read_values, require

_NAN = torch.full((), torch.nan, device="cpu")
_METADATA = (
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "is_cuda", "is_meta", "layout")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
)


_VIEWS = ("data", "T", "mT", "H", "mH", "real", "imag")


def _only_inspects(func: Any) -> bool:
    """Whether it reads no element, as when the compiler examines an input."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(func.__self__, "__name__", "") not in _VIEWS
    layout = name in ("stride", "storage_offset", "untyped_storage", "element_size")
    return layout or (name.lstrip("_").startswith("is_") and name != "is_nonzero")


def _real(x: Any) -> Any:
    return x.built() if isinstance(x, LazyTensor) else x


class LazyTensor(Tensor):
    """Has no elements. Some models compute with their masks or caches, or attend by themselves: the
    first torch operation builds the real tensor, so they stay right."""

    element: Tensor
    outline: Tensor  # has the shape, type and device
    real_tensor: Tensor | None

    @classmethod
    def posing_as(cls, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Self:
        # Underneath is one NaN, so code that gets around __torch_function__ cannot go unnoticed.
        element = torch.full((), torch.nan, dtype=dtype, device=device)
        outline = element.as_strided(shape, [0] * len(shape))  # compilers refuse a write to this
        lazy: Self
        if torch.compiler.is_dynamo_compiling():
            lazy = outline.as_subclass(cls)
        else:  # a fake or mapped tensor cannot change its class
            lazy = make_subclass(cls, outline if can_read_values() else _NAN)
        lazy.element, lazy.outline, lazy.real_tensor = element, outline, None
        return lazy

    def check_unwritten(self) -> None:
        if torch.compiler.is_dynamo_compiling():  # it lets `lazy[...] = x` get around us
            require(
                self.element.isnan(),
                "the model assigns to elements of its attention mask, which bandattn cannot follow "
                "under torch.compile: clone the mask first, or use masked_fill",
            )

    def build(self) -> Tensor:
        raise NotImplementedError

    def built(self) -> Tensor:
        if self.real_tensor is None:
            self.real_tensor = self.build()
        return self.real_tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.contiguous:
            return args[0]
        if func in _METADATA:
            return func(args[0].outline, *args[1:], **kwargs)
        if not torch.compiler.is_dynamo_compiling() and _only_inspects(func):
            with no_subclass_overrides():
                return func(*args, **kwargs)
        if func is Tensor.to and isinstance(args[0], LazyTensor):
            probe = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
            if probe.to(*args[1:], **kwargs) is probe:
                return args[0]
        return func(*tree_map(_real, args), **tree_map(_real, kwargs))
