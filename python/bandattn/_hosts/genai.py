"""Gives the plug-in to each onnxruntime-genai model that runs on the CPU."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime_genai

from .. import _core
from ..compat.onnxruntime import NAME, enable_genai
from . import note, wrap


def _providers_in(text: str | bytes) -> set[str]:
    options = json.loads(text).get("model", {}).get("decoder", {}).get("session_options", {})
    return {name for provider in options.get("provider_options", ()) for name in provider}


class Config(onnxruntime_genai.Config):  # type: ignore[misc]
    """genai's config does not tell its providers, so this one remembers them."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._providers = _providers_in(Path(path, "genai_config.json").read_bytes())

    def clear_providers(self) -> None:
        super().clear_providers()
        self._providers = set()

    def append_provider(self, name: str) -> None:
        super().append_provider(name)
        self._providers.add(name)

    def overlay(self, text: str) -> None:
        super().overlay(text)
        self._providers |= _providers_in(text)


def _load(load: Callable[..., None], model: Any, source: Any, *rest: Any, **named: Any) -> None:
    try:
        config = Config(source) if isinstance(source, str) and not (rest or named) else source
        if others := {name for name in config._providers if name.lower() != "cpu"} - {NAME}:
            note(f"An onnxruntime-genai model was left as it is, since it runs on {min(others)}")
            return load(model, source, *rest, **named)
        was_enabled = NAME in config._providers
        try:
            return load(model, config if was_enabled else enable_genai(config))
        finally:
            if not was_enabled:
                config.clear_providers()
    except Exception as error:
        failure = str(error)
    load(
        model, source, *rest, **named
    )  # it raises genai's own error, if the fault is the program's
    return note(f"An onnxruntime-genai model could not start with the plug-in: {failure}")


def serve() -> None:
    onnxruntime_genai.Config = Config
    wrap(onnxruntime_genai.Model, "__init__", _load)
    _core.note_host("onnxruntime")
