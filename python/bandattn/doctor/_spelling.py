"""The same band and scores in each convention's own arguments, both ways."""

import inspect
from collections.abc import Callable
from typing import Any

from ..compat import ck
from ..compat._flash_style import band_of
from ._case import Options, UsageError, with_bounds

Keywords = dict[str, Any]


def _renamed(options: Options, **names: str) -> Keywords | None:
    """None if an option has no name in the convention."""
    return (
        {names[name]: x for name, x in options.items()} if options.keys() <= names.keys() else None
    )


def _bounds_from(options: Options, offset: int) -> tuple[int, int] | None:
    """Takes the bounds out, counted from another offset, with -1 for none."""
    shift = options.pop("q_offset", offset) - offset
    left, right = options.pop("left", None), options.pop("right", None)
    if shift and "alibi_slopes" in options:
        return None
    if (left is not None and left < shift) or (right is not None and right < -shift):
        return None
    return -1 if left is None else left - shift, -1 if right is None else right + shift


def _flash_style(options: Options, sq: int, sk: int, **names: str) -> Keywords | None:
    bounds = _bounds_from(options, options.pop("kv_len", sk) - sq)
    kept = [options.pop("sink_tokens")] if "sinks" in names and "sink_tokens" in options else []
    rest = _renamed(options, scale="softmax_scale", alibi_slopes="alibi_slopes", **names)
    if bounds is None or rest is None:
        return None
    window = {"window_size": (*bounds, *kept)} if bounds[0] >= 0 or bounds[1] > 0 else {}
    return ({"causal": True} if bounds[1] == 0 else {}) | window | rest


def _flash_attn(options: Options, sq: int, sk: int) -> Keywords | None:
    return _flash_style(options, sq, sk, softcap="softcap")


def _aiter(options: Options, sq: int, sk: int) -> Keywords | None:
    return _flash_style(options, sq, sk, softcap="logits_soft_cap", sinks="sink_ptr")


def _ck(options: Options, sq: int, sk: int) -> Keywords | None:
    kept = options.pop("sink_tokens", 0)
    for letter, offset in sorted(
        (("b", sk - sq), ("t", 0)), key=lambda x: x[1] != options.get("q_offset")
    ):
        rest = dict(options)
        if (bounds := _bounds_from(rest, offset)) and not rest:
            return {"mask": f"{letter}:{bounds[0]},{bounds[1]}" + f",{kept}" * bool(kept)}
    return None


def _gpt_oss(options: Options, sq: int, sk: int) -> Keywords | None:
    if "right" not in options or (start := options.get("q_offset", 0) + options["right"]) < 0:
        return None
    bounds, rest = _bounds_from(options, start), _renamed(options, scale="sm_scale", sinks="sinks")
    if bounds is None or rest is None:
        return None
    return {"sliding_window": bounds[0] + 1 or None, "start_q": start, **rest}


def _sdpa(options: Options, sq: int, sk: int) -> Keywords | None:
    bounds, rest = _bounds_from(options, 0), _renamed(options, scale="scale", mask="attn_mask")
    if (
        bounds not in ((-1, -1), (-1, 0))
        or rest is None
        or (bounds[1] == 0 and "attn_mask" in rest)
    ):
        return None
    return ({"is_causal": True} if bounds[1] == 0 else {}) | rest


def _onnx(options: Options, sq: int, sk: int) -> Keywords | None:
    """`past` is the length of past_key, which counts among the keys."""
    cache, offset = {}, options.get("q_offset", 0)
    if "kv_len" in options:
        cache, offset = {"nonpad_kv_seqlen": options["kv_len"]}, options.pop("kv_len") - sq
    elif 0 < offset < sk:
        cache = {"past": offset}
    else:
        offset = 0
    bounds = _bounds_from(options, offset)
    rest = _renamed(options, scale="scale", softcap="softcap", mask="attn_mask")
    if bounds is None or rest is None:
        return None
    left = {"left_window_size": bounds[0]} if bounds[0] >= 0 else {}
    right = {"right_window_size": bounds[1]} if bounds[1] > 0 else {}
    return ({"is_causal": 1} if bounds[1] == 0 else {}) | left | right | cache | rest


def _bandattn(options: Options, sq: int, sk: int) -> Keywords:
    if options.get("right") != 0:
        return options
    del options["right"]
    return (
        {"window": options.pop("left") + 1} if "left" in options else {"causal": True}
    ) | options


_SPELLINGS: dict[str, Callable[[Options, int, int], Keywords | None]] = {
    "bandattn": _bandattn,
    "flash-attn": _flash_attn,
    "aiter": _aiter,
    "gpt-oss": _gpt_oss,
    "sdpa": _sdpa,
    "onnx": _onnx,
    "ck": _ck,
}
NAMES = tuple(_SPELLINGS)


def spell(convention: str, options: Options, sq: int, sk: int) -> Keywords | None:
    """None if the convention cannot say it. The options have bounds, and an offset outright."""
    return _SPELLINGS[convention](dict(options), sq, sk)


def as_text(keywords: Keywords) -> str:
    return ", ".join(f"{name}={x!r}" for name, x in keywords.items())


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
    return (
        band | {"align": None, "q_offset": past}
        if nonpad_kv_seqlen is None
        else band | {"kv_len": nonpad_kv_seqlen}
    )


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
    """The band that a convention's arguments mean."""
    try:
        return _READERS[convention](**keywords)
    except TypeError as error:
        raise UsageError(
            f"{convention} has no such mask: {str(error).partition('() ')[2] or error}"
        ) from error
