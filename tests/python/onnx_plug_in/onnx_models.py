"""Building small ONNX models, and running them with and without the plug-in."""

import ctypes
import os

import numpy as np
import onnxruntime

from bandattn.compat.onnxruntime import enable, nodes_left, nodes_taken
from onnx import helper

onnxruntime.set_default_logger_severity(4)

# `make sanitize-onnx` names another build of the plug-in.
if SANITIZED := os.environ.get("BANDATTN_TEST_ONNX_PLUG_IN"):
    onnxruntime.register_execution_provider_library("bandattn", SANITIZED)

ATTENTION_INPUTS = ("Q", "K", "V", "attn_mask", "past_key", "past_value", "nonpad_kv_seqlen")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def type_of(array):
    return helper.np_dtype_to_tensor_dtype(array.dtype)


def model_of(nodes, feeds, outputs, opset):
    """`outputs` maps names to types. No shape is declared, so each is checked as the node runs."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, type_of(x), None) for name, x in feeds.items()],
        [helper.make_tensor_value_info(name, kind, None) for name, kind in outputs.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=11)


def attention_model(feeds, outputs=("Y",), opset=25, **attributes):
    inputs = [name if name in feeds else "" for name in ATTENTION_INPUTS]
    while not inputs[-1]:
        inputs.pop()
    types = {
        name: type_of(feeds["V" if name == "present_value" else "Q"]) for name in outputs if name
    }
    return model_of(
        [helper.make_node("Attention", inputs, outputs, "layer", **attributes)], feeds, types, opset
    )


def session_of(model, plug_in=True):
    options = enable() if plug_in else onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if SANITIZED:  # ASan sees the ends of a tensor only if it is an allocation of its own
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def _as_array(value):
    dtype = helper.tensor_dtype_to_np_dtype(value.element_type())
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(raw, dtype).reshape(value.shape())


def run(session, feeds):
    """Also for types that ONNX Runtime's own `run` cannot pass, such as bf16."""
    arrays = {name: np.array(x, order="C") for name, x in feeds.items()}
    values = {
        name: onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(x, type_of(x))
        for name, x in arrays.items()
    }
    return [_as_array(value) for value in session.run_with_ort_values(None, values)]


def microsoft_model(operator, inputs, feeds, outputs, **attributes):
    """One com.microsoft node. `inputs` has the names of all its inputs, in order."""
    given = [name if name in feeds else "" for name in inputs]
    while not given[-1]:
        given.pop()
    node = helper.make_node(operator, given, outputs, "layer", domain="com.microsoft", **attributes)
    model = model_of([node], feeds, {name: type_of(x) for name, x in outputs.items()}, 21)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def ours_and_stock(model, feeds, taken):
    """The outputs with and without the plug-in, which must itself run exactly these operators."""
    session = session_of(model)
    assert [operator for operator, _ in nodes_taken(session)] == taken, nodes_left(session)
    ours = run(session, feeds)
    assert not taken or nodes_left(session) == []
    return ours, run(session_of(model, plug_in=False), feeds)


def assert_agree(ours, stock, tolerance=None):
    for mine, theirs in zip(ours, stock, strict=True):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        limit = tolerance or {"float32": 2e-5, "float16": 8e-3}[mine.dtype.name]
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=limit, equal_nan=False)


def assert_same(model, feeds):
    """For a model whose one node is taken, NaN included. Says why it was handed back, if it was."""
    session = session_of(model)
    assert len(nodes_taken(session)) == 1, nodes_left(session)
    stock = run(session_of(model, plug_in=False), feeds)
    for mine, theirs in zip(run(session, feeds), stock, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=2e-5, strict=True)
    return "".join(reason for _, _, reason in nodes_left(session))


def reason_left(model):
    """For a model with one attention node."""
    session = session_of(model)
    assert nodes_taken(session) == []
    [(_, _, reason)] = nodes_left(session)
    return reason
