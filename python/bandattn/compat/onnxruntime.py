"""The Attention and TensorScatter operators of unchanged models, inside stock ONNX Runtime."""

from pathlib import Path
from threading import Lock

import onnxruntime

from .. import _core

__all__ = ["enable", "library_path", "nodes_taken"]

_NAME = "bandattn"
_registering = Lock()


def library_path() -> Path:
    """The plug-in, which any other language can load too."""
    path = Path(_core.__file__).with_name("libbandattn_onnxruntime.so")
    if not path.exists():
        raise RuntimeError(
            "this bandattn was built without its ONNX Runtime plug-in. Get the headers of ONNX "
            "Runtime 1.24 or later (conda-forge's onnxruntime-cpp has them), and reinstall from "
            "source: CMAKE_PREFIX_PATH=<their prefix> pip install --force-reinstall --no-cache-dir"
            " <bandattn's source>"
        )
    return path


def _devices() -> list[onnxruntime.OrtEpDevice]:
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == _NAME]


def enable(
    session_options: onnxruntime.SessionOptions | None = None,
) -> onnxruntime.SessionOptions:
    """Make sessions with these options use the plug-in. Returns the options, new ones if need be.

    Do not also pass `providers` to `InferenceSession`: those replace the ones in the options.
    """
    options = onnxruntime.SessionOptions() if session_options is None else session_options
    with _registering:
        if not _devices():
            onnxruntime.register_execution_provider_library(_NAME, str(library_path()))
    try:
        options.get_session_config_entry(f"{_NAME}.enabled")
    except RuntimeError:
        options.add_provider_for_devices(_devices(), {})
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_session_config_entry(f"{_NAME}.enabled", "1")
    return options


def nodes_taken(session: onnxruntime.InferenceSession) -> list[tuple[str, str]]:
    """The operator and the name of each node that the plug-in runs in this session."""
    if _NAME not in session.get_providers():
        return []
    return [
        (node.op_type, node.name)
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name == _NAME
        for node in part.get_nodes()
    ]
