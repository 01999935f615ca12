"""Recovering a function's behaviour from its outputs alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._types import DType
from ._case import Case, Options, UsageError, Visible
from ._drawing import keys_in_words
from ._fit import fit
from ._observe import first_line, places
from ._reveal import Attend, forward_weights, seen_in
from ._spelling import as_text, spell


@dataclass(eq=False)
class Behaviour:
    """None means that the call has no such thing, or cannot show it."""

    visible: Visible
    band: Options | None
    """The options of `attention` that give `visible`."""
    scale: float | None
    softcap: float | None
    softcap_order: str | None
    sinks: list[float] | None
    kv_head_of: list[int] | None
    empty_rows: str | None
    lse_base: str | None
    leaks: bool | None
    """Whether NaN in the keys that no query sees reaches the output."""

    def __str__(self) -> str:
        facts = {
            name: x
            for name, x in vars(self).items()
            if x is not None and name not in ("visible", "band")
        }
        band = "no band fits" if self.band is None else as_text(self.band) or "no mask"
        lines = [f"the last query sees {keys_in_words(self.visible[-1])}: {band}"]
        return "\n".join(
            lines
            + [
                f"{name}: {x:.4g}" if isinstance(x, float) else f"{name}: {x}"
                for name, x in facts.items()
            ]
        )


def _score_steps(
    attend: Attend, case: Case, row: int, keys: Any, noise: float
) -> list[tuple[float, float]]:
    """For dot products x that double, how much more x scores than x / 2. Two keys' weights tell."""

    def difference(x: float) -> float:
        q, k, v = (0 * t for t in case.random_inputs())
        q[..., 0], k[0, keys[0], :, 0], k[0, keys[1], :, 0] = x, 1, 0.5
        v[0, keys[0], :, 0] = v[0, keys[1], :, 1] = 1
        out = attend(q, k, v)[0, row, 0]
        return float((out[0] / out[1]).log())

    bias, steps = difference(0), []
    for x in (2.0**n for n in range(-6, 15)):
        step = difference(x) - bias
        if not abs(step) < 9:  # further on, f16 would lose the lesser weight
            break
        steps.append((x, step))
    return steps if any(abs(step) > 20 * noise for _, step in steps) else []


def _scale_and_cap(steps: list[tuple[float, float]], noise: float) -> tuple[float, float | None]:
    """A least-squares fit of cap * tanh(scale * x / cap), on a grid that closes in."""
    if not steps:
        return 0, None
    x, step = np.array(steps).T
    linear = 2 * (x @ step) / (x @ x)
    if np.abs(linear * x / 2 - step).max() < 8 * noise * (1 + np.abs(step).max()):
        return float(linear), None
    sign, centre = np.sign(step[np.abs(step).argmax()]), np.log([0.1, 10.0])
    for reach in 7 * 0.25 ** np.arange(7):
        scales, caps = np.meshgrid(*(np.exp(c + np.linspace(-reach, reach, 61)) for c in centre))
        z = (scales / caps)[..., None] * x
        misfit = np.square(sign * caps[..., None] * (np.tanh(z) - np.tanh(z / 2)) - step).sum(-1)
        centre = np.log([scales.flat[misfit.argmin()], caps.flat[misfit.argmin()]])
    return float(sign * np.exp(centre[0])), float(np.exp(centre[1]))


def _order(scale: float | None, cap: float | None, given: float | None) -> str | None:
    if not (scale and given):
        return None
    if cap is None:
        return "ignored"
    orders = {"after the scale": given, "before the scale": given * abs(scale)}
    return next(
        (name for name, x in orders.items() if math.isclose(cap, x, rel_tol=0.1)), "neither"
    )


def _base(lse: Tensor | None, heads: int, row: int, log_z: float) -> str | None:
    if lse is None or not log_z:
        return None
    ratio = float(lse.reshape(heads, -1)[0, row]) / log_z
    return next(
        (name for name, x in (("e", 1), ("2", 1 / math.log(2))) if abs(ratio - x) < 0.03), "neither"
    )


