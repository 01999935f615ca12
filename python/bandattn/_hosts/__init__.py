"""What `bandattn run` does to each Python host, once the program has imported it."""

from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from typing import Any

from .. import _core

# By the host's module: its name, and the module and the function here that serve it.
_HOOKS = {
    "torch": ("PyTorch", "pytorch", "serve"),
    "onnxruntime": ("ONNX Runtime", "onnx_runtime", "serve"),
    "onnxruntime_genai": ("onnxruntime-genai", "genai", "serve"),
    "llama_cpp": ("llama-cpp-python", "llama", "serve"),
    "llama_cpp.server.model": ("llama-cpp-python's server", "llama", "serve_server"),
}


def note(sentence: str) -> None:
    """Adds to the closing line."""
    text = " ".join(sentence.split()).rstrip(".")
    _core.add_note(text.encode("ascii", "backslashreplace"))  # it may be cut at any byte


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a method by `wrapper`, which takes the original as its first argument."""
    original = getattr(owner, name)
    call = partial(wrapper, original)
    setattr(owner, name, wraps(original)(lambda *args, **kwargs: call(*args, **kwargs)))


def serve(module: str) -> None:
    """Whatever goes wrong here, the program runs as it would without us."""
    title, ours, function = _HOOKS[module]
    try:
        getattr(import_module(f".{ours}", __name__), function)()
    except Exception as error:
        note(f"{title} ran without bandattn: {error}")
