"""A case's arguments, in a kernel's convention."""

import numpy as np
import torch
from torch import Tensor

from .._cases.case import PER_SEQUENCE, Case, Options
from .._cases.expected import Expected, distances
from .from_convention import keeps_bounds
from .signature import forms_of
from .to_convention import Keywords, to_convention

_BESIDE_A_MASK = ("scale", "softcap", "sinks")
_MASK_NAMES = {"bandattn": "mask", "ggml": "mask", "sdpa": "attn_mask", "onnx": "attn_mask"}


def gets_dense_mask(convention: str, case: Case) -> bool:
    """Whether the band and the lengths reach the kernel only as a mask."""
    return case.form == "masked" or convention == "ggml"


def _one_sequence(convention: str, options: Options, sq: int, sk: int) -> Keywords | None:
    keywords = to_convention(convention, options, sq, sk)
    # With moved bounds, a fault would be named after arguments that the kernel never got.
    return keywords if keywords is None or keeps_bounds(convention, options, keywords) else None


def _all_sequences(convention: str, case: Case) -> Keywords | None:
    """The keywords that mean the right thing for every sequence, given its lengths."""
    each = []
    for b, sq in enumerate(case.q_lens):
        own = {name: case.per_sequence(name)[b] for name in PER_SEQUENCE if name in case.options}
        options = {name: x for name, x in (case.options | own).items() if name != "q_len"}
        if (keywords := _one_sequence(convention, options, sq, case.sk)) is None:
            return None
        if "nonpad_kv_seqlen" in keywords:
            keywords["nonpad_kv_seqlen"] = case.options["kv_len"]
        each.append(keywords)
    return each[0] if all(keywords == each[0] for keywords in each) else None


def keywords_for(convention: str, style: str, case: Case) -> Keywords | None:
    """As plain numbers and lists, without a dense mask. None if they cannot express the case."""
    options = case.options
    if case.form not in forms_of(convention, style):
        return None
    if gets_dense_mask(convention, case):
        kept = [*_BESIDE_A_MASK, *["alibi_slopes"] * (convention == "ggml")]
        rest = {name: x for name, x in options.items() if name in kept}
        return to_convention(convention, rest, case.sq, case.sk)
    if convention == "bandattn":
        return to_convention(convention, options, case.sq, case.sk)
    if "q_len" in options and style in ("plain", "kvcache"):
        return None
    if "kv_len" in options and style == "plain" and convention != "onnx":
        return None
    if (keywords := _all_sequences(convention, case)) is None:
        return None
    slopes_vary = np.ndim(options.get("alibi_slopes", [])) > 1
    if style == "unified" and ("causal" not in keywords or "sink_tokens" in options or slopes_vary):
        return None
    return None if style == "plain" and "logits_soft_cap" in keywords else keywords


def options_as_given(convention: str, expected: Expected) -> Options:
    """The options of `attention` that are closest to what the kernel is given."""
    options = expected.case.options
    if not gets_dense_mask(convention, expected.case):
        return options
    rest = {name: x for name, x in options.items() if name in _BESIDE_A_MASK}
    return rest | {"mask": expected.bias}


def _dense_mask(convention: str, expected: Expected, dtype: torch.dtype) -> Tensor | None:
    case, visible = expected.case, torch.from_numpy(expected.visible)
    if convention != "ggml":
        only_hides = expected.bias.where(visible, 0).count_nonzero() == 0
        return visible if only_hides else expected.bias.to(dtype)
    if "alibi_slopes" in case.options:  # ggml multiplies the mask by each head's slope
        return (-distances(case)).where(visible, -torch.inf).half()
    return expected.bias.half() if expected.bias.any() else None


def with_tensors(
    convention: str, keywords: Keywords, expected: Expected, dtype: torch.dtype, device: str
) -> Keywords:
    """The keywords as the kernel takes them: lists become tensors, and the dense mask is added."""
    named = {name: torch.tensor(x) if isinstance(x, list) else x for name, x in keywords.items()}
    if (row := named.get("attn_mask")) is not None:
        mask = row.repeat(expected.case.sq, 1)
        named["attn_mask"] = mask.to(dtype) if mask.is_floating_point() else mask
    if gets_dense_mask(convention, expected.case):
        named[_MASK_NAMES[convention]] = _dense_mask(convention, expected, dtype)
    return {name: x.to(device) if isinstance(x, Tensor) else x for name, x in named.items()}
