"""Tells which of a convention's functions a kernel stands for, and the forms that it takes."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from .._cases.case import Form, UsageError
from .to_convention import Keywords

Parameters = Mapping[str, inspect.Parameter]

CONVENTIONS = ("flash-attn", "aiter", "gpt-oss", "sdpa", "onnx", "ggml", "bandattn")
_MARKS = {
    "varlen by name": {"seqused_k", "cu_seqlens_k"},
    "unified": {"seqused_k"},
    "kvcache": {"cache_seqlens"},
    "varlen": {"max_seqlen_q"},
}
_FORMS: dict[str, tuple[Form, ...]] = {
    "bandattn": ("dense", "masked", "packed", "paged"),
    "sdpa": ("dense", "masked"),
    "onnx": ("dense", "masked"),
    "plain": ("dense",),
    "varlen": ("packed", "paged"),
    "varlen by name": ("packed",),
    "kvcache": ("dense", "paged"),
    "unified": ("paged",),
}


def forms_of(convention: str, style: str) -> tuple[Form, ...]:
    return _FORMS.get(convention, _FORMS[style])


def parameters_of(function: Callable[..., Any]) -> Parameters:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # a built-in need not have a signature
        return {}


def in_own_spelling(parameters: Parameters, keywords: Keywords) -> Keywords:
    """FlashAttention-3 renamed `block_table`, and in FlashAttention-4 None means no bound."""
    own = dict(keywords)
    if "block_table" in own and "page_table" in parameters:
        own["page_table"] = own.pop("block_table")
    window = parameters.get("window_size")
    if "window_size" in own and window and window.default == (None, None):
        own["window_size"] = tuple(None if bound < 0 else bound for bound in own["window_size"])
    return own


def style_of(function: Callable[..., Any], convention: str) -> str:
    """A name in `_MARKS` for the other functions of flash-attn and AITER, or else "plain"."""
    if convention not in CONVENTIONS:
        raise UsageError(
            f"the convention is {convention!r}: it must be one of {', '.join(CONVENTIONS)}"
        )
    if not (parameters := parameters_of(function)):
        return "plain"
    style = next((style for style, names in _MARKS.items() if names <= parameters.keys()), "plain")
    signature = inspect.signature(function)
    count = 7 if convention == "gpt-oss" else {"varlen": 7, "unified": 16}.get(style, 3)
    try:
        signature.bind_partial(*[None] * count)
    except TypeError as error:
        raise UsageError(
            f"a {convention} function takes {count} arguments by position, "
            f"and this one takes {signature}"
        ) from error
    return style
