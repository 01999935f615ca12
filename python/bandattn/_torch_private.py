"""Every private name of PyTorch that bandattn uses. None has a public equivalent."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from ._private_names import required

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    TorchDispatchMode = required("torch.utils._python_dispatch:TorchDispatchMode")

TORCH_EXTENSION: str = required("torch._C:__file__")
count_dispatch_modes: Callable[[], int] = required("torch._C:_len_torch_dispatch_stack")
in_transform: Callable[[], bool] = required("torch._C:_are_functorch_transforms_active")
is_tracing: Callable[[], bool] = required("torch._C:_is_tracing")
is_fake: Callable[[object], bool] = required("torch._subclasses.fake_tensor:is_fake")
tree_map: Callable[..., Any] = required("torch.utils._pytree:tree_map")
assert_in_graph: Callable[[torch.Tensor, str], None] = required("torch:_assert_async")
make_subclass: Callable[..., Any] = required("torch:Tensor._make_subclass")
no_subclass_overrides: Callable[[], Any] = required("torch._C:DisableTorchFunctionSubclass")
destroy_library: Callable[[torch.library.Library], None] = required(
    "torch.library:Library._destroy"
)
sdpa_math: Callable[..., tuple[torch.Tensor, torch.Tensor]] = required(
    "torch:_scaled_dot_product_attention_math"
)
_transforms: Callable[[], list[Any] | None] = required("torch._C._functorch:get_interpreter_stack")
_GRADIENT_TRANSFORM = required("torch._C._functorch:TransformType.Grad")
_saved_tensor_hooks: Callable[[bool], object] = required(
    "torch._C._autograd:_top_saved_tensors_default_hooks"
)
required("torch.autograd.forward_ad:_current_level")
_count_users: Callable[[int], int] = required("torch._C:_storage_Use_Count")
_frames = required("torch._C._dynamo:eval_frame")


def never_trace(function: Callable[..., Any]) -> None:
    """Hides a function, and all that it calls, from the compiler without importing that."""
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))


def in_forward_mode() -> bool:
    """Whether a tensor may have a tangent. `torch.func.jvp` opens a dual level too."""
    return forward_ad._current_level >= 0


def count_gradient_transforms() -> int:
    """How many of `torch.func`'s `grad`, `vjp` and `jacrev` are open."""
    return sum(transform.key() == _GRADIENT_TRANSFORM for transform in _transforms() or ())


def has_saved_tensor_hooks() -> bool:
    """Whether something, such as a checkpoint, watches which tensors autograd saves."""
    return _saved_tensor_hooks(True) is not None


def is_intercepted() -> bool:
    """Whether a dispatch mode, a transform or a tracer must see each operator."""
    return bool(count_dispatch_modes()) or in_transform() or in_forward_mode() or is_tracing()


def is_recorded() -> bool:
    """Whether a tracer is making a graph of the operators that run."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return is_tracing() or (proxies is not None and proxies.get_proxy_mode() is not None)


def shares_memory(tensor: torch.Tensor) -> bool:
    """Whether another tensor that is still alive, such as a view, uses this one's memory."""
    storage = tensor.untyped_storage()  # a user too
    return _count_users(storage._cdata) > 2
