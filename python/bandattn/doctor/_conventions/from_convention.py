"""Translates another library's mask arguments into options of `attention`."""

import inspect
from collections.abc import Callable

from ...compat import ck
from ...compat._flash_style import band_of
from .._cases.case import Options, UsageError, canonical_options
from .to_convention import Keywords


def _from_flash(causal: bool = False, window_size: tuple[int, ...] = (-1, -1)) -> Options:
    return band_of(causal, window_size) | {"sink_tokens": sum(window_size[2:]) or None}


def _from_gpt_oss(
    sliding_window: int | None = None, start_q: int = 0, bandwidth: int | None = None
) -> Options:
    return {"causal": True, "window": sliding_window or bandwidth or None, "q_offset": start_q}


def _from_sdpa(is_causal: bool = False) -> Options:
    return {"causal": is_causal, "q_offset": 0}


def _from_onnx(
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    past: int = 0,
    nonpad_kv_seqlen: int | None = None,
) -> Options:
    band = band_of(bool(is_causal), (left_window_size, right_window_size))
    if nonpad_kv_seqlen is not None:
        return band | {"kv_len": nonpad_kv_seqlen}
    return band | {"align": None, "q_offset": past}


def _from_ck(mask: object) -> Options:
    return dict(ck.mask(str(mask)))


_TRANSLATORS: dict[str, Callable[..., Options]] = {
    "bandattn": lambda **options: options,
    "flash-attn": _from_flash,
    "aiter": _from_flash,
    "gpt-oss": _from_gpt_oss,
    "sdpa": _from_sdpa,
    "onnx": _from_onnx,
    "ck": _from_ck,
    "ggml": lambda: {},
}


# The arguments beside the band, and their names in `attention`. None marks those without effect.
_FLASH_EXTRAS = {
    "softmax_scale": "scale",
    "alibi_slopes": "alibi_slopes",
    "dropout_p": "dropout",
    "deterministic": None,
}
_EXTRAS: dict[str, dict[str, str | None]] = {
    "flash-attn": _FLASH_EXTRAS
    | {"softcap": "softcap", "cache_seqlens": "kv_len", "num_splits": None},
    "aiter": _FLASH_EXTRAS | {"logits_soft_cap": "softcap", "sink_ptr": "sinks"},
    "gpt-oss": {"sm_scale": "scale", "sinks": "sinks"},
    "sdpa": {"scale": "scale", "dropout_p": "dropout", "enable_gqa": None},
    "onnx": {"scale": "scale", "softcap": "softcap", "softmax_precision": None},
    "ggml": {"scale": "scale", "logit_softcap": "softcap", "sinks": "sinks"},
}


def keeps_bounds(convention: str, options: Options, keywords: Keywords) -> bool:
    """False if `to_convention` had to shift the window bounds to express another alignment."""
    if convention == "bandattn":
        return True
    translate = _TRANSLATORS[convention]
    names = keywords.keys() & inspect.signature(translate).parameters
    own = canonical_options(translate(**{name: keywords[name] for name in names}))
    return all(own.get(bound) == options.get(bound) for bound in ("left", "right"))


def from_convention(convention: str, keywords: Keywords) -> Options:
    try:
        return _TRANSLATORS[convention](**keywords)
    except (TypeError, ValueError) as error:
        cause = str(error).partition("() ")[2] or error
        raise UsageError(f"{convention} has no such mask: {cause}") from error


def call_from_convention(convention: str, keywords: Keywords) -> Options:
    """The same for a whole call: its band, and the arguments that modify scores."""
    if convention not in _TRANSLATORS:
        raise UsageError(
            f"the convention is {convention!r}: it must be one of {', '.join(_TRANSLATORS)}"
        )
    if convention == "bandattn":
        return keywords
    extras = _EXTRAS.get(convention, {})
    known = [*inspect.signature(_TRANSLATORS[convention]).parameters, *extras]
    if unknown := keywords.keys() - set(known):
        raise UsageError(f"as {convention}, the options are {', '.join(known)}; not {min(unknown)}")
    band = {name: x for name, x in keywords.items() if name not in extras}
    options = from_convention(convention, band)
    if convention == "gpt-oss":  # its default is not that of the head size
        options["scale"] = 0.125
    options |= {own: keywords[name] for name, own in extras.items() if own and name in keywords}
    return options | {name: None for name in ("softcap", "dropout") if options.get(name) == 0}
