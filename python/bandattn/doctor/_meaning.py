"""The band that each convention's own arguments mean."""

import inspect
from collections.abc import Callable

from ..compat import ck
from ..compat._flash_style import band_of
from ._case import Options, UsageError, with_bounds
from ._spelling import Keywords


def _read_flash(causal: bool = False, window_size: tuple[int, ...] = (-1, -1)) -> Options:
    return band_of(causal, window_size) | {"sink_tokens": sum(window_size[2:]) or None}


def _read_gpt_oss(
    sliding_window: int | None = None, start_q: int = 0, bandwidth: int | None = None
) -> Options:
    return {"causal": True, "window": sliding_window or bandwidth or None, "q_offset": start_q}


def _read_sdpa(is_causal: bool = False) -> Options:
    return {"causal": is_causal, "q_offset": 0}


def _read_onnx(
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


def _read_ck(mask: object) -> Options:
    return dict(ck.mask(str(mask)))


_READERS: dict[str, Callable[..., Options]] = {
    "bandattn": lambda **options: options,
    "flash-attn": _read_flash,
    "aiter": _read_flash,
    "gpt-oss": _read_gpt_oss,
    "sdpa": _read_sdpa,
    "onnx": _read_onnx,
    "ck": _read_ck,
}


def keeps_bounds(convention: str, options: Options, keywords: Keywords) -> bool:
    """False where the spelling had to move the bounds, to make up for another offset."""
    if convention == "bandattn":
        return True
    reader = _READERS[convention]
    names = keywords.keys() & inspect.signature(reader).parameters
    own = with_bounds(reader(**{name: keywords[name] for name in names}))
    return all(own.get(bound) == options.get(bound) for bound in ("left", "right"))


def read(convention: str, keywords: Keywords) -> Options:
    try:
        return _READERS[convention](**keywords)
    except TypeError as error:
        cause = str(error).partition("() ")[2] or error
        raise UsageError(f"{convention} has no such mask: {cause}") from error
