"""Placeholder tensors, which our attention function uses without materializing their elements."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ..._torch_private import make_subclass, no_subclass_overrides, tree_map
from ._tracing import can_read_values, require

_NAN = torch.full((), torch.nan, device="cpu")
_UNWRITTEN = 3
_METADATA = (
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "is_cuda", "is_meta", "layout")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
)


_VIEWS = ("data", "T", "mT", "H", "mH", "real", "imag")


def _reads_no_element(func: Any) -> bool:
    """True for queries of strides, flags and the like, which the compiler makes of its inputs."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(func.__self__, "__name__", "") not in _VIEWS
    layout = name in ("stride", "storage_offset", "untyped_storage", "element_size")
    return layout or (name.lstrip("_").startswith("is_") and name != "is_nonzero")


def _materialize(x: Any) -> Any:
    return x.materialize() if isinstance(x, LazyTensor) else x


class LazyTensor(Tensor):
    """A tensor without elements. Some models compute with their masks or caches, or have their own
    attention code. For them, the first torch operation materializes the real tensor."""

    element: Tensor
    metadata: Tensor  # has the shape, type and device
    materialized: Tensor | None

    @classmethod
    def placeholder(cls, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Self:
        # Underneath is one NaN, so code that gets around __torch_function__ cannot go unnoticed.
        if dtype == torch.bool:  # it has no NaN, but no write leaves this byte
            element = torch.full((), _UNWRITTEN, dtype=torch.uint8, device=device)
        else:
            element = torch.full((), torch.nan, dtype=dtype, device=device)
        beneath = element.view(dtype) if dtype == torch.bool else element
        metadata = beneath.as_strided(shape, [0] * len(shape))  # compilers refuse a write to this
        lazy: Self
        if torch.compiler.is_dynamo_compiling():
            lazy = metadata.as_subclass(cls)
        else:  # a fake or mapped tensor cannot change its class
            lazy = make_subclass(cls, metadata if can_read_values() else _NAN)
        lazy.element, lazy.metadata, lazy.materialized = element, metadata, None
        return lazy

    def check_unwritten(self) -> None:
        if torch.compiler.is_dynamo_compiling():  # it skips __torch_function__ for `lazy[...] = x`
            require(
                self.element.isnan() | (self.element == _UNWRITTEN),
                "the model assigns to elements of its attention mask, which bandattn cannot follow "
                "under torch.compile: clone the mask first, or use masked_fill",
            )

    def build(self) -> Tensor:
        raise NotImplementedError

    def materialize(self) -> Tensor:
        if self.materialized is None:
            self.materialized = self.build()
        return self.materialized

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.contiguous:
            return args[0]
        if func in _METADATA:
            return func(args[0].metadata, *args[1:], **kwargs)
        if not torch.compiler.is_dynamo_compiling() and _reads_no_element(func):
            with no_subclass_overrides():
                return func(*args, **kwargs)
        if func is Tensor.to and isinstance(args[0], LazyTensor):
            probe = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
            if probe.to(*args[1:], **kwargs) is probe:
                return args[0]
        return func(*tree_map(_materialize, args), **tree_map(_materialize, kwargs))
