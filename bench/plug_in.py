"""ONNX Runtime's Attention in f32, with the plug-in and alone."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

import bandattn
from bandattn.compat.onnxruntime import enable, library_path
from onnx import TensorProto, helper

from .machine import peak_growth
from .timing import Run, time_ratio

Feeds = dict[str, NDArray[Any]]
HEADS, KV_HEADS, DIM = 32, 8, 128


def _normal(heads: int, tokens: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((1, heads, tokens, DIM), np.float32)


def _runner(nodes: list[Any], feeds: Feeds, outputs: list[str], plug_in: bool) -> Run:
    """An output called new_X is bound to the memory of the input X."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    graph = helper.make_graph(nodes, "layer", inputs, results)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)], ir_version=11)
    options = enable() if plug_in else onnxruntime.SessionOptions()
    options.intra_op_num_threads = bandattn.info().num_threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for name in outputs:
        if name.startswith("new_"):
            binding.bind_ortvalue_output(name, values[name.removeprefix("new_")])
        else:
            binding.bind_output(name)
    return lambda: (session.run_with_iobinding(binding), values)  # they must outlive the binding


def _new_tokens(tokens: int) -> Feeds:
    return {
        "q": _normal(HEADS, tokens),
        "k": _normal(KV_HEADS, tokens),
        "v": _normal(KV_HEADS, tokens),
    }


def _prefill(plug_in: bool, tokens: int = 2048) -> Run:
    node = helper.make_node("Attention", list("qkv"), ["y"], is_causal=1)
    return _runner([node], _new_tokens(tokens), ["y"], plug_in)


def _with_past(plug_in: bool) -> Run:
    feeds = _new_tokens(1) | {name: _normal(KV_HEADS, 8191) for name in ("keys", "values")}
    outputs = ["y", "present_keys", "present_values"]
    node = helper.make_node("Attention", [*"qkv", "", "keys", "values"], outputs, is_causal=1)
    return _runner([node], feeds, outputs, plug_in)


def _with_external_cache(plug_in: bool, slots: int = 8192) -> Run:
    feeds = _new_tokens(1) | {name: _normal(KV_HEADS, slots) for name in ("keys", "values")}
    feeds |= {"at": np.array([8191]), "length": np.array([8192])}
    nodes = [
        helper.make_node("TensorScatter", ["keys", "k", "at"], ["new_keys"]),
        helper.make_node("TensorScatter", ["values", "v", "at"], ["new_values"]),
        helper.make_node(
            "Attention", ["q", "new_keys", "new_values", "", "", "", "length"], ["y"], is_causal=1
        ),
    ]
    return _runner(nodes, feeds, ["y", "new_keys", "new_values"], plug_in)


def costs(rounds: int) -> Iterator[tuple[str, float]]:
    try:
        library_path()
    except RuntimeError as error:
        print(f"skipped: {error}")
        return
    cases = {
        "prefill of 2,048 tokens": _prefill,
        "decode at 8,192 keys, with a past": _with_past,
        "decode at 8,192 keys, with an external cache": _with_external_cache,
    }
    for name, case in cases.items():
        yield (
            f"speed against the runtime's own, {name}",
            time_ratio(case(False), case(True), rounds),
        )
    oversized, full = _with_external_cache(True, 65536), _with_external_cache(True)
    yield (
        "time of that decode in a cache of 65,536, against 8,192",
        time_ratio(oversized, full, rounds),
    )
    _, growth = peak_growth(_prefill(True, 16384))
    yield "extra MiB in a prefill of 16,384 tokens", (growth - 4 * HEADS * 16384 * DIM) / 2**20
