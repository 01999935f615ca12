"""Tensors that our attention function understands without their elements."""

from functools import cached_property
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


class LazyTensor(torch.Tensor):
    """Has no storage. Some models compute with their masks or caches, or attend by themselves: the
    first torch operation builds the real tensor, so they stay right."""

    def build(self) -> torch.Tensor:
        raise NotImplementedError

    @cached_property
    def built(self) -> torch.Tensor:
        return self.build()

    @property
    def was_built(self) -> bool:
        return "built" in vars(self)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(LazyTensor, lambda lazy: lazy.built, (args, kwargs or {}))
        return func(*args, **kwargs)
