"""The derivatives that the operators do not have."""

from typing import Any, NoReturn

import torch

from .._arrays import FORWARD_MODE, refuse_tangents
from .._torch_private import in_forward_mode


def refuse_forward_mode(ctx: Any, *grad_inputs: Any) -> NoReturn:
    raise NotImplementedError(FORWARD_MODE)


def refuse_second_derivative(ctx: Any, *grad_outputs: Any) -> NoReturn:
    raise NotImplementedError(
        "bandattn has no second derivative: attention_backward cannot be differentiated. "
        "PyTorch's own SDPA has one under sdpa.route(), and so has a transformers model with "
        'attn_implementation="eager"'
    )


def guard_against_tangents(library: torch.library.Library, name: str) -> None:
    """A custom operator silently drops tangents. This raises, also in compiled and direct calls."""
    for key in ("AutogradCPU", "AutogradCUDA"):
        kernel = torch.library.get_kernel(f"bandattn::{name}", key)

        def guarded(keys: Any, *values: Any, kernel: Any = kernel) -> Any:
            for value in values if in_forward_mode() else ():
                refuse_tangents(value if isinstance(value, list) else [value])
            return kernel.call_boxed(keys, *values)

        library.impl(name, guarded, key, with_keyset=True)
