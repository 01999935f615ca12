"""The attention of unchanged ONNX models, inside stock ONNX Runtime."""

import shutil
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

import onnxruntime

from .. import _core

__all__ = ["enable", "enable_genai", "library_path", "nodes_left", "nodes_taken"]

NAME = "bandattn"
_registering = Lock()


def library_path() -> Path:
    """The plug-in, which any other language can load too."""
    path = Path(_core.__file__).with_name("libbandattn_onnxruntime.so")
    if not path.exists():
        raise RuntimeError(f"{path} is missing: the plug-in is built only on Linux and macOS")
    return path


def _devices() -> list[onnxruntime.OrtEpDevice]:
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == NAME]


def register() -> None:
    """Load the plug-in into the runtime, once."""
    with _registering:
        if not _devices():
            onnxruntime.register_execution_provider_library(NAME, str(library_path()))


def config_entry(options: onnxruntime.SessionOptions, key: str) -> str | None:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return None


def _is_enabled(options: onnxruntime.SessionOptions) -> bool:
    return bool(config_entry(options, f"{NAME}.enabled"))


def _stop_fusing_if_saved(options: onnxruntime.SessionOptions) -> None:
    """The runtime cannot save nodes that a plug-in has fused."""
    if options.optimized_model_filepath and _is_enabled(options):
        options.add_session_config_entry(f"{NAME}.written_out", "0")


@cache
def _watch_the_path_for_saving() -> None:
    """It may be set after `enable`, and the runtime gives a plug-in no way to read it."""
    path = onnxruntime.SessionOptions.optimized_model_filepath

    def set_path(options: onnxruntime.SessionOptions, value: Any) -> None:
        path.fset(options, value)
        _stop_fusing_if_saved(options)

    onnxruntime.SessionOptions.optimized_model_filepath = path.setter(set_path)


def enable(
    session_options: onnxruntime.SessionOptions | None = None,
) -> onnxruntime.SessionOptions:
    """Make sessions with these options use the plug-in. Returns the options, new ones if need be.

    A session that is also given `providers` uses only those, so list "bandattn" first there.
    """
    options = onnxruntime.SessionOptions() if session_options is None else session_options
    register()
    with _registering:
        _watch_the_path_for_saving()
    if not _is_enabled(options):
        options.add_provider_for_devices(_devices(), {})
        options.add_session_config_entry(f"{NAME}.enabled", "1")
    _stop_fusing_if_saved(options)
    return options


@cache
def _register_with_genai() -> None:
    """It loads its own copy of the runtime, and a loaded plug-in serves only one."""
    import onnxruntime_genai

    with TemporaryDirectory() as folder:
        copy = shutil.copy(library_path(), folder)
        onnxruntime_genai.register_execution_provider_library(NAME, str(copy))


def enable_genai(config: Any) -> Any:
    """Make the model of an `onnxruntime_genai.Config` use the plug-in. Returns the config."""
    with _registering:
        _register_with_genai()
    config.append_provider(NAME)
    return config


def _report(session: onnxruntime.InferenceSession) -> list[tuple[str, str, str]]:
    """Each node's operator, name and reason, which is empty if it was taken."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "nodes")
        session.set_ep_dynamic_options({f"{NAME}.save_report": str(path)})
        fields = path.read_bytes().decode(errors="replace").split("\0")[:-1]
    return list(zip(fields[::3], fields[1::3], fields[2::3], strict=True))


def nodes_taken(session: onnxruntime.InferenceSession) -> list[tuple[str, str]]:
    """The operator and the name of each node that the plug-in runs in this session.

    Attention that is written out is listed once, as its Softmax node.
    """
    if NAME not in session.get_providers():
        return []
    return [(operator, name) for operator, name, reason in _report(session) if not reason]


def nodes_left(session: onnxruntime.InferenceSession) -> list[tuple[str, str, str]]:
    """The operator and the name of each attention node that the plug-in left, and the reason.

    A node that it took is listed here too, once it has handed a call of it back to the runtime.
    """
    if NAME not in session.get_providers():
        raise ValueError(
            "this session does not use the plug-in: make it with enable() as its options, and if "
            f'it has providers, with "{NAME}" among them'
        )
    return [(operator, name, reason) for operator, name, reason in _report(session) if reason]
