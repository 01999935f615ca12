"""`explain`: finds the known mistake that reproduces a saved output."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ._analysis.errors import errors_against_whole, relative_error, tolerance_for
from ._analysis.where import patterns_of, shared_pattern, where_in_words
from ._cases.case import Options, UsageError, canonical_options
from ._cases.variants import Variant, variants
from ._conventions.from_convention import call_from_convention
from ._files import load

LAYOUTS = ("bshd", "bhsd")
_USUAL_LAYOUTS = dict.fromkeys(("flash-attn", "aiter", "gpt-oss"), "bshd")
_USUAL_LAYOUTS |= dict.fromkeys(("sdpa", "onnx", "ggml"), "bhsd")


@dataclass
class Explanation:
    verdict: str
    """"rounding", "misread" or "nothing fits"."""
    kinds: list[str]
    """The misreadings that reproduce the output, the likeliest first."""
    error: float
    """The error against the intended call, relative to the size of the output."""
    where: str = ""
    """If nothing fits: the wrong sequences, heads and rows, and any tile size that they follow."""
    nan: bool = False
    """Whether the output holds NaN where it should not."""

    def to_json(self) -> str:
        return json.dumps({"version": 1, **asdict(self), "error": min(self.error, 1e300)}, indent=1)

    def __str__(self) -> str:
        if self.verdict == "rounding":
            return f"The output is right. Its error of {self.error:.1e} is only rounding."
        off = (
            f"The output is off by {self.error:.1%}."
            if self.error < torch.inf
            else f"The output holds {'NaN' if self.nan else 'infinity'}."
        )
        if not self.kinds:
            where = f" Wrong: {self.where}." * bool(self.where)
            return f"{off} No known misreading reproduces it.{where}"
        return (
            f"{off} This reproduces it: {self.kinds[0]}."
            + f" So would: {'; '.join(self.kinds[1:])}." * (len(self.kinds) > 1)
        )


def _where(wrong: Tensor) -> str:
    rows = wrong.reshape(-1, *wrong.shape[-2:]).numpy()
    pattern = shared_pattern([patterns_of("row", rows, 1)])
    return "; ".join(filter(None, [where_in_words(rows), pattern]))


def explain_tensors(q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: Options) -> Explanation:
    rounding = max(tolerance_for(x.dtype) for x in (q, k, v, out))
    q, k, v = (x.float() if x.dtype == torch.float64 else x for x in (q, k, v))
    wanted = Variant("", options).output(q, k, v)
    error = relative_error(out, wanted)
    options = canonical_options(options)
    kinds = []
    for variant in variants(options, q, k) if error > 1e-5 else ():
        try:
            own = relative_error(out, variant.output(q, k, v))
        except ValueError:  # the variant does not apply to this form of call
            continue
        # In a long window one key changes little, so a much better fit counts even within rounding.
        if own <= min(rounding, error / 3):
            kinds.append((own, variant.kind))
    best = min(kinds, default=(0, ""))[0]
    named = list(dict.fromkeys(kind for own, kind in kinds if own <= 2 * best))
    if named or error <= rounding:
        return Explanation("misread" if named else "rounding", named, error)
    nan = bool((out.isnan() & wanted.isfinite()).any())
    wrong = errors_against_whole(out, wanted) > rounding
    return Explanation("nothing fits", [], error, _where(wrong), nan)


def _in_layout(tensors: list[Tensor], layout: str) -> Iterator[list[Tensor]]:
    """The tensors as (B, S, H, D), if their shapes allow the layout. The output may have either."""
    q, k, v, out = (x[None] if tensors[0].ndim == 3 else x for x in tensors)
    if q.ndim == 5 and layout == "bshd":  # gpt-oss gives each GQA group an axis
        q = q.flatten(2, 3)
    if not q.ndim == k.ndim == v.ndim == 4:
        return
    q, k, v = (x.transpose(1, 2) if layout == "bhsd" else x for x in (q, k, v))
    if not k.shape[2] or q.shape[2] % k.shape[2] or k.shape[:3] != v.shape[:3]:
        return
    shape = *q.shape[:3], v.shape[3]
    for own in [out, out.transpose(1, 2)] if out.ndim == 4 else [out]:
        if own.shape in (shape, (*shape[:2], shape[2] * shape[3])):
            yield [q, k, v, own.reshape(shape)]


@torch.no_grad()
def explain(
    path: str | Path,
    *,
    layout: str | None = None,
    names: dict[str, str] | None = None,
    convention: str = "bandattn",
    **options: Any,
) -> Explanation:
    """Explain the output in a safetensors or npz file, given the intended options of `attention`.

    Args:
        path: It holds q, k, v and the output, and perhaps sinks, a mask and slopes.
        layout: "bshd" or "bhsd". By default it is the one that the shapes or the numbers allow.
        names: For a tensor without a usual name, its role and its name: `{"out": "mine"}`.
        convention: The library whose words the options are in: as for `check`, or "ck".
        options: These add to, or override, those that a dump of `watch` holds.
    """
    if layout not in (None, *LAYOUTS):
        raise UsageError(f"the layout is {layout!r}: it must be bshd or bhsd")
    tensors, stored, ours = load(Path(path), names or {})
    if not tensors[3].numel():
        raise UsageError(f"the output has shape {tuple(tensors[3].shape)}: there is nothing in it")
    if any(x.itemsize == 1 for x in tensors):
        raise UsageError("q, k, v and the output must have 16 bits or more: save them dequantised")
    options = overridden(stored, call_from_convention(convention, options))
    options = {name: x for name, x in options.items() if x is not None}
    if options.get("dropout") and "seed" not in options:
        raise UsageError(
            "a kernel's dropout mask cannot be reproduced: save a call without dropout"
        )
    layouts = [layout] if layout else LAYOUTS
    ways = (
        [("bshd", tensors)]
        if ours
        else [(name, x) for name in layouts for x in _in_layout(tensors, name)]
    )
    if not ways:
        shapes = ", ".join(str(tuple(x.shape)) for x in tensors)
        raise UsageError(
            f"q, k, v and the output have shapes {shapes}: "
            "they must be (B, S, H, D) or (B, H, S, D)"
        )
    found, refusals = [], []
    for name, (q, k, v, out) in ways:
        try:
            found.append((name, explain_tensors(q, k, v, out, options)))
        except (TypeError, ValueError) as error:
            refusals.append((name, error))
    fitting = [pair for pair in found if pair[1].verdict != "nothing fits"]
    if not fitting and convention in _USUAL_LAYOUTS:
        fitting = [pair for pair in found if pair[0] == _USUAL_LAYOUTS[convention]]
    if refusals and not fitting:
        name, cause = refusals[0]
        raise UsageError(
            f"as {found[0][0]} nothing fits, and as {name} {cause}: pass --layout to choose"
            if found
            else str(cause)
        )
    if (
        len({name for name, _ in fitting or found}) > 1
        and len({(x.verdict, *x.kinds) for _, x in fitting}) != 1
    ):
        raise UsageError(
            "the shapes fit both layouts, and the numbers do not settle it: "
            "pass --layout bshd or --layout bhsd"
        )
    return (fitting or found)[0][1]


def overridden(options: Options, changes: Options) -> Options:
    """A change also replaces the options that would contradict it."""
    conflicts = {
        "window": ("left", "right"),
        "left": ("window",),
        "right": ("window", "causal"),
        "causal": ("right",),
        "align": ("q_offset",),
        "q_offset": ("align",),
    }
    gone = {conflict for name in changes for conflict in conflicts.get(name, ())}
    return {name: x for name, x in options.items() if name not in gone} | changes