def _settled(
    function: Callable[..., Any], case: Case, dtype: DType | None, device: str | None
) -> tuple[Callable[..., tuple[Tensor, Tensor | None]], float]:
    """The function on f32 host tensors, and the size of its roundings."""
    reasons = []
    for place in places(dtype, device):

        def call(*tensors: Tensor, place: Any = place) -> tuple[Tensor, Tensor | None]:
            result = function(*(x.to(place[1], place[0]) for x in tensors))
            out, lse = result if isinstance(result, tuple) else (result, None)
            return torch.as_tensor(out).cpu(), None if lse is None else torch.as_tensor(lse).cpu()

        try:
            out, _ = call(*case.random_inputs())
        except Exception as error:
            reasons.append(first_line(error))
            continue
        if out.shape != (1, case.sq, case.heads, case.dim):
            raise UsageError(
                f"the output has shape {tuple(out.shape)}: it must be q's, (1, Sq, H, D)"
            )
        return call, max(torch.finfo(place[0]).eps, torch.finfo(out.dtype).eps, 1e-4)
    raise UsageError(f"the function refuses (1, S, H, D) tensors q, k and v: {reasons[0]}")


@torch.no_grad()
def probe(
    function: Callable[..., Any],
    sq: int,
    sk: int,
    *,
    heads: int = 4,
    kv_heads: int = 2,
    dim: int = 64,
    softcap: float | None = None,
    dtype: DType | None = None,
    device: str | None = None,
) -> Behaviour:
    """Find out what `function(q, k, v)` computes on (1, S, H, D) tensors.

    It returns the output, or that and the LSE. Give `softcap`, the cap that it was told, to learn
    whether it applies that before or after the scale. `dtype` and `device` are as for `check`.
    """
    if min(sq, sk, heads, kv_heads) < 1 or dim < 2:
        raise UsageError("a probe needs at least one query, key and head, and two channels")
    case = Case(sq, sk, heads=heads, kv_heads=kv_heads, dim=dim)
    call, noise = _settled(function, case, dtype, device)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return call(q, k, v)[0].float()

    visible = seen_in(forward_weights(attend, case))[0]
    band, counts = fit(visible), visible.sum(1)
    found = Behaviour(visible, band and spell("bandattn", band, sq, sk), *[None] * 8)
    q, k, v = case.random_inputs()
    ones, lse = call(0 * q, k, torch.ones_like(v))
    if counts.max() > 1:
        row = int(counts.argmax())
        steps = _score_steps(attend, case, row, np.flatnonzero(visible[row])[-2:], noise)
        found.scale, found.softcap = _scale_and_cap(steps, noise)
        found.softcap_order = _order(found.scale, found.softcap, softcap)
    if counts.any():
        row = int(np.where(counts, counts, sk + 1).argmin())  # a sink shows most beside few keys
        of_sink = counts[row] * (1 / ones[0, row, :, 0].double() - 1)
        if (of_sink > 2 * noise * counts[row]).any():
            found.sinks = [round(x, 2) for x in of_sink.clamp(min=0).log().tolist()]
        numbers = attend(0 * q, k, torch.ones_like(v) + torch.arange(kv_heads)[:, None])
        found.kv_head_of = (numbers / ones - 1)[0, row, :, 0].round().int().tolist()
        z = counts.max() + (float(of_sink[0]) if found.sinks else 0)
        found.lse_base = _base(lse, heads, int(counts.argmax()), math.log(z))
    if not counts.all():
        found.empty_rows = "NaN" if ones[0, counts == 0].isnan().any() else "0"
    if (unused := ~visible.any(0)).any():
        k[:, unused] = v[:, unused] = torch.nan
        found.leaks = bool(attend(q, k, v)[0, counts > 0].isnan().any())
    return found
