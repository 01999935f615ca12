"""ONNX's Attention as functions that `check` can take: `bandattn.doctor.onnx:runtime --as onnx`."""

from typing import Any

from numpy.typing import NDArray

from onnx import helper

_INPUTS = ("Q", "K", "V", "attn_mask", "past_key", "past_value", "nonpad_kv_seqlen")

__all__ = ["evaluator", "runtime"]


def _model(
    arrays: tuple[NDArray[Any], ...], keywords: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """One node at the lowest opset that has the arguments, and its feeds."""
    feeds = dict(zip(_INPUTS, arrays, strict=False)) | {
        name: keywords.pop(name) for name in _INPUTS if name in keywords
    }
    opset = 25 if any("window" in name for name in keywords) else 24 if _INPUTS[-1] in feeds else 23
    inputs = [name * (name in feeds) for name in _INPUTS[: 1 + max(map(_INPUTS.index, feeds))]]
    outputs = ["Y", *["present_key", "present_value"] * ("past_key" in feeds)]
    types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feeds.items()}
    graph = helper.make_graph(
        [helper.make_node("Attention", inputs, outputs, **keywords)],
        "attention",
        [helper.make_tensor_value_info(name, types[name], x.shape) for name, x in feeds.items()],
        [helper.make_tensor_value_info(name, types["Q"], None) for name in outputs],
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=11
    ), feeds


def runtime(*arrays: NDArray[Any], **keywords: Any) -> Any:
    """Stock ONNX Runtime, on the CPU."""
    import onnxruntime

    model, feeds = _model(arrays, keywords)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(["Y"], feeds)


def evaluator(*arrays: NDArray[Any], **keywords: Any) -> Any:
    """The onnx package's reference evaluator."""
    from onnx.reference import ReferenceEvaluator

    model, feeds = _model(arrays, keywords)
    return ReferenceEvaluator(model).run(["Y"], feeds)
