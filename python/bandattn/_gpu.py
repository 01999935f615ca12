"""Calls on GPU tensors: on torch's current stream, with a workspace from torch's allocator.

torch names a ROCm device "cuda" too.
"""

import re
from functools import cache
from pathlib import Path
from typing import Any

import torch

from . import _core

_PER_SEQUENCE = ("q_offset", "q_len", "kv_start", "kv_len", "kv_origin", "at")
_COPIED_TO_DEVICE = (
    *_PER_SEQUENCE,
    "cu_seqlens",
    "cu_seqlens_q",
    "cu_seqlens_k",
    "block_table",
    "key_range",
    "key_blocks",
    "sinks",
    "alibi_slopes",
    "k_scale",
    "v_scale",
)
_WORKSPACE_SIZES = {"attention": _core.workspace_size, "backward": _core.backward_workspace_size}


@cache
def _device_type() -> int:
    """BANDATTN_CUDA or BANDATTN_HIP."""
    if not torch.version.hip:
        return 1
    # torch's wheels bring their own runtime, whose streams mean nothing to another.
    loaded = set(re.findall(r"/.*/libamdhip64[^/\n]*", Path("/proc/self/maps").read_text()))
    if len(loaded) > 1:
        raise RuntimeError(
            f"two HIP runtimes are loaded, {' and '.join(sorted(loaded))}: "
            "import torch before bandattn, and build bandattn with torch's major version of ROCm"
        )
    return 2


def to_device(values: Any, device: torch.device) -> torch.Tensor:
    """A single number on the host is written by a kernel, which a graph can capture. A copy from
    pageable memory cannot be captured."""
    x = torch.as_tensor(values)
    if x.is_cpu and device.type != "cpu" and not x.ndim and not x.requires_grad:
        return torch.full((), x.item(), dtype=x.dtype, device=device)
    return x.to(device)


def on_device(name: str, arguments: dict[str, Any], first: torch.Tensor) -> dict[str, Any]:
    """Completes the arguments of the extension's function. Lists and host tensors of lengths,
    tables, sinks, slopes and scales are copied over; all else must be on the device already."""
    device = first.device
    starts = arguments.get("cu_seqlens_q", arguments.get("cu_seqlens"))
    batch = first.shape[:1] if starts is None else [max(len(starts) - 1, 0)]
    own = dict(arguments)
    for key in ("scale",) if name == "dequantize" else _COPIED_TO_DEVICE:
        if hasattr(own.get(key), "shape"):
            x = to_device(own[key], device)
            own[key] = x.expand(*batch) if key in _PER_SEQUENCE and not x.ndim else x
    own["device"] = _device_type(), device.index, torch.cuda.current_stream(device).cuda_stream
    if name in _WORKSPACE_SIZES:
        size = _WORKSPACE_SIZES[name](own)
        own["workspace"] = torch.empty(size, dtype=torch.bool, device=device)
    return own
