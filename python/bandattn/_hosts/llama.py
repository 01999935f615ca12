"""Turns on llama-cpp-python's flash attention, whose calls the preloaded plug-in then takes."""

import sys
from collections.abc import Callable
from typing import Any

from . import wrap


def _load(load: Callable[..., None], llama: Any, *args: Any, **options: Any) -> None:
    has_gpu = sys.modules["llama_cpp"].llama_supports_gpu_offload
    if not (options.get("n_gpu_layers") and has_gpu()):  # a GPU's attention is not ours to choose
        options.setdefault("flash_attn", True)
    load(llama, *args, **options)


def _load_for_server(load: Callable[..., Any], settings: Any) -> Any:
    """The server passes its own default as if the user had chosen it."""
    has_gpu = sys.modules["llama_cpp"].llama_supports_gpu_offload
    if "flash_attn" not in settings.model_fields_set and not (settings.n_gpu_layers and has_gpu()):
        settings = settings.model_copy(update={"flash_attn": True})
    return load(settings)


def serve() -> None:
    wrap(sys.modules["llama_cpp"].Llama, "__init__", _load)


def serve_server() -> None:
    proxy, name = sys.modules["llama_cpp.server.model"].LlamaProxy, "load_llama_from_model_settings"
    wrap(proxy, name, _load_for_server)
    setattr(proxy, name, staticmethod(getattr(proxy, name)))
