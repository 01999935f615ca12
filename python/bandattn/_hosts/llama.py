"""Turns on llama-cpp-python's flash attention, whose calls the preloaded plug-in then takes."""

import sys
from collections.abc import Callable
from typing import Any

from . import note, wrap

# On a Llama whose flash attention is our choice: how to load it again as the program asked.
_AS_ASKED = "bandattn_load_as_asked"
_SETTINGS = "cache", "_seed", "chat_format", "chat_handler", "draft_model", "verbose"


def _uses_a_gpu(layers: int | None) -> bool:
    """A GPU's attention is not ours to choose."""
    return bool(layers and sys.modules["llama_cpp"].llama_supports_gpu_offload())


def _load(load: Callable[..., None], llama: Any, *args: Any, **options: Any) -> None:
    if "flash_attn" in options or _uses_a_gpu(options.get("n_gpu_layers")):
        return load(llama, *args, **options)
    load(llama, *args, **options, flash_attn=True)
    return setattr(llama, _AS_ASKED, lambda again: load(again, *args, **options))


def _with_stock_state(method: Callable[..., Any], llama: Any, *args: Any, **named: Any) -> Any:
    """A state that is saved with flash attention loads only with it, and the other way round. So a
    program whose states may outlive it goes back to its own setting, with the tokens that it has.
    """
    cache = getattr(llama, "cache", None)
    if not isinstance(cache, sys.modules["llama_cpp"].LlamaRAMCache) and _AS_ASKED in vars(llama):
        note("llama-cpp-python's flash attention was turned off again, since it saves its state")
        tokens, load = llama.input_ids[: llama.n_tokens].tolist(), vars(llama).pop(_AS_ASKED)
        settings = {name: vars(llama)[name] for name in _SETTINGS if name in vars(llama)}
        llama.close()
        load(llama)
        vars(llama).update(settings)
        llama.eval(tokens)
    return method(llama, *args, **named)


def _set_cache(set_cache: Callable[..., None], llama: Any, cache: Any) -> None:
    set_cache(llama, cache)
    if cache is not None:  # now, and not in the middle of a completion
        _with_stock_state(lambda _: None, llama)


def _load_for_server(load: Callable[..., Any], settings: Any) -> Any:
    """The server passes its own default as if the user had chosen it."""
    has_chosen = "flash_attn" in settings.model_fields_set
    saves_state = settings.cache and settings.cache_type == "disk"
    if not (has_chosen or saves_state or _uses_a_gpu(settings.n_gpu_layers)):
        settings = settings.model_copy(update={"flash_attn": True})
    return load(settings)


def serve() -> None:
    llama = sys.modules["llama_cpp"].Llama
    wrap(llama, "__init__", _load)
    wrap(llama, "set_cache", _set_cache)
    wrap(llama, "save_state", _with_stock_state)
    wrap(llama, "load_state", _with_stock_state)


def serve_server() -> None:
    proxy, name = sys.modules["llama_cpp.server.model"].LlamaProxy, "load_llama_from_model_settings"
    wrap(proxy, name, _load_for_server)
    setattr(proxy, name, staticmethod(getattr(proxy, name)))
