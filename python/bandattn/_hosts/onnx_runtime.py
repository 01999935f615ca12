"""Gives the plug-in to each of ONNX Runtime's sessions that runs on the CPU provider.

The program does not see it among its providers, since libraries take the first for the device.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import onnxruntime

from .. import _core
from ..compat.onnxruntime import NAME, config_entry, enable, library_path, register
from . import note, wrap

_CPU = "CPUExecutionProvider"
_TAKE_NO_ATTENTION = {_CPU, NAME, "AzureExecutionProvider"}  # the last only calls web services
_ENABLED_HERE, _HAS_POLICY = f"{NAME}.enabled_by_run", f"{NAME}.has_policy"

# The private names of a session that this file uses, each after a method that must read it.
_PRIVATE_NAMES = {
    "_create_inference_session": "_sess_options",
    "get_providers": "_providers",
    "get_provider_options": "_provider_options",
}

_available_providers = onnxruntime.get_available_providers


def _name_of(provider: Any) -> Any:
    return provider[0] if isinstance(provider, tuple) else provider


def _why_not(options: Any, names: list[str]) -> str | None:
    others = [x for x in names if x in _available_providers() and x not in _TAKE_NO_ATTENTION]
    if others:
        return f"runs on {others[0]}"
    if options is None:
        return None
    if options.optimized_model_filepath or config_entry(options, "ep.context_enable") == "1":
        return "saves its model"  # which must be the stock runtime's
    has_devices = options.has_providers() and not config_entry(options, _ENABLED_HERE)
    if not names and (has_devices or config_entry(options, _HAS_POLICY)):
        return "chooses its devices through its options"
    return None


def _with_plug_in(session: Any, providers: list[Any], settings: Any) -> tuple[Any, Any]:
    register()
    if NAME not in _available_providers():  # older runtimes take a plug-in only through options
        session._sess_options = options = enable(session._sess_options)
        if not config_entry(options, _ENABLED_HERE):
            options.add_session_config_entry(_ENABLED_HERE, "1")
        return None, None
    # Unless the CPU provider is named, the runtime warns that it got some of the nodes.
    added = [] if _CPU in map(_name_of, providers) else [_CPU]
    return [NAME, *providers, *added], settings and [{}, *settings, *({} for _ in added)]


def _create_as_stock(create: Callable[..., None], session: Any, providers: Any, *rest: Any) -> None:
    """An older runtime's options may have the plug-in from an earlier session. Providers override
    that."""
    if session._sess_options is None or not config_entry(session._sess_options, _ENABLED_HERE):
        return create(session, providers, *rest)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*already been configured with providers")
        return create(session, providers or [_CPU], *rest)


def _create(
    create: Callable[..., None], session: Any, providers: Any, *rest: Any, **named: Any
) -> None:
    create = partial(create, **named)
    options = session._sess_options
    names = [_name_of(x) for x in providers] if isinstance(providers, (list, tuple)) else []
    has_asked = options is not None and config_entry(options, f"{NAME}.enabled")
    if NAME in names or (has_asked and not config_entry(options, _ENABLED_HERE)):
        return create(session, providers, *rest)
    if providers and not names:  # the runtime says what is wrong with them
        return create(session, providers, *rest)
    if why := _why_not(options, names):
        note(f"An ONNX Runtime session was left as it is, since it {why}")
        return _create_as_stock(create, session, providers, *rest)
    try:
        create(session, *_with_plug_in(session, list(providers or ()), rest[0]), *rest[1:])
    except Exception as error:
        failure = str(error)
    else:
        listed = [name for name in names if name in _available_providers()] + session._providers
        session._providers = [name for name in dict.fromkeys(listed) if name != NAME]
        session._provider_options.pop(NAME, None)
        return None
    session._sess_options = options
    _create_as_stock(create, session, providers, *rest)  # it raises if the fault is the program's
    return note(f"An ONNX Runtime session could not start with the plug-in: {failure}")


def _set_policy(set_policy: Callable[..., None], options: Any, *rest: Any, **named: Any) -> None:
    """Options do not tell that they have a policy, and a list of providers would override it."""
    set_policy(options, *rest, **named)
    options.add_session_config_entry(_HAS_POLICY, "1")


def serve() -> None:
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 24):
        raise ImportError(f"it is version {onnxruntime.__version__}, and 1.24 or later is needed")
    library_path()
    for method, name in _PRIVATE_NAMES.items():
        if name not in getattr(onnxruntime.InferenceSession, method).__code__.co_names:
            raise ImportError(f"version {onnxruntime.__version__} has no {name} in its sessions")
    wrap(onnxruntime.InferenceSession, "_create_inference_session", _create)
    wrap(onnxruntime, "get_available_providers", lambda get: [x for x in get() if x != NAME])
    for name in ("set_provider_selection_policy", "set_provider_selection_policy_delegate"):
        wrap(onnxruntime.SessionOptions, name, _set_policy)
    _core.note_host("onnxruntime")
