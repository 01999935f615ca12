"""ggml's CPU back end, with its flash attention on and off. `make bench` builds it."""

import ctypes
import weakref
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t
from ctypes import c_void_p as pointer
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import bandattn

from ..timing import Run
from ..workloads import Problem
from . import Variant

_library = ctypes.CDLL(str(Path(__file__).parents[2] / "build/ggml/bin/libggml-cpu.so"))
_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}
_MAX_SCORES = 1 << 29  # without flash attention, all are stored twice


class _Arena(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", pointer), ("no_alloc", c_bool))


def _call(name: str, *arguments: Any) -> pointer:
    function = getattr(_library, f"ggml_{name}")
    function.restype = pointer
    return pointer(function(*arguments))


VERSION = (ctypes.cast(_call("version"), c_char_p).value or b"").decode()


def _tensor(context: pointer, x: Tensor) -> pointer:
    x = x.contiguous()
    sizes = [c_int64(n) for n in (*reversed(x.shape), 1, 1)][:4]
    tensor = _call("new_tensor_4d", context, _TYPES[x.dtype], *sizes)
    ctypes.memmove(_call("get_data", tensor), x.data_ptr(), x.nbytes)
    return tensor


def _runner(context: pointer, node: pointer, threads: int, use_ref: bool = False) -> Run:
    graph, backend = _call("new_graph", context), _call("backend_cpu_init")
    _call("build_forward_expand", graph, node)
    _call("backend_cpu_set_n_threads", backend, c_int(threads))
    _call("backend_cpu_set_use_ref", backend, c_bool(use_ref))
    run = partial(_library.ggml_backend_graph_compute, backend, graph)
    weakref.finalize(run, _call, "backend_free", backend)
    return run


def operators(name: str, calls: list[list[Tensor]], *options: Any) -> list[tuple[Run, Run]]:
    """A node for each list of inputs, run as usual and on ggml's reference path. The nodes share
    one output, which is at most twice the size of the inputs."""
    runs, output = [], None
    for inputs in calls:
        context = _call("init", _Arena(3 * sum(x.nbytes for x in inputs) + (1 << 20), None, False))
        node = _call(name, context, *(_tensor(context, x) for x in inputs), *options)
        output = output or _call("get_data", node).value
        # ggml has no setter for a tensor's address, which lies just before its name.
        name_at = _call("get_name", node).value or 0
        pointer.from_address(name_at - ctypes.sizeof(pointer)).value = output
        assert _call("get_data", node).value == output
        threads = bandattn.info().num_threads
        runs.append((_runner(context, node, threads), _runner(context, node, threads, True)))
    return runs


def _variant(p: Problem, flash: bool, pack_gqa: bool, threads: int) -> Variant:
    w, q = p.w, (p.pack_gqa_q if pack_gqa else p.q).float()
    scores = w.batch * w.heads * w.sq * w.sk
    size = (
        3 * q.nbytes + 2 * p.k.nbytes + 2 * w.sq * w.sk + (0 if flash else 8 * scores) + (1 << 24)
    )
    context = _call("init", _Arena(size, None, False))
    mask = None if w.is_unmasked else _tensor(context, p.bias(torch.float16))
    queries, keys, scale = _tensor(context, q), _tensor(context, p.k), c_float(w.dim**-0.5)
    if flash:
        out = _call(
            "flash_attn_ext",
            context,
            queries,
            keys,
            _tensor(context, p.v),
            mask,
            scale,
            c_float(0),
            c_float(0),
        )
    else:
        dots = _call("mul_mat", context, keys, queries)
        weights = _call("soft_max_ext", context, dots, mask, scale, c_float(0))
        out = _call("mul_mat", context, _tensor(context, p.v.mT), weights)

    def output(_: object) -> Tensor:
        batch, heads, tokens, _ = q.shape
        result = torch.empty(
            (batch, tokens, heads, p.v.shape[3]) if flash else (batch, heads, tokens, p.v.shape[3])
        )
        ctypes.memmove(result.data_ptr(), _call("get_data", out), result.nbytes)
        return result.transpose(1, 2) if flash else result

    name = ("flash" if flash else "matmul") + ", packed GQA" * pack_gqa
    variant = Variant(name, _runner(context, out, threads), output)
    weakref.finalize(variant, _call, "free", context)
    return variant


def variants(p: Problem, threads: int) -> Iterator[Variant]:
    w = p.w
    for pack_gqa in (False, True) if w.is_unmasked and w.heads > w.kv_heads else (False,):
        yield _variant(p, True, pack_gqa, threads)
        if w.batch * w.heads * w.sq * w.sk <= _MAX_SCORES:
            yield _variant(p, False, pack_gqa, threads)
