"""ONNX Runtime's three attention operators. It has no bf16 kernels for the CPU."""

from collections.abc import Iterator
from typing import Any

import onnxruntime
import torch
from torch import Tensor

from onnx import helper

from ..workloads import Problem
from . import Variant

VERSION = onnxruntime.__version__
onnxruntime.set_default_logger_severity(4)


def _variant(
    op: str,
    inputs: dict[str, Tensor],
    threads: int,
    heads: int,
    caches: tuple[str, ...] = (),
    **attributes: Any,
) -> Variant:
    """The `caches` are updated in place. With `heads`, the output is (B, S, heads * Dv)."""
    arrays = {name: x.contiguous().numpy() for name, x in inputs.items()}
    types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in arrays.items()}
    outputs = ["out", *(f"new_{name}" for name in caches)]
    domain = "" if op == "Attention" else "com.microsoft"
    graph = helper.make_graph(
        [helper.make_node(op, list(inputs), outputs, domain=domain, **attributes)],
        op,
        [helper.make_tensor_value_info(name, types[name], x.shape) for name, x in arrays.items()],
        [helper.make_tensor_value_info(name, types["q"], None) for name in outputs],
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in arrays.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("out")
    for name in caches:
        binding.bind_ortvalue_output(f"new_{name}", values[name])

    def run() -> object:
        session.run_with_iobinding(binding)
        return values  # they must outlive the binding

    def output(_: object) -> Tensor:
        out = torch.from_numpy(binding.get_outputs()[0].numpy())
        return out.unflatten(-1, (heads, -1)).transpose(1, 2) if heads else out

    return Variant(op, run, output)


def _token_major(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def variants(p: Problem, threads: int) -> Iterator[Variant]:
    w = p.w
    if p.dtype == "bf16":
        return
    if w.causal and not w.v_dim and (w.batch == 1 or w.sq in (1, w.sk)):
        inputs = {
            "q": _token_major(p.q),
            "k": _token_major(p.k[:, :, -w.sq :]),
            "v": _token_major(p.v[:, :, -w.sq :]),
            "keys": p.k.clone(),
            "values": p.v.clone(),
            "last": torch.full((w.batch,), w.sk - 1, dtype=torch.int32),
            "total": torch.tensor(w.sk, dtype=torch.int32),
        }
        yield _variant(
            "GroupQueryAttention",
            inputs,
            threads,
            w.heads,
            ("keys", "values"),
            num_heads=w.heads,
            kv_num_heads=w.kv_heads,
            local_window_size=w.window or -1,
        )
    if w.is_unmasked and p.dtype == "f32":  # it needs Dv == D
        inputs = {"q": _token_major(p.pack_gqa_q), "k": p.k, "v": p.k if w.v_dim else p.v}
        yield _variant("MultiHeadAttention", inputs, threads, w.kv_heads, num_heads=w.kv_heads)
    if w.is_unmasked:
        yield _variant("Attention", {"q": p.pack_gqa_q, "k": p.k, "v": p.v}, threads, 0)
