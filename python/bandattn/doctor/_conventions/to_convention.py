"""Translates options of `attention` into another library's arguments."""

import math
from collections.abc import Callable
from typing import Any

from .._cases.case import Options

Keywords = dict[str, Any]


def _renamed(options: Options, **names: str) -> Keywords | None:
    """None if an option has no name in the convention."""
    if options.keys() - names.keys():
        return None
    return {names[name]: x for name, x in options.items()}


def _bounds_from(options: Options, offset: int) -> tuple[int, int] | None:
    """Pops the bounds from the options, and restates them for queries that start at `offset`, with
    -1 for no bound. None if they cannot be restated."""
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
    corners = [("b", sk - sq), ("t", 0)]
    for letter, offset in sorted(corners, key=lambda x: x[1] != options.get("q_offset")):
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
    if rest is not None and bounds == (-1, 0) and "attn_mask" not in rest:
        return {"is_causal": True} | rest
    return rest if bounds == (-1, -1) else None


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


def _ggml(options: Options, sq: int, sk: int) -> Keywords | None:
    """ggml takes every band as a mask. Its slopes are the powers of one number, if the count of
    heads is a power of two."""
    slopes = options.pop("alibi_slopes", [])
    rest = _renamed(options, scale="scale", softcap="logit_softcap", sinks="sinks")
    if rest is None or not slopes:
        return rest
    if isinstance(slopes[0], list) or len(slopes).bit_count() > 1:
        return None
    if slopes != [slopes[0] ** (h + 1) for h in range(len(slopes))]:
        return None
    return rest | {"max_bias": -len(slopes) * math.log2(slopes[0])}


def _bandattn(options: Options, sq: int, sk: int) -> Keywords:
    if options.get("right") != 0:
        return options
    del options["right"]
    band = {"window": options.pop("left") + 1} if "left" in options else {"causal": True}
    return band | options


_TRANSLATORS: dict[str, Callable[[Options, int, int], Keywords | None]] = {
    "bandattn": _bandattn,
    "flash-attn": _flash_attn,
    "aiter": _aiter,
    "gpt-oss": _gpt_oss,
    "sdpa": _sdpa,
    "onnx": _onnx,
    "ck": _ck,
    "ggml": _ggml,
}
WITH_BANDS = tuple(name for name in _TRANSLATORS if name != "ggml")


def to_convention(convention: str, options: Options, sq: int, sk: int) -> Keywords | None:
    """None if the convention cannot express the options. They must have `left` and `right` in place
    of `causal` and `window`, and `q_offset` in place of `align`."""
    return _TRANSLATORS[convention](dict(options), sq, sk)


def as_text(keywords: Keywords) -> str:
    return ", ".join(f"{name}={x!r}" for name, x in keywords.items())
